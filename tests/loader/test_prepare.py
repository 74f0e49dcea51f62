"""sp.prepare: every row of its table."""

import pickle
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import flat, run_ranks

DATA = list(range(45))


class Shuffling:
    """A sampler with no length, whose order comes from `shuffle`."""

    def __init__(self, shuffle=None, generator=None):
        self.shuffle_with, self.generator = shuffle, generator

    def __iter__(self):
        indices = list(DATA)
        (self.shuffle_with or self.generator.shuffle)(indices)
        yield from indices


class Buckets:
    """A batch sampler that makes 9 batches of various sizes."""

    def __iter__(self):
        indices = iter(torch.randperm(45).tolist())
        return (list(islice(indices, size)) for size in range(1, 10))

    def __len__(self):
        return 9


class KnowsItsRank:
    def __init__(self, rank):
        self.rank, self.epoch = rank, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(DATA, 45)[self.rank :: 2])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Annotating(DataLoader):
    def __init__(self, note):
        super().__init__(DATA, 5, shuffle=True)
        self.note = note

    def __iter__(self):
        return ((self.note, batch) for batch in super().__iter__())


def epochs_of(loader, epochs=3):
    return [flat(list(loader)) for _ in range(epochs)]


def on_ranks(ranks, make, epochs=3):
    """Each epoch's samples over all ranks, which are seeded differently and step together."""

    def body(rank):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(rank)
        loader, passes = make(rank), []
        for _ in range(epochs):
            passes.append([])
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                passes[-1] += flat(batch)
        return passes

    return [flat(list(shares)) for shares in zip(*run_ranks(ranks, body), strict=True)]


def assert_fresh_cover(epochs):
    assert [sorted(epoch) for epoch in epochs] == [DATA] * len(epochs)
    assert len(set(map(tuple, epochs))) == len(epochs)


def simulated(ranks, loader, **options):
    """Each rank's batches, with the rank taken from torchrun's variables."""
    shares = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(ranks))
        for rank in range(ranks):
            patch.setenv("RANK", str(rank))
            prepared = sp.prepare(loader, **options)
            length = len(prepared)
            shares.append([flat(batch) for batch in prepared])
            assert len(shares[-1]) == length
    return shares


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: sp.prepare(DataLoader(DATA, 4, shuffle=True, num_workers=2)),
        lambda rank: sp.prepare(DataLoader(DATA, 4, True, num_workers=2, persistent_workers=True)),
        lambda rank: sp.prepare(sp.prepare(DataLoader(DATA, 4), shuffle=True)),
        lambda rank: sp.prepare(
            DataLoader(DATA, 4, sampler=SubsetRandomSampler(DATA), num_workers=1)
        ),
        lambda rank: sp.prepare(
            DataLoader(
                DATA, 4, sampler=SubsetRandomSampler(DATA, torch.Generator().manual_seed(rank))
            )
        ),
        lambda rank: sp.prepare(DataLoader(DATA, 4, sampler=Shuffling(random.shuffle))),
        lambda rank: sp.prepare(DataLoader(DATA, 4, sampler=Shuffling(np.random.shuffle))),
        lambda rank: sp.prepare(
            DataLoader(DATA, 4, sampler=Shuffling(None, np.random.default_rng()))
        ),
        lambda rank: sp.prepare(DataLoader(DATA, 4, sampler=Shuffling(None, random.Random()))),
        lambda rank: sp.prepare(DataLoader(DATA, batch_sampler=Buckets())),
        lambda rank: sp.prepare(
            DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 4, False))
        ),
        lambda rank: sp.prepare(
            DataLoader(DATA, 4, sampler=DistributedSampler(DATA), num_workers=1)
        ),
        lambda rank: sp.prepare(
            DataLoader(DATA, batch_sampler=BatchSampler(DistributedSampler(DATA), 4, False))
        ),
        lambda rank: sp.prepare(
            DataLoader(
                np.array(DATA), None, sampler=BatchSampler(DistributedSampler(DATA), 4, False)
            )
        ),
        lambda rank: sp.prepare(DataLoader(sp.source(DATA).shuffle().sharding_filter(), 4)),
        lambda rank: sp.prepare(DataLoader(sp.source(DATA), 4, shuffle=True, num_workers=2)),
        lambda rank: sp.prepare(DataLoader(sp.source(DATA).batch(4).collate(), None), shuffle=True),
        lambda rank: sp.prepare(sp.prepare(sp.DataLoader(DATA, 4), shuffle=True)),
    ],
)
def test_ranks_cover_the_data_in_equal_steps_and_a_fresh_order(make):
    assert_fresh_cover(on_ranks(3, make))


