import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from example_pipes import draw
from file_helpers import id_of, shards
from helpers import consumer, flat, most_open, simulate
from shardpipes.order import weighted

WEIGHTS = [n % 4 for n in range(100)]


def numbers(size=100):
    return sp.source(range(size))


def digits(**options):
    labels = np.array([label for _, label in sp.datasets.Digits("test")])
    return sp.datasets.Digits("test", **options), labels


def test_the_order_for_a_seed_is_a_format(tmp_path, monkeypatch):
    pipe = numbers(8).sample([1, 0, 2, 0.5, 4, 1, 1, 3], 10).shuffle(seed=5).sharding_filter()
    assert [consumer(pipe, epoch=epoch) for epoch in (0, 1)] == [
        [5, 5, 4, 2, 4, 5, 4, 2, 4, 4],
        [2, 7, 4, 5, 4, 7, 0, 0, 7, 3],
    ]
    assert sp.DataLoader(pipe).state_dict()["pipe"] == (
        "source.sample(weights=8 #5fba0cbabf656173,num_samples=10).shuffle.sharding_filter"
    )
    assert [value % 1000 for _, value in consumer(pipe.random_map(draw))[:4]] == [
        510,
        409,
        556,
        650,
    ]
    rows = shards(tmp_path, [50, 50], "parquet").sample(WEIGHTS, 8).sharding_filter().map(id_of)
    assert simulate(rows, 2) == [[42, 11, 26, 5], [94, 91, 91, 54]]
    whole = weighted.sorted_draws(weighted.Weights(WEIGHTS), 1, 50)
    monkeypatch.setattr(weighted, "_DRAWS_AT_ONCE", 7)
    assert weighted.sorted_draws(weighted.Weights(WEIGHTS), 1, 50).tolist() == whole.tolist()


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_draws_are_independent_and_follow_the_weights(kind):
    drawn = np.array(list(numbers(5).sample(kind([0, 1, 0, 3, 0]), 40_000)))
    assert np.bincount(drawn, minlength=5) / 40_000 == pytest.approx(
        [0, 0.25, 0, 0.75, 0], abs=0.01
    )
    assert (set(drawn), np.mean(drawn[1:] == drawn[:-1])) == (
        {1, 3},
        pytest.approx(0.625, abs=0.01),
    )
    assert len(set(numbers(10_000).sample(kind([1] * 10_000), 10_000))) == pytest.approx(6321, 0.02)


def test_weights_may_be_a_models_losses():
    losses = torch.tensor(WEIGHTS, dtype=torch.bfloat16, requires_grad=True)
    assert list(numbers().sample(losses, 20)) == list(numbers().sample(WEIGHTS, 20))


@given(st.integers(1, 90), st.integers(1, 4), st.integers(1, 3))
def test_every_layout_delivers_the_same_draws_and_reads_no_others(count, ranks, workers):
    read = []
    pipe = numbers().map(lambda n: read.append(n) or n).random_map(draw).sample(WEIGHTS, count)
    shared = flat(simulate(pipe.sharding_filter().batch(3), ranks, workers))
    assert sorted(read) == sorted(n for n, _ in shared)
    assert Counter(shared) == Counter(pipe)
    assert len({value for _, value in shared}) == len(pipe) == count
    assert all(WEIGHTS[n] for n in read)


def test_each_epoch_and_lap_draws_anew():
    pipe = numbers().sample(WEIGHTS, 50)
    laps = list(pipe.cycle(2))
    assert len({tuple(sorted(one)) for one in (pipe, pipe, laps[50:])}) == 3


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("jsonl", "indexed"), ("tar", "indexed"), ("csv", "counted"), ("parquet", "counted")],
)
def test_every_reader_gives_repeats(tmp_path, kind, mode):
    pipe = shards(tmp_path, [30, 0, 45, 25], kind, mode)
    weights = [0] * 25 + WEIGHTS[25:]
    wanted = Counter(numbers().sample(weights, 300))
    for algo in ("auto", "naive", "runs", "py1s"):
        drawn = pipe.sample(weights, 300).shuffle(algo=algo).sharding_filter()
        assert Counter(flat(simulate(drawn.map(id_of), 2, 2))) == wanted
    report = sp.audit(
        pipe.sample(weights, 300).sharding_filter().batch(7), world_size=2, num_workers=2
    )
    assert (report.ok, report.samples, report.epochs_differ) == (True, 300, True)


