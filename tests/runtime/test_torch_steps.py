"""Equal steps, an exact `len` and agreement between the ranks, under torch's own DataLoader."""

import os
import re
import warnings
from contextlib import contextmanager
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import Mapper
from torchdata.nodes import Loader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import flat, run_ranks
from shardpipes.datapipes.iter import IterableWrapper


@contextmanager
def as_rank(rank, ranks):
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
        yield


def epoch_of(loader):
    """The batches as lists, after checking that `len` gives their number beforehand."""
    length, batches = len(loader), [flat(batch) for batch in loader]
    assert len(batches) == length
    return batches


def on_ranks(ranks, make):
    shares = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            shares.append(epoch_of(make()))
    return shares


def numbers(size, **sharding):
    return sp.source(range(size)).shuffle(seed=3).sharding_filter(**sharding)


class Wrapper(IterableDataset):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        yield from self.pipe

    def __len__(self):
        return len(self.pipe)


@given(
    size=st.integers(0, 70),
    ranks=st.integers(1, 4),
    batch_size=st.sampled_from([None, 1, 2, 5, 16]),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
)
@example(size=33, ranks=2, batch_size=16, drop_last=False, shuffle=True)
@example(size=31, ranks=2, batch_size=16, drop_last=True, shuffle=True)
def test_the_batches_are_those_of_our_own_loader(size, ranks, batch_size, drop_last, shuffle):
    options = {"batch_size": batch_size, "drop_last": drop_last and bool(batch_size)}
    shares = on_ranks(ranks, lambda: DataLoader(numbers(size), shuffle=shuffle, **options))
    assert shares == on_ranks(
        ranks, lambda: sp.DataLoader(numbers(size), shuffle=shuffle, **options)
    )
    can_be_cut = (batch_size or 1) > 1 and size >= ranks
    if shuffle or can_be_cut:
        assert len(set(map(len, shares))) == 1
    if not options["drop_last"]:
        assert set(flat(shares)) == set(range(size))
        assert len(flat(shares)) == size + (0 if can_be_cut or not shuffle else -size % ranks)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}],
    ids=["no workers", "fork", "persistent"],
)
def test_real_ranks_make_equal_steps_with_each_sample_once(options):
    def body(rank):
        pipe = sp.source(range(33)).sharding_filter()
        loader = DataLoader(pipe, batch_size=16, shuffle=True, **options)
        assert len(pipe) == len(loader.dataset) == 17 - rank
        return epoch_of(loader), epoch_of(loader)

    for shares in zip(*run_ranks(2, body), strict=True):
        assert list(map(len, shares)) == [2, 2]
        assert sorted(flat(list(shares))) == list(range(33))


@pytest.mark.parametrize(("drop_last", "last"), [(False, [4]), (True, [])])
@pytest.mark.parametrize("make", [lambda: numbers(100), lambda: numbers(100).as_dataset()])
def test_workers_make_len_batches(make, drop_last, last):
    batches = epoch_of(DataLoader(make(), 16, num_workers=2, drop_last=drop_last))
    assert list(map(len, batches)) == [16] * 6 + last
    assert flat(batches) == list(numbers(100))[: len(flat(batches))]


def test_spawned_workers_learn_the_batch_size_the_flag_and_a_hidden_pipes_epoch():
    spawn = {"num_workers": 1, "multiprocessing_context": "spawn"}
    with as_rank(1, 2):
        assert epoch_of(DataLoader(numbers(33), 16, shuffle=False, **spawn)) == [
            list(range(1, 30, 2)),
            [31],
        ]
    dataset, twin = ChainDataset([numbers(9)]), numbers(9)
    assert list(DataLoader(dataset, None)) == list(twin)
    assert list(DataLoader(dataset, None, **spawn)) == list(twin)


def test_keep_and_direct_iteration_never_repeat():
    shares = on_ranks(2, lambda: DataLoader(numbers(5, remainder="keep"), None))
    assert shares == on_ranks(2, lambda: numbers(5)) == on_ranks(2, lambda: numbers(5).as_dataset())
    assert sorted(flat(shares)) == list(range(5))


class FiveCrops(Wrapper):
    def __iter__(self):
        return (item for item in self.pipe for _ in range(5))

    def __len__(self):
        return 5 * len(self.pipe)


