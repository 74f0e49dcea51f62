"""`pack` in loaders: states, lanes, workers, and a mix before it."""

import json
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from example_pipes import draw
from file_helpers import write_shards
from helpers import flat
from shardpipes.stages.packing import best_fit
from shardpipes.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. the files are not counted")

KINDS = {
    "fields": {"positions": True},
    "overlap 1": {"overlap": 1},
    "overlap 4": {"overlap": 4},
    "best fit": {"split": False},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(best_fit, "_ROWS_PER_POOL", 3)


def document(number):
    return {"input_ids": [number * 10 + place for place in range(number % 7)]}


def packed(documents, kind):
    return documents.pack(6, pad=-1, **KINDS[kind]).map(lambda row: row["input_ids"].tolist())


def loaders(make, ranks, states=None, changes=False, **options):
    made = [sp.DataLoader(make(r, ranks), 2, collate_fn=list, **options) for r in range(ranks)]
    for loader in made if states else ():
        loader.load_state_dict(json.loads(json.dumps(states)), allow_changes=changes)
    return made


def run(team, steps=None):
    """All ranks' batches, and the states after them."""
    batches = [batch for loader in team for batch in islice(loader, steps)]
    return batches, [loader.state_dict() for loader in team]


@pytest.mark.exhaustive
@every_kind
@settings(max_examples=12)
@given(st.lists(st.integers(0, 13), min_size=1, max_size=12))
def test_a_resume_is_exact_at_every_row(small_pools, kind, sizes):
    def make():
        longest = 6 if kind == "best fit" else None
        documents = sp.source([range(20 * n, 20 * n + size) for n, size in enumerate(sizes)])
        packs = documents.map(lambda tokens: tokens[:longest]).pack(6, **KINDS[kind])
        return packs.random_map(draw)

    assert_resumable(make)


@every_kind
def test_no_two_rows_share_a_random_draw(small_pools, kind):
    draws = [one for _, one in packed(sp.source(range(60)).map(document), kind).random_map(draw)]
    assert len(set(draws)) == len(draws) > 20


@every_kind
def test_lanes_resume_on_other_ranks_at_every_step(small_pools, kind, tmp_path):
    files = write_shards(tmp_path, [20, 9, 16], "jsonl", ".gz")

    def make(rank, ranks):
        rows = sp.read_jsonl(files).shuffle().sharding_filter(rank=rank, world_size=ranks)
        return packed(rows.map(lambda row: document(row["id"])), kind)

    whole, _ = run(loaders(make, 1, lanes=3))
    assert set(flat(whole)) - {-1} == {*chain(*(document(n)["input_ids"] for n in range(45)))}
    for steps in range(1, len(whole) // 3):
        before, states = run(loaders(make, 2, lanes=3), steps)
        after, _ = run(loaders(make, 1 + steps % 4, states, lanes=3))
        assert sorted(before + after) == sorted(whole)


def numbered(kind, size=60):
    def make(rank, ranks):
        numbers = sp.source(range(size)).shuffle().sharding_filter(rank=rank, world_size=ranks)
        return packed(numbers.map(document), kind)

    return make


@pytest.mark.parametrize("worker_type", ["process", "thread"])
@pytest.mark.parametrize("kind", ["overlap 4", "best fit"])
def test_workers_give_the_same_batches_and_states(kind, worker_type):
    make, options = numbered(kind), {"lanes": 3, "num_workers": 2, "worker_type": worker_type}
    before, states = run(loaders(make, 1, **options), 5)
    assert (before, states) == run(loaders(make, 1, lanes=3), 5)
    assert before + run(loaders(make, 1, states, **options))[0] == run(loaders(make, 1, lanes=3))[0]


@pytest.mark.parametrize("other", ["overlap 1", "overlap 4", "best fit"])
def test_a_state_of_other_rows_is_refused(other):
    _, states = run(loaders(numbered("fields"), 1), 2)
    with pytest.raises(sp.StateError, match=r"overlap=|split=False"):
        loaders(numbered(other), 1, states)


@every_kind
def test_stored_states_and_their_rows_stay_as_they_are(kind):
    """Best fit is stored in its second pool, so the size of pools is held too."""
    stored = json.loads((Path(__file__).parents[1] / "fixtures/state_packs.json").read_text())[kind]
    make = numbered(kind, 1000)
    before, states = run(loaders(make, 1, lanes=2), stored["step"])
    for saved in (stored["states"], states):
        assert run(loaders(make, 1, saved, lanes=2), 6)[0] == stored["next"]
    assert before[:2] == stored["first"]


def mixed(kind, weights):
    """The first input's tokens are below 10**5, and the second's documents are much shorter."""
    inputs = {
        "long": sp.source(range(4, 7000, 7)).map(document),
        "short": sp.source(range(70_001, 90_000, 7)).map(document),
    }

    def make(rank, ranks):
        used = {name: inputs[name] for name in weights}
        mix = sp.mix(used, weights, size=lambda row: len(row["input_ids"]))
        return packed(mix.sharding_filter(rank=rank, world_size=ranks), kind)

    return make


def new_tokens(batches, kind):
    overlap = KINDS[kind].get("overlap", 0)
    first, *others = chain(*batches)
    return [token for token in flat([first, *(row[overlap:] for row in others)]) if token >= 0]


@every_kind
def test_a_mix_by_size_holds_its_weights_in_the_rows(kind):
    batches, _ = run(loaders(mixed(kind, {"long": 3, "short": 2}), 1))
    shares = Counter(token < 10**5 for token in new_tokens(batches, kind))
    assert shares[True] / shares.total() == pytest.approx(0.6, abs=0.01)
    assert any(row[0] < 10**5 < max(row) for row in chain(*batches))


def assert_none_lost_or_repeated(tokens):
    long = sorted(token for token in tokens if token < 10**5)
    wanted = flat([document(n)["input_ids"] for n in range(4, 7000, 7)])
    assert long[:-12] == wanted[: len(long) - 12]  # best fit is amid a pool
    assert len(set(tokens)) == len(tokens)


@every_kind
def test_weights_change_at_any_row_with_nothing_lost(small_pools, kind):
    for steps in range(1, 6):
        before, states = run(loaders(mixed(kind, {"long": 1, "short": 1}), 1), steps)
        with pytest.warns(sp.ShardpipesWarning, match="weights were"):
            team = loaders(mixed(kind, {"long": 1, "short": 0}), 1, states, changes=True)
        after, _ = run(team, 12)
        assert_none_lost_or_repeated(new_tokens(before + after, kind))
        assert max(flat(after[-4:])) < 10**5


def test_an_input_is_removed_with_the_token_that_overlaps():
    restarts = 0
    for steps in range(1, 9):
        before, states = run(loaders(mixed("overlap 1", {"long": 1, "short": 1}), 1), steps)
        with pytest.warns(sp.ShardpipesWarning, match="'short' is removed"):
            after, _ = run(loaders(mixed("overlap 1", {"long": 1}), 1, states, changes=True), 6)
        earlier, later = (new_tokens(batches, "overlap 1") for batches in (before, after))
        restarts += (removed := earlier[-1] > 10**5)
        assert max(later) < 10**5
        assert_none_lost_or_repeated(earlier + later[0 if removed else 1 :])
    assert 0 < restarts < 8


@pytest.mark.parametrize("kind", ["overlap 4", "best fit"])
def test_an_input_that_several_held_documents_come_from_is_not_removed(small_pools, kind):
    _, states = run(loaders(mixed(kind, {"long": 1, "short": 9}), 1), 4)
    with pytest.raises(sp.StateError, match="still holds items of the removed input 'short'"):
        loaders(mixed(kind, {"long": 1}), 1, states, changes=True)


@every_kind
def test_stats_count_a_held_document_once_across_a_resume(small_pools, kind):
    make = mixed(kind, {"long": 1, "short": 1})
    [unbroken] = loaders(make, 1)
    [resumed] = loaders(make, 1, run(loaders(make, 1), 4)[1])
    run([unbroken], 9), run([resumed], 5)
    assert resumed.stats()["sources"] == unbroken.stats()["sources"] != {}
