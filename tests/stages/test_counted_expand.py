"""`.expand(counts, fn)`, which makes a known number of items of each record."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipes as sp
from helpers import consumer, flat, run_ranks, simulate
from servers import http_server
from shardpipes.datapipes.iter import IterableWrapper
from shardpipes.formats import parquet
from shardpipes.sources.files import forward
from shardpipes.stages import expand

COUNTS = [(row * 7) % 5 for row in range(40)]
ROWS = [{"id": row, "n": count} for row, count in enumerate(COUNTS)]
ITEMS = [100 * row + k for row, count in enumerate(COUNTS) for k in range(count)]


def clip(row, k):
    return 100 * row["id"] + k


def clips(source=None):
    return (sp.source(ROWS) if source is None else source).expand("n", clip)


@pytest.fixture(params=["list", "jsonl", "parquet", "written"])
def source(request, tmp_path):
    if request.param == "list":
        return sp.source(ROWS)
    if request.param == "jsonl":
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
        return sp.read_jsonl(tmp_path)
    if request.param == "written":
        sp.write(sp.source(ROWS), tmp_path / "out/{:03}.jsonl.gz", max_bytes=120)
        return sp.read_jsonl(tmp_path / "out")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=6)
    return sp.read_parquet(tmp_path)


def test_a_function_may_set_fields_in_its_row(source):
    def numbered(row, k):
        row["id"] = 100 * row["id"] + k
        return row

    loader = sp.DataLoader(source.expand("n", numbered), 16)
    for _ in range(2):
        assert flat([batch["id"] for batch in loader]) == ITEMS


def test_each_item_comes_once_on_any_layout(source):
    assert list(clips(source)) == ITEMS
    after, before = clips(source).shuffle(), clips(source.shuffle())
    for pipe in (
        after.sharding_filter(),
        before.sharding_filter(),
        clips(source.shuffle().sharding_filter()).shuffle(),
    ):
        assert len(pipe) == len(ITEMS)
        epochs = [simulate(pipe.batch(4), 3, 2, epoch) for epoch in range(2)]
        assert [sorted(flat(epoch)) for epoch in epochs] == [ITEMS, ITEMS]
        assert epochs[0] != epochs[1]
        assert len(set(map(len, epochs[0]))) == 1

    def changes_of_record(pipe):
        return np.count_nonzero(np.diff(np.array(consumer(pipe)) // 100))

    assert changes_of_record(before) == np.count_nonzero(COUNTS) - 1
    assert changes_of_record(after) > 0.8 * len(ITEMS)


def test_a_rank_makes_only_its_own_items():
    made = []
    pipe = sp.source(ROWS).expand(COUNTS, lambda row, k: made.append(clip(row, k)) or made[-1])
    pipe = pipe.shuffle().sharding_filter(rank=1, world_size=4)
    assert (len(pipe), made) == (len(ITEMS) // 4, [])
    assert list(pipe) == made


def test_nothing_is_left_if_all_counts_are_zero():
    assert list(sp.source(ROWS).expand([0] * 40, clip).shuffle().batch(2)) == []
    assert list(sp.source([]).expand([], clip)) == []


@pytest.mark.parametrize("loader", [sp.DataLoader, torch.utils.data.DataLoader])
def test_a_loader_shuffles_the_new_items_and_reads_the_counts_once(loader, tmp_path):
    class Logged(dict):
        def __getitem__(self, key):
            if key == "n":
                with (tmp_path / "log").open("a") as log:
                    log.write(".")
            return super().__getitem__(key)

    pipe = clips(sp.source(list(map(Logged, ROWS))))
    items = flat(list(loader(pipe, 8, shuffle=True, num_workers=2)))
    assert sorted(items) == ITEMS
    assert np.count_nonzero(np.diff(np.array(items) // 100)) > 0.8 * len(ITEMS)
    assert len((tmp_path / "log").read_text()) == len(ROWS)


def test_real_ranks_resume_on_another_layout(source):
    def make(workers):
        return sp.DataLoader(clips(source).shuffle().sharding_filter(), 3, num_workers=workers)

    def begin(rank):
        return flat(list(islice(loader := make(0), 4))), loader.state_dict()

    first, states = zip(*run_ranks(2, begin), strict=True)

    def finish(rank):
        (loader := make(1)).load_state_dict(states[1])
        return [batch.tolist() for batch in loader]

    rest = run_ranks(3, finish)
    assert sorted(flat([*first, *rest])) == ITEMS
    assert len(set(map(len, rest))) == 1


def test_a_state_resumes_and_is_refused_if_the_counts_have_changed():
    sp.testing.assert_resumable(lambda: clips(sp.source(ROWS[:8]).shuffle()).shuffle().batch(2))

    def make(counts):
        return sp.DataLoader(sp.source(ROWS).expand(counts, clip).shuffle(), 4)

    state = make(COUNTS).state_dict()
    make(torch.tensor(COUNTS)).load_state_dict(state)
    with pytest.raises(sp.StateError, match="counts #"):
        make(COUNTS[::-1]).load_state_dict(state)


def stored_loader(kind):
    records = sp.source(ROWS, part_sizes=[10] * 4 if kind == "parts" else None)
    pipe = clips(records.shuffle() if kind == "records" else records)
    pipe = pipe if kind == "records" else pipe.shuffle(block_size=16 if kind == "parts" else None)
    noisy = pipe.random_map(lambda item, rng: [item, int(rng.bit_generator.random_raw() % 100)])
    return sp.DataLoader(noisy.sharding_filter().batch(4), None, collate_fn=list)


@pytest.mark.parametrize("kind", ["items", "records", "parts"])
def test_stored_states_and_their_items_stay_as_they_are(kind):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/state_expand.json").read_text())
    (loader := stored_loader(kind)).load_state_dict(stored[kind]["state"])
    assert list(loader) == stored[kind]["rest"]


@pytest.mark.parametrize(
    ("counts", "block_size"), [([2, 3] * 200, 17), ([0, 1] * 200, 7), ([9] * 400, 30)]
)
def test_the_default_block_stays_as_it_is(counts, block_size, tmp_path, monkeypatch):
    """Stored orders depend on it: the source's block times a mean count over 1, up to a limit."""
    monkeypatch.setattr(forward, "DEFAULT_BLOCK_SIZE", 7)
    monkeypatch.setattr(expand, "DEFAULT_BLOCK_SIZE", 30)
    pq.write_table(pa.table({"id": range(400)}), tmp_path / "a.parquet", row_group_size=200)
    pipe = sp.read_parquet(tmp_path).expand(counts, clip)
    default, same, larger = (
        consumer(pipe.shuffle(block_size=size)) for size in (None, block_size, block_size + 1)
    )
    assert default == same != larger


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, -1, 1], "has -1 for index 1 of source, which is negative"),
        ([1, 1, 2.5], "has 2.5 for index 2 of source, which is not a whole number"),
        ([1, 1], "has 2 values, but source has 3 samples, so index 2 of source has none"),
    ],
)
def test_bad_counts_name_the_sample(counts, message):
    pipe = sp.source(ROWS[:3]).expand(counts, clip)
    assert "expand(clip)" in repr(pipe)
    with pytest.raises(sp.DataError, match=message):
        list(pipe)