@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        FiveCrops,
        lambda pipe: Mapper(pipe, int),
        lambda pipe: ChainDataset([pipe, numbers(3)]),
    ],
)
@pytest.mark.parametrize(("size", "batch_size"), [(33, 16), (15, 4), (5, 4), (5, None)])
def test_a_wrapped_pipe_gives_equal_steps_however_its_items_are_used(wrap, size, batch_size):
    first, second = on_ranks(2, lambda: DataLoader(wrap(numbers(size)), batch_size))
    assert len(first) == len(second)
    assert set(flat(first + second)) == set(range(size))


@pytest.mark.parametrize(("shuffle", "repeats"), [(True, 1), (False, 0)])
def test_a_wrapped_pipe_repeats_only_in_a_shuffled_pass(shuffle, repeats):
    shares = on_ranks(2, lambda: DataLoader(Mapper(numbers(33), int), 16, shuffle=shuffle))
    assert len(flat(shares)) == 33 + repeats


def test_a_datapipe_has_the_same_steps():
    def make():
        return DataLoader(IterableWrapper(range(33)).sharding_filter(), 16, shuffle=True)

    assert list(map(len, on_ranks(2, make))) == [2, 2]


def test_a_node_gives_every_rank_a_last_item():
    for rank in range(2):
        with as_rank(rank, 2):
            assert len(list(Loader(numbers(5).as_node()))) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_its_equal_steps(workers):
    def make(batch_size=4):
        return StatefulDataLoader(numbers(17).as_dataset(), batch_size, num_workers=workers)

    with as_rank(1, 2):
        whole, loader, resumed, changed = epoch_of(make()), make(), make(), make(2)
        assert list(map(len, whole)) == [4, 3, 1]
        list(islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        assert list(map(flat, resumed)) == whole[2:]
        assert epoch_of(resumed) == epoch_of(loader) != whole
        next(iter(loader))
        changed.load_state_dict(loader.state_dict())
        with pytest.raises(sp.StateError, match=r"batch_size=4.*batch_size=2"):
            list(changed)


@pytest.mark.exhaustive
def test_lightning_trains_on_every_sample():
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(flat(batch))

        def configure_optimizers(self):
            return None

    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(max_epochs=2, accelerator="cpu", **off).fit(
            Model(), DataLoader(sp.source(range(100)), 16, shuffle=True, num_workers=2)
        )
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100))
    assert seen[:100] != seen[100:]


def test_only_an_uncounted_training_pass_is_told_to_use_our_loader():
    def body(rank):
        pipe = numbers(20).filter(lambda x: x % 3)
        with pytest.warns(sp.ShardpipesWarning, match=r"because filter.*Use sp.DataLoader"):
            list(DataLoader(pipe, 2))
        stream = sp.source(lambda: range(21)).shuffle().sharding_filter().batch(2, drop_last=True)
        assert len(list(DataLoader(stream, None))) == 5
        for dataset in (numbers(20).filter(bool), Wrapper(numbers(20).filter(bool))):
            with warnings.catch_warnings(record=True, action="always") as caught:
                list(sp.fullsync(DataLoader(dataset, 2)))
            assert not any("may be uneven" in str(warning.message) for warning in caught)
        return flat(list(DataLoader(numbers(20).filter(lambda x: x % 3), 2, shuffle=False)))

    assert sorted(flat(run_ranks(2, body))) == [x for x in range(20) if x % 3]


