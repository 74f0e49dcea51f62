"""A user's `IterDataPipe` subclass runs as a stage, or as a source."""

import gc
import pickle
import random
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardpipes as sp
from helpers import flat, run_ranks, simulate
from shardpipes.datapipes import functional_datapipe
from shardpipes.datapipes.iter import IterableWrapper, IterDataPipe, Mapper
from shardpipes.testing import assert_resumable


@functional_datapipe("plus")
class Plus(IterDataPipe[int]):
    """Adds `amount` to each item, and counts its passes."""

    amount = 0

    def __init__(self, source_dp, amount=1):
        super().__init__()
        self.source_dp, self.amount, self.passes = source_dp, amount, 0

    def __iter__(self):
        self.passes += 1
        for item in self.source_dp:
            yield item + self.amount

    def __len__(self):
        return len(self.source_dp)


class Chunks(IterDataPipe):
    """Keeps a buffer on itself, and has no `reset`."""

    def __init__(self, source):
        self.source, self.buffer = source, []

    def __iter__(self):
        for item in self.source:
            self.buffer.append(item)
            if len(self.buffer) == 3:
                yield list(self.buffer)
                self.buffer.clear()
        if self.buffer:
            yield list(self.buffer)
            self.buffer.clear()


class Count(IterDataPipe):
    """A source of the numbers below `stop`."""

    def __init__(self, stop):
        self.stop = stop

    def __iter__(self):
        yield from range(self.stop)

    def __len__(self):
        return self.stop


def shuffled_and_sharded(size=24):
    return IterableWrapper(range(size)).shuffle().sharding_filter()


def test_it_chains_and_keeps_its_attributes():
    pipe = IterableWrapper(range(3)).plus(amount=10)
    assert (isinstance(pipe, Plus), isinstance(pipe, IterDataPipe), isinstance(pipe, Count)) == (
        True,
        True,
        False,
    )
    assert (list(pipe), pipe.passes, pipe.amount) == ([10, 11, 12], 1, 10)
    pipe.amount = 20
    assert (list(pipe.plus().batch(2)), pipe.passes) == ([[21, 22], [23]], 2)
    assert (len(pipe), len(pipe.batch(2)), len(Count(5).plus())) == (3, 2, 5)
    assert "Plus" in repr(pipe)
    with pytest.raises(TypeError, match="no len"):
        len(Chunks(pipe))


@pytest.mark.filterwarnings("ignore:shardpipes. the ranks may be uneven")
@pytest.mark.parametrize("loader", [DataLoader, sp.DataLoader])
def test_the_shuffle_and_the_shard_before_it_work_on_ranks_and_workers(loader):
    def body(rank):
        batches = loader(Chunks(shuffled_and_sharded().plus(0)), None, num_workers=2)
        return [flat(list(batches)) for _ in range(2)]

    first, second = (flat(list(epoch)) for epoch in zip(*run_ranks(2, body), strict=True))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


@pytest.mark.parametrize("loader", [DataLoader, sp.DataLoader])
def test_the_loader_switches_the_shuffle_before_it(loader):
    assert list(loader(shuffled_and_sharded().plus(0), None, shuffle=False)) == list(range(24))
    unshuffled = IterableWrapper(range(24)).sharding_filter().plus(0)
    assert list(loader(unshuffled, None, shuffle=True)) != list(range(24))


def test_without_a_shard_or_before_it_no_sample_is_repeated():
    for pipe in (Count(24), Count(24).plus(0), Chunks(IterableWrapper(range(24)).shuffle())):
        assert sorted(flat(simulate(pipe, 1, 3))) == list(range(24))
        assert sorted(flat(simulate(pipe.shuffle().sharding_filter(), 2, 2))) == list(range(24))


def test_a_second_shuffle_may_follow_but_not_a_first():
    assert sorted(flat(simulate(shuffled_and_sharded().plus(0).shuffle(), 2))) == list(range(24))
    with pytest.raises(sp.PipeOrderError, match="only this rank's shard"):
        Count(4).sharding_filter().plus().shuffle()
    with pytest.raises(sp.PipeOrderError, match="sharded already"):
        shuffled_and_sharded().plus().sharding_filter()


def test_it_resumes_also_in_lanes_and_threads():
    assert_resumable(lambda: Chunks(shuffled_and_sharded()))
    assert_resumable(lambda: Count(9).shuffle().sharding_filter().plus(), num_workers=2)
    for options in ({"lanes": 4}, {"num_workers": 3, "worker_type": "thread"}):
        assert sorted(
            flat(list(sp.DataLoader(Chunks(shuffled_and_sharded(40)), None, **options)))
        ) == list(range(40))


def test_branches_and_broken_off_passes_share_no_buffer():
    chunks = Chunks(Count(7))
    next(iter(chunks))
    assert flat(list(chunks.mux(chunks))[::2]) == flat(list(chunks)) == list(range(7))


