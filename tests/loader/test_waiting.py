"""Levelling never makes a program hang: ranks may come late, stop early, go alone or be killed."""

import gc
import json
import multiprocessing
import os
import random
import signal
import time
import warnings
import weakref
from datetime import timedelta
from itertools import count, islice

import pytest
import torch
import torch.distributed as dist
from test_complete_states import gathered
from test_level_steps import assert_level, in_lockstep, lopsided, numbers

import shardpipes as sp
from helpers import flat, free_port, run_ranks
from shardpipes.loader.ranks import signs_of_life, waiting
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.torch_compat.torch_internals import default_store

ALONE = "without rank 1, so it gets only its own share"


@pytest.fixture
def short_graces(monkeypatch):
    monkeypatch.setattr(waiting, "SHORT_GRACE", 0.3)
    monkeypatch.setattr(waiting, "LONG_GRACE", 0.5)


def make(size=4, **options):
    return sp.DataLoader(lopsided(), size, **options)


def even():
    return sp.source(range(200)).shuffle().sharding_filter().filter(lambda x: x % 9)


@pytest.mark.parametrize("seed", range(3))
def test_random_delays_change_no_batch(seed):
    def body(rank):
        delays = random.Random(seed * 10 + rank)

        def slowly(x):
            time.sleep(delays.random() ** 8 / 50)
            return x

        batches = []
        for batch in sp.DataLoader(lopsided().map(slowly), 4, num_workers=seed):
            batches.append(flat(slowly(batch)))
        assert batches == in_lockstep(make(num_workers=seed))
        return batches

    assert_level(run_ranks(3, body), lopsided())


@pytest.mark.parametrize("leaves", [True, False])
def test_a_rank_that_destroyed_its_group_is_told_from_a_late_one(leaves, monkeypatch, tmp_path):
    monkeypatch.setattr(signs_of_life, "_SECONDS_BETWEEN_HEARTBEATS", 0.2)

    def body(rank):
        in_lockstep(loader := make())
        if not leaves:
            time.sleep(2.5 * rank)
            return in_lockstep(loader)
        if rank == 0:
            with pytest.warns(sp.ShardpipesWarning, match=ALONE):
                assert list(loader)
        dist.destroy_process_group()
        # Rank 1 stays alive here until rank 0 has ended its pass.
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=2)
        return None

    by_rank = run_ranks(2, body, timeout=20)
    if not leaves:
        assert_level(by_rank, lopsided())


def test_validation_on_rank_0_alone_between_and_within_epochs(short_graces):
    def body(rank):
        # The two look alike to the store, as only their functions differ.
        train = sp.DataLoader(numbers().filter(lambda x: x < 70), 4)
        valid = sp.DataLoader(numbers().filter(lambda x: x >= 150), 4)
        epochs = []

        def validate():
            if rank == 0:
                with pytest.warns(sp.ShardpipesWarning, match=ALONE):
                    assert min(flat(list(valid)), default=150) >= 150
                assert len(list(sp.DataLoader(lopsided().unsharded(), None))) == 71

        for _ in range(2):
            validate()
            epochs.append(in_lockstep(islice(batches := iter(train), 3)))
            validate()
            epochs[-1] += in_lockstep(batches)
        return epochs

    for by_rank in zip(*run_ranks(2, body), strict=True):
        assert_level(by_rank, range(70))


@pytest.mark.parametrize("last_steps", [(3, 6, None), (None, 1, 5), (1, 2, 2)])
def test_ranks_break_at_different_steps_and_meet_in_the_next_epoch(last_steps, short_graces):
    def body(rank):
        dist.barrier()
        loader = sp.DataLoader(even(), 4)
        seen = flat(list(islice(loader, last_steps[rank])))
        dist.barrier()
        return seen, in_lockstep(loader), loader.epoch

    seen, by_rank, epochs = zip(*run_ranks(3, body), strict=True)
    assert len(set(flat(list(seen)))) == len(flat(list(seen)))
    assert epochs == (2, 2, 2)
    assert_level(by_rank, even())


