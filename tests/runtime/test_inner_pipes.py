"""Pipes that other code in a worker iterates. Only what the data set yields is split."""

import os
import threading
import warnings
from collections import OrderedDict, deque
from itertools import islice

import pytest
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    IterableDataset,
    IterDataPipe,
    get_worker_info,
)
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from example_pipes import numbers
from helpers import flat, run_ranks
from shardpipes.testing import assert_resumable

ALL = list(range(100))
GLOBAL_PIPE = None
both_loaders = pytest.mark.parametrize("make", [DataLoader, sp.DataLoader])


class Mine(IterDataPipe):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        yield from self.pipe


class Plain(IterableDataset):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        return iter(self.pipe)


def sharded(size=100):
    return numbers(size).shuffle(seed=1).sharding_filter()


def named(pipe):
    pipe.set_epoch(0)
    return pipe


LOADERS = {
    "torch": lambda **options: DataLoader(sharded(4), None, **options),
    "ours": lambda **options: sp.DataLoader(sharded(4), None, **options),
    "datapipe": lambda **options: DataLoader(Mine(sharded(4)), None, **options),
    "iterable": lambda **options: DataLoader(Plain(named(sharded(4))), None, **options),
    "map-style": lambda **options: DataLoader(range(4), None, **options),
    "stateful": lambda **options: StatefulDataLoader(Plain(named(sharded(4))), None, **options),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_pipe_beside_the_data_set_is_whole(tmp_path, loader):
    (tmp_path / "vocab.txt").write_text("word\n" * 100)

    def sizes(*, of_shard=True):
        lines = sp.read_lines(tmp_path / "vocab.txt")
        last = lines.sharding_filter() if of_shard else lines
        return [len(list(one)) for one in (lines, lines.unsharded(), last)]

    def initialise(_):
        os.environ["SIZES"] = str(sizes(of_shard=loader in ("torch", "ours", "map-style")))

    def collate(_):
        return os.environ["SIZES"], str(sizes())

    batches = LOADERS[loader](num_workers=2, worker_init_fn=initialise, collate_fn=collate)
    assert list(batches) == [("[100, 100, 100]", "[100, 100, 100]")] * 4


def test_reading_the_data_sets_own_pipe_at_the_start_costs_it_nothing():
    pipe = sharded()

    def initialise(_):
        assert len(list(pipe)) == 100

    loader = DataLoader(pipe, None, num_workers=2, worker_init_fn=initialise)
    assert [list(loader), list(loader)] == [list(other := sharded()), list(other)]


def test_an_iterator_that_is_only_made_at_the_start_is_still_split():
    dataset = Plain(None)

    def initialise(_):
        dataset.pipe = iter(numbers(100).sharding_filter())

    assert sorted(DataLoader(dataset, None, num_workers=2, worker_init_fn=initialise)) == ALL


@both_loaders
def test_a_pipe_in_a_functions_own_thread_is_whole(make):
    def count(size):
        found = []
        thread = threading.Thread(target=lambda: found.extend(numbers(size)))
        thread.start()
        thread.join()
        return len(found)

    assert list(make(numbers(6).map(count), None, num_workers=2)) == list(range(6))


class Labelled(IterDataPipe):
    def __init__(self, listing, files):
        self.listing, self.files = listing, files

    def __iter__(self):
        classes = {name: label for label, name in enumerate(self.listing)}
        return ((name, classes.get(name)) for name in self.files)


@pytest.mark.parametrize("shuffle", [None, True])
def test_a_wrappers_class_table_is_whole_and_in_order(shuffle):
    dataset = Labelled(numbers(95).unsharded(), numbers(95).sharding_filter())
    pairs = DataLoader(dataset, None, shuffle, num_workers=2)
    assert sorted(pairs) == [[name, name] for name in range(95)]


@pytest.mark.parametrize("wrap", [Mine, Plain])
def test_a_wrapped_pipe_that_does_not_say_raises_if_that_matters(wrap, monkeypatch):
    with pytest.raises(sp.PipeOrderError, match=r"neither .sharding_filter\(\) nor .unsharded"):
        list(DataLoader(wrap(numbers(100)), None, num_workers=2))
    assert list(DataLoader(wrap(numbers(100)), None)) == ALL
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for workers in (0, 1):
        with pytest.raises(sp.PipeOrderError, match=r"no \.sharding_filter.*unsharded"):
            list(DataLoader(wrap(numbers(100)), None, num_workers=workers))


def test_a_table_that_does_not_say_is_whole_or_raises(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = Labelled(numbers(10), numbers(10).sharding_filter())
    assert list(DataLoader(dataset, None)) == [[name, name] for name in range(1, 10, 2)]
    with pytest.raises(sp.PipeOrderError, match="table of classes"):
        list(DataLoader(dataset, None, num_workers=2))


class Eager(Plain):
    def __iter__(self):
        return iter(list(self.pipe))


@pytest.fixture
def warned_in_workers(tmp_path, monkeypatch):
    def warned(loader):
        with warnings.catch_warnings(action="always"), open(tmp_path / "log", "w+") as log:
            monkeypatch.setattr(
                warnings, "showwarning", lambda text, *_: print(text, file=log, flush=True)
            )
            list(loader)
        return (tmp_path / "log").read_text()

    return warned


def test_a_share_that_is_loaded_at_the_start_must_be_split_there():
    def load(initialise):
        return sorted(DataLoader(Plain([]), None, num_workers=2, worker_init_fn=initialise))

    def whole(_):
        get_worker_info().dataset.pipe = list(sharded())

    def split(number):
        info = get_worker_info()
        info.dataset.pipe = list(sharded())[number :: info.num_workers]

    assert load(split) == ALL
    with pytest.raises(sp.PipeOrderError, match="read the pipe in its __iter__"):
        load(whole)


def test_workers_that_build_a_pipe_with_a_seed_say_that_its_order_stays(warned_in_workers):
    class Builder(IterableDataset):
        def __iter__(self):
            return iter(sharded())

    assert "set_epoch(n)" in warned_in_workers(DataLoader(Builder(), None, num_workers=1))


@pytest.mark.parametrize("place", ["global", "class", "closure"])
def test_a_pipe_that_iter_names_gets_a_new_order_in_each_pass(place, monkeypatch):
    enclosed, twin = sharded(20), sharded(20)
    monkeypatch.setitem(globals(), "GLOBAL_PIPE", sharded(20))

    class Reader(IterableDataset):
        shared = sharded(20)

        def __iter__(self):
            pipes = {"global": GLOBAL_PIPE, "class": self.shared, "closure": enclosed}
            return iter(pipes[place])

    loader = DataLoader(Reader(), None, num_workers=1)
    assert [list(loader), list(loader)] == [list(twin), list(twin)]


@pytest.mark.parametrize("whole", [False, True])
def test_torchs_own_datapipes_pass_a_pipe_on(whole):
    def pipe():
        return numbers(100).unsharded() if whole else numbers(100)

    beside = IterableWrapper(range(100, 200)).sharding_filter()
    assert sorted(DataLoader(Mapper(pipe(), int).shuffle(), None, num_workers=2)) == ALL
    joined = IterableWrapper(pipe()).concat(beside)
    assert sorted(DataLoader(joined, None, num_workers=2)) == list(range(200))


def test_a_table_beside_other_data_is_not_shuffled():
    dataset = Labelled(numbers(95).unsharded(), range(95)).sharding_filter()
    with pytest.raises(sp.PipeOrderError, match=r"may be a table.*set_shuffle\(True\)"):
        DataLoader(dataset, None, shuffle=True)
    dataset = Labelled(numbers(95).unsharded(), range(95)).shuffle().sharding_filter()
    pairs = list(DataLoader(dataset, None, shuffle=True, num_workers=2))
    assert pairs != sorted(pairs) == [[name, name] for name in range(95)]


def test_a_stream_that_may_split_a_pipe_again_is_refused():
    class Splitting(Plain):
        def __iter__(self):
            return islice(self.pipe, get_worker_info().id, None, 2)

    def load(pipe):
        return list(
            sp.DataLoader(sp.source(Splitting(pipe), presharded="workers"), None, num_workers=2)
        )

    with pytest.raises(sp.PipeOrderError, match=r"presharded='none'.*pipe\.unsharded"):
        load(sharded())
    assert sorted(load(sharded().unsharded())) == ALL


def test_a_wrapper_that_yields_a_whole_pipe_is_told_how_to_split_it():
    whole = sharded().set_shuffle(False).unsharded()
    for dataset in (Plain(Plain(whole)), Eager(whole)):
        with pytest.raises(sp.PipeOrderError, match=r"would be repeated.*rank=0.*lookup table"):
            list(DataLoader(dataset, 64, num_workers=2))
    mended = Mine(whole.sharding_filter(rank=0, world_size=1))
    for dataset in (whole, ChainDataset([whole]), mended):
        assert sorted(DataLoader(dataset, None, num_workers=2)) == ALL


@both_loaders
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("presharded", ["none", "all"])
def test_a_pipe_under_a_users_stage_comes_once_in_a_new_order(make, presharded, persistent):
    pipe = sp.source(Mine(sharded()), presharded=presharded).map(int)
    loader = make(pipe, None, num_workers=2, persistent_workers=persistent)
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == ALL
    assert first != second


def test_a_pipe_under_a_users_stage_is_split_over_ranks_once():
    def body(rank):
        for presharded in ("none", "workers"):
            twice = sp.source(Mine(sharded()), presharded=presharded).sharding_filter()
            with pytest.raises(sp.PipeOrderError, match=r"pipe\.apply"):
                list(sp.DataLoader(twice, None, num_workers=2))
        once = sp.source(Mine(sharded()), presharded="all").sharding_filter()
        return list(sp.DataLoader(once, None, num_workers=2))

    assert sorted(flat(run_ranks(2, body))) == ALL


def test_a_pipe_in_a_stream_resumes_in_a_later_epoch_and_lap():
    def make():
        loader = sp.DataLoader(sp.source(lambda: iter(sharded(20))).cycle(2), None)
        loader.set_epoch(3)
        return loader

    loader, resumed = make(), make()
    items = iter(loader)
    seen = list(islice(items, 27))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == (rest := list(items))
    assert sorted(seen + rest) == sorted([*range(20)] * 2)
    assert seen[:20] != (seen + rest)[20:]
    assert_resumable(lambda: sp.source(Mine(sharded(9)), presharded="none"))


def test_a_stream_that_reads_its_pipe_again_gets_another_order():
    inner = sharded(20)
    pipe = sp.source(lambda: [list(inner), list(inner)])
    pipe.set_epoch(1)
    assert len({tuple(order) for _ in range(3) for order in pipe}) == 6


def test_subsets_of_a_stream_over_a_shuffled_pipe_do_not_leak():
    train, test = sp.source(Mine(sharded()), presharded="none").random_split([1, 1], 0)
    members = sorted(test)
    assert sorted([*train, *members]) == ALL
    with pytest.warns(sp.ShardpipesWarning, match="keeps its first order.*key="):
        assert sorted(test) == members


def test_a_state_of_format_1_finishes_its_epoch_in_the_order_that_it_had():
    state = {
        **{"format": 1, "seed": 0, "distribution": "shard", "data": "a stream"},
        **{"pipe": "source.sharding_filter", "ranks": 1, "workers": 1},
        "rank_0": "[2,5,0,[[[5,null],5]]]",
    }
    for _ in range(2):  # and so does the state that is saved after it
        loader = sp.DataLoader(sp.source(lambda: iter(sharded(20))), None)
        loader.load_state_dict(state)
        state = loader.state_dict()
        with pytest.warns(sp.ShardpipesWarning, match="format 1"):
            assert list(loader) == list(sharded(20))[5:]
        assert list(loader) != list(sharded(20))


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_own_sharding_filter_splits_a_pipe_once(workers):
    def body(rank):
        datasets = [
            Mine(numbers(100)).shuffle().sharding_filter(),
            Mine(numbers(100).shuffle()).sharding_filter(),
        ]
        if workers:
            datasets.append(IterableWrapper([0, 50]).sharding_filter().map(_fifty_from).unbatch())
        return [list(DataLoader(one, None, num_workers=workers)) for one in datasets]

    for shares in zip(*run_ranks(2, body), strict=True):
        assert sorted(flat(list(shares))) == ALL
    with pytest.raises(RuntimeError, match="Sharding twice"):
        list(DataLoader(Mine(sharded()).sharding_filter(), None))


def _fifty_from(start):
    return list(sp.source(range(start, start + 50)))


def _own_part(items):
    return items[get_worker_info().id :: 2]


def test_a_table_beside_data_that_a_helper_splits_gets_no_warning():
    class Helped(Plain):
        def __iter__(self):
            return iter(_own_part(list(self.pipe)))

    assert sorted(DataLoader(Helped(numbers(100).unsharded()), None, num_workers=2)) == ALL


class SplitInGenerator(Plain):
    def __iter__(self):
        return (item for item in self.pipe if item % 2 == get_worker_info().id)


class SplitByProperty(Plain):
    @property
    def worker(self):
        return get_worker_info().id

    def __iter__(self):
        return islice(self.pipe, self.worker, None, 2)


class SplitByStaticMethod(Plain):
    @staticmethod
    def own_part(items):
        return _own_part(items)

    def __iter__(self):
        return iter(self.own_part(list(self.pipe)))


@pytest.mark.parametrize("wrap", [SplitInGenerator, SplitByProperty, SplitByStaticMethod])
def test_a_data_set_may_split_a_whole_pipe_anywhere_in_its_code(wrap):
    assert sorted(DataLoader(wrap(numbers(100).unsharded()), None, num_workers=2)) == ALL


@pytest.mark.parametrize("hold", [lambda pipe: OrderedDict({0: pipe}), lambda pipe: deque([pipe])])
def test_a_pipe_in_any_container_gets_a_new_order_in_each_pass(hold):
    class Holder(Plain):
        def __iter__(self):
            return iter(self.pipe[0])

    loader, twin = DataLoader(Holder(hold(sharded(20))), None, num_workers=1), sharded(20)
    assert [list(loader), list(loader)] == [list(twin), list(twin)]


def test_a_table_beside_data_that_worker_init_fn_splits_is_whole():
    def initialise(worker):
        get_worker_info().dataset.pipe.files = range(worker, 10, 2)

    dataset = Plain(Labelled(numbers(10).unsharded(), None))
    pairs = DataLoader(dataset, None, num_workers=2, worker_init_fn=initialise)
    assert list(pairs) == [[name, name] for name in range(10)]


def test_a_pass_does_not_count_for_a_global_that_has_an_attributes_name(monkeypatch):
    training, expected = sharded(), sharded()
    monkeypatch.setitem(globals(), "pipe", training)
    for _ in range(2):
        assert flat(list(DataLoader(Plain(training), 50, num_workers=1))) == list(expected)
        list(DataLoader(Plain(sharded()), 50, num_workers=1))
