"""`sp.profile`. A sleep stands for work, and is never shorter than asked."""

import os
import threading
import time
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from helpers import flat


def slow_decode(number):
    time.sleep(0.004)
    return number + int(os.environ.get("OFFSET", 0))


def pipe():
    return sp.source(range(200)).shuffle().sharding_filter().map(abs).map(slow_decode)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}, {"lanes": 3}],
)
def test_it_names_the_slow_function_and_leaves_the_loader_alone(options):
    loader, unbroken = (sp.DataLoader(pipe().filter(bool).map(abs), 4, **options) for _ in range(2))
    batches = iter(loader)
    seen = list(islice(batches, 3))
    report = sp.profile(sp.fullsync(loader), steps=5)
    slowest = max(report.stage_seconds, key=report.stage_seconds.get)
    assert slowest.endswith(". map(slow_decode)")
    assert report.stage_seconds[slowest] >= 0.016
    assert (report.hand_over_seconds > 0) == (options == {"num_workers": 2})
    assert "map(slow_decode) takes" in repr(report)
    assert flat(seen + list(islice(batches, 3))) == flat(list(islice(unbroken, 6)))


def test_it_knows_the_waiting_share_only_from_a_loop():
    loader = sp.DataLoader(range(9), 3)
    assert sp.profile(loader).waiting_share is None
    for _ in loader:
        time.sleep(0.3)
    assert sp.profile(loader).advice == [
        "The loader keeps up, so a faster one would not shorten a step."
    ]


def test_it_sees_a_costly_hand_over_in_a_worker_that_was_set_up():
    words = [str(number) for number in range(50_000)]
    loader = sp.DataLoader(
        sp.source(range(9)).map(lambda _: os.environ["BEGAN"] and words),
        None,
        num_workers=1,
        collate_fn=lambda batch: batch,
        worker_init_fn=lambda _: os.environ.update(BEGAN="yes"),
    )
    assert "hand-over" in sp.profile(loader).advice[0]


def test_what_it_cannot_profile_is_refused():
    with pytest.raises(TypeError, match=r"takes an sp\.DataLoader"):
        sp.profile(pipe())
    with pytest.raises(ValueError, match="nothing to profile"):
        sp.profile(sp.DataLoader([], 2))


def advised(fn, count=60, **options):
    pipe = sp.source(range(count)).map(fn)
    return " ".join(sp.profile(sp.DataLoader(pipe, **options), steps=count).advice)


def compute(number):
    return sum(range(100_000))


def test_threads_and_workers_beyond_the_cores_are_advised_only_for_waiting(monkeypatch):
    monkeypatch.setattr("shardpipes.auditing.advice.cores_of_rank", lambda: 1)
    waiting, computing = advised(slow_decode, 20), advised(compute, 20)
    assert "num_threads=16" in waiting
    assert "num_workers=4" in waiting
    assert "threads" not in computing
    assert "workers" not in computing


def test_workers_are_advised_for_free_cores_unless_batches_cannot_be_sent(monkeypatch):
    monkeypatch.setattr("shardpipes.auditing.advice.cores_of_rank", lambda: 6)
    assert "this rank may use 6 cores" in advised(compute, 9)
    unpicklable = advised(compute, 9, collate_fn=lambda _: threading.Lock())
    assert "workers" not in unpicklable


@pytest.mark.parametrize("factor", [2, None])
def test_a_shallow_prefetch_is_blamed_for_uneven_batches(factor):
    def uneven(number):
        return time.sleep(0.2 if number == 6 else 0) or number

    advice = advised(uneven, 20, num_workers=2, prefetch_factor=factor)
    assert ("loader.prefetch_factor = None" in advice) == bool(factor)


def test_a_table_is_profiled_without_making_its_rows(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": range(64)}), tmp_path / "a.parquet")
    monkeypatch.delattr("shardpipes.auditing.meters.digest")
    loader = sp.DataLoader(sp.read_parquet(tmp_path / "a.parquet").batch(8).columns(), None)
    assert sp.profile(loader).stage_seconds["1. read_parquet"] > 0