def test_a_rank_that_stops_but_keeps_its_iterator_is_named(short_graces):
    def body(rank):
        dist.barrier()
        batches = iter(sp.DataLoader(even(), 4))
        if rank:
            list(islice(batches, 3))
        else:
            with pytest.warns(sp.ShardpipesWarning, match="without rank 1, which had stopped"):
                assert len(list(batches)) > 20
        dist.barrier()

    run_ranks(2, body)


def test_two_loaders_in_turn_and_in_step():
    def body(rank):
        low, high = (
            sp.DataLoader(numbers().filter(keep), 4)
            for keep in (lambda x: x < 60, lambda x: x >= 140)
        )
        in_turn = in_lockstep(low), in_lockstep(high)
        pairs = [(flat(first), flat(second)) for first, second in zip(low, high, strict=True)]
        return *in_turn, *map(list, zip(*pairs, strict=True))

    for by_rank, samples in zip(
        zip(*run_ranks(2, body), strict=True), [range(60), range(140, 200)] * 2, strict=True
    ):
        assert_level(by_rank, samples)


def test_ranks_find_each_other_wherever_they_made_their_loaders():
    def body(rank):
        if rank:
            return in_lockstep(sp.DataLoader(lopsided(), 4))
        return in_lockstep(sp.DataLoader(lopsided(), batch_size=4))

    assert_level(run_ranks(2, body), lopsided())


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_is_late_and_then_slow_is_still_levelled(late, accumulation, short_graces):
    def body(rank):
        batches = []
        time.sleep(0.8 * (rank == late))
        for step, batch in enumerate(sp.DataLoader(lopsided(400), 4), 1):
            batches.append(flat(batch))
            if step % accumulation == 0:
                dist.all_reduce(torch.ones(1))
                time.sleep(0.8 * (rank == late and step == 12))  # as for a checkpoint
        return batches

    assert_level(run_ranks(2, body), lopsided(400))


def test_a_slow_first_batch_is_waited_for(short_graces):
    def body(rank):
        def slow(x):
            time.sleep(0.9 * (x == 0))
            return x < 30

        dist.barrier()
        return list(map(flat, sp.DataLoader(numbers().filter(slow), 4)))

    assert_level(run_ranks(2, body), range(30))


def test_a_late_rank_without_any_batch_raises(short_graces):
    def body(rank):
        pipe = sp.source(range(80)).shuffle().sharding_filter().filter(lambda x: rank == 0)
        batches = iter(sp.DataLoader(pipe, 4))
        if rank == 0:
            next(batches)
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match=r"rank 1 has no batch .* came too late"):
                next(batches)
        dist.barrier()

    run_ranks(2, body)


@pytest.mark.parametrize("peekers", [(0,), (0, 1, 2)])
@pytest.mark.parametrize("pipe", [even(), lopsided(), numbers().filter(lambda x: x < 30)])
def test_a_peek_on_some_ranks_changes_nothing(peekers, pipe):
    def body(rank):
        loader = sp.DataLoader(pipe, 4)
        peeked = [flat(next(iter(loader)))] if rank in peekers else []
        batches = in_lockstep(loader)
        assert batches[: len(peeked)] == peeked
        assert batches == in_lockstep(sp.DataLoader(pipe, 4))
        return batches

    assert_level(run_ranks(3, body), pipe)


