"""`load_state_dict(state, allow_changes=True)`."""

import json
import warnings
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import id_of, write_shards
from helpers import flat
from mixing_helpers import (
    NAMES,
    advance,
    corpus,
    corpus_in_files,
    document,
    name_of,
    number_of,
    shares,
    states_of,
    team,
    total,
)

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. the files are not counted")
BEFORE = {"web": 0.5, "books": 0.3, "code": 0.2}
CHANGES = {
    "the weights were": {"web": 0.1, "books": 0.1, "code": 0.8},
    "'new' is added": {"web": 0.2, "new": 0.4, "books": 0.2, "code": 0.2},
    "'books' is removed": {"web": 0.5, "code": 0.5},
}
FORMS = {
    "counted": (None, lambda pipe: pipe),
    "filtered": (None, lambda pipe: pipe.filter(bool)),
    "sized": (len, lambda pipe: pipe),
    "packed": (len, lambda pipe: pipe.pack(9)),
}


def mixing(weights, form="packed", *, stop="all", documents=60, read=None, then=None):
    size, after = FORMS[form]

    def make(shard):
        inputs = {name: read(name) if read else corpus(name, documents) for name in weights}
        return (then or after)(shard(sp.mix(inputs, weights, size=size, stop=stop)))

    return make


def changed(make, ranks, states, said="", **options):
    with pytest.warns(sp.ShardpipesWarning, match=said):
        return team(make, ranks, states, allow_changes=True, **options)


def saved(make, ranks=2, steps=4, **options):
    loaders = team(make, ranks, **options)
    return flat(advance(loaders, steps)), states_of(loaders)


def lanes_for(form):
    return {} if form == "counted" else {"lanes": 3}


def every_token(names, documents=60):
    return Counter(flat([document(name, n) for name in names for n in range(documents)]))


def of(names, tokens):
    return Counter(token for token in tokens if name_of(token) in names)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("said", "weights"), CHANGES.items())
def test_each_input_that_stays_gives_every_token_once(said, weights, form, ranks):
    seen, states = saved(mixing(BEFORE, form), **lanes_for(form))
    with pytest.raises(sp.StateError, match="allow_changes=True"):
        team(mixing(weights, form), ranks, states, **lanes_for(form))
    rest = flat(advance(changed(mixing(weights, form), ranks, states, said, **lanes_for(form))))
    assert of(weights, seen + rest) == every_token(weights)
    assert set(map(name_of, rest)) == set(weights)


@pytest.mark.parametrize("weights", CHANGES.values())
def test_the_new_weights_hold_at_once_over_files_and_workers(weights, tmp_path):
    options = {"stop": "never", "read": lambda name: corpus_in_files(tmp_path, name)}
    seen, states = saved(mixing(BEFORE, **options), steps=20, lanes=2)
    loaders = changed(mixing(weights, **options), 1, states, lanes=2, num_workers=2)
    rest = flat(advance(loaders, 100))
    assert shares(rest) == pytest.approx(weights, abs=0.04)
    assert of(weights, seen + rest) <= every_token(weights, 1500)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 3), min_size=4, max_size=4).filter(any),
            st.integers(1, 3),
            st.integers(0, 2),
            st.booleans(),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_chain_of_changes_and_resumes_loses_and_repeats_nothing(form, legs):
    seen, states, weights = [], None, None
    for new, ranks, steps, changes in [*legs, ([1] * 4, 2, None, True)]:
        weights = dict(zip(NAMES, new, strict=True)) if changes or not weights else weights
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardpipes: resuming at")
            make = mixing(weights, form, documents=150)
            loaders = team(make, ranks, states, allow_changes=changes, **lanes_for(form))
        seen, states = seen + flat(advance(loaders, steps)), states_of(loaders)
    assert Counter(seen) == every_token(NAMES, 150)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("weights", CHANGES.values())
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_state_from_after_a_change_resumes_exactly_without_the_flag(form, weights, steps):
    options, make = lanes_for(form), mixing(weights, form)
    _, states = saved(mixing(BEFORE, form), **options)
    whole = advance(changed(make, 1, states, **options))
    loaders = changed(make, 1, states, **options)
    first = advance(loaders, steps) if steps else []
    assert first + advance(team(make, 1, states_of(loaders), **options)) == whole