@given(
    st.integers(0, 40),
    st.integers(1, 4),
    st.sampled_from([None, 1, 2, 5]),
    st.sampled_from(["keep", "pad", "drop", "drop_last"]),
)
def test_the_steps_are_those_of_a_pipe(size, ranks, batch, remainder):
    drop_last = remainder == "drop_last" and batch is not None
    remainder = remainder.replace("drop_last", "keep")
    data = range(size)
    pipes = [
        sp.source(data).sharding_filter(rank=rank, world_size=ranks, remainder=remainder)
        for rank in range(ranks)
    ]
    if not size and remainder == "pad":
        expected = [[]] * ranks
    else:
        expected = [list(pipe.batch(batch or 1, drop_last)) for pipe in pipes]
    for sampler in (None, list(data)):
        loader = DataLoader(data, batch, sampler=sampler, drop_last=drop_last)
        assert simulated(ranks, loader, remainder=remainder) == expected


def test_long_orders_cross_chunks():
    data = range(20_001)
    for loader in (
        DataLoader(data, 7, True),
        DataLoader(data, 7, sampler=SubsetRandomSampler(data)),
    ):
        assert sorted(flat(simulated(2, loader))) == list(data)


@pytest.mark.parametrize("argument", [None, True, False])
@pytest.mark.parametrize("flag", [None, True, False])
@pytest.mark.parametrize("kind", ["map-style", "pipe", "shuffled pipe"])
def test_the_argument_beats_the_flag_which_beats_the_pipe(kind, flag, argument):
    data = {"map-style": DATA, "pipe": sp.source(DATA), "shuffled pipe": sp.source(DATA).shuffle()}
    loader = sp.prepare(DataLoader(data[kind], 4, shuffle=flag), shuffle=argument)
    shuffled = next(one for one in (argument, flag, kind == "shuffled pipe") if one is not None)
    if shuffled:
        assert_fresh_cover(epochs_of(loader))
    else:
        assert epochs_of(loader) == [DATA] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(DATA, 4, shuffle=True),
        lambda: DataLoader(DATA, 4, sampler=SubsetRandomSampler(DATA), num_workers=1),
        lambda: DataLoader(DATA, batch_sampler=Buckets()),
        lambda: DataLoader(sp.source(DATA), 4, shuffle=True),
    ],
)
def test_seeds_and_epochs(make):
    order = epochs_of(sp.prepare(make(), seed=3), 6)
    assert not set(map(tuple, order)) & set(map(tuple, epochs_of(sp.prepare(make(), seed=4))))
    loader = sp.prepare(make(), seed=3)
    for epoch in (0, 1, 1):
        loader.sampler.set_epoch(epoch)
        assert flat(list(loader)) == order[epoch]
    held = iter(loader)
    next(held)
    assert flat(list(loader)) == order[3]
    del held
    batches = iter(loader)
    loader.sampler.set_epoch(0)
    assert [flat(list(batches)), flat(list(loader))] == order[:2]