@pytest.mark.parametrize(("bad_call", "late"), [(0, 0), (0, 1), (14, None)])
@pytest.mark.parametrize("endless", [False, True])
def test_a_rank_that_goes_on_after_an_error_is_levelled_and_saved_as_before(
    endless, bad_call, late
):
    def pipe(fails=lambda x: x):
        return (lopsided().cycle() if endless else lopsided()).map(fails)

    def body(rank):
        calls = count()
        loader = sp.DataLoader(pipe(lambda x: x // (rank == 0 or next(calls) != bad_call)), 2)
        batches, state = [], None
        time.sleep(0.2 * (rank == late))
        while state is None or not (endless or loader.epoch):
            try:
                for batch in islice(loader, 12 - len(batches) if endless else None):
                    dist.barrier()
                    batches.append(flat(batch))
                    state = loader.state_dict() if len(batches) == 12 else state
            except ZeroDivisionError:
                loader.load_state_dict(loader.state_dict())
        assert rank == 0 or next(calls) > 14
        unbroken = iter(other := sp.DataLoader(pipe(), 2))
        assert batches[:12] == in_lockstep(islice(unbroken, 12))
        assert state["rank_0"] == other.state_dict()["rank_0"]
        return batches

    by_rank = run_ranks(2, body)
    if not endless:
        assert_level(by_rank, lopsided())


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("then", ["all load", "a barrier, and all load", "it loads, and a barrier"])
def test_ranks_meet_after_the_first_batch_of_one_has_failed(then, late):
    def body(rank):
        calls = count()
        loader = sp.DataLoader(lopsided().map(lambda x: x // (rank == 0 or next(calls) > 0)), 2)
        state = loader.state_dict()
        time.sleep(0.1 * (rank == late))
        if rank:
            with pytest.raises(ZeroDivisionError):
                next(iter(loader))
        if then.startswith("a barrier"):
            dist.barrier()
        if rank or then.endswith("all load"):
            loader.load_state_dict(state)
        if then.endswith("a barrier"):
            dist.barrier()
        return in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=20), lopsided())


@pytest.mark.parametrize("steps", [0, 3])
def test_all_ranks_may_load_a_state_while_one_holds_the_iterator_of_a_peek(steps, short_graces):
    def body(rank):
        earlier = make()
        before = in_lockstep(islice(earlier, steps))
        state, loader = earlier.state_dict(), make()
        if rank == 0:
            next(held := iter(loader))  # noqa: F841
        dist.barrier()
        loader.load_state_dict(state)
        return before + in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=20), lopsided())


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("looks", [(6, 0), (0, 6), (8, 3), (1, 5)])
def test_ranks_may_look_at_different_numbers_of_batches_before_all_load(looks, late, short_graces):
    def body(rank):
        loader = make()
        state = loader.state_dict()
        dist.barrier()
        time.sleep(0.1 * (rank == late))
        with warnings.catch_warnings(action="ignore"):  # A rank may be alone in its look.
            list(islice(loader, looks[rank]))
        loader.load_state_dict(state)
        return in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=10), lopsided())


def test_one_rank_may_reload_its_own_state_between_epochs():
    def body(rank):
        in_lockstep(loader := make())
        if rank == 0:
            loader.load_state_dict(loader.state_dict())
        return in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=10), lopsided())


@pytest.mark.parametrize(("most", "by"), [(8, "load"), (None, "load"), (8, "set_epoch")])
def test_ranks_that_stopped_at_different_steps_may_begin_the_epoch_again(most, by, short_graces):
    def body(rank):
        loader = make()
        state = loader.state_dict()
        dist.barrier()
        with warnings.catch_warnings(action="ignore"):  # Rank 0 may end the pass alone.
            list(islice(loader, 3 if rank else most))  # Batches change hands in the first three.
        dist.barrier()
        if by == "load":
            loader.load_state_dict(state)
        else:
            loader.set_epoch(0)
        return in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=5), lopsided())


@pytest.mark.parametrize(
    ("bad_steps", "saves_each_step"), [((3, 3), False), ((3, 4), False), ((4, 3), True)]
)
def test_two_ranks_that_go_on_after_errors_meet_again(bad_steps, saves_each_step):
    def body(rank):
        batches, errors, state = [], [], None

        def fails_once(x):
            if len(batches) == bad_steps[rank] and not errors:
                raise OSError
            return x

        loader = sp.DataLoader(even().map(fails_once), 8)
        dist.barrier()
        while not loader.epoch:
            try:
                for batch in loader:
                    dist.barrier()
                    batches.append(flat(batch))
                    state = saves_each_step and loader.state_dict()
            except OSError as error:
                errors.append(error)
                time.sleep(0.2 * rank)
                loader.load_state_dict(state or loader.state_dict())
        assert errors
        return batches

    assert_level(run_ranks(2, body, timeout=15), even())


