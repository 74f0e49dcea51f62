"""Splitting, shuffling, counting and resuming file sources."""

import gc
import json
import os
import resource
import tracemalloc
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipes as sp
from file_helpers import READERS, count, id_of, shards, write_shards
from helpers import consumer, flat, most_open, private_bytes, run_ranks, simulate
from shardpipes.formats import lines
from shardpipes.formats.files import RecordFiles
from shardpipes.index import counts, maps
from shardpipes.order.file_shares import worker_share
from shardpipes.sources.files import opening, requests
from shardpipes.testing import assert_resumable

too_large = pytest.mark.filterwarnings("ignore:shardpipes. the files are too large")
MODES = ["indexed", "counted", "uncounted"]
SOURCES = [("parquet", "counted")] + [
    (kind, mode) for kind in READERS if kind != "parquet" for mode in MODES
]
SHUFFLES = [
    {},
    {"buffer_size": 7},
    {"algo": "py1s"},
    {"algo": "py2s"},
    *({"algo": algo, "block_size": 12} for algo in ("py1b", "py1br", "py1e")),
]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 64)


@pytest.fixture
def scanned(monkeypatch):
    """The number of records that were scanned in each file."""
    seen, scan = Counter(), RecordFiles.scan

    def spy(self, index, offset=0):
        for chunk in scan(self, index, offset):
            seen[index] += chunk.starts.size
            yield chunk

    monkeypatch.setattr(RecordFiles, "scan", spy)
    return seen


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("kind", "mode"), SOURCES)
def test_every_source_covers_under_every_shuffle(tmp_path, kind, mode):
    source = shards(tmp_path, [40, 0, 3, 61, 1, 12], kind, mode).map(id_of)
    assert list(source) == list(range(117))
    for options in SHUFFLES:
        pipe = source.shuffle(**options).sharding_filter().batch(4)
        for ranks, workers in [(1, 1), (2, 2), (3, 4)]:
            by_rank = simulate(pipe, ranks, workers)
            assert sorted(flat(by_rank)) == list(range(117))
            assert mode == "uncounted" or len(set(map(len, by_rank))) == 1
        assert consumer(pipe) != consumer(pipe, epoch=1)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("kind", "mode"), SOURCES)
def test_every_source_resumes(tmp_path, kind, mode):
    source = shards(tmp_path, [20, 0, 3, 31], kind, mode)
    assert_resumable(lambda: source.batch(4))
    assert_resumable(lambda: source.shuffle().sharding_filter().batch(4))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:shardpipes. the files are not counted")
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", SHUFFLES)
@pytest.mark.parametrize(
    ("mode", "sizes"), [("counted", [30, 50]), ("uncounted", [9] * 12), ("uncounted", [90])]
)
def test_every_shuffle_resumes(tmp_path, mode, sizes, options):
    source = shards(tmp_path, sizes, "jsonl", mode)
    assert_resumable(lambda: source.shuffle(**options).sharding_filter(rank=1, world_size=2))


@pytest.mark.parametrize(
    ("algo", "expected"),
    [
        ("py1s", [5, 7, 6, 15, 14, 17, 16, 18, 20, 21, 19, 24, 22, 23, 10, 12, 11, 9, 13, 8]),
        ("py1b", [16, 18, 5, 14, 17, 15, 7, 6, 20, 19, 9, 22, 21, 24, 23, 8, 10, 12, 13, 11]),
        ("py1br", [16, 18, 5, 14, 17, 15, 7, 6, 20, 10, 19, 9, 22, 21, 24, 11, 23, 8, 12, 13]),
        ("py1e", [5, 6, 7, 14, 17, 15, 19, 16, 18, 22, 21, 24, 20, 23, 8, 12, 10, 9, 11, 13]),
    ],
)
@too_large
def test_pinned_orders_of_uncounted_files(tmp_path, monkeypatch, algo, expected):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    size = {} if algo == "py1s" else {"block_size": 8}
    pipe = shards(tmp_path, [5, 3, 6, 4, 7, 5, 4, 6], "txt").map(int)
    assert consumer(pipe.shuffle(algo=algo, seed=7, **size).sharding_filter(), 1, 2) == expected


