"""Mixes with names, sizes and schedules, and what `stats` says of them."""

from collections import Counter, UserDict
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from helpers import flat
from mixing_helpers import (
    advance,
    corpus,
    corpus_in_files,
    document,
    name_of,
    shares,
    states_of,
    team,
    total,
)

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. the files are not counted")
WEIGHTS = {"web": 0.5, "books": 0.3, "code": 0.2}
LATER = {"web": 0.1, "code": 0.9}


def corpora(size=400):
    return {name: corpus(name, size) for name in WEIGHTS}


def packed(weights=WEIGHTS, inputs=corpora, length=16):
    return lambda shard: shard(sp.mix(inputs(), weights, size=len, stop="never")).pack(length)


def counted(weights=WEIGHTS, stop="all"):
    return lambda shard: shard(sp.mix(corpora(60), weights, stop=stop))


def test_weights_count_tokens_within_a_percent_and_sources_share_rows():
    rows = advance(team(packed(length=500), lanes=1), 100)
    assert shares(flat(rows)) == pytest.approx(WEIGHTS, rel=0.01)
    assert all(len(set(map(name_of, row))) == 3 for row in rows)


def test_without_a_size_weights_count_documents():
    documents = list(islice(sp.mix(corpora(), WEIGHTS, stop="never"), 4096))
    assert shares([one[0] for one in documents]) == pytest.approx(WEIGHTS, rel=0.01)
    assert shares(flat(documents))["books"] > 0.7


@given(
    st.lists(
        st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any), min_size=2, max_size=4
    ),
    st.lists(st.integers(1, 9), min_size=4, max_size=4),
)
def test_no_input_is_ever_off_by_more_than_the_longest_items(sizes, weights):
    inputs = {str(n): sp.source([(n, size) for size in one]) for n, one in enumerate(sizes)}
    weights, given = weights[: len(sizes)], [0] * len(sizes)
    for n, size in islice(sp.mix(inputs, weights, size=lambda x: x[1], stop="never"), 200):
        given[n] += size
        for weight, own in zip(weights, given, strict=True):
            assert abs(own - sum(given) * weight / sum(weights)) <= 25 * len(sizes)


@pytest.mark.parametrize("stop", ["first", "all"])
def test_names_leave_a_counted_mix_as_it_is(stop):
    named = sp.mix(corpora(), WEIGHTS, stop=stop)
    listed = sp.mix(list(corpora().values()), list(WEIGHTS.values()), stop=stop)
    assert len(named) == len(listed)
    assert list(named) == list(listed)


@pytest.mark.parametrize("size", [None, len])
@pytest.mark.parametrize("weights", [WEIGHTS, [(0, {"books": 1}), (50, LATER), (99, WEIGHTS)]])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_stop_all_gives_every_document_once(size, weights, ranks, workers):
    def make(shard):
        return shard(sp.mix(corpora(50), weights, size=size, stop="all"))

    loaders = team(make, ranks, num_workers=workers, worker_type="thread")
    expected = [document(name, number) for name in WEIGHTS for number in range(50)]
    assert sorted(advance(loaders)) == sorted(expected)
    assert total(loaders, "items") == dict.fromkeys(WEIGHTS, 50)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_schedule_counts_the_tokens_of_all_lanes_through_packing(ranks, tmp_path):
    def inputs():
        return {
            "web": corpus_in_files(tmp_path, "web"),
            "books": corpus_in_files(tmp_path, "books", "parquet", ""),
            "code": corpus("code"),
        }

    make = packed([(0, WEIGHTS), (24_000, LATER)], inputs, 100)
    tokens = flat(advance(team(make, ranks, lanes=4), 240 // ranks))
    assert shares(tokens[:24_000]) == pytest.approx(WEIGHTS, abs=0.01)
    assert shares(tokens[25_800:]) == pytest.approx(LATER, abs=0.01)
    assert sorted(tokens) == sorted(flat(advance(team(make, lanes=4), 240)))


def test_a_schedule_keeps_a_mix_counted_and_changes_at_its_very_sample():
    pipe = sp.mix(corpora(), [(0, {"web": 1}), (30, {"code": 1}), (70, {"books": 1})])
    assert len(pipe) == 470
    assert [name_of(one[0]) for one in pipe] == ["web"] * 30 + ["code"] * 40 + ["books"] * 400


def test_shuffling_a_counted_schedule_away_is_refused():
    with pytest.raises(ValueError, match="schedule"):
        list(sp.mix(corpora(), [(0, WEIGHTS), (30, LATER)]).shuffle())


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [None, len])
@pytest.mark.parametrize("after", [lambda p: p, lambda p: p.pack(9), lambda p: p.filter(any)])
def test_a_schedule_resumes_from_every_item(size, after):
    weights = [(0, {"web": 1, "code": 1}), (9, {"books": 1}), (20, WEIGHTS)]
    sp.testing.assert_resumable(lambda: after(sp.mix(corpora(6), weights, size=size, stop="all")))


def test_an_input_is_not_opened_before_it_has_a_weight():
    def never():
        raise AssertionError

    inputs = {"now": sp.source(["a"]), "later": sp.source(never)}
    pipe = sp.mix(inputs, [(0, {"now": 1}), (99, {"later": 1})], size=len, stop="never")
    assert list(islice(pipe, 5)) == ["a"] * 5


def test_an_endless_input_of_empty_items_is_an_error_and_no_hang(monkeypatch):
    monkeypatch.setattr("shardpipes.stages.mixing.scheduler._MOST_EMPTY_IN_A_ROW", 99)
    inputs = {"empty": sp.source([[]]), "full": sp.source([[1]])}
    with pytest.raises(sp.DataError, match=r"'empty'.*size of 0"):
        list(islice(sp.mix(inputs, [1, 1], size=len, stop="never").pack(4), 5))


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_what_was_delivered_and_not_what_was_prefetched(workers):
    def make(shard):
        return shard(sp.mix(corpora(20), WEIGHTS, size=len, stop="never"))

    [loader] = team(make, num_workers=workers, lanes=2)
    assert loader.stats()["sources"]["web"] == {"items": 0, "size": 0, "laps": 0}
    documents = advance([loader], 100)
    items = Counter(name_of(one[0]) for one in documents)
    assert total([loader], "items") == items
    assert total([loader], "size") == Counter(map(name_of, flat(documents)))
    for name, laps in total([loader], "laps").items():
        assert (items[name] - 1) // 20 <= laps <= items[name] // 20 + 1


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (counted(), {}),
        (counted([(0, LATER), (30, WEIGHTS)], "never"), {}),
        (lambda shard: counted()(shard).filter(bool), {"lanes": 6}),
        (lambda shard: shard(sp.mix(corpora(), WEIGHTS, size=len)), {"lanes": 6}),
    ],
)
def test_stats_go_on_across_resumes_on_other_ranks(make, options):
    seen, states = [], None
    for ranks in (2, 2, 3, 1):
        loaders = team(make, ranks, states, **options)
        seen, states = seen + advance(loaders, 5), states_of(loaders)
        assert total(loaders, "items") == {"books": 0} | Counter(name_of(one[0]) for one in seen)


