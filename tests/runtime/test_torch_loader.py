"""Pipes under torch's own DataLoader, in one rank."""

import gc
import pickle
import weakref
from functools import partial
from itertools import islice
from operator import add

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import consumer, flat

IN_ORDER = list(range(40))
WORKER_OPTIONS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def loader_of(pipe, **options):
    return DataLoader(pipe, batch_size=None, **options)


def seeded():
    return sp.source(IN_ORDER).shuffle(seed=5).sharding_filter()


def order(epoch):
    return consumer(seeded(), epoch=epoch)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("chain", "by_default"),
    [
        (lambda pipe: pipe.shuffle().sharding_filter(), True),
        (lambda pipe: pipe.shuffle().set_shuffle(False).sharding_filter(), False),
        (lambda pipe: pipe.sharding_filter().map(int), False),
        (lambda pipe: pipe.batch(4), False),
    ],
)
def test_the_shuffle_table(chain, by_default, stream, workers):
    for flag, shuffled in ((None, by_default), (True, True), (False, False)):
        pipe = chain(sp.source((lambda: IN_ORDER) if stream else IN_ORDER))
        items = flat(list(loader_of(pipe, shuffle=flag, num_workers=workers)))
        assert sorted(items) == IN_ORDER
        assert (items != IN_ORDER) == shuffled


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_the_kth_pass_is_epoch_k(options):
    pipe = seeded()
    loader = loader_of(pipe, **options)
    for epoch in range(2):
        torch.manual_seed(0)  # so that the loader's own seed repeats
        assert list(loader) == order(epoch)
    next(iter(loader))
    assert list(pipe) == order(0)
    assert list(loader) == order(3)
    pipe.set_epoch(10)
    assert [list(loader), list(loader)] == [order(10), order(11)]
    pipe.set_epoch(10)
    assert list(loader) == order(10)


def test_direct_iteration_counts_only_finished_passes():
    pipe = seeded()
    next(iter(pipe))
    assert [list(pipe), list(pipe)] == [order(0), order(1)]


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_manual_seed_governs_a_pipe_without_a_seed(options):
    def passes(torch_seed, epoch=None):
        torch.manual_seed(torch_seed)
        pipe = sp.source(IN_ORDER).shuffle()
        if epoch is not None:
            pipe.set_epoch(epoch)
        loader = loader_of(pipe, **options)
        return list(loader), list(loader)

    first, second = passes(1)
    assert first != second
    assert sorted(second) == IN_ORDER
    assert (first, second) == passes(1) != passes(2)
    assert passes(1, epoch=3) == passes(2, epoch=3)


def test_ranks_without_a_process_group_ignore_the_loaders_seed():
    items = []
    for rank in range(2):
        torch.manual_seed(rank)
        items += loader_of(sp.source(IN_ORDER).shuffle().sharding_filter(rank=rank, world_size=2))
    assert sorted(items) == IN_ORDER


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_lambdas_settings_and_epochs_reach_spawned_workers(context):
    sp.configure(dataset_distribution="random_seed_offset")
    offset = 100
    pipe = sp.source(IN_ORDER).shuffle(seed=5).sharding_filter(rank=0, world_size=2)
    pipe = pipe.map(lambda x: x + offset).map(partial(add, -offset))
    loader = loader_of(
        pipe, num_workers=2, multiprocessing_context=context, persistent_workers=True
    )
    assert [list(loader), list(loader)] == [order(0), order(1)]
    pipe.set_epoch(7)
    assert list(loader) == order(7)


def test_eleven_samples_on_two_workers_all_arrive_in_one_order():
    def load():
        pipe = sp.source(range(11)).shuffle(seed=1).sharding_filter()
        return flat(list(DataLoader(pipe, batch_size=2, num_workers=2)))

    assert sorted(load()) == list(range(11))
    assert load() == load()


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_batches_do_not_depend_on_workers(workers):
    pipe = sp.source(range(15)).shuffle(seed=0).batch(5, drop_last=True)
    assert list(loader_of(pipe, num_workers=workers)) == consumer(pipe)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory():
    loader = loader_of(seeded().batch(8).collate(), num_workers=2, pin_memory=True)
    assert flat(list(loader)) == order(0)


