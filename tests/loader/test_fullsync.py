"""sp.fullsync on real gloo ranks."""

import re
import warnings
from itertools import chain, count, islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import flat, run_ranks

quietly = pytest.mark.filterwarnings("ignore:shardpipes. fullsync ended")


def uneven(**sharding):
    halves = sp.source(range(90), part_sizes=[45, 45]).shuffle(algo="py1s")
    return halves.sharding_filter(**sharding).filter(lambda x: x < 45 or x % 2)


def one_epoch(loader, group=None):
    """The batches of a loop with a collective in each step, and its warnings."""
    batches = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in loader:
            dist.all_reduce(torch.ones(1), group=group)
            batches.append(flat(batch))
    return batches, [str(one.message) for one in caught if "fullsync" in str(one.message)]


@pytest.mark.parametrize("make", [sp.DataLoader, DataLoader])
def test_a_filter_that_empties_a_rank(make):
    def body(rank):
        files = sp.source(range(40), part_sizes=[10] * 4).sharding_filter(by="file")
        return one_epoch(sp.fullsync(make(files.filter(lambda x: x < 10), 2)))

    for batches, (warning,) in run_ranks(2, body):
        assert batches == []
        assert "with 5 batches undelivered, on 1 of 2 ranks" in warning


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe: sp.DataLoader(pipe, 2, num_workers=2, persistent_workers=True),
        lambda pipe: DataLoader(pipe.set_epoch(0) or pipe, 2),
        lambda pipe: StatefulDataLoader(pipe.as_dataset(), 2),
        lambda pipe: pipe.batch(2),
    ],
)
def test_ranks_stop_together_and_stay_in_the_same_epoch(make):
    def lopsided(rank):
        # Rank 0 has more left than is counted, so its pass is not read to the end.
        pipe = sp.source(range(900)).shuffle().sharding_filter()
        return pipe.filter(lambda x: rank == 0 or x < 20)

    def body(rank):
        synced, alone = sp.fullsync(make(lopsided(rank))), make(lopsided(rank))
        epochs = [one_epoch(synced) for _ in range(3)]
        for batches, (warning,) in epochs:
            assert batches == [flat(batch) for batch in alone][: len(batches)] != []
            assert "batches undelivered" in warning
        return [len(batches) for batches, _ in epochs]

    first, second = run_ranks(2, body)
    assert first == second


def test_level_ranks_lose_nothing_and_get_no_warning():
    def body(rank):
        return one_epoch(sp.fullsync(sp.DataLoader(range(21), 4)))

    (first, warned), (second, warned_too) = run_ranks(2, body)
    assert (sorted(flat(first + second)), warned + warned_too) == (list(range(21)), [])


def test_an_endless_rank_is_not_counted_to_its_end():
    def body(rank):
        stream = sp.source(lambda: islice(count(), 3 if rank else None), presharded="all")
        return one_epoch(sp.fullsync(sp.DataLoader(stream.sharding_filter(), 1)))

    for batches, (warning,) in run_ranks(2, body):
        assert batches == [[0], [1], [2]]
        assert "at least 101 batches" in warning


@quietly
def test_the_state_counts_only_delivered_batches():
    def body(rank):
        loader = sp.fullsync(sp.DataLoader(uneven(), 4))
        steps = [(flat(batch), loader.state_dict(gather=True)) for batch in loader]
        states = [state for _, state in steps]
        after_loop, epoch, second = loader.state_dict(), loader.epoch, flat(list(loader))
        for step, state in enumerate(states, 1):
            loader = sp.fullsync(sp.DataLoader(uneven(), 4))
            loader.load_state_dict(state)
            assert flat(list(loader)) == flat([batch for batch, _ in steps[step:]])
            assert flat(list(loader)) == second
        loader.load_state_dict(after_loop)
        assert flat(list(loader)) == second
        return len(steps), epoch, len(list(sp.DataLoader(uneven(), 4)))

    (steps, epoch, alone), (other_steps, other_epoch, other_alone) = run_ranks(2, body)
    assert alone != other_alone
    assert (steps, epoch) == (other_steps, other_epoch) == (min(alone, other_alone), 1)