def test_a_count_that_is_too_high_names_the_sample():
    pipe = sp.source(["ab", "c", "de"]).expand([2, 2, 2], lambda text, k: text[k]).shuffle()
    with pytest.raises(IndexError) as caught:
        list(pipe)
    assert "expand(<lambda>) with k=1, at index 1 of source(list)" in caught.value.__notes__[0]


def test_an_input_whose_total_may_change_is_refused():
    rows = sp.source(ROWS)
    changing = rows.cycle(), rows.sample([1] * 40, 9), rows.shuffle().header(9)
    for pipe, name in zip(changing, ("cycle", "sample", "header"), strict=True):
        with pytest.raises(sp.PipeOrderError, match=f"Call expand before {name}"):
            clips(pipe)
    assert list(clips(rows.skip(2).header(2))) == [200, 201, 202, 203, 300]


def test_random_split_keeps_the_items_of_a_record_together(source):
    keys = ["place"] + ["record"] * ("read_" in repr(source))
    for key in keys:
        expected = [sorted(clips(part)) for part in source.random_split([3, 1], 0, key=key)]
        assert all(expected)
        for pipe in (clips(source), clips(source).shuffle().filter(bool).sharding_filter()):
            assert list(map(sorted, pipe.random_split([3, 1], 0, key=key))) == expected
    pipe = clips(source).flatmap(lambda item: [item])
    assert list(pipe.random_split([3, 1], 0, key="place")[1]) == list(
        clips(source.random_split([3, 1], 0, key="place")[1])
    )
    with pytest.raises(sp.PipeOrderError, match="Call random_split before header"):
        clips(source).header(9).random_split([3, 1], 0, key="place")


