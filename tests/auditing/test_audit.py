import os
import random
import threading
from itertools import islice
from operator import itemgetter

import matplotlib
import pytest
import torch
from torch.utils.data import get_worker_info

import shardpipes as sp
from example_pipes import JOINS, STAGES, corpus, numbers, prebuilt
from file_helpers import shards
from helpers import flat, run_ranks
from shardpipes.cli import main
from shardpipes.sources import memory
from shardpipes.stages.cache import Cache
from shardpipes.stages.elementwise import Filter

matplotlib.use("agg")


def audit(pipe, **options):
    return sp.audit(pipe, world_size=2, num_workers=2, **options)


def splits_again(items):
    info = get_worker_info()
    return (item for place, item in enumerate(items) if place % info.num_workers == info.id)


def broken():
    return prebuilt(80).apply(splits_again).batch(4)


def sound():
    return prebuilt(81).batch(4)


def test_a_sound_pipe():
    report = audit(prebuilt(2001).map(lambda x: x + random.random()).batch(10).collate())
    assert (report.ok, report.samples, report.steps_per_rank, report.epochs_differ) == (
        True,
        2001,
        [101, 101],
        True,
    )
    assert report.mixing == pytest.approx(1, abs=0.1)
    assert set(report.read_amplification.values()) == {1}
    assert [name.split()[1] for name in report.stage_seconds] == [
        "source",
        "shuffle",
        "sharding_filter",
        "map",
        "batch",
        "collate",
    ]
    assert "lost" in str(report)
    assert "<th>duplicated</th><td>0</td>" in report._repr_html_()
    plain = audit(numbers(2000).sharding_filter())
    assert (plain.epochs_differ, plain.mixing) == (False, pytest.approx(0, abs=0.01))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", [name for name in STAGES if name not in ("endless", "groupby")])
def test_no_stage_of_ours_is_accused(stage, stream):
    report = audit(STAGES[stage](prebuilt(48, stream)))
    assert (report.lost, report.duplicated) == (0, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("join", ["concat", "zip", "mux", "all"])
def test_no_join_of_ours_is_accused(join, stream):
    assert audit(JOINS[join](corpus(0, 24, stream), corpus(1, 24, stream))).ok


def test_a_stage_that_splits_again_loses_samples():
    report = audit(broken())
    assert (report.lost, report.duplicated, report.ok) == (40, 0, False)


def test_a_shuffle_that_differs_between_consumers_loses_and_repeats():
    def own_order(items):
        return sorted(items, key=lambda item: random.Random(f"{item}{os.environ['RANK']}").random())

    for pipe in (numbers(100).apply(own_order), sp.source(lambda: own_order(range(100)))):
        report = audit(pipe.sharding_filter())
        assert report.lost == report.duplicated > 10


def test_a_stage_that_repeats_or_drops_a_batch():
    def repeats_on_rank_one(batches):
        for batch in batches:
            yield from [batch] * (1 + int(os.environ["RANK"]))

    assert audit(prebuilt(80).batch(4).apply(repeats_on_rank_one)).duplicated == 40
    report = audit(
        prebuilt(80).batch(4).collate().apply(lambda batches: list(batches)[get_worker_info().id :])
    )
    assert report.lost == 8


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (3, {"lanes": 2}), (5, {})])
def test_the_steps_are_those_that_the_loader_makes_on_real_ranks(ranks, options):
    uneven = prebuilt(90).filter(lambda x: x % 2 or x < 9)
    pipes = [
        *(
            prebuilt(31),
            prebuilt(2).batch(4),
            prebuilt(31).bucketbatch(2),
            numbers(31).sharding_filter(),
        ),
        *(uneven, uneven.batch(2), uneven.batch(7).collate(), uneven.batch(3, drop_last=True)),
        *(uneven.filter(lambda x: x < 3).batch(4), uneven.max_token_bucketize(4, len_fn=bool)),
    ]

    def body(rank):
        loaders = [sp.DataLoader(pipe, None, **options) for pipe in pipes]
        return [(list(map(flat, loader)), loader.stats()["repeated"]) for loader in loaders]

    for pipe, results in zip(pipes, zip(*run_ranks(ranks, body), strict=True), strict=True):
        by_rank, repeated = zip(*results, strict=True)
        report = sp.audit(pipe, world_size=ranks, num_workers=0, epochs=1, **options)
        assert (report.steps_per_rank, report.repeated) == (list(map(len, by_rank)), sum(repeated))
        assert report.lost == report.samples - len(set(flat(list(by_rank))))
    assert "under sp.DataLoader, which levels" in repr(audit(uneven.batch(2)))


