"""Held-out samples stay held out: `random_split`, and `take` with `skip`."""

import json
import tempfile
import uuid
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from example_pipes import numbers
from file_helpers import COMPRESSORS, READERS, WRITERS, count, id_of, index, shards, write_shards
from helpers import flat, simulate
from shardpipes.datapipes.iter import FileLister, IterableWrapper
from shardpipes.order.splitting import RecordSubset
from shardpipes.testing import assert_resumable

FIXTURE = Path(__file__).parents[1] / "fixtures" / "split_by_record.json"


def held_out(pipe, key=itemgetter("id")):
    return sorted(map(id_of, pipe.random_split([9, 1], 0, key=key)[1]))


def test_a_key_gives_one_subset_however_the_data_is_stored(tmp_path):
    folder = write_shards(tmp_path / "gz", [500] * 4, "jsonl", ".gz")
    members = held_out(sp.read_jsonl(folder))
    assert 160 < len(members) < 240
    assert held_out(sp.read_jsonl(folder, counts=count(folder, tmp_path / "c.json"))) == members
    assert held_out(sp.read_csv(write_shards(tmp_path / "csv", [7, 1993], "csv"))) == members
    grown = held_out(sp.read_parquet(write_shards(tmp_path / "more", [900] * 3, "parquet")))
    assert [one for one in grown if one < 2000] == members
    for same in (str, float, np.int32, torch.tensor, lambda n: b"%d" % n):
        assert held_out(numbers(2000), same) == members


def test_subsets_by_key_are_a_format():
    assert held_out(numbers(70), int) == [3, 5, 6, 23, 43, 60, 67]
    assert held_out(numbers(40), lambda n: ("é", n / 3, uuid.UUID(int=n))) == [0, 9, 25, 38]