def test_files_that_only_read_forward_are_read_by_one_consumer_and_only_if_drawn(tmp_path):
    pipe = shards(tmp_path, [50] * 16, "jsonl", "counted").map(id_of)
    drawn = pipe.sample([1] * 400 + [0] * 400, 2000)
    report = sp.audit(drawn.sharding_filter(), world_size=4, num_workers=0)
    assert sum(report.parts_opened.values()) <= 8 + 3
    assert "Own share only: yes" in drawn.sharding_filter().explain()
    laned = drawn.shuffle(lanes=4, block_size=100).sharding_filter()
    assert "Same global batches on any layout: yes" in laned.batch(4).explain()
    assert most_open(consumer(laned, 0, 4), 50) <= 2


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_it_resumes_on_another_layout(tmp_path, monkeypatch, kind):
    source = shards(tmp_path, [40, 60], kind).map(id_of)

    def loader(rank, ranks, workers=0, weights=WEIGHTS):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        pipe = source.sample(weights, 150).sharding_filter().random_map(draw)
        return sp.DataLoader(pipe, 4, num_workers=workers, collate_fn=list)

    whole, got = Counter(flat(list(loader(0, 1)))), []
    for rank in range(2):
        got += islice(stopped := loader(rank, 2), 5)
        state = json.loads(json.dumps(stopped.state_dict()))
    for rank in range(3):
        (resumed := loader(rank, 3, 2 * (rank == 0 and kind == "jsonl"))).load_state_dict(state)
        got += resumed
    assert Counter(flat(got)) == whole
    with pytest.raises(sp.StateError, match="weights=100 #"):
        loader(0, 2, weights=WEIGHTS[::-1]).load_state_dict(state)


def test_weights_are_in_source_order_and_no_switch_sorts_the_draws():
    only_low = [1] * 10 + [0] * 90
    plain = list(numbers().sample(only_low, 60))
    assert (max(plain), plain == sorted(plain)) == (9, False)
    assert list(numbers().shuffle().sample(only_low, 60)) == plain
    for flag in (True, False):
        assert list(sp.DataLoader(numbers().sample(only_low, 60), None, shuffle=flag)) == plain
    buffered = list(numbers().sample(only_low, 60).shuffle(buffer_size=2))
    assert (sorted(buffered), max(buffered[:10]) > 5) == (sorted(plain), True)


def test_it_balances_a_prebuilt_data_set_and_a_concat_of_them():
    pipe, labels = digits(shuffle=True, seed=3)
    weights = np.where(labels == 3, 1.0, 0) / sum(labels == 3) + (labels == 8) / sum(labels == 8)
    for data, given_weights in ((pipe, weights), (pipe.concat(pipe), np.tile(weights, 2))):
        drawn = data.sample(given_weights, 3000).map(lambda item: item[1])
        for share in simulate(drawn, 3):
            assert Counter(share) == pytest.approx({3: 500, 8: 500}, abs=60)
    text = drawn.batch(4).explain()
    assert "num_samples=3000).shuffle(seed=3).sharding_filter().map()" in text
    assert "Exactly once: no, sample draws with replacement" in text
    assert text.count(": yes") == 7


