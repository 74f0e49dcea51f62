"""A DataPipe's state is refused if an argument that decides the order or the count has changed."""

import csv
import io

import pytest
from torch.utils.data import Sampler

import shardpipes as sp
from shardpipes.datapipes import iter as dp
from shardpipes.datapipes.map import SequenceWrapper
from shardpipes.state import identity

TEXT = b"a\nb\n\nc\nd\ne\nf\n"


def files():
    return dp.IterableWrapper([("a.csv", TEXT)])


def streams():
    return files().map(io.BytesIO, 1)


def numbers():
    return dp.IterableWrapper(range(24))


def pairs():
    return numbers().map(lambda n: ([n], [n, n]))


def folders():
    return dp.IterableWrapper(["data"])


def cached(**options):
    lines = files().on_disk_cache(lambda item: "cache/entry").readlines(**options)
    return lines.map(lambda item: (f"cache/{item[1].decode()}.txt", "")).end_caching()


class EveryNth(Sampler):
    """A sampler whose order depends on its arguments."""

    def __init__(self, step=1, *, data_source, start=0):
        self.indices = range(start, len(data_source), step)

    def __iter__(self):
        return iter(self.indices)


class Count(dp.IterDataPipe):
    """A source that says whether it splits itself."""

    def __init__(self, presharded):
        self.presharded = presharded

    def __iter__(self):
        return iter(range(9))


def csv_cases(method):
    for name, value in {
        "skip_lines": 1,
        "delimiter": ";",
        "quoting": csv.QUOTE_NONE,
        "quotechar": "'",
        "doublequote": False,
        "escapechar": "\\",
        "skipinitialspace": True,
        "dialect": "excel-tab",
    }.items():
        yield f"{method} {name}", (lambda **o: getattr(files(), method)(**o), {}, {name: value})


