"""A pipe's repr: what it shows, and all that it must not do."""

import os
import warnings
from functools import partial
from html import unescape
from pathlib import Path

import pytest

import shardpipes as sp
from file_helpers import READERS, shards, tar_bytes, write_shards
from servers import http_server
from shardpipes.formats.files import RecordFiles

NUMBERS = sp.source(range(10))


def tokenize(item, lower=False):
    return item


def shown(pipe):
    with warnings.catch_warnings(action="error"):
        return repr(pipe) + pipe._repr_html_()


def cached():
    return list(Path(os.environ["SHARDPIPES_CACHE"]).iterdir())


def test_paths_length_and_functions(tmp_path):
    pipe = shards(tmp_path, [30] * 8).shuffle(seed=1).sharding_filter(rank=1, world_size=4)
    assert repr(pipe.map(tokenize, "id").batch(4).collate(sp.pad_collate)).split("\n  ") == [
        "<Pipe (15 items on rank 1 of 4):",
        f"read_jsonl(8 files: '{tmp_path}/data/shard-000.jsonl' to 'shard-007.jsonl')",
        *(".shuffle(seed=1)", ".sharding_filter()", ".map(tokenize)", ".batch(batch_size=4)"),
        ".collate(pad_collate)>",
    ]
    assert cached() == []


@pytest.mark.parametrize(
    ("pipe", "size", "ending"),
    [
        (NUMBERS.filter(partial(tokenize, lower=True)), "uncounted", "(range).filter(tokenize)"),
        (NUMBERS.cycle(), "endless", ".cycle()"),
        (NUMBERS.shuffle().set_shuffle(False), "10 items", ".shuffle(enabled=False)"),
        (NUMBERS.batch(4).collate(), "3 items", ".collate()"),
        (NUMBERS.batch(4).rows2columnar(), "3 items", ".rows2columnar()"),
        (NUMBERS.zip_with_map({"secret": 1}, str), "10 items", ".zip_with_map(str)"),
        (NUMBERS.demux(2, tokenize)[0], "uncounted", ".demux(tokenize, branch=0)"),
        (NUMBERS.sample([1] * 10, 10**9), "1,000,000,000 items", "(num_samples=1000000000)"),
        (NUMBERS.zip(sp.from_arrays(x=[1])), "1 item", "[source(range), from_arrays(x)].zip()"),
        (sp.datasets.IMDB(split="test"), "counted, see len()", ".sharding_filter()"),
    ],
)
def test_stages_are_shown_as_they_were_written(pipe, size, ending):
    assert repr(pipe).startswith(f"<Pipe ({size}):")
    assert repr(pipe).replace("\n  ", "").endswith(f"{ending}>")


def test_file_methods_that_run_as_maps_are_shown_by_their_names():
    pipe = sp.datapipes.iter.IterableWrapper(NUMBERS).open_files().parse_json_files()
    assert repr(pipe).replace("\n  ", "").endswith(".open_files().parse_json_files()>")


@pytest.mark.parametrize("kind", ["txt", "csv", "tar", "parquet"])
def test_small_local_files_show_their_length(kind, tmp_path):
    assert "(70 items)" in repr(shards(tmp_path, [30, 0, 40], kind))


def test_large_files_are_not_scanned(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes((b"x" * 999 + b"\n") * 5000)
    pipe = sp.read_lines(path)
    with monkeypatch.context() as patch:
        patch.setattr(RecordFiles, "scan", lambda *_: pytest.fail("it was scanned"))
        assert "(counted, see len())" in shown(pipe)
    assert (len(pipe), "(5,000 items)" in shown(pipe)) == (5000, True)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_remote_files_cost_no_request_and_show_no_credentials(kind, tmp_path):
    with http_server(write_shards(tmp_path, [3, 3], kind)) as server:
        url = server.url.replace("//", "//me:hidden@") + f"/shard-{{000..001}}.{kind}?key=hidden"
        pipe = READERS[kind](url, storage_options={"headers": {"X-Key": "hidden"}})
        server.reset()
        text = shown(pipe)
        assert server.requests == []
    assert f"'{server.url}/shard-000.{kind}'" in text
    assert "hidden" not in text


def test_it_neither_warns_nor_raises(tmp_path, monkeypatch):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("LICENSE", b""), ("0.txt", b"")]))
    pipe = sp.read_tar(tmp_path / "a.tar")
    assert "(1 item)" in shown(pipe)
    (tmp_path / "a.tar").unlink()
    assert "(length not shown)" in shown(pipe)

    class Shy:
        def __call__(self, item):
            return item

        def __getattr__(self, name):
            raise RuntimeError(name)

    assert ".map(...)" in shown(NUMBERS.map(Shy()))
    monkeypatch.setenv("RANK", "x")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "(length not shown)" in shown(NUMBERS)


def test_it_is_short_for_any_number_of_stages_and_files(tmp_path):
    chain = doubled = long = NUMBERS
    for _ in range(2000):
        chain = chain.concat(NUMBERS)
    for _ in range(10):
        doubled = doubled.concat(doubled)
    for _ in range(40):
        long = long.map(tokenize)
    many = shards(tmp_path, [1] * 200)
    for pipe, said in ((chain, "1,995 more"), (doubled, "more"), (long, "17 more"), (many, "200")):
        assert said in repr(pipe)
        assert len(repr(pipe)) < 1000


def test_users_text_is_neither_markup_nor_a_control_sequence(tmp_path):
    text = "<img src=x onerror='a'>\x1b[2J"
    (tmp_path / text).write_text("line\n")

    def named(item):
        return item

    named.__name__ = text
    pipe = sp.mix({text: sp.read_lines(tmp_path / text).map(named)}, {text: 1})
    html = pipe._repr_html_()
    assert ("<img" in html, unescape(html).count("<img")) == (False, 3)
    assert "\x1b" not in shown(pipe)