def test_subsets_by_key_keep_groups_together_on_any_layout_and_split_again():
    pipe = numbers(900).shuffle().sharding_filter()
    train, rest = pipe.random_split([1, 1], 0, key=lambda n: n // 3)
    subsets = [train, *rest.random_split([1, 1], 0, key=lambda n: n // 3)]
    members = [sorted(subset) for subset in subsets]
    assert sorted(flat(members)) == list(range(900))
    for subset, own in zip(subsets, members, strict=True):
        assert len(own) == 3 * len({n // 3 for n in own}) > 150
        assert sorted(flat(simulate(subset, 3, 2, epoch=1))) == own
    assert_resumable(lambda: subsets[1].batch(20))


@pytest.mark.parametrize("key", [None, object(), {"a": 1}])
def test_a_key_that_would_differ_between_processes_is_refused(key):
    with pytest.raises(TypeError, match="key must return"):
        held_out(numbers(3), lambda _: key)


def test_the_advice_to_count_warns_of_subsets_by_place(tmp_path):
    files = shards(tmp_path, [9, 9], "txt", "uncounted").sharding_filter(rank=0, world_size=2)
    [subset, _] = files.random_split([1, 1], 0, key="place")
    assert "validated on its training data. That is so for key='place'" in subset.explain()
    with pytest.raises(TypeError, match=r"shardpipes count.*random_split.*key="):
        len(subset)
    with pytest.raises(TypeError, match=r"give it counts=\)$"):
        len(files.random_split([1, 1], 0, key="record")[0])


def write(folder, sizes, kind="txt", compression=""):
    """Write a file for each number in `sizes`. The ids of file k begin at 10,000 k."""
    folder.mkdir(exist_ok=True)
    for number, size in sizes.items():
        data = WRITERS[kind]([10_000 * number + row for row in range(size)])
        (folder / f"{number}.{kind}{compression}").write_bytes(COMPRESSORS[compression](data))
    return folder


def opened(folder, sizes, kind, storage):
    """A pipe over new files in `folder`, which are stored and read in the named way."""
    compression = ".gz" * (kind != "parquet" and storage != "plain")
    options = {}
    write(folder, sizes, kind, compression)
    if compression and storage != "gzipped":
        make = count if storage == "counts" else index
        options[storage] = make(folder, folder.with_suffix(".stored"))
    return READERS[kind](folder, **options)


SIZES = st.dictionaries(st.integers(0, 6), st.integers(1, 90), min_size=1, max_size=3)
PASSES = st.tuples(
    st.sampled_from(["plain", "gzipped", "counts", "index"]),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(0, 3),
)


@settings(max_examples=25, derandomize=True)
@given(
    SIZES,
    SIZES,
    st.sampled_from(["txt", "jsonl", "csv", "tar", "parquet"]),
    st.sampled_from(["record", "record", id_of]),
    st.integers(0, 9),
    st.booleans(),
    st.tuples(PASSES, PASSES),
)
def test_held_out_samples_stay_held_out(sizes, added, kind, key, seed, split_last, passes):
    grown = {number: sizes.get(number, 0) + added.get(number, 0) for number in sizes | added}
    seen = [set(), set(), set()]
    for files, (storage, ranks, workers, epoch) in zip((sizes, grown), passes, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            pipe = opened(Path(folder, storage), files, kind, storage).map(id_of)
            train, rest = (pipe.shuffle().sharding_filter() if split_last else pipe).random_split(
                [3, 2], seed, key=key
            )
            delivered = []
            subsets = train, *rest.random_split([1, 1], seed, key=key)
            for members, subset in zip(seen, subsets, strict=True):
                sharded = subset if split_last else subset.shuffle().sharding_filter()
                own = flat(simulate(sharded, ranks, workers, epoch))
                assert members <= set(own)
                if key == "record" and (storage != "gzipped" or kind == "parquet"):
                    assert len(subset) == len(own)
                members.update(own)
                delivered += own
        assert sorted(delivered) == [10_000 * k + n for k in sorted(files) for n in range(files[k])]


@pytest.mark.parametrize("storage", ["plain", "gzipped"])
def test_subsets_by_record_are_a_format(tmp_path, storage):
    stored = json.loads(FIXTURE.read_text())
    pipe = opened(tmp_path / "data", {0: 70, 1: 1, 2: 2100}, "txt", storage).map(int)
    _, rest = pipe.random_split([0.95, 0.05], seed=7, key="record")
    assert list(rest) == stored["held out"]
    assert list(rest.random_split([2, 1], seed=7, key="record")[1]) == stored["split again"]


def test_a_vast_file_and_many_tiny_ones_get_their_shares():
    vast, file = RecordSubset(1, ["a"], [9, 1], 1), np.zeros(3, np.int64)
    nth = np.array([0, 10**9, 10**11])
    assert np.array_equal(vast.count_below(file, vast(file, nth)), nth)
    assert np.array_equal(vast.count_below(file, vast(file, nth) + 1), nth + 1)
    assert abs(vast(file, nth)[-1] / 10**12 - 1) < 1e-6
    tiny = RecordSubset(1, [f"{number}.jpg" for number in range(20_000)], [99, 1], 1)
    assert 150 < tiny.count_below(np.arange(20_000), np.ones(20_000, np.int64)).sum() < 250


@pytest.mark.parametrize("storage", ["plain", "counts", "gzipped"])
def test_a_subset_by_record_resumes_and_is_audited(tmp_path, storage):
    pipe = opened(tmp_path / "data", {0: 40, 1: 0, 2: 30}, "txt", storage)
    train, nothing, _ = pipe.shuffle().sharding_filter().random_split([4, 0, 1], 0, key="record")
    assert list(nothing) == []
    assert "subset: by file name and record number" in train.explain()
    assert_resumable(lambda: train.batch(9))
    report = sp.audit(train.batch(4), world_size=2, num_workers=2)
    assert (report.samples, report.lost, report.duplicated) == (len(list(train)), 0, 0)


def test_a_split_by_record_resumes_with_new_files(tmp_path):
    def loader():
        train, _ = sp.read_lines(tmp_path).random_split([1, 1], 0, key="record")
        return sp.DataLoader(train.shuffle().sharding_filter(), batch_size=None)

    write(tmp_path, {1: 40})
    trained, state = set(first := loader()), first.state_dict()
    write(tmp_path, {0: 40})
    with pytest.warns(sp.ShardpipesWarning, match="data is"):
        (second := loader()).load_state_dict(state, allow_changes=True)
    assert {line for line in second if int(line) >= 10_000} == trained


def test_row_groups_and_partitions_leave_a_split_by_record_as_it_is(tmp_path):
    def held_out_rows(pipe):
        return list(pipe.random_split([2, 1], 0, key="record")[1].map(id_of))

    english = write(tmp_path / "lang=en", {1: 60, 2: 0, 3: 9}, "parquet")
    before = held_out_rows(sp.read_parquet(english))
    pq.write_table(pq.ParquetFile(english / "1.parquet").read(), english / "1.parquet", 7)
    write(tmp_path / "lang=de", {0: 30}, "parquet")
    assert held_out_rows(sp.read_parquet(tmp_path, filters=[("lang", "=", "en")])) == before
    assert [one for one in held_out_rows(sp.read_parquet(tmp_path)) if one >= 10_000] == before
    with pytest.raises(sp.PipeOrderError, match=r"filters=.*\.filter\(fn\)"):
        held_out_rows(sp.read_parquet(tmp_path, filters=[("id", ">", 5)]))


def test_listed_files_are_split_by_name(tmp_path):
    def held_out_files():
        return set(FileLister(str(tmp_path)).random_split([1, 1], 0, key="record", target=1))

    write(tmp_path, dict.fromkeys(range(1, 40, 2), 1))
    before, others = held_out_files(), set(FileLister(str(tmp_path))) - held_out_files()
    write(tmp_path, dict.fromkeys(range(0, 40, 2), 1))
    assert set() < before < held_out_files()
    assert others - held_out_files() == others != set()


def test_data_whose_places_change_needs_a_key(tmp_path):
    stream = sp.source(lambda: range(9), presharded="workers")
    lines = FileLister(str(write(tmp_path, {0: 9}))).open_files().readlines()
    for pipe in (
        sp.read_lines(tmp_path),
        numbers(3).concat(sp.read_lines(tmp_path)),
        stream,
        lines,
    ):
        with pytest.raises(ValueError, match=r"(?s)key='record'.*key=lambda.*key='place'"):
            pipe.random_split([1, 1], 0)
    with pytest.raises(ValueError, match="key must be 'record', 'place', or a function"):
        numbers(3).random_split([1, 1], 0, key="id")


def test_a_split_by_record_is_refused_where_it_would_be_wrong(tmp_path):
    left, right = (sp.read_lines(write(tmp_path / str(k), {k: 50})) for k in range(2))
    for pipe, cause in (
        (numbers(9), "not records of files"),
        (left.take(9), "before header"),
        (left.flatmap(list).shuffle(), "before flatmap"),
        (left.zip(right), "zip pairs the records"),
    ):
        with pytest.raises(sp.PipeOrderError, match=cause):
            pipe.random_split([1, 1], 0, key="record")
    one, other = (pipe.random_split([1, 1], 0, key="record")[0] for pipe in (left, right))
    assert all(int(line) == number for line, number in one.zip(one.map(int)))
    with pytest.raises(sp.PipeOrderError, match="records of different files"):
        one.zip(other)
    with pytest.raises(sp.PipeOrderError, match="one by record and one by place"):
        one.zip(numbers(50).random_split([1, 1], 0)[0])
    assert len(list(one.zip(numbers(50)))) == len(one)


def test_token_windows_are_held_out_by_file(tmp_path):
    np.arange(1, 65, dtype="<u2").tofile(tmp_path / "0.bin")
    windows = sp.read_tokens(tmp_path, 8, dtype="uint16")
    for key in (None, "record"):
        with pytest.raises(ValueError, match="keep it in files of its own"):
            windows.random_split([1, 1], 0, key=key)
    assert list(map(len, windows.random_split([3, 1], 0, key="place"))) == [6, 2]


@pytest.mark.parametrize("compression", ["", ".gz"])
def test_many_files_of_one_name_are_refused_if_they_are_small(tmp_path, compression):
    def held_out_of(rows):
        for day in range(12):
            write(tmp_path / f"day-{day}", {0: rows}, compression=compression)
        pipe = sp.read_lines(f"{tmp_path}/*/*")
        return list(pipe.random_split([1, 1], 0, key="record")[1])

    with pytest.raises(sp.DataError, match=r"12 small files have only the names \['0.txt'\]"):
        held_out_of(3)
    assert 1100 < len(held_out_of(200)) < 1300


def test_subsets_of_joined_files_are_those_of_each(tmp_path):
    one, other = (sp.read_parquet(write(tmp_path / str(k), {k: 50}, "parquet")) for k in range(2))
    members = held_out(one.concat(other), "record")
    assert members == held_out(one, "record") + held_out(other, "record") != []


def test_skip_after_a_new_order_in_each_epoch_is_refused(tmp_path):
    for pipe in (
        numbers(20).shuffle().map(abs),
        numbers(20, stream=True).shuffle(),
        shards(tmp_path, [9, 9], "txt", "uncounted").shuffle(),
        numbers(20).sharding_filter().local_shuffle(5),
        numbers(20).sample([1] * 20, 20),
        sp.mix([numbers(9), numbers(11)], [1, 1], stop="all"),
        IterableWrapper(range(20)).batch(8).in_batch_shuffle().unbatch(),
    ):
        with pytest.raises(sp.PipeOrderError, match=r"(?s)random_split.*skip\(5, varying=True\)"):
            pipe.skip(5)
        rest = pipe.skip(5, varying=True)
        assert len(list(rest)) + 5 == len(list(pipe.skip(0)))
        assert "skipped items are not held out" in rest.explain()
    with pytest.raises(sp.PipeOrderError, match=r"seed=0, key='record'\)"):
        sp.read_lines(write(tmp_path / "more", {0: 9})).shuffle().skip(5)
    [batch] = IterableWrapper(range(4)).batch(2).in_batch_shuffle().skip(1)
    assert sorted(batch) == [2, 3]
    assert sorted(numbers(8).skip(5).shuffle()) == [5, 6, 7]
    assert list(numbers(8).random_map(lambda n, rng: n).skip(5)) == [5, 6, 7]
    assert len(numbers(8).shuffle().cycle().skip(5).take(9)) == 9


@pytest.mark.parametrize("loader", [sp.DataLoader, torch.utils.data.DataLoader])
def test_a_loader_may_not_shuffle_before_either_half(loader):
    pipe = numbers(20).shuffle().set_shuffle(False).sharding_filter()
    first = pipe.take(5)
    assert len(list(loader(first, shuffle=True))) == 5
    rest = pipe.skip(5)
    assert flat(list(loader(first)) + list(loader(rest))) == list(range(20))
    for half in (pipe.take(5), rest):
        with pytest.raises(sp.PipeOrderError, match=r"(?s)shuffle=True.*random_split"):
            list(loader(half, shuffle=True))
    assert sorted(flat(list(loader(numbers(8).skip(5), shuffle=True)))) == [5, 6, 7]


def test_skip_in_each_workers_own_share_is_refused(tmp_path):
    files = shards(tmp_path, [9, 9], "txt", "uncounted").map(int)
    sharded = files.sharding_filter()
    assert list(sharded.skip(15)) == [15, 16, 17]
    for half in (sharded.skip(3), sharded.take(3)):
        with pytest.raises(sp.PipeOrderError, match=r"own share.*random_split.*varying=True"):
            simulate(half, 1, 2)
    for pipe in (files, numbers(18, stream=True).sharding_filter()):
        assert sorted(flat(simulate(pipe.skip(15), 1, 2))) == [15, 16, 17]


CUT_CYCLES = {
    "header": lambda pipe: pipe.cycle().header(3),
    "a later lap": lambda pipe: pipe.cycle().map(int).header(29),
    "skip and take": lambda pipe: pipe.cycle(3).skip(5).take(9),
    "take and skip": lambda pipe: pipe.cycle().take(16).skip(14),
    "two cycles": lambda pipe: pipe.cycle(2).cycle().header(39),
    "concat": lambda pipe: pipe.cycle(2).concat(pipe).header(15),
    "batch": lambda pipe: pipe.cycle().batch(2).header(2),
    "zip": lambda pipe: pipe.cycle().header(17).zip(pipe.cycle()).map(list),
}


@pytest.mark.parametrize("name", CUT_CYCLES)
@pytest.mark.parametrize("mode", ["indexed", "counted"])
def test_a_cycle_of_files_is_cut_alike_on_any_layout(tmp_path, name, mode):
    cut = CUT_CYCLES[name]
    pipe = cut(shards(tmp_path, [3, 3, 3, 3], "txt", mode).map(int)).sharding_filter()
    for ranks, workers in ((1, 1), (2, 1), (3, 1), (2, 2)):
        items = [item for share in simulate(pipe, ranks, workers) for item in share]
        assert sorted(items) == sorted(cut(numbers(12)))


def test_workers_keep_their_own_files_of_a_cut_cycle(tmp_path):
    pipe = shards(tmp_path, [5] * 8, "txt", "counted").cycle().header(20).sharding_filter()
    assert sp.audit(pipe, world_size=2, num_workers=2).parts_opened == dict.fromkeys(
        [(0, 0), (0, 1), (1, 0), (1, 1)], 1
    )


def test_a_subset_shows_its_seed_under_the_arguments_name():
    subset = sp.source(range(9)).random_split([1, 2], seed=3)[0]
    assert ", seed=3" in repr(subset)
    assert ", seed=3" in subset.explain()