@pytest.mark.parametrize("form", FORMS)
def test_the_next_epoch_is_that_of_the_new_pipe(form):
    options, make = lanes_for(form), mixing(CHANGES["'new' is added"], form)
    loaders = changed(make, 1, saved(mixing(BEFORE, form), **options)[1], **options)
    advance(loaders)
    [fresh] = team(make, **options)
    fresh.set_epoch(1)
    assert advance(loaders) == advance([fresh])


def test_what_a_shuffle_buffer_holds_is_kept_under_other_weights():
    def make(weights):
        return mixing(weights, then=lambda pipe: pipe.local_shuffle(7).pack(9))

    seen, states = saved(make(BEFORE), lanes=2)
    rest = flat(advance(changed(make(CHANGES["the weights were"]), 2, states, lanes=2)))
    assert Counter(seen + rest) == every_token(BEFORE)
    with pytest.raises(sp.StateError, match=r"still holds items of the removed input.*weight of 0"):
        team(make({"books": 1, "code": 1}), 2, states, allow_changes=True, lanes=2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_name_that_comes_back_starts_at_its_beginning(form, steps):
    """Some lanes make no batch between the two changes."""

    def make(weights, books="books"):
        return mixing(weights, form, read=lambda name: corpus(name.replace("books", books), 60))

    options = lanes_for(form)
    seen, states = saved(make(BEFORE), 1, 6, **options)
    loaders = changed(make({"web": 1, "code": 1}), 1, states, **options)
    seen, states = seen + flat(advance(loaders, steps) if steps else []), states_of(loaders)
    seen += flat(advance(changed(make(BEFORE, "new"), 1, states, "'books' is added", **options)))
    names = ("web", "code", "new")
    assert of(names, seen) == every_token(names)


@pytest.mark.parametrize("ahead", [lambda p: p.prefetch(9), lambda p: p.map(list, num_threads=3)])
def test_working_ahead_of_pack_changes_neither_the_stats_nor_a_removal(ahead):
    def run(then):
        loaders = team(mixing(BEFORE, then=then), 2, lanes=3)
        seen, used = advance(loaders, 4), total(loaders, "size")
        loaders = changed(mixing({"web": 1, "code": 1}, then=then), 3, states_of(loaders), lanes=3)
        return seen, used, advance(loaders), total(loaders, "size")

    assert run(lambda pipe: ahead(pipe).pack(9)) == run(lambda pipe: pipe.pack(9))


@pytest.mark.parametrize(
    "split",
    [
        lambda pipe, shard: shard(pipe.pack(9)),
        lambda pipe, shard: shard(pipe.filter(bool)),
        lambda pipe, _: pipe.sharding_filter(by="sample"),
    ],
)
def test_a_mix_that_every_lane_runs_whole_changes_only_with_one_lane(split):
    def make(weights):
        inputs = {name: corpus(name, 60) for name in weights}
        return lambda shard: split(sp.mix(inputs, weights, size=len, stop="all"), shard)

    later = make(CHANGES["the weights were"])
    with pytest.raises(sp.StateError, match="sharding_filter right after the mix"):
        team(later, 1, saved(make(BEFORE), 1, lanes=3)[1], allow_changes=True, lanes=3)
    seen, states = saved(make(BEFORE), 1, lanes=1)
    assert Counter(seen + flat(advance(changed(later, 1, states, lanes=1)))) == every_token(BEFORE)


def test_stats_keep_a_removed_input_and_begin_an_added_one():
    seen, states = saved(mixing(BEFORE, "sized"), lanes=2)
    loaders = changed(mixing({"web": 1, "new": 1}, "sized"), 2, states, lanes=2)
    seen += flat(advance(loaders, 5))
    assert total(loaders, "size") == Counter(map(name_of, seen))


def test_a_state_of_the_same_pipe_loads_as_without_the_flag():
    _, states = saved(mixing(BEFORE), lanes=2)
    allowed = team(mixing(BEFORE), 2, states, allow_changes=True, lanes=2)
    assert advance(allowed) == advance(team(mixing(BEFORE), 2, states, lanes=2))


@pytest.mark.parametrize("compression", ["", ".gz"])
def test_files_may_be_added_at_the_end_of_an_epoch_only(compression, tmp_path):
    def make(shard):
        return shard(sp.read_jsonl(tmp_path).shuffle()).map(id_of)

    write_shards(tmp_path, [10, 10], "jsonl", compression)
    _, middle = saved(make, steps=2)
    _, end = saved(make, steps=None)
    write_shards(tmp_path, [10, 10, 12], "jsonl", compression)
    with pytest.raises(sp.StateError, match="allow_changes=True"):
        team(make, 2, end)
    with pytest.raises(sp.StateError, match="end of an epoch allows any change"):
        team(make, 2, middle, allow_changes=True)
    loaders = changed(make, 3, end, "3 files")
    assert [loader.epoch for loader in loaders] == [1, 1, 1]
    assert sorted(advance(loaders)) == list(range(32))


def test_added_data_may_not_move_samples_into_a_validation_split():
    def splitting(size, **key):
        return lambda shard: shard(sp.source(range(size)).random_split([3, 1], 0, **key)[0])

    with pytest.raises(sp.StateError, match="key="):
        team(splitting(50), 2, saved(splitting(40), steps=None)[1], allow_changes=True)
    seen, states = saved(splitting(40, key=int), steps=None)
    assert {n for n in advance(changed(splitting(50, key=int), 2, states)) if n < 40} == set(seen)


def _listed(weights):
    return lambda shard: shard(sp.mix([corpus("web"), corpus("code")], weights))


def _shuffled_after(weights):
    return lambda shard: shard(sp.mix({name: corpus(name) for name in BEFORE}, weights).shuffle())


def _batched(weights):
    return mixing(weights, "counted", then=lambda pipe: pipe.batch(2).unbatch())


def _seeded(*names):
    return mixing(
        dict.fromkeys(names, 1), read=lambda name: corpus(name).shuffle(seed=NAMES.index(name))
    )


def _with_a_stream(name):
    return sp.source(lambda: [[1]] * 9) if name == "new" else corpus(name, 60)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (_listed([1, 1]), _listed([1, 2]), "have names.* difference is that"),
        (mixing(BEFORE), mixing(BEFORE, documents=61), "'web' have changed"),
        (mixing(BEFORE), mixing(BEFORE, then=lambda pipe: pipe.pack(8)), "more has changed"),
        (mixing(BEFORE), mixing(BEFORE, stop="never"), "have changed|more has changed"),
        (_shuffled_after(BEFORE), _shuffled_after([1, 1, 1]), "not delivered in its own order"),
        (_batched(BEFORE), _batched(CHANGES["the weights were"]), "Before a batch.*size="),
        (_seeded("books", "code"), _seeded("code"), "first seed= in it, was 1 and is 2"),
        (
            mixing(BEFORE, "counted"),
            mixing(CHANGES["'new' is added"], "counted", read=_with_a_stream),
            "only one of the two pipes is counted",
        ),
    ],
)
def test_what_cannot_be_done_exactly_is_refused_and_moves_nothing(before, after, cause):
    _, states = saved(before)
    loader, _ = team(after, 2)
    with pytest.raises(sp.StateError, match=cause):
        loader.load_state_dict(states, allow_changes=True)
    assert advance([loader], 3) == advance(team(after, 2)[:1], 3)