# By name: a function that builds a pipe, the arguments that it is saved with, and other arguments.
# Format 2 did not record these.
RECORDED_SINCE_FORMAT_3 = {
    **dict(csv_cases("parse_csv")),
    **dict(csv_cases("parse_csv_as_dict")),
    "skip_blank_lines": (files().parse_csv, {}, {"skip_blank_lines": True}),
    "fieldnames": (files().parse_csv_as_dict, {}, {"fieldnames": ["x"]}),
    "readlines": (files().readlines, {"skip_lines": 1}, {"skip_lines": 2}),
    "chunk": (streams().read_from_stream, {"chunk": 2}, {"chunk": 3}),
    "masks": (folders().list_files, {}, {"masks": "*.txt"}),
    "recursive": (folders().list_files, {}, {"recursive": True}),
    "fsspec masks": (folders().list_files_by_fsspec, {}, {"masks": "*.txt"}),
    "iopath masks": (folders().list_files_by_iopath, {}, {"masks": "*.txt"}),
    "s3 masks": (folders().list_files_by_s3, {}, {"masks": "*.txt"}),
    "FileLister of a pipe": (lambda **o: dp.FileLister(folders(), **o), {}, {"masks": "*.txt"}),
    "map_batches": (
        lambda **o: pairs().map_batches(list, 2, **o),
        {"input_col": 0},
        {"input_col": 1},
    ),
    "shuffled_flatmap": (pairs().shuffled_flatmap, {"input_col": 0}, {"input_col": 1}),
    "filter": (lambda **o: pairs().filter(len, **o), {"input_col": 0}, {"input_col": 1}),
    "unbatch_level": (
        numbers().batch(2).batch(2).shuffle,
        {"unbatch_level": 1},
        {"unbatch_level": 2},
    ),
    "demux": (lambda n: numbers().demux(2, lambda x: x % 2)[n], {"n": 0}, {"n": 1}),
    "on_disk_cache": (cached, {}, {"skip_lines": 1}),
    "indices": (SequenceWrapper("abcd").shuffle, {"indices": [0, 1, 2]}, {"indices": [0, 1, 3]}),
    "sampler_args": (lambda **o: dp.Sampler(numbers(), EveryNth, **o), {}, {"sampler_args": (2,)}),
    "sampler_kwargs": (
        lambda **o: dp.Sampler(numbers(), EveryNth, **o),
        {},
        {"sampler_kwargs": {"start": 1}},
    ),
    "a sampler's data": (lambda n: dp.Sampler(numbers().header(n)), {"n": 5}, {"n": 6}),
    "presharded": (Count, {"presharded": "none"}, {"presharded": "workers"}),
}
RECORDED = RECORDED_SINCE_FORMAT_3 | {
    "FileLister": (lambda **o: dp.FileLister("data", **o), {}, {"masks": "*.txt"}),
    "round_robin_demux": (lambda n: numbers().round_robin_demux(2)[n], {"n": 0}, {"n": 1}),
    "repeat": (numbers().repeat, {"times": 2}, {"times": 3}),
    "batch_num": (lambda **o: numbers().bucketbatch(2, **o), {}, {"batch_num": 2}),
    "bucket_num": (lambda **o: numbers().bucketbatch(2, **o), {}, {"bucket_num": 2}),
    "include_padding": (
        lambda **o: numbers().max_token_bucketize(30, int, **o),
        {},
        {"include_padding": True},
    ),
    "target": (lambda **o: numbers().random_split([1, 1], 0, **o), {"target": 0}, {"target": 1}),
}
FREE = {
    "readlines": (
        files().readlines,
        {},
        {"decode": True, "return_path": False, "errors": "ignore"},
    ),
    "parse_csv": (files().parse_csv, {}, {"as_tuple": True, "encoding": "latin-1", "strict": True}),
    "spelled defaults": (files().parse_csv, {}, {"dialect": "excel", "quoting": csv.QUOTE_ALL}),
    "column names": (files().parse_csv_as_dict, {"fieldnames": ["x"]}, {"fieldnames": ["y"]}),
    "abspath": (folders().list_files, {}, {"abspath": True, "length": 3}),
    "order of masks": (
        folders().list_files,
        {"masks": ["*.txt", "*.csv"]},
        {"masks": ["*.csv", "*.txt"]},
    ),
    "threads": (lambda **o: numbers().threadpool_map(abs, **o), {}, {"max_workers": 2}),
    "on_disk_cache": (cached, {}, {"errors": "ignore"}),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("a.txt", "b.csv", "c.txt"):
        (tmp_path / "data" / name).touch()


def loader(pipe):
    return sp.DataLoader(pipe, None, collate_fn=repr)


def state_and_rest(pipe):
    batches = iter(first := loader(pipe))
    next(batches)
    return first.state_dict(), list(batches)


@pytest.mark.parametrize("name", RECORDED)
def test_only_the_same_value_loads(name):
    build, saved, other = RECORDED[name]
    for arguments, changed in ((saved, other), (other, saved)):
        state, rest = state_and_rest(build(**arguments))
        with pytest.raises(sp.StateError, match="does not fit"):
            loader(build(**changed)).load_state_dict(state)
        (same := loader(build(**arguments))).load_state_dict(state)
        assert list(same) == rest


@pytest.mark.parametrize("name", RECORDED_SINCE_FORMAT_3)
def test_format_2_does_not_know_the_argument(name):
    build, *variants = RECORDED_SINCE_FORMAT_3[name]
    runtimes = (build(**arguments)._runtime for arguments in variants)
    first, second = (
        identity.identity(runtime.plan, runtime.world(), batches=True, format=2)["pipe"]
        for runtime in runtimes
    )
    assert first == second


@pytest.mark.parametrize("name", FREE)
def test_content_and_speed_may_change(name):
    build, saved, other = FREE[name]
    state, _ = state_and_rest(build(**saved))
    (changed := loader(build(**other))).load_state_dict(state)
    assert list(changed) == state_and_rest(build(**other))[1]