def test_a_rank_may_take_a_state_after_a_peek_when_another_has_begun_again():
    def body(rank):
        next(iter(loader := make()))
        if rank == 0:
            time.sleep(0.2)
            loader.state_dict()
        return in_lockstep(loader)

    assert_level(run_ranks(2, body, timeout=15), lopsided())


def test_a_rank_that_drops_many_loaders_deletes_no_key_that_a_slower_one_needs(monkeypatch):
    decide = Exchange.decide

    def decide_slowly(exchange, step, *, level):
        time.sleep(0.1 * (dist.get_rank() == 0 and level))
        return decide(exchange, step, level=level)

    def body(rank):
        loaders = [sp.DataLoader(lopsided(), size) for size in range(4, 10)]
        for loader in loaders[:-1]:
            list(loader)
        monkeypatch.setattr(Exchange, "decide", decide_slowly)
        batches = list(map(flat, loaders[-1]))
        while loaders:
            del loaders[-1]
        return batches

    assert_level(run_ranks(2, body, timeout=20), lopsided())


def skipping_bad_batches(rank):
    batches = (
        batch for n, batch in enumerate(sp.DataLoader(even(), 2)) if not (rank and n in (5, 9))
    )
    return in_lockstep(islice(batches, 20))


def drawing_from_two_loaders(rank):
    iterators, choices = [iter(sp.DataLoader(even(), size)) for size in (2, 3)], random.Random(rank)
    both = iterators * 3  # A few steps together, and then each rank waits in another loader.
    draws = [*both, *[iterators[rank]] * 4, *(choices.choice(iterators) for _ in range(10))]
    return in_lockstep(map(next, draws))


@pytest.mark.filterwarnings("ignore:shardpipes. rank . (is iterating|has finished)")
@pytest.mark.parametrize("loop", [skipping_bad_batches, drawing_from_two_loaders])
def test_ranks_may_take_different_numbers_of_batches_between_collectives(loop, short_graces):
    assert list(map(len, run_ranks(2, loop))) == [20, 20]


def test_the_stages_of_a_pipeline_are_levelled_apart():
    def body(rank):
        stage, replica = divmod(rank, 2)
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][stage]
        time.sleep(
            [0, 0.2, 0.3, 0.1][rank]
        )  # so that the first two to come are of different stages
        loader = sp.DataLoader(lopsided(rank=replica, world_size=2), 4)
        if stage:
            dist.recv(torch.zeros(1), replica)
        batches = in_lockstep(loader, group)
        if not stage:
            dist.send(torch.zeros(1), replica + 2)
        return batches

    by_rank = run_ranks(4, body)
    assert by_rank[:2] == by_rank[2:]
    assert_level(by_rank[:2], lopsided())


@pytest.mark.parametrize("how", ["another loader", "two batches", "before a load", "two loaders"])
def test_other_ways_for_rank_0_to_look_at_the_data(how, short_graces):
    def body(rank):
        loader, held = make(), None
        state = make().state_dict()
        if rank == 0 and how == "two batches":
            list(islice(held := iter(loader), 2))
        elif rank == 0:
            next(iter(make() if how == "another loader" else loader))
            if how == "two loaders":
                next(iter(make(3)))
        if how == "two batches":
            dist.barrier()
            loader.set_epoch(0)
        elif how == "before a load":
            loader.load_state_dict(state)
        steps = []
        for batch in loader:
            dist.barrier()
            steps.append((flat(batch), loader.state_dict()))
            dist.barrier()
        assert in_lockstep(resumed(steps[0][1])) == [batch for batch, _ in steps[1:]]
        return [batch for batch, _ in steps], held is None

    def resumed(state):
        loader = make()
        loader.load_state_dict(state)
        return loader

    assert_level([batches for batches, _ in run_ranks(2, body)], lopsided())