def test_ranks_that_share_a_lane_must_have_saved_at_one_step():
    loaders = team(mixing(BEFORE), 2, lanes=1)
    advance(loaders[:1], 6), advance(loaders[1:], 2)
    with pytest.raises(sp.StateError, match="different steps"):
        team(mixing({"web": 1}), 2, states_of(loaders), allow_changes=True, lanes=1)


def test_an_edited_state_is_still_refused():
    _, states = saved(mixing(BEFORE, "counted"), 1)
    with pytest.raises(sp.StateError):
        team(mixing({"web": 1}, "counted"), 1, states[0] | {"position": 2}, allow_changes=True)


def stored_pipe(form):
    weights = [(0, {"web": 2, "new": 1}), (40, {"web": 1, "code": 3})]

    def make(shard):
        size, after = FORMS[form]
        inputs = {name: corpus(name, 24) for name in ("web", "code", "new")}
        return after(shard(sp.mix(inputs, weights, size=size, stop="all")))

    return make


@pytest.mark.parametrize("form", FORMS)
def test_stored_states_and_their_orders_stay_as_they_are(form):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/state_mixes.json").read_text())[form]
    loaders = team(stored_pipe(form), 3, stored["states"], **lanes_for(form))
    assert [number_of(sample[0]) for sample in advance(loaders)] == stored["rest"]
    assert total(loaders, "size") == stored["sizes"]