def test_a_batch_lost_to_a_failed_collective_is_not_counted(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("a peer has died")

    def body(rank):
        loader = sp.fullsync(sp.DataLoader(uneven(), 4))
        batches = iter(loader)
        next(batches)
        before = loader.state_dict()
        monkeypatch.setattr(dist, "all_reduce", fail)
        with pytest.raises(RuntimeError, match="a peer has died"):
            next(batches)
        return loader.state_dict() == before

    assert run_ranks(2, body) == [True, True]


def test_only_the_pipes_group_takes_part():
    def body(rank):
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
        loader = sp.fullsync(sp.DataLoader(uneven(group=group), 4))
        epochs = [one_epoch(loader, group)[0] for _ in range(1 + rank % 2)]
        return epochs[0]

    shares = run_ranks(4, body)
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert len(shares[0]) == len(shares[2]) > 0
    assert not set(flat(shares[0])) & set(flat(shares[2]))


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
    loader, plain = sp.fullsync(sp.DataLoader(uneven(), 4)), sp.DataLoader(uneven(), 4)
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    plain.set_epoch(3)
    assert [flat(list(batches)), flat(list(loader))] == [flat(list(plain)), flat(list(plain))]
    assert sp.fullsync(loader) is loader
    assert not hasattr(sp.fullsync([1]), "state_dict")


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="iterated in every epoch"):
        sp.fullsync(iter([1]))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(sp.fullsync([1]))


def lopsided():
    """On three ranks, one has a tenth of the batches of another."""
    pipe = sp.source(range(300)).sharding_filter()
    return pipe.filter(lambda x: x < (25, 140, 300)[x % 3])


def sharing(state=None, **options):
    loader = sp.fullsync(sp.DataLoader(lopsided(), 2, collate_fn=list, **options), share=True)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def left_out(loader):
    """An epoch's batches, and the number that a warning says were left out."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = list(loader)
    counts = re.findall(r"with (\d+) batches undelivered", "".join(str(w.message) for w in caught))
    return batches, sum(map(int, counts))


@pytest.mark.parametrize("options", [{}, {"lanes": 6, "num_workers": 2}, {"lanes": 2}])
def test_sharing_levels_the_ranks_and_resumes_exactly_at_every_step(options):
    def body(rank):
        own = list(sp.DataLoader(lopsided(), 2, collate_fn=list, **options))
        whole, left = left_out(sharing(**options))
        loader = sharing(**options)
        states = [(loader.state_dict(), loader.state_dict(gather=True)) for _ in islice(loader, 25)]
        for step in range(1, 26, 8 if "num_workers" in options else 1):
            assert left_out(sharing(states[step - 1][0], **options)) == (whole[step:], left)
        return own, whole, left, states[20][1]

    own, whole, left, states = zip(*run_ranks(3, body), strict=True)
    made, delivered = (sorted(chain(*one)) for one in (own, whole))
    assert [len(one) for one in whole] == [len(made) // 3] * 3
    assert set(left) == {len(made) % 3}
    assert [batch for batch in made if batch in delivered] == delivered

    rest, left = zip(*run_ranks(2, lambda _: left_out(sharing(states[0], **options))), strict=True)
    again = sorted(chain(*rest, *(one[:21] for one in whole)))
    assert (len(again), len(rest[0])) == (len(made) - left[0], len(rest[1]))
    assert [batch for batch in made if batch in again] == again


@pytest.mark.filterwarnings("ignore:shardpipes. (the state has no position|fullsync ended)")
def test_rank_0s_state_alone_and_skip_find_their_way_through_a_hand_over():
    def body(rank):
        whole, loader, states = list(sharing()), sharing(), [None] * 3
        loader.skip(20)
        dist.all_gather_object(states, loader.state_dict())
        assert list(sharing(states[0])) == list(loader) == whole[20:]
        if rank != 1:
            with pytest.raises(sp.StateError, match="lacks the positions"):
                sharing(states[1])

    run_ranks(3, body)


def test_any_loader_can_share_tensors_within_its_group():
    def body(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        pipe = sp.source(range(16)).sharding_filter(group=group).filter(lambda x: x % 2)
        return flat(list(sp.fullsync(DataLoader(pipe, 2), share=True)))

    shares = run_ranks(4, body)
    assert shares[0] == shares[1]
    assert (len(shares[0]), sorted(shares[0] + shares[2])) == (4, list(range(1, 16, 2)))


def test_another_stateful_loader_is_refused_for_sharing():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with pytest.raises(TypeError, match=r"repeat samples\. Use sp\.DataLoader"):
        sp.fullsync(StatefulDataLoader(range(4)), share=True)