@pytest.mark.parametrize("options", WORKER_OPTIONS)
@pytest.mark.parametrize("wrap", [lambda pipe: pipe, IterableWrapper, partial(Mapper, fn=int)])
def test_each_loader_keeps_its_own_flag(wrap, options):
    dataset = wrap(pipe := seeded())
    on, off, unset = (loader_of(dataset, shuffle=flag, **options) for flag in (True, False, None))
    assert [list(on), list(off), list(unset)] == [order(0), IN_ORDER, order(2)]
    assert list(on) == order(3)
    assert list(pipe) == order(0)


@pytest.mark.parametrize("make", [DataLoader, StatefulDataLoader])
def test_the_flag_stays_with_a_loader_that_is_copied_or_rebuilt(make):
    pipe = sp.source(IN_ORDER).sharding_filter()
    loader = make(pipe, None, shuffle=True)
    for other in (
        pickle.loads(pickle.dumps(loader)),
        loader_of(loader.dataset),
        sp.prepare(loader),
    ):
        assert (items := list(other)) != IN_ORDER == sorted(items)
    assert list(pipe) == IN_ORDER


def test_the_data_is_not_pickled_by_torchs_graph_walk():
    class Unpicklable(list):
        def __reduce_ex__(self, protocol):
            raise AssertionError("pickled")

    assert sorted(loader_of(sp.source(Unpicklable(IN_ORDER)), shuffle=True)) == IN_ORDER


class Wrapper(IterableDataset):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        return iter(self.pipe)


class Building(IterableDataset):
    def __iter__(self):
        yield from sp.source(IN_ORDER).shuffle().sharding_filter()


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_a_hidden_pipe_gets_a_new_epoch_in_each_pass_however_it_ends(options):
    loader = loader_of(Wrapper(pipe := seeded()), **options)
    assert [list(islice(loader, 9)) for _ in range(3)] == [order(epoch)[:9] for epoch in range(3)]
    pipe.set_epoch(7)
    assert [list(loader), list(loader)] == [order(7), order(8)]
    loader = loader_of(Building(), **options)
    unseeded = sp.source(IN_ORDER).shuffle()
    assert [list(loader) for _ in range(3)] == [list(unseeded) for _ in range(3)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hidden_pipe_counts_across_wrappers_but_not_a_first_peek(workers):
    pipe = seeded()
    peeks = [next(iter(loader_of(Wrapper(pipe), num_workers=workers))) for _ in range(3)]
    assert peeks == [order(epoch)[0] for epoch in (0, 0, 1)]
    assert list(loader_of(Wrapper(pipe), num_workers=workers)) == order(2)


def test_a_loader_is_freed_with_its_data_set():
    dataset = Wrapper(seeded())
    for workers in (0, 1):
        next(iter(loader_of(dataset, num_workers=workers)))
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None


def test_a_seeded_pipe_that_each_pass_builds_anew_says_that_it_repeats():
    class Seeded(IterableDataset):
        def __iter__(self):
            return iter(seeded())

    with pytest.raises(UserWarning, match=r"__init__.*set_epoch"):  # warnings are errors here
        list(loader_of(Seeded(), num_workers=2))


def test_set_epoch_reaches_a_hidden_pipe_in_persistent_workers():
    pipe = seeded()
    loader = loader_of(Wrapper(pipe), num_workers=2, persistent_workers=True)
    for epoch in (4, 2):
        pipe.set_epoch(epoch)
        assert list(loader) == order(epoch)
    assert list(loader) == order(3)


def test_stateful_dataloader_refuses_to_resume_a_bare_pipe():
    loader = StatefulDataLoader(seeded(), batch_size=4)
    next(iter(loader))
    resumed = StatefulDataLoader(seeded(), batch_size=4)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(sp.StateError, match="as_dataset"):
        iter(resumed)