def test_a_distributed_sampler_is_kept_and_its_epoch_advanced():
    sampler, twin = (DistributedSampler(DATA, 2, 1, seed=5) for _ in range(2))
    loader = sp.prepare(DataLoader(DATA, 4, sampler=sampler))
    assert loader.sampler is sampler
    for epoch, named in [(0, False), (1, False), (1, True), (7, True), (8, False)]:
        twin.set_epoch(epoch)
        if named:
            sampler.set_epoch(epoch)
        assert flat(list(loader)) == list(twin)


def test_a_weighted_sampler_is_split_and_not_replaced():
    weights = [index < 5 for index in DATA]
    loader = DataLoader(DATA, 4, sampler=WeightedRandomSampler(weights, 30))
    (whole,), shares = simulated(1, loader), simulated(2, loader)
    assert set(flat(whole)) == set(range(5))
    assert [flat(share) for share in shares] == [flat(whole)[0::2], flat(whole)[1::2]]


def test_an_endless_sampler_is_split(monkeypatch):
    class Endless:
        def __iter__(self):
            return (index % 45 for index in count())

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert flat(list(islice(sp.prepare(DataLoader(DATA, 2, sampler=Endless())), 2))) == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({"shuffle": True}, 1),
        ({"sampler": SubsetRandomSampler(DATA)}, 1),
        ({"batch_sampler": BatchSampler(SubsetRandomSampler(DATA), 1, False)}, 1),
        ({"shuffle": True, "batch_size": 2}, 0),
        ({"shuffle": False}, 0),
    ],
)
def test_a_shuffled_pass_repeats_an_index_only_for_a_rank_with_no_last_batch(options, repeats):
    loader = DataLoader(DATA, **options)
    first, second = simulated(2, loader)
    assert len(first) == len(second) or options == {"shuffle": False}
    assert len(flat(first + second)) == len(DATA) + repeats
    assert sorted(flat(simulated(2, loader, remainder="keep"))) == DATA


def test_a_batch_sampler_keeps_its_batches_whole():
    loader = DataLoader(DATA, batch_sampler=Buckets())
    (whole,) = simulated(1, loader)
    with pytest.warns(UserWarning, match="uneven: 1 of 2.*remainder='pad'"):
        assert simulated(2, loader) == [whole[0::2], whole[1::2]]
    assert simulated(2, loader, remainder="pad") == [whole[0::2], [*whole[1::2], whole[0]]]
    assert simulated(2, loader, remainder="drop") == [whole[0:8:2], whole[1::2]]


def test_a_sampler_that_knows_its_rank_needs_shard_false():
    def make(rank, **options):
        return sp.prepare(DataLoader(DATA, 4, sampler=KnowsItsRank(rank)), **options)

    def body(rank):
        loader = make(rank)
        if rank == 0:
            list(loader)
        dist.barrier()
        if rank == 1:
            with pytest.raises(sp.StateError, match="pass shard=False"):
                list(loader)

    assert_fresh_cover(on_ranks(2, lambda rank: make(rank, shard=False)))
    run_ranks(2, body)


def test_the_epoch_can_be_named_on_the_users_own_sampler():
    sampler = KnowsItsRank(0)
    loader = sp.prepare(DataLoader(DATA, 4, sampler=sampler), shard=False)
    sampler.set_epoch(4)
    assert epochs_of(loader, 2) == [random.Random(epoch).sample(DATA, 45)[::2] for epoch in (4, 5)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: sp.prepare(DataLoader(DATA, 4, shuffle=True), seed=rank), "seed is 1 here"),
        (lambda rank: sp.prepare(DataLoader(DATA[rank:], 4)), "length is 44 here"),
        (lambda rank: sp.prepare(DataLoader(DATA, 4 + rank)), "batch size is 5 here"),
    ],
)
def test_ranks_that_disagree_raise(make, message):
    def body(rank):
        loader = make(rank)
        if rank == 0:
            next(iter(loader))
        dist.barrier()
        if rank == 1:
            with pytest.raises(sp.StateError, match=message):
                list(loader)

    run_ranks(2, body)


