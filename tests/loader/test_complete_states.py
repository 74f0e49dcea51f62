"""Any one rank's state of an uncounted pipe resumes on any ranks and workers."""

import json
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_level_steps import assert_level, in_lockstep, lopsided

import shardpipes as sp
from helpers import flat, run_ranks
from shardpipes.torch_compat.torch_internals import default_store

SAMPLES = sorted(lopsided(80))


def make(state=None, pipe=None, size=3, **options):
    loader = sp.DataLoader(lopsided(80) if pipe is None else pipe, size, **options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def tokens():
    return lopsided(80).max_token_bucketize(9, len_fn=lambda x: 1 + x % 3, buffer_size=6)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"lanes": 4}, {"pipe": tokens(), "size": None}]
)
def test_a_state_from_every_step_resumes_on_the_same_and_on_other_ranks(options):
    def save(rank):
        loader, steps, states = make(**options), [], []
        for step, batch in enumerate(loader):
            steps.append(flat(batch))
            states.append(loader.state_dict() if rank == step % 3 else None)
        states = [
            own or other or third for own, other, third in zip(*gathered(states), strict=True)
        ]
        for step, state in enumerate(states, 1):
            assert list(map(flat, make(state, **options))) == steps[step:]
        return steps, states

    def resume(rank):
        loaders = (make(state, **options | {"num_workers": 0}) for state in states)
        return [(in_lockstep(loader), loader.stats()["repeated"]) for loader in loaders]

    steps, (states, *_) = zip(*run_ranks(3, save), strict=True)
    for ranks in (1, 2, 5):
        for step, results in enumerate(zip(*run_ranks(ranks, resume), strict=True), 1):
            by_rank, repeated = zip(*results, strict=True)
            left = flat([own[step:] for own in steps])
            assert len(set(map(len, by_rank))) == 1
            assert set(flat(list(by_rank))) == set(left)
            assert len(flat(list(by_rank))) - len(left) == sum(repeated)
            assert not any(repeated) or len(left) < ranks or "pipe" in options


def test_batches_that_were_cut_are_joined_again_on_fewer_ranks():
    def loader(state=None):
        return make(state, sp.source(lambda: range(12)).sharding_filter(), 2, lanes=1)

    def save(rank):
        batches = iter(first := loader())
        return in_lockstep(islice(batches, 1)), first.state_dict(), in_lockstep(batches)

    seen, states, _ = zip(*run_ranks(5, save), strict=True)
    left = set(range(12)) - set(flat(list(seen)))
    assert_level(run_ranks(3, lambda _: in_lockstep(loader(states[0]))), left)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_one_resize_after_another_also_before_a_step_is_made():
    state, seen = None, []
    for ranks, steps in [(3, 1), (2, 0), (4, 1), (2, 1), (5, 0), (3, None)]:

        def body(rank, state=state, steps=steps):
            loader = make(state)
            return flat(list(islice(loader, steps))), loader.state_dict()

        samples, states = zip(*run_ranks(ranks, body), strict=True)
        state, seen = states[-1], seen + flat(list(samples))
    assert sorted(seen) == SAMPLES


def test_the_keys_are_the_same_on_every_rank_and_layout():
    def body(rank):
        loader = make()
        unused = loader.state_dict()
        next(iter(loader))
        return list(unused), list(loader.state_dict())

    assert (
        len({tuple(keys) for ranks in (1, 3) for own in run_ranks(ranks, body) for keys in own})
        == 1
    )


@pytest.mark.parametrize("how", ["save", "async_save", "taken"])
@pytest.mark.parametrize("options", [{}, {"lanes": 4}])
def test_a_distributed_checkpoint_loads_on_any_layout(how, options, tmp_path):
    def save(rank):
        loader = make(**options)
        batches = iter(loader)
        seen = flat(list(islice(batches, 2)))
        saved = {"app": {"loader": loader.state_dict()}} if how == "taken" else {"loader": loader}
        if how == "async_save":
            future = dcp.async_save(saved, checkpoint_id=tmp_path, process_group=dist.new_group())
            in_lockstep(batches)
            future.result()
        else:
            dcp.save(saved, checkpoint_id=tmp_path)
        return seen

    def resume(rank):
        loader = make(**options, num_workers=rank % 2 if options else 1)
        if how == "taken":
            template = {"app": {"loader": loader.state_dict()}}
            dcp.load(template, checkpoint_id=tmp_path)
            loader.load_state_dict(template["app"]["loader"])
        else:
            dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return in_lockstep(loader)

    left = set(SAMPLES) - set(flat(run_ranks(3, save)))
    for ranks in (2, 4):
        assert_level(run_ranks(ranks, resume), left)


@pytest.mark.parametrize("how", ["left", "held", "gather", "folder"])
def test_ranks_at_different_steps_are_each_saved_where_they_are(how, tmp_path):
    def even():
        return sp.source(range(120)).shuffle().sharding_filter().filter(lambda x: x % 9)

    def save(rank):
        loader = make(pipe=even())
        batches = iter(loader)
        seen = flat(list(islice(batches, [2, 3, 2][rank])))
        if how == "left":
            del batches
        if how in ("left", "held"):
            dist.barrier()
        if how == "folder":
            return seen, dcp.save({"loader": loader}, checkpoint_id=tmp_path) and None
        return seen, loader.state_dict(gather=how == "gather")

    def resume(rank):
        loader = make(states[0], even())
        if how == "folder":
            dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return in_lockstep(loader)

    seen, states = zip(*run_ranks(3, save), strict=True)
    assert_level(run_ranks(2, resume), set(even()) - set(flat(list(seen))))