@pytest.mark.parametrize("make", [DataLoader, sp.DataLoader])
def test_a_loader_needs_a_shard_on_several_ranks(make):
    with as_rank(1, 2):
        with pytest.raises(sp.PipeOrderError, match=r"no \.sharding_filter\(\).*\.unsharded\(\)"):
            list(make(sp.source(range(4))))
        assert flat(list(make(sp.source(range(4)).unsharded()))) == list(sp.source(range(4)))
        assert flat(list(make(sp.source(lambda: [7], presharded="all")))) == [7]


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_tasks_that_know_no_rank_raise(name, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert len(list(DataLoader(numbers(4)))) == 4
    monkeypatch.setenv(name, "2")
    for loader in (
        *(make(numbers(4)) for make in (DataLoader, sp.DataLoader)),
        *(make(sp.source(range(4))) for make in (DataLoader, sp.DataLoader)),
        sp.prepare(DataLoader(range(4))),
    ):
        with pytest.raises(sp.PipeOrderError, match=f"(?=.*{name} is 2).*unsharded"):
            list(loader)
    for pipe in (numbers(4).unsharded(), numbers(4, rank=0, world_size=1)):
        assert len(list(DataLoader(pipe))) == 4
    assert len(list(sp.source(range(4)))) == 4
    for pipe in (numbers(4), numbers(4).as_dataset()):
        assert next(iter(pipe)) in range(4)
        with pytest.raises(sp.PipeOrderError, match=f"{name} is 2"):
            list(pipe)


def _rows(rank, **options):
    rows = [{"id": number} for number in range(200)]
    return sp.source(rows[::-1] if rank else rows, **options).sharding_filter()


def _at_epoch(rank):
    pipe = sp.source(range(8)).shuffle().sharding_filter()
    if rank:
        pipe.set_epoch(0)
    return pipe


def test_ranks_that_disagree_raise():
    cases = {
        "differ in content or order.*fingerprint=": lambda rank: DataLoader(_rows(rank)),
        "content or order.*unsharded": lambda rank: sp.DataLoader(_rows(rank)),
        "seed is": lambda rank: DataLoader(
            sp.source(range(8)).shuffle(seed=rank).sharding_filter()
        ),
        "data is": lambda rank: DataLoader(numbers(8 + rank), num_workers=1),
        "batch size is": lambda rank: DataLoader(numbers(8), 2 + rank),
        "the epoch is": lambda rank: DataLoader(_at_epoch(rank)),
    }

    def body(rank):
        messages = []
        for make in cases.values():
            try:
                next(iter(make(rank)))
                messages.append("")
            except sp.StateError as error:
                messages.append(str(error))
            dist.barrier()
        torch.manual_seed(rank)
        for pipe in (_rows(rank, fingerprint="own"), _rows(rank).unsharded()):
            assert len(list(DataLoader(pipe, 100, shuffle=True))) == len(pipe) // 100
        return messages

    for pattern, *messages in zip(cases, *run_ranks(2, body), strict=True):
        assert re.search(pattern, "".join(messages))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_that_looked_at_a_hidden_pipe_alone_is_noticed(workers):
    def train(*, looks, barrier=False, sets_epoch=False):
        pipe = numbers(16)
        loader, seen = DataLoader(Wrapper(pipe), 2, num_workers=workers), []
        if looks:
            list(islice(loader, 3))
        if barrier:
            dist.barrier()
        for epoch in range(2):
            if sets_epoch:
                pipe.set_epoch(epoch)
            try:
                seen += flat(list(loader))
            except sp.StateError as error:
                seen = str(error)
            dist.barrier()
        return seen

    def body(rank):
        return (
            train(looks=rank == 0),
            train(looks=rank == 0, barrier=True),
            train(looks=rank == 0, sets_epoch=True),
            train(looks=True),
        )

    *alone, with_set_epoch, together = zip(*run_ranks(2, body), strict=True)
    for results in alone:
        assert re.search("but another on epoch.*set_epoch", str(results))
    for shares in (with_set_epoch, together):
        assert sorted(flat(list(shares))) == sorted([*range(16)] * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.DataLoader(numbers(40), 2),
        lambda: sp.prepare(DataLoader(range(40), 2, shuffle=True)),
    ],
)
def test_a_rank_that_looked_at_our_loader_alone_raises_in_the_first_steps(make):
    def body(rank):
        loader, messages = make(), []
        if rank == 0:
            list(islice(loader, 3))
        batches = iter(loader)
        for _ in range(5):
            try:
                next(batches, None)
            except sp.StateError as error:
                messages.append(str(error))
                batches = iter(())
            dist.barrier()
        return messages

    assert re.search("but another on epoch.*set_epoch", str(run_ranks(2, body)))


def test_uneven_ranks_may_each_repeat_their_loader():
    def body(rank):
        loader = DataLoader(Wrapper(numbers(8)), 2)
        for _ in range(4 + 4 * rank):
            list(loader)
            for _ in range(2 - rank):
                dist.barrier()
        return len(list(loader))

    assert run_ranks(2, body) == [2, 2]
