"""sp.fullsync on real gloo ranks."""

import warnings
from functools import partial
from itertools import chain, count, islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import flat, run_ranks

KEPT = [x for x in range(60) if x < (5, 27, 60)[x % 3]]


def lopsided(**sharding):
    """Three ranks have 1, 5 and 10 batches of two."""
    return sp.source(range(60)).sharding_filter(**sharding).filter(KEPT.__contains__)


def one_epoch(loader, group=None):
    """The batches of a loop with a collective in each step, and its warnings."""
    batches = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for batch in loader:
            dist.all_reduce(torch.ones(1), group=group)
            batches.append(flat(batch))
    return batches, [str(one.message) for one in caught if "shardpipes" in str(one.message)]


def test_ranks_that_run_out_are_given_batches_and_only_the_last_step_repeats_any():
    shares = [(0, 0, 0), (2, 2, 2), (0, 0, 6), (1, 0, 0), (0, 1, 1), (1, 5, 10), (9, 8, 0)]

    def body(rank):
        return [one_epoch(sp.fullsync(range(100 * rank, 100 * rank + one[rank]))) for one in shares]

    for sizes, by_rank in zip(shares, zip(*run_ranks(3, body), strict=True), strict=True):
        made = [100 * rank + number for rank, size in enumerate(sizes) for number in range(size)]
        steps = [flat(list(step)) for step in zip(*(own for own, _ in by_rank), strict=True)]
        assert len(steps) == -(-len(made) // 3)
        assert sorted(chain(*map(set, steps))) == made
        lacking = -len(made) % 3
        for _, messages in by_rank:
            said = [f"repeats a batch on {lacking} of" in message for message in messages]
            assert said == [True] * bool(lacking)


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe: DataLoader(pipe, 2, num_workers=1),
        lambda pipe: StatefulDataLoader(pipe.as_dataset(), 2),
        lambda pipe: pipe.batch(2),
    ],
)
def test_any_loader_loses_nothing_in_any_epoch(make):
    def body(rank):
        loader = sp.fullsync(make(lopsided().local_shuffle(4)))
        return [one_epoch(loader)[0] for _ in range(2)]

    first, second = zip(*run_ranks(3, body), strict=True)
    for by_rank in (first, second):
        assert [len(batches) for batches in by_rank] == [6] * 3
        assert sorted(chain(*set(map(tuple, chain(*by_rank))))) == KEPT
    assert first != second