def mixed(stop):
    inputs = {"a": sp.source(range(200)), "b": sp.source(range(200, 260))}
    return sp.mix(inputs, {"a": 3, "b": 1}, stop=stop).sharding_filter().filter(lambda x: x % 5)


def test_an_endless_pipe_is_saved_at_rank_0s_step_although_the_others_have_run_ahead():
    def save(rank):
        loader = make(pipe=mixed("never"))
        batches = iter(loader)
        steps = in_lockstep(islice(batches, 4))
        if rank:
            steps += map(flat, islice(batches, 26))
            default_store().set("ran ahead", "1")
        default_store().wait(["ran ahead"])
        return steps, None if rank else loader.state_dict()

    def resume(rank):
        return list(map(flat, islice(make(states[0], mixed("never")), 26)))

    steps, states = zip(*run_ranks(2, save), strict=True)
    assert run_ranks(2, resume)[1] == steps[1][4:]


@pytest.mark.parametrize("faster", [0, 1])
def test_ranks_that_take_batches_at_other_rates_are_saved_as_of_the_last_collective(faster):
    def body(rank):
        loader, stride = make(pipe=mixed("never")), 2 if rank == faster else 1
        batches = iter(loader)
        in_lockstep(islice(batches, stride - 1, 5 * stride, stride))
        state = None if rank else loader.state_dict()
        following = list(map(flat, islice(batches, 3)))
        assert list(map(flat, islice(make(gathered(state)[0], mixed("never")), 3))) == following

    run_ranks(2, body)


def test_a_state_that_is_saved_as_one_value_of_a_folder_is_complete(tmp_path):
    class AsText:
        def __init__(self, loader):
            self.loader = loader

        def state_dict(self):
            return {"text": json.dumps(self.loader.state_dict())}

        def load_state_dict(self, state):
            self.loader.load_state_dict(json.loads(state["text"]))

    def save(rank):
        seen = in_lockstep(islice(loader := make(), 2))
        dcp.save({"data": AsText(loader)}, checkpoint_id=tmp_path)
        return seen

    def resume(rank):
        dcp.load({"data": AsText(loader := make())}, checkpoint_id=tmp_path)
        return in_lockstep(loader)

    left = set(SAMPLES) - set(flat(run_ranks(3, save)))
    assert_level(run_ranks(2, resume), left)


def test_a_state_after_the_epoch_has_every_ranks_usage():
    def body(rank):
        loader = make(pipe=mixed("all"))
        in_lockstep(loader)
        resumed = make(gathered(loader.state_dict())[0], mixed("all"))
        assert resumed.epoch == 1
        assert resumed.stats()["sources"] == loader.stats()["sources"]
        return loader.stats()["sources"]

    first, second = run_ranks(2, body)
    assert min(first["a"]["items"], second["b"]["items"]) > 0


def test_skip_passes_through_the_levelled_steps():
    def body(rank):
        whole = in_lockstep(make())
        for count in (2, len(whole) - 1):
            loader = make()
            loader.skip(count)
            state = gathered(loader.state_dict())[0]
            assert in_lockstep(loader) == in_lockstep(make(state)) == whole[count:]

    run_ranks(3, body)


def test_a_rank_that_has_run_too_far_ahead_replays_and_skips_nothing(monkeypatch):
    monkeypatch.setattr("shardpipes.loader.ranks.positions._STEPS_KEPT", 4)
    monkeypatch.setattr("shardpipes.loader.ranks.waiting.SHORT_GRACE", 0.1)

    def pipe():
        return sp.source(lambda: range(600)).sharding_filter()

    def save(rank):
        batches = iter(loader := make(pipe=pipe()))
        dist.barrier()
        next(batches)
        later = flat(list(islice(batches, 10 * rank)))
        store = default_store()  # A collective would tell the loader to save rank 1 as it stands.
        if rank:
            store.set("ahead", "1")
            store.wait(["saved"])
            return later
        store.wait(["ahead"])
        with pytest.warns(sp.ShardpipesWarning, match="lacks the position of rank 1"):
            state = loader.state_dict()
        store.set("saved", "1")
        return state

    state, later = run_ranks(2, save)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(sp.ShardpipesWarning, match="will replay 1 steps"):
        resumed = make(state, pipe())
    assert flat(list(islice(resumed, 10))) == later


def test_a_position_beyond_the_stores_limit_is_reported_and_gathering_has_it():
    class Large:
        def __iter__(self):
            return iter(range(40))

        def state_dict(self):
            return {"table": torch.zeros(2_000_000)}

        def load_state_dict(self, state):
            pass

    def body(rank):
        loader = make(pipe=sp.source(Large()).sharding_filter())
        next(batches := iter(loader))
        with pytest.warns(sp.ShardpipesWarning, match=f"lacks the position of rank {1 - rank}"):
            loader.state_dict()
        assert '"others"' in loader.state_dict(gather=True)["rank_0"]
        assert len(list(batches)) == 6

    run_ranks(2, body)
