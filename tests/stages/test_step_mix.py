"""`sp.mix(per="step")`: in each step, all ranks take a batch of the same input."""

import json
import random
import re
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from helpers import run_ranks, simulate


def key(number):
    return number % 9


def lengths_of(rows):
    return [1 + place % 7 for place in range(len(rows.unsharded()))]


KINDS = {
    "batch": lambda rows, size: rows.batch(size),
    "buckets": lambda rows, size: rows.bucketbatch(size, batch_num=2, sort_key=sorted),
    "lengths": lambda rows, size: rows.batch_by(lengths_of(rows), 4 * size),
    "unique": lambda rows, size: rows.batch(size, unique=key),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def mixed(kind, counts=(90, 50), weights=(2, 1), stop="all", **sharding):
    """The samples of "a" count from 0, and those of "b" from 1000."""
    inputs = {}
    for name, first, count, size in zip("ab", (0, 1000), counts, (4, 3), strict=True):
        rows = sp.source(range(first, first + count)).shuffle(seed=1).sharding_filter(**sharding)
        inputs[name] = KINDS[kind](rows, size)
    return sp.mix(inputs, weights, stop=stop, per="step")


def loaders(kind, ranks, state=None, lanes=None, workers=0, **options):
    made = []
    for rank in range(ranks):
        pipe = mixed(kind, rank=rank, world_size=ranks, **options)
        threads = {"num_workers": workers, "worker_type": "thread"} if workers else {}
        made.append(sp.DataLoader(pipe, batch_size=None, lanes=lanes, **threads))
        if state:
            made[-1].load_state_dict(json.loads(json.dumps(state)))
    return made


def checked(by_rank):
    """The steps of these ranks, which must be equally many, and each of one input."""
    steps = [list(step) for step in zip(*by_rank, strict=True)]
    for step in steps:
        assert all(step)
        assert len({sample // 1000 for sample in chain(*step)}) == 1
    return steps


def steps_of(ranks, limit=None):
    return checked([list(islice(iter(loader), limit)) for loader in ranks])


def samples(steps):
    return sorted(chain(*chain(*steps)))


def everything(counts=(90, 50)):
    return [*range(counts[0]), *range(1000, 1000 + counts[1])]


LAYOUT = st.tuples(st.integers(1, 5), st.sampled_from([0, 0, 2]), st.floats(0, 1))


@every_kind
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    counts=st.tuples(st.integers(0, 90), st.integers(1, 40)),
    layouts=st.lists(LAYOUT, min_size=1, max_size=3),
    lanes=st.sampled_from([None, None, 3]),
)
def test_each_sample_comes_once_through_resumes_on_other_ranks(kind, counts, layouts, lanes):
    state, delivered = None, []
    for ranks, workers, fraction in layouts:

        def make(state, ranks=ranks, workers=workers):
            return loaders(kind, ranks, state, lanes, workers, counts=counts)

        whole = make(state)
        length = None if kind == "unique" else len(whole[-1]) - (state or {}).get("steps", 0)
        rest = steps_of(whole)
        assert length in (None, len(rest))
        once = [[list(batch) for batch in dict.fromkeys(map(tuple, step))] for step in rest]
        assert samples(delivered + once) == everything(counts)
        repeated = sum(loader.stats()["repeated"] for loader in whole)
        assert repeated == ranks * len(rest) - sum(map(len, once))
        if kind == "unique":
            assert all(len(set(map(key, batch))) == len(batch) for batch in chain(*rest))
        if not (done := int(fraction * (len(rest) - 1))):
            continue
        saver = make(state)[-1]
        saver.skip(done)
        state, delivered = saver.state_dict(), delivered + once[:done]
        assert steps_of(make(state)) == rest[done:]


@every_kind
def test_weights_count_steps_and_stats_count_batches(kind):
    ranks = loaders(kind, 2, counts=(900, 300), weights=(3, 1), stop="first")
    steps = steps_of(ranks)
    taken = Counter("ab"[step[0][0] // 1000] for step in steps)
    assert abs(taken["a"] - 3 * taken["b"]) <= 4
    assert len(set(samples(steps))) > 1100
    assert {name: used["items"] for name, used in ranks[1].stats()["sources"].items()} == taken
    assert ranks[1].batch_at(5) == steps_of(ranks)[5][1]


@pytest.mark.parametrize("stop", ["first", "never"])
@every_kind
def test_other_stops_resume_on_other_ranks(kind, stop):
    options = {"counts": (200, 400), "weights": (1, 1), "stop": stop}
    before = steps_of(first := loaders(kind, 2, **options), 7)
    rest = steps_of(loaders(kind, 3, first[0].state_dict(), **options), 60)
    got = samples(before + rest[: 8 if stop == "never" else None])
    assert len(got) == len(set(got))
    assert len(rest) == 60 if stop == "never" else got[:200] == list(range(200))


@pytest.mark.parametrize("kind", ["batch", "unique"])
def test_a_schedule_counts_steps(kind):
    weights = [(0, {"a": 1}), (5, {"b": 1})]
    before = steps_of(first := loaders(kind, 2, weights=weights), 3)
    steps = before + steps_of(loaders(kind, 3, first[0].state_dict(), weights=weights))
    assert [step[0][0] >= 1000 for step in steps] == [False] * 5 + [True] * (len(steps) - 5)


def test_a_rank_decodes_only_its_own_samples_and_a_resume_seeks():
    decoded = []

    def make():
        rows = sp.source(range(400)).shuffle().map(lambda n: decoded.append(n) or n)
        inputs = [rows.batch(4), rows.batch(2).map(sorted)]
        pipe = sp.mix(inputs, [1, 1], per="step").sharding_filter(rank=1, world_size=4)
        return sp.DataLoader(pipe, batch_size=None)

    (loader := make()).skip(20)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert sorted(chain(*resumed)) == sorted(decoded) != []


@every_kind
def test_the_audit_explain_and_writing(kind, tmp_path):
    for counts, stop, lanes in [((90, 50), "all", None), ((90, 2), "all", 2), ((90, 50), "all", 3)]:
        pipe = mixed(kind, counts, stop=stop).collate()
        report = sp.audit(pipe, world_size=3, num_workers=2, lanes=lanes, epochs=1)
        assert (report.lost, report.duplicated, len(set(report.steps_per_rank))) == (0, 0, 1)
        assert bool(report.repeated) == (counts[1] < 3)
    assert "No rank waits: yes\n" in pipe.explain()
    assert "Elastic resume: yes" in pipe.explain()
    assert ("Own share only: yes" in pipe.explain()) == (kind in ("batch", "lengths"))
    sp.write(mixed(kind).map(lambda batch: {"batch": batch}), tmp_path / "{}.jsonl")
    assert sorted(chain(*(row["batch"] for row in sp.read_jsonl(tmp_path)))) == everything()


@every_kind
def test_a_step_that_an_input_cannot_fill_follows_remainder(kind):
    with pytest.raises(sp.DataError, match=r"input 'b'.*only 2.*drop_last=True"):
        simulate(mixed(kind, (30, 2), remainder="keep"), 3)
    assert samples(checked(simulate(mixed(kind, (30, 2)), 3)))[-2] >= 1000
    unique = key if kind == "unique" else None
    inputs = [sp.source(range(count)).batch(2, True, unique=unique) for count in (14, 4)]
    pipe = sp.mix(inputs, [1, 1], stop="all", per="step").sharding_filter()
    assert samples(checked(simulate(pipe, 3))) == list(range(12))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_many_last_batches_of_one_sample_repeat_nothing(ranks):
    def loader(rank):  # The samples from 10 on have one key, so each needs its own batch.
        rows = sp.source(range(22)).sharding_filter(rank=rank, world_size=ranks)
        pipe = sp.mix([rows.batch(4, unique=lambda n: min(n, 10))], [1], per="step")
        return sp.DataLoader(pipe, batch_size=None)

    steps = steps_of(map(loader, range(ranks)))
    assert samples(steps) == list(range(22))
    for done in range(1, len(steps)):
        (saver := loader(0)).skip(done)
        (resumed := loader(1)).load_state_dict(saver.state_dict())
        assert list(resumed) == [step[1] for step in steps[done:]]


@pytest.mark.parametrize("stop", ["all", "never"])
@every_kind
def test_a_loader_shuffles_the_samples_of_inputs_that_have_no_shard(kind, stop):
    def batches(after_rows=lambda rows: rows, after_mix=lambda pipe: pipe, shuffle=None):
        inputs = [KINDS[kind](after_rows(sp.source(range(n, n + 30))), 4) for n in (0, 1000)]
        pipe = after_mix(sp.mix(inputs, [1, 1], stop=stop, per="step").map(list))
        return list(islice(sp.DataLoader(pipe, batch_size=None, shuffle=shuffle), 20))

    shuffled = batches(after_rows=sp.Pipe.shuffle)
    assert batches(shuffle=True) == shuffled != batches()
    if kind != "lengths":  # `batch_by` refuses a later shard.
        assert batches(after_mix=sp.Pipe.sharding_filter, shuffle=True) == shuffled


def test_slow_work_before_the_batching_warns_if_other_ranks_repeat_it(monkeypatch):
    spent = []
    monkeypatch.setattr("shardpipes.stages.repeated_work.perf_counter", lambda: sum(spent))

    def decode(item):
        spent.append(0.1)
        return item

    def run(batching, ranks=2):
        rows = sp.source(range(200)).sharding_filter(rank=0, world_size=ranks)
        return list(sp.mix([batching(rows)], [1], per="step"))

    with pytest.warns(sp.ShardpipesWarning, match=r"every rank runs all of .*decode .* afterwards"):
        early = run(lambda rows: rows.map(decode).batch(4, unique=key))
    assert run(lambda rows: rows.batch(4, unique=key).map(decode)) == early
    assert len(run(lambda rows: rows.map(decode).batch(4, unique=key), ranks=1)) == 50
    assert len(run(lambda rows: rows.map(decode).batch(4))) == 25


def test_what_would_undo_the_steps_is_refused():
    pipe = mixed("batch")
    for chained, remedy in [
        (lambda: list(sp.DataLoader(pipe)), "batch_size=None"),
        (pipe.cycle, "stop='never'"),
        (lambda: pipe.filter(bool), "each input"),
        (lambda: sp.mix([pipe, pipe], [1, 1], per="step"), "each input"),
    ]:
        with pytest.raises(sp.PipeOrderError, match=remedy):
            chained()
    with pytest.raises(ValueError, match="Omit size="):
        sp.mix([pipe], [1], size=len, per="step")
    with pytest.raises(ValueError, match="distribution='shard'"):
        list(mixed("batch", rank=0, world_size=2, distribution="random_seed_offset"))
    own = sp.source(lambda: iter(range(9)), presharded="all").sharding_filter().batch(2)
    with pytest.raises(sp.PipeOrderError, match="presharded='none'"):
        sp.mix([own], [1], per="step")


def test_weights_change_on_a_resume_only_if_the_mix_is_uncounted():
    for kind in ("batch", "unique"):
        before = steps_of(first := loaders(kind, 2), 4)
        changed, state = loaders(kind, 3, weights=(1, 5)), first[0].state_dict()
        for loader in changed:
            if kind == "batch":
                with pytest.raises(sp.StateError, match="give it a schedule"):
                    loader.load_state_dict(state, allow_changes=True)
            else:
                with pytest.warns(UserWarning, match="the weights were"):
                    loader.load_state_dict(state, allow_changes=True)
    assert sorted(set(samples(before + steps_of(changed)))) == everything()


def test_real_ranks_with_workers_under_both_loaders():
    def body(rank):
        results = []
        for kind in ("batch", "unique"):
            for make in (sp.DataLoader, torch.utils.data.DataLoader):
                loader = make(mixed(kind).collate(), batch_size=None, num_workers=2)
                results.append([batch.tolist() for batch in loader])
        return results

    runs = [checked(by_rank) for by_rank in zip(*run_ranks(2, body), strict=True)]
    assert runs[0] == runs[1]
    assert runs[2] == runs[3]
    assert all(samples(steps) == everything() for steps in runs)


@pytest.mark.parametrize("kind", ["batch", "unique"])
def test_stored_states_and_their_rest_stay_as_they_are(kind):
    path = Path(__file__).parents[1] / "fixtures/state_step_mixes.json"
    stored = json.loads(path.read_text())[kind]
    assert steps_of(loaders(kind, 2), 4) == stored["first"]
    assert steps_of(loaders(kind, 3, stored["state"])) == stored["rest"]


def test_filters_that_draw_and_later_threads_keep_the_ranks_in_step():
    rows = sp.source(range(200)).shuffle().sharding_filter().filter(lambda _: random.random() < 0.7)
    inputs = [rows.batch(4).prefetch(2), rows.map(lambda n: n + 1000).batch(3)]
    pipe = sp.mix(inputs, [1, 1], stop="all", per="step").map(list, num_threads=2).prefetch(2)
    got = samples(checked(simulate(pipe, 3)))
    assert len(got) == len(set(got)) > 200
    assert sorted(chain(*sp.DataLoader(pipe, batch_size=None))) != []


def test_contrastive_training_on_real_ranks():
    """Run the program of the how-to page, which trains on one source a step."""
    page = (Path(__file__).parents[2] / "docs/batching.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [program] = [block for block in blocks if 'per="step"' in block and "optimizer" in block]

    def body(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank))
            patch.setattr(torch.distributed, "init_process_group", lambda _: None)  # there is one
            exec(program, names := {})
        seen = []
        for batch in names["loader"]:
            both = batch["anchor"] + batch["positive"]
            assert len(set(both)) == len(both)
            assert len({text.split()[0] for text in both}) == 1
            seen.append(batch["positive"])
        return seen, [weights.tolist() for weights in names["model"].parameters()]

    (ours, our_model), (theirs, their_model) = run_ranks(2, body)
    assert our_model == their_model
    assert all(a[0].split()[0] == b[0].split()[0] for a, b in zip(ours, theirs, strict=True))
    rows = list(chain(*ours, *theirs))
    assert len(rows) == len(set(rows)) == 180