@pytest.mark.filterwarnings("ignore:shardpipes. rank . is iterating")
@pytest.mark.parametrize("mistake", ["after a load or skip", "batch size"])
def test_ranks_that_cannot_meet_because_they_differ_raise(mistake, short_graces):
    def body(rank):
        loader = make(4 + rank * (mistake == "batch size"))
        if rank == 0 and mistake != "batch size":
            loader.load_state_dict(loader.state_dict())
        batches, errors = iter(loader), []
        for _ in range(5):
            try:
                errors or next(batches)
            except sp.StateError as error:
                errors.append(str(error))
            dist.barrier()
        return errors

    assert mistake in "".join(flat(run_ranks(2, body)))


def test_a_short_last_step_in_a_loop_with_collectives_warns():
    def body(rank):
        batches = iter(sp.DataLoader(sp.source(range(11)).sharding_filter().filter(lambda x: True)))
        in_lockstep(islice(batches, 5))
        with pytest.warns(sp.ShardpipesWarning, match="collective in that step will hang"):
            return len(list(batches))

    assert run_ranks(2, body) == [1, 0]


def test_a_rank_that_is_a_whole_pass_late_gets_its_own_share_of_each(short_graces):
    def body(rank):
        sp.DataLoader(even())  # as for training
        dist.barrier()
        time.sleep(0.45 * (rank == 0))
        passes = [flat(list(make())) for _ in range(2)]
        return [gathered(samples) for samples in passes]

    for by_rank in run_ranks(2, body)[0]:
        assert sorted(flat(by_rank)) == sorted(lopsided())


def test_nothing_is_said_of_a_rank_that_is_late_for_a_later_epoch(short_graces):
    def body(rank):
        loader = sp.DataLoader(even(), 4)
        dist.barrier()
        list(loader)
        time.sleep(1.2 * rank)
        return flat(list(loader))

    assert sorted(flat(run_ranks(2, body))) == sorted(even())


def test_a_rank_that_is_slow_between_epochs_is_waited_for_by_one_with_few_batches(short_graces):
    def body(rank):
        loader, epochs = sp.DataLoader(numbers().filter(lambda x: x < 60), 4), [[], [], []]
        for epoch, batches in enumerate(epochs):
            time.sleep(0.9 * (epoch == rank + 1))  # as for a validation
            for step, batch in enumerate(loader, 1):
                batches.append(flat(batch))
                if step % 6 == 0:
                    dist.barrier()
        return epochs

    for by_rank in zip(*run_ranks(2, body), strict=True):
        assert_level(by_rank, range(60))


def test_a_state_after_a_peek_by_a_rank_with_no_batches_of_its_own_loads():
    def body(rank):
        loader, resumed = (sp.DataLoader(numbers().filter(lambda x: x < 30), 4) for _ in range(2))
        next(iter(loader))
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        return in_lockstep(resumed) == in_lockstep(batches)

    assert run_ranks(2, body) == [True, True]


def test_a_peek_does_not_keep_the_data_alive():
    class Rows(list):
        pass

    def body(rank):
        alive = weakref.ref(rows := Rows(range(90)))
        next(iter(sp.DataLoader(sp.source(rows).sharding_filter().filter(bool), 4)))
        del rows
        gc.collect()
        return alive() is None

    assert run_ranks(2, body) == [True, True]


def test_a_rank_that_has_received_more_than_it_sent_is_not_taken_to_skip_a_list():
    def body(rank):
        loader = sp.DataLoader(range(12), 2)
        if rank:
            dist.send(torch.zeros(1), 0)
        else:
            for sender in (1, 2):
                dist.recv(torch.zeros(1), sender)
        dist.barrier()
        time.sleep(0.3 if rank == 2 else 0.6)
        return [len(list(loader)) for _ in range(2)]

    assert run_ranks(3, body) == [[2, 2]] * 3


def test_a_list_on_one_rank_alone_raises_by_the_next_pass(short_graces):
    def body(rank):
        together = sp.DataLoader(range(10), 5)
        assert [len(list(together)) for _ in range(2) if dist.barrier() is None]
        if rank == 0:
            with pytest.warns(sp.ShardpipesWarning, match="only rank 0 iterates"):
                list(sp.DataLoader(list(range(90)), 5))
            with pytest.raises(sp.PipeOrderError, match=r"only rank 0 iterates.*unsharded"):
                list(sp.DataLoader(list(range(90)), 5))

    run_ranks(2, body)