def test_only_the_pipes_group_takes_part():
    def body(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        pipe = sp.source(range(16)).sharding_filter(group=group).filter(lambda x: x % 2)
        loader = sp.fullsync(pipe.batch(2))
        epochs = [one_epoch(loader, group) for _ in range(1 + rank % 2)]
        return flat(epochs[0][0])

    shares = run_ranks(4, body)
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert (len(shares[0]), sorted(shares[0] + shares[2])) == (4, list(range(1, 16, 2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe: DataLoader(pipe.set_epoch(0) or pipe, 2),
        lambda pipe: StatefulDataLoader(pipe.as_dataset(), 2),
        lambda pipe: pipe.batch(2),
    ],
)
def test_without_sharing_ranks_stop_together_and_stay_in_the_same_epoch(make):
    def one_sided(rank):
        # Rank 0 has more left than is counted, so its pass is not read to the end.
        pipe = sp.source(range(900)).shuffle().sharding_filter()
        return pipe.filter(lambda x: rank == 0 or x < 20)

    def body(rank):
        synced, alone = sp.fullsync(make(one_sided(rank)), share=False), make(one_sided(rank))
        epochs = [one_epoch(synced) for _ in range(3)]
        for batches, (warning,) in epochs:
            with warnings.catch_warnings(action="ignore"):
                assert batches == [flat(batch) for batch in alone][: len(batches)] != []
            assert "batches undelivered, on 1 of 2 ranks" in warning
        return [len(batches) for batches, _ in epochs]

    first, second = run_ranks(2, body)
    assert first == second


def test_without_sharing_what_is_left_is_counted_unless_it_is_endless():
    def body(rank):
        stream = sp.source(lambda: islice(count(), 3 if rank else None), presharded="all")
        loaders = range(2), range(5 * rank), DataLoader(stream.sharding_filter(), 1)
        return [one_epoch(sp.fullsync(loader, share=False)) for loader in loaders]

    for level, emptied, endless in run_ranks(2, body):
        assert level == ([[0], [1]], [])
        assert (emptied[0], endless[0]) == ([], [[0], [1], [2]])
        assert "with 5 batches undelivered" in emptied[1][0]
        assert "at least 101 batches" in endless[1][0]


def stateful(state=None, **options):
    dataset = lopsided().local_shuffle(4).as_dataset()
    dataset.set_epoch(0)
    loader = sp.fullsync(StatefulDataLoader(dataset, 2, **options))
    if state is not None:
        loader.load_state_dict(state)
    return loader


@pytest.mark.filterwarnings("ignore:shardpipes. fullsync repeats")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stateful_loader_resumes_exactly_at_every_step_of_a_hand_over(options):
    make = partial(stateful, **options)

    def body(rank):
        loader = make()
        whole, states = zip(*((flat(one), loader.state_dict()) for one in loader), strict=True)
        states, second = [*states, loader.state_dict()], flat(list(loader))
        marked = ["shardpipes_hand_over" in state for state in states]
        assert marked == [False, *[True] * 5, False]
        for step in (2, 6) if options else range(1, 7):
            # The state is saved again before the resumed loader has made a step.
            loader = make(make(states[step - 1]).state_dict())
            assert tuple(map(flat, loader)) == whole[step:]
            assert flat(list(loader)) == second
        assert flat(list(make(states[-1]))) == second

    run_ranks(3, body)


def test_a_state_from_a_hand_over_loads_only_on_its_rank_and_in_its_format():
    stored = {"format": 1, "rank": "1 of 3"}

    def body(rank):
        list(islice(loader := stateful(), 3))
        state = loader.state_dict()
        refused = [({**stored, "format": 2}, "format 2.*upgrade"), ("", "damaged")]
        if rank == 1:
            assert state["shardpipes_hand_over"] == stored
        else:
            refused.append((stored, f"that of rank 1 of 3.*this is rank {rank} of 3"))
        for marker, message in refused:
            with pytest.raises(sp.StateError, match=message):
                stateful(state | {"shardpipes_hand_over": marker})

    run_ranks(3, body)


def test_another_kind_of_loader_is_not_saved_during_a_hand_over():
    class Numbers(list):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.loaded = state

    def body(rank):
        batches = iter(loader := sp.fullsync(Numbers(range(1 + 2 * rank))))
        next(batches)
        assert loader.state_dict() == {}
        next(batches)
        with pytest.raises(sp.StateError, match=r"its Numbers might.*share=False"):
            loader.state_dict()
        assert list(batches) == []
        loader.load_state_dict(loader.state_dict())
        assert loader.loaded == {}

    run_ranks(2, body)


def test_our_own_loader_is_returned_and_pads_a_short_last_step():
    def body(rank):
        results = []
        for pipe in (sp.source(range(5)), sp.source(range(9)).filter(lambda x: x < 5)):
            loader = sp.DataLoader(pipe.sharding_filter(), 1)
            assert sp.fullsync(loader) is sp.fullsync(loader, share=False) is loader
            results.append(one_epoch(loader))
        return results

    for (first, warned), (second, warned_too) in zip(*run_ranks(2, body), strict=True):
        assert (len(first), len(second), warned + warned_too) == (3, 3, [])
        assert set(flat(first + second)) == set(range(5))


def test_a_backend_without_the_cpu_gets_a_tensor_on_its_device(monkeypatch):
    def body(rank):
        def report_device(tensor, group):
            raise LookupError(tensor.device.type)

        monkeypatch.setattr(dist, "all_reduce", report_device)
        for config, device in [("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")]:
            monkeypatch.setattr(dist, "get_backend_config", lambda _, config=config: config)
            with pytest.raises(LookupError, match=device):
                list(sp.fullsync([1]))

    run_ranks(1, body)


def test_one_process():
    loader = sp.fullsync(DataLoader(lopsided(), 4))
    assert (flat(list(loader)), loader.batch_size) == (KEPT, 4)
    assert sp.fullsync(loader) is loader
    assert not hasattr(loader, "state_dict")


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="iterated in every epoch"):
        sp.fullsync(iter([1]))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(sp.fullsync([1]))