def test_stats_are_each_ranks_own_and_add_up_over_epochs():
    for loader in team(counted(), 3):
        seen = advance([loader]) + advance([loader], 4)
        assert total([loader], "items") == Counter(name_of(one[0]) for one in seen)


def test_stats_through_pack_count_a_document_when_its_first_token_is_delivered():
    [unbroken], loaders = team(packed(), lanes=3), team(packed(), lanes=3)
    tokens = flat(advance([unbroken], 60))
    for _ in range(6):
        advance(loaders, 10)
        loaders = team(packed(), 1, states_of(loaders), lanes=3)
    assert loaders[0].stats()["sources"] == unbroken.stats()["sources"]
    assert 0 <= sum(total(loaders, "size").values()) - len(tokens) < 3 * 60


def test_a_pipe_without_names_has_no_sources():
    loader = sp.DataLoader(sp.mix([sp.source([1]), sp.source([2])], [1, 1]))
    assert len(list(loader)) == 2
    assert loader.stats()["sources"] == {}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"web": 1, "books": 1}, r"no weight for \['code'\]"),
        (WEIGHTS | {"wiki": 1}, r"has the keys \['wiki'\]"),
        ([1, 2], "3 pipes and 2 weights"),
        ([(5, WEIGHTS)], "begin at 0"),
        ([(0, WEIGHTS), (9, LATER), (9, LATER)], "ascend"),
        ([(0, WEIGHTS), (0.5, LATER)], "start of a schedule"),
        ([(0, WEIGHTS), LATER], "list of pairs"),
        (WEIGHTS | {"web": -1}, "weights"),
        ([(0, WEIGHTS), (9, {"web": 0})], "weights"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.mix(corpora(), weights)


@pytest.mark.parametrize(
    ("item", "size", "message"),
    [
        ({"input_ids": [1]}, len, "keys of each dict"),
        (UserDict(input_ids=[1]), len, "keys of each dict"),  # as a tokenizer's result is
        (1, lambda _: -1, "at least 0"),
        (1, lambda _: float("nan"), "at least 0"),
        (1, lambda _: "3", "at least 0"),
    ],
)
def test_bad_sizes_are_named(item, size, message):
    with pytest.raises((TypeError, sp.DataError), match=message):
        list(sp.mix({"a": sp.source([item])}, [1], size=size))


def test_audit_and_explain_know_it():
    pipe = sp.mix(corpora(40), WEIGHTS, size=len, stop="all").sharding_filter()
    assert "mix" in str(pipe.explain())
    assert sp.audit(pipe, world_size=2, num_workers=2).ok


@pytest.mark.parametrize(
    "reading_ahead", [lambda pipe: pipe.map(int, num_threads=2), lambda pipe: pipe.prefetch(2)]
)
def test_the_laps_of_an_input_that_reads_ahead_are_counted(reading_ahead):
    def stats(chained):
        inputs = {"a": chained(sp.source(range(5)).filter(bool)), "b": sp.source(range(9))}
        loader = sp.DataLoader(sp.mix(inputs, {"a": 1, "b": 1}, stop="never", seed=0), None)
        assert len(list(islice(loader, 40))) == 40
        return loader.stats()["sources"]

    assert stats(reading_ahead) == (expected := stats(lambda pipe: pipe))
    assert expected["a"]["laps"] >= 3