@given(
    st.lists(st.integers(1, 1000), max_size=30),
    st.integers(1, 5),
    st.integers(1, 4),
    st.none() | st.integers(0, 9),
)
def test_dealing(sizes, ranks, workers, key):
    hands = [
        worker_share(sizes, key, r, ranks, w, workers) for r in range(ranks) for w in range(workers)
    ]
    held = [
        (one.file, n) for hand in hands for one in hand for n in range(one.first, 60, one.stride)
    ]
    assert sorted(held) == [(file, n) for file in range(len(sizes)) for n in range(60)]
    assert all(hands) or not sizes
    assert len(sizes) < ranks * workers or all(one.stride == 1 for hand in hands for one in hand)


def test_dealing_is_balanced_by_bytes_and_new_in_each_epoch():
    sizes = [1000] * 4 + [10 + n for n in range(100)]
    hands = [[worker_share(sizes, key, rank, 4, 0, 1) for rank in range(4)] for key in (0, 1)]
    loads = [sum(one.size for one in hand) for hand in hands[0]]
    assert max(loads) < 1.02 * min(loads)
    assert {frozenset(hand) for hand in hands[0]}.isdisjoint(map(frozenset, hands[1]))


@pytest.mark.parametrize("mode", ["counted", "uncounted"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_four_files_on_four_consumers_are_one_each(tmp_path, scanned, mode, shuffle):
    pipe = shards(tmp_path, [50] * 4, "jsonl", mode).map(id_of).filter(bool)
    pipe = pipe.shuffle().set_shuffle(shuffle).sharding_filter()
    scanned.clear()
    simulate(pipe, 2, 2)
    assert scanned == dict.fromkeys(range(4), 50)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("files", [1, 3, 19])
@pytest.mark.parametrize("shuffle", [False, True])
def test_no_worker_idles(tmp_path, mode, files, shuffle):
    pipe = (
        shards(tmp_path, [80] * files, "txt", mode).shuffle().set_shuffle(shuffle).sharding_filter()
    )
    shares = [consumer(pipe, rank, 2, worker, 4) for rank in range(2) for worker in range(4)]
    assert all(shares)
    assert sorted(map(int, flat(shares))) == list(range(80 * files))


@pytest.mark.parametrize(
    ("algo", "bound"), [("py1s", 1), ("py1b", 11), ("py1br", 14), ("py1e", 13)]
)
def test_uncounted_shuffles_stay_local_and_mix_to_the_end(tmp_path, algo, bound):
    size = {} if algo == "py1s" else {"block_size": 1000}
    order = list(
        shards(tmp_path, [100] * 105, "txt", "uncounted").shuffle(algo=algo, **size).map(int)
    )
    assert most_open(order[:8000], 100) <= bound
    assert most_open(order, 100) <= bound * 7 // 4  # a short rest joins the last block
    mixing = [len({sample // 100 for sample in order[at : at + 50]}) for at in range(0, 10_500, 50)]
    assert np.mean(mixing[-10:]) > 0.7 * np.mean(mixing[80:130])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", [{"buffer_size": 20}, *SHUFFLES[2:]])
def test_counted_files_are_scanned_once(tmp_path, scanned, options):
    pipe = shards(tmp_path, [200] * 10, "txt", "counted").shuffle(**options).batch(8)
    scanned.clear()
    assert len(flat(list(pipe))) == scanned.total() == 2000


@pytest.mark.parametrize("mode", MODES)
def test_a_late_resume_reads_at_most_one_block_again(tmp_path, scanned, mode):
    mapped = []
    source = shards(tmp_path, [1000] * 100, "txt", mode).map(lambda x: mapped.append(x) or x)
    first, second = (
        sp.DataLoader(source.shuffle(block_size=4000).sharding_filter(), 100) for _ in range(2)
    )
    before = flat(list(islice(first, 900)))
    second.load_state_dict(first.state_dict())
    mapped.clear()
    scanned.clear()
    assert flat(list(second)) == mapped
    assert sorted(map(int, before + mapped)) == list(range(100_000))
    assert scanned.total() <= 10_000 + 4000


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["counted", "uncounted"])
@too_large
def test_the_default_block_is_bounded_in_bytes(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    for number in range(8):
        (tmp_path / f"{number}.txt").write_bytes((b"x" * (1 << 18) + b"\n") * 180)
    options = {"counts": count(tmp_path, tmp_path / "counts.json")} if mode == "counted" else {}
    tracemalloc.start()
    try:
        assert sum(1 for _ in sp.read_lines(tmp_path, **options).shuffle()) == 8 * 180
        assert 64 << 20 < tracemalloc.get_traced_memory()[1] < 256 << 20
    finally:
        tracemalloc.stop()


def test_uncounted_files_refuse_what_needs_counts(tmp_path):
    source = shards(tmp_path, [5, 5], "txt", "uncounted")
    for chain in (
        lambda: source.sharding_filter(remainder="pad"),
        lambda: source.shuffle(algo="naive"),
        lambda: source.shuffle(lanes=2),
    ):
        with pytest.raises(ValueError, match="shardpipes count"):
            chain()


@pytest.mark.parametrize("mode", ["counted", "uncounted"])
def test_splitting_by_sample_warns_that_everyone_reads_everything(tmp_path, mode):
    pipe = shards(tmp_path, [5, 5], "txt", mode).shuffle().sharding_filter(by="sample")
    assert sorted(map(int, flat(simulate(pipe, 2, 2)))) == list(range(10))
    with pytest.warns(UserWarning, match=r"reads all the files.*read_lines\(...\)\.shuffle"):
        list(pipe)


@pytest.mark.parametrize("mode", ["indexed", "counted"])
@pytest.mark.parametrize("claimed", [0, 9, 11])
def test_a_wrong_count_is_an_error(tmp_path, mode, claimed):
    folder = write_shards(tmp_path / "data", [10, 10], "txt", ".gz" * (mode == "counted"))
    document = json.loads(count(folder, tmp_path / "counts.json").read_text())
    next(iter(document["files"].values()))["records"] = claimed
    (tmp_path / "counts.json").write_text(json.dumps(document))
    with pytest.raises(sp.DataError, match=f"shard-000.*counts= says {claimed}"):
        simulate(
            sp.read_lines(folder, counts=tmp_path / "counts.json").shuffle().sharding_filter(), 2, 2
        )


def test_a_count_file_follows_moved_data_and_refuses_other_data(tmp_path):
    count(write_shards(tmp_path / "a", [4, 6], "csv", ".gz"), tmp_path / "a/counts.json")
    folder = (tmp_path / "a").rename(tmp_path / "b")
    options = {"counts": folder / "counts.json"}
    assert len(sp.read_csv(folder / "*.gz", **options)) == 10
    assert len(sp.read_csv(folder / "shard-001.csv.gz", **options)) == 6
    with pytest.raises(sp.DataError, match="same options"):
        sp.read_csv(folder / "*.gz", header=False, **options)
    write_shards(folder, [4, 60, 1], "csv", ".gz")
    with pytest.raises(sp.DataError, match=r"shard-001\.csv\.gz has \d+ bytes"):
        sp.read_csv(folder / "*.gz", **options)
    with pytest.raises(sp.DataError, match="no count for"):
        sp.read_csv(folder / "shard-002.csv.gz", **options)


def test_count_files_of_format_1_still_load(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    saved = Path(__file__).parents[1] / "fixtures/counts_format_1.json"
    pipe = sp.read_csv(write_shards(tmp_path, [30, 5], "csv"), counts=saved)
    assert sorted(map(id_of, flat(simulate(pipe.sharding_filter(), 4)))) == list(range(35))


@pytest.mark.usefixtures("small_chunks")
@too_large
def test_large_plain_files_are_not_scanned_first_and_seek_by_their_counts(
    tmp_path, monkeypatch, scanned
):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 1000)
    monkeypatch.setattr(counts, "_MARK_EVERY", 500)
    assert next(iter(shards(tmp_path, [2000, 2000], "csv"))) == {"id": "0", "t": "x\r\ny"}
    assert scanned[1] == 0
    pipe = sp.read_csv(tmp_path / "data", counts=count(tmp_path / "data", tmp_path / "counts.json"))
    scanned.clear()
    assert consumer(pipe.map(id_of).sharding_filter(), 7, 8) == list(range(3500, 4000))
    assert scanned.total() < 600


def test_the_index_is_built_once_kept_in_the_cache_and_rebuilt_on_change(tmp_path, scanned):
    folder = write_shards(tmp_path, [50, 50], "txt")

    def body(rank):
        return len(sp.read_lines(folder)), scanned.total()

    assert sorted(run_ranks(3, body)) == [(100, 0), (100, 0), (100, 100)]
    assert len(list(folder.iterdir())) == 2
    stale = sp.read_lines(folder)
    assert len(stale) == 100
    (folder / "shard-001.txt").write_text("a\nb\n")
    assert list(sp.read_lines(folder))[49:] == ["49", "a", "b"]
    assert len(list(Path(os.environ["SHARDPIPES_CACHE"]).rglob("*.idx"))) == 2
    with pytest.raises(sp.DataError, match=r"shard-001\.txt: it has changed"):
        list(stale)


@pytest.mark.parametrize(
    ("mode", "most_maps"), [("indexed", 10), ("indexed", 10**4), ("counted", 0), ("uncounted", 0)]
)
def test_more_files_than_descriptors(tmp_path, monkeypatch, mode, most_maps):
    monkeypatch.setattr(maps, "_MOST_MAPS", most_maps)
    pipe = shards(tmp_path, [2] * 1200, "txt", mode).shuffle().sharding_filter()

    def body(rank):
        limit = len(os.listdir("/proc/self/fd")) + 200  # It inherits those of earlier tests.
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        return sorted(map(int, pipe))

    assert run_ranks(1, body) == [list(range(2400))]


def test_workers_share_the_index(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"x\n" * 2_000_000)
    pipe = sp.read_lines(tmp_path).shuffle().batch(25_000).map(lambda _: private_bytes())
    # A collection would copy the pages of all the objects that earlier tests left.
    # The workers must stay, or the pages that only they share would count as the last one's own.
    options = {"num_workers": 4, "persistent_workers": True}
    sizes = list(DataLoader(pipe, None, worker_init_fn=lambda _: gc.disable(), **options))
    index_bytes = 16 * 2_000_000
    assert all(sizes[worker - 4] - sizes[worker + 8] < index_bytes / 10 for worker in range(4))


@pytest.mark.parametrize("mode", MODES)
def test_real_ranks_get_a_new_order_in_each_epoch(tmp_path, mode):
    source = shards(tmp_path, [4] * 16, "jsonl", mode).map(id_of).sharding_filter()

    def body(rank):
        loader = DataLoader(
            source, batch_size=4, shuffle=True, num_workers=2, persistent_workers=mode == "counted"
        )
        with warnings.catch_warnings(action="ignore"):
            return [flat(list(loader)) for _ in range(3)]

    first, second = run_ranks(2, body)
    assert all(sorted(a + b) == list(range(64)) for a, b in zip(first, second, strict=True))
    assert len(set(map(frozenset, first))) == 3


def test_a_parquet_files_row_groups_stay_together(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_SLAB_BYTES", 600)
    source = shards(tmp_path, [100] * 4, "parquet").map(id_of)
    for pipe in (source, source.header(200).concat(source.header(200).map(lambda x: x + 200))):
        pipe = pipe.shuffle(seed=7, block_size=80).sharding_filter()
        shares = [consumer(pipe, rank, 4) for rank in range(4)]
        assert sorted(map(sorted, shares)) == [
            list(range(at, at + 100)) for at in range(0, 400, 100)
        ]
    assert next(iter(source.shuffle(seed=7).sharding_filter(rank=1, world_size=3).batch(6))) == [
        180,
        366,
        352,
        138,
        368,
        369,
    ]


def test_a_state_of_the_same_files_read_in_another_way_is_refused(tmp_path, monkeypatch):
    indexed = sp.DataLoader(shards(tmp_path, [9, 9], "txt").shuffle(), 2)
    next(iter(indexed))
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    forward = sp.read_lines(tmp_path / "data", counts=count(tmp_path / "data", tmp_path / "c.json"))
    with pytest.raises(sp.StateError, match=r"counted' here.*indexed' in the state"):
        sp.DataLoader(forward.shuffle(), 2).load_state_dict(indexed.state_dict())