def test_a_key_function_must_give_the_items_of_a_record_one_key(source):
    pipe = clips(source).shuffle().filter(bool).sharding_filter().local_shuffle(9).cycle(2)
    train, test = map(list, pipe.random_split([3, 1], 0, key=lambda item: item // 100))
    assert sorted(train + test) == sorted(2 * ITEMS)
    assert test
    assert not {item // 100 for item in train} & {item // 100 for item in test}
    for subset in pipe.random_split([3, 1], 0, key=int):
        with pytest.raises(sp.DataError, match=r"differs between the items that expand makes of"):
            list(subset)


@pytest.mark.parametrize("shard_first", [False, True])
def test_a_key_that_divides_records_is_found_if_each_rank_has_one_item_of_each(source, shard_first):
    def subset(key):
        pairs, shard = source.expand([2] * 40, clip), {"rank": 0, "world_size": 2}
        if shard_first:
            return pairs.sharding_filter(**shard).random_split([3, 1], 0, key=key)[0]
        return pairs.random_split([3, 1], 0, key=key)[0].sharding_filter(**shard)

    assert list(subset(lambda item: item // 100))
    with pytest.raises(sp.DataError, match=r"makes of (index|record|row) 0"):
        list(subset(int))


def test_splits_that_cannot_tell_the_records_of_items_are_refused():
    later = {"batch": 2, "concat": clips(), "flatmap": str}
    for name, argument in later.items():
        with pytest.raises(sp.PipeOrderError, match=f"Call random_split before {name}"):
            getattr(clips(), name)(argument).random_split([3, 1], 0, key=str)
    for pipe in (clips(), sp.source(ROWS).windows({"n": [0, 1]})):
        with pytest.raises(sp.PipeOrderError, match="torch's random_split would put in several"):
            torch.utils.data.random_split(pipe, [0.5, 0.5])
    kept = clips(IterableWrapper(ROWS)).filter(bool)
    train, test = kept.random_split([3, 1], 0, total_length=len(ITEMS))
    assert not {item // 100 for item in train} & {item // 100 for item in test}
    assert list(torch.utils.data.Subset(clips(), [0, 1])) == ITEMS[:2]


def test_skip_does_not_divide_the_items_of_a_record_unless_asked_to():
    for pipe in (clips(), clips().shuffle(), clips().map(abs).concat(sp.source([0]))):
        with pytest.raises(sp.PipeOrderError, match="put take and skip before expand"):
            pipe.skip(3)
    assert list(clips().skip(3, varying=True)) == ITEMS[3:]
    assert list(clips().skip(0)) == ITEMS


def test_each_item_has_its_own_draws_and_its_own_place_in_a_cache():
    calls = []
    records = sp.source(ROWS).map(lambda row: calls.append(row) or row).in_memory_cache()
    pipe = clips(records).in_memory_cache().shuffle()
    assert sorted(pipe) == sorted(pipe) == ITEMS
    assert len(set(clips().random_map(lambda item, rng: rng.random()))) == len(ITEMS)


def test_explain_and_audit(source):
    pipe = clips(source).shuffle().sharding_filter().batch(4)
    for promise in ("Exactly once", "No rank waits", "Own share only", "Elastic resume"):
        assert f"{promise}: yes\n" in pipe.explain()
    report = sp.audit(pipe, world_size=3, num_workers=2)
    assert (report.samples, report.lost, report.duplicated) == (len(ITEMS), 0, 0)
    padded = clips(source).sharding_filter(remainder="pad")
    assert sp.audit(padded, world_size=3, num_workers=0).duplicated == -len(ITEMS) % 3


def test_remote_parquet_gives_its_counts_alone_and_each_part_once(tmp_path):
    random = np.random.default_rng(0)
    rows = [row | {"data": random.bytes(50_000)} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=10)
    with http_server(tmp_path) as served:
        pipe = clips(sp.read_parquet(f"{served.url}/a.parquet")).shuffle()
        assert len(pipe) == len(ITEMS)
        assert served.sent < 500_000
        assert sorted(pipe) == ITEMS
        assert served.sent < 2_600_000


def test_it_can_be_written_and_read_at_any_batch(tmp_path):
    sp.write(clips().map(lambda item: {"id": item}), tmp_path / "{:03}.jsonl", num_workers=2)
    assert sorted(row["id"] for row in sp.read_jsonl(tmp_path)) == ITEMS
    loader = sp.DataLoader(clips().shuffle().sharding_filter(), 4, lanes=2)
    assert loader.batch_at(5).tolist() == list(loader)[5].tolist()


@pytest.mark.parametrize("shuffled", [False, True])
def test_large_records_are_read_once_and_mixed(shuffled, tmp_path, monkeypatch):
    """A block holds 20 records, and so must hold the 1,000 items that they make."""
    rows = [{"id": row, "n": 50, "data": bytes([row]) * 1000} for row in range(120)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=30)
    monkeypatch.setattr(forward, "BLOCK_BYTES", 22_000)
    pipe = clips(sp.read_parquet(tmp_path))
    assert len(pipe) == 6000
    reads, tables = Counter(), parquet.Decoder.tables

    def counted(self, opened, file, number, constants):
        reads[number] += 1
        return tables(self, opened, file, number, constants)

    monkeypatch.setattr(parquet.Decoder, "tables", counted)
    items = consumer(pipe.shuffle() if shuffled else pipe)
    assert sorted(items) == [clip(row, k) for row in rows for k in range(50)]
    assert max(reads.values()) == 1
    assert not shuffled or len({item // 100 for item in items[:100]}) >= 15