def test_what_was_asked_for_is_reported_as_it_is():
    assert audit(numbers(10)).duplicated == 10
    assert audit(numbers(11).sharding_filter(remainder="pad")).duplicated == 1
    assert audit(numbers(11).sharding_filter().batch(4, drop_last=True)).lost == 3
    assert audit(numbers(11).sharding_filter(rank=0, world_size=5)).steps_per_rank == [6, 5]
    assert audit(numbers(11).shuffle().sharding_filter(distribution="random_seed_offset")).ok
    assert audit(numbers(40).sharding_filter().filter(lambda x: x < 3)).would_hang
    with pytest.raises(ValueError, match="never ends"):
        audit(prebuilt(4).cycle())


@pytest.mark.parametrize(
    ("kind", "mode"), [("txt", "counted"), ("txt", "uncounted"), ("parquet", "counted")]
)
def test_parts_and_read_amplification(tmp_path, kind, mode):
    source = shards(tmp_path, [25] * 8, kind, mode)
    local, wasteful = (
        audit(source.shuffle().sharding_filter()),
        audit(source.sharding_filter(by="sample")),
    )
    assert (local.ok, wasteful.ok) == (True, True)
    assert (set(local.parts_opened.values()), set(local.read_amplification.values())) == ({2}, {1})
    assert (set(wasteful.parts_opened.values()), set(wasteful.read_amplification.values())) == (
        {8},
        {4},
    )


def test_plot(tmp_path):
    figure = audit(prebuilt(100).batch(10).collate(), label=lambda x: f"$\\{x // 50}$").plot()
    figure.savefig(tmp_path / "audit.png")
    assert sum(len(points.get_offsets()) for points in figure.axes[0].collections) == 100
    assert len(figure.axes[1].collections) == 2


def test_the_command_fails_on_a_broken_pipe(capsys):
    layout = ["--world-size", "8", "--num-workers", "4"]
    assert main(["audit", "test_audit:sound", *layout]) == 0
    assert main(["audit", "test_audit:broken", *layout]) == 1
    assert "FAILED" in capsys.readouterr().out
    assert main(["audit", "test_audit:missing"]) == 2


def arrays():
    return sp.from_arrays(torch.arange(80), list("ab" * 40)).shuffle().sharding_filter()


@pytest.mark.parametrize("kind", ["arrays", "parquet"])
def test_gathers_run_and_give_labels(tmp_path, kind):
    pipe = arrays() if kind == "arrays" else shards(tmp_path, [40, 40], kind).sharding_filter()
    report = audit(pipe.batch(4).collate(), label=len)
    assert (report.ok, report.samples) == (True, 80)
    assert len(report.plot().axes) == 2


def test_a_faulty_gather_is_seen(monkeypatch):
    gathered = memory.gathered
    monkeypatch.setattr(memory, "gathered", lambda data, at, *rest: gathered(data, at // 2, *rest))
    assert audit(arrays().batch(4)).ok
    assert audit(arrays().batch(4).collate()).lost == 80


def test_a_faulty_fused_filter_is_seen(monkeypatch):
    pipe = prebuilt(80).map(lambda x: x + 1).filter(lambda x: x % 5)
    assert (audit(pipe).lost, audit(pipe).samples) == (0, 64)
    fused = Filter._mapped_and_kept
    monkeypatch.setattr(Filter, "_mapped_and_kept", lambda *given: islice(fused(*given), 1, None))
    assert audit(pipe).lost == 4


def test_a_faulty_cache_is_seen_and_the_pipes_own_is_left_alone(monkeypatch):
    made = []
    pairs = numbers(4).cycle(2).zip(numbers(8)).map(lambda pair: made.append(pair) or list(pair))
    pipe = pairs.in_memory_cache().sharding_filter()
    assert audit(pipe).ok
    made.clear()
    assert list(pipe) == list(map(list, made))
    monkeypatch.setattr(Cache, "_key_of", lambda self, run: itemgetter(0))
    report = audit(pipe)
    assert (report.lost, report.duplicated) == (4, 4)


@pytest.mark.parametrize("stream", [False, True])
def test_equal_results_of_a_cache_are_not_taken_for_repeats(stream):
    assert audit(prebuilt(40, stream).map(lambda x: x % 2).in_memory_cache(), epochs=3).ok


def test_threads_really_run():
    names = set()
    pipe = prebuilt(40).map(lambda x: names.add(threading.current_thread().name)).prefetch(3)
    assert audit(pipe).ok
    assert names == {"shardpipes"}


def test_a_source_that_is_zipped_with_itself_mixes_as_it_does_alone():
    source = numbers(2000)
    report = audit(source.zip(source.map(str)).shuffle().sharding_filter())
    assert report.mixing == pytest.approx(1, abs=0.1)