@pytest.mark.parametrize("data", [DATA, sp.source(DATA)], ids=["map-style", "pipe"])
def test_without_a_split_every_rank_gets_everything(data):
    shares = simulated(2, DataLoader(data, 4), shard=False)
    assert [flat(share) for share in shares] == [DATA, DATA]
    sp.configure(dataset_distribution="random_seed_offset")
    assert_fresh_cover([flat(share) for share in simulated(2, DataLoader(data, 4), shuffle=True)])


@pytest.mark.parametrize("data", [DATA, sp.source(DATA)], ids=["map-style", "pipe"])
def test_model_parallel_peers_get_the_same_batches(data):
    def body(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        return flat(list(sp.prepare(DataLoader(data, 4), shuffle=True, group=groups[rank % 2])))

    shares = run_ranks(4, body)
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert sorted(shares[0] + shares[2]) == DATA


def test_another_iterable_is_refused_on_several_ranks_unless_it_is_split(monkeypatch):
    loader = DataLoader(Stream(), 4)
    prepared = sp.prepare(loader)
    assert flat(list(prepared)) == flat(list(loader))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for use in (lambda: list(prepared), lambda: sp.prepare(loader)):
        with pytest.raises(sp.PipeOrderError, match=r"a Stream.*sharding_filter.*shard=False"):
            use()
    assert sp.prepare(loader, shard=False) is loader
    loader = DataLoader(sp.source(DATA).sharding_filter().as_dataset(), 4)
    assert sp.prepare(loader) is loader


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (DataLoader(DATA, sampler=DATA), {"shuffle": True}),
        (DataLoader(DATA, batch_sampler=[DATA]), {"shuffle": True}),
        (DataLoader(Stream()), {"shuffle": True, "shard": False}),
        (DataLoader(sp.source(DATA).shuffle(seed=1), shuffle=False), {"seed": 2}),
    ],
)
def test_an_argument_that_loses_is_ignored_with_a_warning(loader, options):
    with pytest.warns(UserWarning, match=f"ignores {next(iter(options))}="):
        assert flat(list(sp.prepare(loader, **options))) == DATA


@pytest.mark.parametrize(
    ("loader", "name", "agrees", "contradicts"),
    [
        (DataLoader(DATA, sampler=DistributedSampler(DATA, 1, 0, False)), "shuffle", False, True),
        (DataLoader(DATA, sampler=DistributedSampler(DATA, 1, 0)), "remainder", "pad", "drop"),
        (DataLoader(DATA, sampler=SubsetRandomSampler(DATA)), "shuffle", True, False),
        (DataLoader(sp.source(DATA).sharding_filter(remainder="pad")), "remainder", "pad", "drop"),
    ],
)
def test_an_argument_that_contradicts_the_loader_raises(loader, name, agrees, contradicts):
    assert sorted(flat(list(sp.prepare(loader, **{name: agrees})))) == DATA
    with pytest.raises(ValueError, match=f"leave {name}= out"):
        sp.prepare(loader, **{name: contradicts})


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize("pipe", [sp.source(DATA).sharding_filter(), sp.source(DATA).unsharded()])
def test_a_remainder_does_not_contradict_a_pipe_that_names_none(pipe, remainder):
    with pytest.warns(sp.ShardpipesWarning, match="ignores remainder="):
        assert flat(list(sp.prepare(DataLoader(pipe), remainder=remainder))) == DATA


def test_a_group_that_the_pipe_is_not_split_over_raises():
    def body(rank):
        alone = [torch.distributed.new_group([number]) for number in range(2)][rank]
        loader = DataLoader(sp.source(DATA).sharding_filter())
        assert flat(list(sp.prepare(loader, group=torch.distributed.group.WORLD))) == DATA[rank::2]
        with pytest.raises(ValueError, match="leave group= out"):
            sp.prepare(loader, group=alone)

    run_ranks(2, body)