def on_tcp(body):
    """Run `body` on two ranks whose store is in rank 0's process. Returns those that end well."""
    context, port = multiprocessing.get_context("fork"), free_port()
    results = context.SimpleQueue()

    def main(rank):
        address, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=60)
        dist.init_process_group("gloo", address, timeout, 2, rank)
        results.put((rank, body(rank, address) if body.__code__.co_argcount > 1 else body(rank)))

    processes = [context.Process(target=main, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    return dict(results.get() for process in processes if process.exitcode == 0)


@pytest.mark.parametrize("same_machine", [True, False])
@pytest.mark.parametrize(
    ("in_loader", "message"), [(True, "still loading"), (False, "not asked for its next batch")]
)
def test_a_wait_for_a_killed_rank_raises_and_names_it(
    in_loader, message, same_machine, monkeypatch
):
    if not same_machine:
        monkeypatch.setattr(waiting, "_WARNING_SECONDS", 0.3)
        monkeypatch.setattr(waiting, "group_timeout_seconds", lambda: 1.5)
        monkeypatch.setattr(signs_of_life, "_pid_namespace", lambda: str(os.getpid()))

    def body(rank):
        steps = 0

        def die(x):
            if rank and steps == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            return x

        batches = iter(sp.DataLoader(even().map(die) if in_loader else even(), 4))
        for _ in range(4):
            next(batches)
            dist.barrier()
            steps += 1
        die(None) if not in_loader else None
        if same_machine:
            with pytest.raises(RuntimeError, match="the process of rank 1 has ended"):
                list(batches)
            return
        with (
            pytest.warns(sp.ShardpipesWarning, match="waited .* for rank 1"),
            pytest.raises(TimeoutError, match=f"for rank 1, after .*{message}"),
        ):
            list(batches)

    assert on_tcp(body) == {0: None}


@pytest.mark.parametrize("stops", [False, True])
def test_the_process_that_holds_the_store_may_exit_first(stops):
    def body(rank):
        batches = []
        for batch in islice(make(), 2 if stops and rank == 0 else None):
            time.sleep(0.02 * rank)
            batches.append(flat(batch))
        return batches

    by_rank = on_tcp(body)
    assert len(by_rank) == 2
    if not stops:
        assert_level(by_rank.values(), lopsided())


def test_a_new_process_group_can_use_the_same_port():
    def body(rank, address):
        first = in_lockstep(loader := make())
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)
        dist.init_process_group("gloo", address, timedelta(seconds=20), 2, rank)
        batches = first, in_lockstep(loader)
        dist.barrier()
        return batches

    for by_rank in zip(*on_tcp(body).values(), strict=True):
        assert_level(by_rank, lopsided())


def test_a_rank_saves_the_last_position_of_one_that_was_killed():
    def body(rank):
        loader = sp.DataLoader(even(), 4)
        batches = iter(loader)
        in_lockstep(islice(batches, 3))
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        next(batches)
        return json.loads(loader.state_dict()["rank_0"])["others"]["1"]["steps"]

    assert on_tcp(body) == {0: 3}


def test_a_forked_child_leaves_the_store_alone():
    def body(rank):
        loader = make()
        batches = iter(loader)
        seen = in_lockstep(islice(batches, 2))
        if (child := os.fork()) == 0:
            with pytest.warns(sp.ShardpipesWarning, match="lacks the position"):
                loader.state_dict()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        return seen + in_lockstep(batches)

    assert_level(list(on_tcp(body).values()), lopsided())


def test_the_store_does_not_grow_with_steps_or_passes():
    def body(rank):
        loader, counts = sp.DataLoader(lopsided(2000), 2), []
        for _ in range(8):
            steps = len(list(loader))
            dist.barrier()
            counts.append(default_store().num_keys())
            dist.barrier()
        return steps, counts

    steps, counts = on_tcp(body)[0]
    assert steps > 128
    assert counts[-1] - counts[-3] < 20