def test_subsets_before_and_after():
    pipe, labels = digits()
    train, _ = pipe.random_split([0.8, 0.2], seed=1)
    kept = np.array(list(sp.source(labels).random_split([0.8, 0.2], seed=1)[0]))
    assert {label for _, label in train.sample(kept == 4, 50)} == {4}
    one, other = numbers().sample(WEIGHTS, 500).random_split([1, 1], seed=0)
    assert ({*one, *one} & {*other, *other}, len(consumer(one) + consumer(other))) == (set(), 500)


def test_a_cache_holds_each_sample_once():
    read = []
    pipe = numbers(4).map(lambda n: read.append(n) or n).in_memory_cache().sample([1] * 4, 50)
    assert list(pipe) == list(numbers(4).sample([1] * 4, 50))
    read.clear()
    assert (len(list(pipe)), read) == (50, [])


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (numbers().sharding_filter().map(str), r"sample\(.*\)\.sharding_filter\(\)\.map"),
        (numbers().filter(bool), "filter makes the count.*weight of 0"),
        (sp.source(lambda: range(100)), "is a stream"),
        (numbers().shuffle().enumerate(), "before enumerate"),
        (numbers(50).cycle(2), "before cycle"),
        (numbers().sample(WEIGHTS, 100), "only once"),
        (numbers(50).random_map(draw).concat(numbers(50)), "before random_map"),
    ],
)
def test_it_refuses_a_pipe_with_no_fixed_order(pipe, message):
    with pytest.raises(sp.PipeOrderError, match=message):
        pipe.sample(WEIGHTS, 5)


@pytest.mark.parametrize("key", ["record", "place"])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_subset_takes_the_weights_of_the_whole_source(tmp_path, kind, key):
    rows = shards(tmp_path, [30, 70], kind).map(id_of)
    train, _ = rows.random_split([0.8, 0.2], seed=0, key=key)
    for subset in (train, train.random_split([1, 1], seed=0, key=key)[1]):
        whole, own = (
            subset.shuffle().sample(weights, 60).sharding_filter()
            for weights in (WEIGHTS, [WEIGHTS[n] for n in subset])
        )
        assert simulate(whole, 2) == simulate(own, 2)
        assert set(whole) <= {n for n in subset if WEIGHTS[n]}
        assert sp.DataLoader(whole).state_dict() == sp.DataLoader(own).state_dict()


def test_weights_that_do_not_fit_a_subset():
    train, valid = numbers().random_split([0.8, 0.2], seed=0)
    with pytest.raises(ValueError, match=r"99 weights.* 100 samples before .* 80 after"):
        train.sample(WEIGHTS[:99], 5)
    with pytest.raises(ValueError, match=r"no sample of .* has a weight above 0"):
        train.sample(np.isin(range(100), list(valid)), 5)
    joined, _ = numbers(50).concat(numbers(50)).random_split([0.8, 0.2], seed=0)
    with pytest.raises(ValueError, match="has 80 samples; give one weight for each of those"):
        len(joined.sample(WEIGHTS, 5))


def test_bad_arguments_and_partners():
    for weights in ([], [0, 0], [1, -1], [1, np.nan], [np.inf], [[1]], {0: 1}, 3, "ab"):
        with pytest.raises(ValueError, match="weights must be"):
            numbers(2).sample(weights, 5)
    with pytest.raises(ValueError, match=r"weights\[99\] is nan"):
        numbers().sample([*WEIGHTS[:99], np.nan], 5)
    with pytest.raises(ValueError, match="num_samples"):
        numbers().sample(WEIGHTS, 0)
    with pytest.raises(ValueError, match=r"100 weights, but source\(\) has 99 samples"):
        len(numbers(99).sample(WEIGHTS, 5))
    drawn = numbers().sample(WEIGHTS, 100)
    assert all(one == other for one, other in drawn.zip(drawn))
    for partner in (numbers(), numbers().shuffle(), numbers().sample(WEIGHTS[::-1], 100)):
        with pytest.raises(sp.PipeOrderError, match="would not belong together"):
            list(drawn.zip(partner))