@pytest.mark.parametrize("data", [DATA, sp.source(DATA)], ids=["map-style", "pipe"])
def test_other_arguments_are_kept_and_the_given_loader_is_unchanged(data):
    arguments = {
        "batch_size": 4,
        "num_workers": 2,
        "collate_fn": tuple,
        "drop_last": True,
        "timeout": 60,
        "worker_init_fn": abs,
        "generator": torch.Generator(),
        "prefetch_factor": 3,
        "persistent_workers": True,
    }
    loader = DataLoader(data, multiprocessing_context="fork", **arguments)
    before = list(loader)
    attributes = dict(vars(loader))
    prepared = sp.prepare(loader, shuffle=True)
    assert isinstance(prepared, DataLoader)
    assert {name: getattr(prepared, name) for name in arguments} == arguments
    assert prepared.multiprocessing_context is loader.multiprocessing_context
    assert [(type(batch), len(batch)) for batch in prepared] == [(tuple, 4)] * len(prepared)
    assert (vars(loader), list(loader)) == (attributes, before)


def test_an_sp_loader_keeps_its_epoch_and_its_loaded_state():
    loader = sp.DataLoader(DATA, 5, shuffle=True)
    list(loader)
    assert epochs_of(sp.prepare(loader)) == epochs_of(loader)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), flat(list(batches))
    loader.load_state_dict(state)
    assert flat(list(sp.prepare(loader))) == rest


def test_a_subclass_over_a_pipe_is_not_dropped_silently():
    class WithDefaults(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, batch_size=None)

    class Doubling(WithDefaults):
        def __iter__(self):
            return (2 * item for item in super().__iter__())

    assert list(sp.prepare(WithDefaults(sp.source(DATA)))) == DATA
    with pytest.raises(TypeError, match=r"Doubling.__iter__.*Subclass sp.DataLoader"):
        sp.prepare(Doubling(sp.source(DATA)))


def test_a_sampler_disturbs_no_generator():
    sampler = SubsetRandomSampler(DATA, torch.Generator())

    def states():
        tensors = torch.get_rng_state(), sampler.generator.get_state()
        return flat([*tensors]), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    loader = sp.prepare(DataLoader(DATA, 4, sampler=sampler, generator=torch.Generator()))
    assert sorted(flat(list(loader))) == DATA
    assert states() == before


def test_a_subclass_keeps_its_behaviour():
    loader = sp.prepare(Annotating("note"))
    assert isinstance(loader, Annotating)
    notes, batches = zip(*loader, strict=True)
    assert (set(notes), sorted(flat(list(batches)))) == ({"note"}, DATA)


@pytest.mark.parametrize("data", [DATA, sp.source(DATA), Stream()], ids=type)
def test_a_device(data):
    loader = sp.prepare(DataLoader(data, 15), shard=False, device="meta")
    assert [batch.device.type for batch in loader] == ["meta"] * 3


@pytest.mark.parametrize("data", [DATA, sp.source(DATA)], ids=["map-style", "pipe"])
def test_a_pickled_copy_goes_on_with_the_next_epoch(data):
    loader = sp.prepare(DataLoader(data, 4, shuffle=True))
    list(loader)
    assert epochs_of(pickle.loads(pickle.dumps(loader))) == epochs_of(loader)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (DATA, {}, "takes a torch DataLoader"),
        (DataLoader(DATA), {"remainder": "wrap"}, "remainder must be"),
        (DataLoader(DATA), {"seed": 0.5}, "seed must be"),
        (DataLoader(DATA), {"shuffle": "yes"}, "shuffle must be"),
        (DataLoader(DATA), {"group": "dp"}, "group must be"),
        (None, {}, r"Use sp\.DataLoader"),
    ],
)
def test_bad_input(loader, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.prepare(loader or StatefulDataLoader(DATA), **options)