def test_the_audit_follows_it():
    assert sp.audit(Chunks(shuffled_and_sharded().plus(0)), world_size=2, num_workers=2).ok


class Joined(IterDataPipe):
    """Chains several inputs, and looks their items up in a table."""

    def __init__(self, pipes, table=None):
        self.pipes, self.table = pipes, table

    def __iter__(self):
        names = dict(self.table or ())
        for pipe in self.pipes.values() if isinstance(self.pipes, dict) else self.pipes:
            yield from (names.get(item, item) for item in pipe)


@pytest.mark.parametrize(
    "holder", [list, lambda two: dict(enumerate(two)), namedtuple("Two", "a b")._make]
)
def test_several_inputs_and_a_table(holder):
    table = IterableWrapper([(n, -n) for n in range(9)]).unsharded()
    pipe = Joined(holder([shuffled_and_sharded(9), shuffled_and_sharded(5)]), table)
    assert sorted(flat(simulate(pipe, 2, 2))) == sorted(-n for n in [*range(9), *range(5)])
    with pytest.raises(sp.PipeOrderError, match="sharded pipe with an unsharded one"):
        Joined(holder([shuffled_and_sharded(9), Count(3)]))


def test_it_may_chain_on_its_input_and_read_it_again():
    class Twice(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            for _ in range(2):
                yield flat(list(self.source.batch(5).plus([])))

    for share in simulate(Twice(shuffled_and_sharded()), 2):
        assert len(share[0]) == 12
    first, second = Twice(shuffled_and_sharded())
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))


class Drawing(IterDataPipe):
    """A source that shuffles itself with the seed that it is given."""

    def set_seed(self, seed):
        self.seed = seed

    def reset(self):
        self.rng = random.Random(self.seed)

    def __iter__(self):
        return iter(self.rng.sample(range(30), 30))


def test_all_consumers_get_one_seed_that_is_new_in_each_epoch():
    pipe = Drawing().sharding_filter()
    first, second = (flat(simulate(pipe, 2, 2, epoch)) for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


class ByWorker(Count):
    """A source that splits itself over the workers without declaring `presharded`."""

    def __iter__(self):
        info = get_worker_info()
        return (n for n in super().__iter__() if n % info.num_workers == info.id)


def test_a_datapipe_that_may_split_itself_must_say_so():
    with pytest.raises(sp.PipeOrderError, match="IterDataPipe, set an attribute named presharded"):
        list(sp.DataLoader(ByWorker(8), None, num_workers=2))

    class Declared(ByWorker):
        presharded = "workers"

    assert sorted(DataLoader(Declared(8), None, num_workers=2)) == list(range(8))

    class Seeded(Plus):
        def __iter__(self):
            self.seed = getattr(get_worker_info(), "id", 0)
            yield from self.source_dp

    class Splitting(Plus):
        def __iter__(self):
            info = get_worker_info()
            yield from ((n, info and info.num_workers) for n in self.source_dp)

    assert len(simulate(Seeded(shuffled_and_sharded(4)), 1, 2)[0]) == 4
    assert len(list(Splitting(shuffled_and_sharded(4)))) == 4
    with pytest.raises(sp.PipeOrderError, match=r"asks get_worker_info.*presharded = 'none'"):
        simulate(Splitting(shuffled_and_sharded(4)), 1, 2)
    Splitting.presharded = "none"
    assert len(simulate(Splitting(shuffled_and_sharded(4)), 1, 2)[0]) == 4


def test_a_long_chain_pickles_its_data_once():
    pipe = IterableWrapper(list(range(10_000)))
    size = len(pickle.dumps(pipe))
    for _ in range(12):
        pipe = pipe.plus()
    data = pickle.dumps(pipe)
    assert len(data) < 2 * size
    copy = pickle.loads(data)
    assert (next(iter(copy)), len(copy), copy.amount) == (12, 10_000, 1)


def test_a_class_form_can_be_subclassed():
    class Negated(Mapper):
        def __init__(self, source):
            super().__init__(source, lambda x: -x)

    class Padded(Negated):
        def __iter__(self):
            yield from super().__iter__()
            yield None

    assert (list(Negated(shuffled_and_sharded(1))), len(Negated(shuffled_and_sharded(3)))) == (
        [0],
        3,
    )
    assert list(Padded(Count(2))) == [0, -1, None]


def test_errors_name_the_class_and_bad_classes_are_refused():
    with pytest.raises(TypeError) as caught:
        list(IterableWrapper("a").plus())
    assert "Plus" in caught.value.__notes__[0]
    for name in ("map", "plus"):
        with pytest.raises(ValueError, match="already have a method"):
            functional_datapipe(name)(Count)
    assert functional_datapipe("plus")(Plus) is Plus
    with pytest.raises(TypeError, match="takes a subclass"):
        functional_datapipe("listed")(list)
    with pytest.raises(TypeError, match="needs an __iter__"):
        IterDataPipe()


class SplitInside(IterableDataset):
    """A data set that splits itself over the workers, as Hugging Face's streams do."""

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 12, info.num_workers))


class Wrapping(IterDataPipe):
    """A source that chains data sets which are not pipes."""

    def __init__(self, *datasets):
        self.datasets = datasets

    def __iter__(self):
        for dataset in self.datasets:
            yield from dataset


class EveryNth(Plus):
    """A stage that splits its input over the workers."""

    def __iter__(self):
        info = get_worker_info()
        return iter(list(self.source_dp)[info.id :: info.num_workers])


@pytest.mark.parametrize("loader", [DataLoader, sp.DataLoader])
def test_a_users_split_by_worker_before_the_shard_loses_nothing(loader):
    torch_pipe = torch.utils.data.datapipes.iter.IterableWrapper(SplitInside())
    pipe = Wrapping(SplitInside(), SplitInside()).concat(torch_pipe, EveryNth(Count(12)))
    assert sorted(loader(pipe, None, num_workers=2)) == sorted([*range(12)] * 4)


class Buckets(IterDataPipe):
    """Holds its inputs and buffers in nested containers, and iterates through a bound method."""

    def __init__(self, pairs):
        self.pairs, self.buckets = pairs, defaultdict(list, {0: []})
        self.fill = self._fill

    def _fill(self):
        for source, size in self.pairs:
            for item in source:
                (bucket := self.buckets[item % 2]).append(item)
                while len(bucket) == size:
                    yield [bucket.pop() for _ in range(size)]

    def __iter__(self):
        yield from self.fill()
        yield [bucket.pop() for bucket in self.buckets.values() for _ in bucket[:]]


def test_nested_attributes_and_bound_methods_belong_to_the_pass():
    pipe = Buckets([(shuffled_and_sharded(), 5)])
    assert_resumable(lambda: pipe)
    assert sorted(flat(simulate(pipe, 2, 2))) == list(range(24))


def test_an_input_that_is_read_through_a_closure_raises():
    class Closing(Plus):
        def __init__(self, source):
            self.source, self.items = source, lambda: source

        def __iter__(self):
            yield from self.items()

    with pytest.raises(sp.PipeOrderError, match="read no pipe among its attributes"):
        simulate(Closing(shuffled_and_sharded()), 1, 2)


def test_what_one_consumer_keeps_reaches_no_other():
    class Unique(Chunks):
        def __iter__(self):
            for item in self.source:
                if item not in self.buffer:
                    self.buffer.append(item)
                    yield item

    pipe = Unique(shuffled_and_sharded())
    assert sp.audit(pipe, world_size=2, num_workers=2).ok
    for options in ({"lanes": 2}, {"num_workers": 2, "worker_type": "thread"}, {}):
        assert sorted(sp.DataLoader(pipe, None, **options)) == list(range(24))


def test_only_the_original_is_finalised():
    ended = []

    class Owner(Count):
        def __del__(self):
            ended.append(self.stop)

    pipe = Owner(2)
    assert (list(pipe), list(pipe), ended) == ([0, 1], [0, 1], [])
    del pipe
    gc.collect()
    assert ended == [2]


def test_classes_of_other_shapes():
    @dataclass(frozen=True, slots=True)
    class Slotted(IterDataPipe):
        source: IterDataPipe

        def __iter__(self):
            yield from self.source

        def take(self, n):
            return [self.source] * n

    class Both(IterDataPipe):
        def __new__(cls, source):
            return [source, source]

    source = shuffled_and_sharded()
    assert sorted(flat(simulate(Slotted(source), 2, 2))) == list(range(24))
    assert Slotted(source).take(2) == Both(source) == [source, source]


class RecordsSetters(Count):
    """Yields the arguments that its setters were called with."""

    def set_shuffle(self, shuffle):
        self.received = [shuffle]

    def set_epoch(self, epoch):
        self.received = [*getattr(self, "received", [])[:1], epoch]

    def set_seed(self, seed):
        self.seed = seed

    def __iter__(self):
        yield self.received, self.seed


def test_its_setters_follow_those_of_the_pipe():
    pipe = RecordsSetters(1).map(tuple).set_shuffle(False)
    pipe.set_epoch(3)
    assert [received for _ in range(2) for received, _ in pipe] == [[False, 3], [False, 4]]
    first, again, other = (next(iter(pipe.set_seed(seed)))[1] for seed in (1, 1, 2))
    assert first == again != other


def test_subsets_of_a_seeded_datapipe_never_overlap():
    train, valid = Drawing().random_split([2, 1], seed=0)
    trained = set(train)
    with pytest.warns(sp.ShardpipesWarning, match="keeps the seed"):
        assert sorted([*trained, *(list(valid) and valid)]) == list(range(30))


def test_a_method_that_was_registered_with_torch_says_so(monkeypatch):
    monkeypatch.setitem(torch.utils.data.IterDataPipe.functions, "mine", Plus)
    with pytest.raises(AttributeError, match=r"functional_datapipe, from shardpipes\.datapipes"):
        shuffled_and_sharded().mine()
