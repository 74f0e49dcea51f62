"""Users' code that draws from the global generators of torch, NumPy and `random`."""

import copy
import random
import threading
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

import shardpipes as sp
from helpers import run_ranks

N = 48


@pytest.fixture(autouse=True)
def seeded():
    seed_all(0)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def noise():
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def noisy(item):
    return item, noise()


def hidden(item):
    """Draw in a way that only running the code shows."""
    return item, torch.nn.Dropout()(torch.ones(64)).tolist()


def tokens(item):
    return [random.randrange(1 << 30) for _ in range(random.randint(1, 9))]


def each_noisy(items):
    for item in items:
        yield noisy(item)


def twice_noisy(item):
    return each_noisy([item, item])


class Resumable(sp.ResumableStage):
    def process(self, items, state):
        return each_noisy(items)


class Rows(Dataset):
    def __len__(self):
        return N

    def __getitem__(self, index):
        return noisy(index)


class Stateful:
    """A stream that resumes from its own state."""

    def __init__(self, rows):
        self.rows, self.start = rows, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for row in self.rows(self.at):
            self.at += 1
            yield row

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def shuffled(start=0):
    order = list(range(N))
    random.shuffle(order)
    yield from order[start:]


def counted(**ranks):
    return sp.source(range(N)).shuffle().sharding_filter(**ranks)


def uncounted(**ranks):
    return counted(**ranks).filter(lambda item: item % 7)


PIPES = {
    "counted map": lambda: counted().map(noisy),
    "getitem": lambda: sp.source(Rows()).shuffle().sharding_filter(),
    "getitems": lambda: sp.source(Subset(Rows(), range(N))).sharding_filter().map(noisy),
    "getitems, filter": lambda: sp.source(Subset(Rows(), range(N))).sharding_filter().filter(bool),
    "uncounted map": lambda: uncounted().map(noisy),
    "filter, buffer": lambda: counted().filter(lambda _: noise()[2] < 0.7).local_shuffle(5),
    "flatmap": lambda: counted().flatmap(twice_noisy),
    "map_batches": lambda: counted().map_batches(each_noisy, 5),
    "counted pack": lambda: counted().map(tokens).pack(7),
    "uncounted pack": lambda: uncounted().map(tokens).pack(7),
    "buckets": lambda: counted().map(tokens).bucketbatch(2, batch_num=4, sort_key=sorted),
    "apply": lambda: counted().apply(each_noisy),
    "resumable": lambda: counted().apply(Resumable()),
    "hidden, counted": lambda: counted().map(hidden),
    "hidden, buffer": lambda: uncounted().local_shuffle(9).filter(bool).map(hidden),
    "hidden, filter": lambda: counted().map(hidden).filter(lambda pair: pair[1][0]),
    "stream": lambda: sp.source(shuffled).sharding_filter(),
    "stateful shuffle": lambda: sp.source(Stateful(shuffled)).sharding_filter(),
    "stateful noise": lambda: sp.source(Stateful(lambda at: each_noisy(range(at, N)))),
}


def loader_of(pipe, **options):
    return sp.DataLoader(pipe, 3, **{"collate_fn": list} | options)


def assert_resumes(make, every=1):
    loader, batches, states = make(), [], []
    for batch in loader:
        batches.append(batch)
        states.append(copy.deepcopy(loader.state_dict()))
        noise()
    for step in range(0, len(states) - 1, every):
        (resumed := make()).load_state_dict(states[step])
        assert list(resumed) == batches[step + 1 :], step
    return batches


@pytest.mark.parametrize("name", PIPES)
def test_draws_repeat_after_a_resume_and_are_new_in_each_epoch(name):
    batches = assert_resumes(lambda: loader_of(PIPES[name]()))
    (loader := loader_of(PIPES[name]())).set_epoch(1)
    assert list(loader) != batches


@pytest.mark.parametrize("name", ["counted map", "uncounted pack", "stateful shuffle"])
def test_draws_repeat_after_a_resume_with_workers(name):
    assert_resumes(lambda: loader_of(PIPES[name](), num_workers=2), every=7)


@pytest.mark.parametrize("start", [counted, uncounted])
def test_a_collate_function_repeats_its_draws(start):
    assert_resumes(lambda: loader_of(start(), collate_fn=noisy))


@pytest.mark.parametrize("name", PIPES)
def test_the_generators_of_the_training_code_are_not_disturbed(name):
    drawn = [noise() for _ in loader_of(PIPES[name]())]
    seed_all(0)
    assert drawn == [noise() for _ in drawn]


@pytest.mark.parametrize("start", [counted, uncounted])
@pytest.mark.parametrize("add", [lambda p: p.map(noisy), lambda p: p.apply(each_noisy)])
def test_no_two_samples_of_ranks_that_are_seeded_alike_draw_alike(start, add):
    drawn = []
    for rank in range(2):
        seed_all(0)
        loader = loader_of(add(start(rank=rank, world_size=2)))
        drawn += [n for _ in range(2) for batch in loader for _, three in batch for n in three]
    assert len(set(drawn)) == len(drawn) > N


@pytest.mark.parametrize("start", [lambda: sp.source(range(N)), lambda: sp.source(shuffled)])
def test_two_views_of_a_sample_draw_anew(start):
    view = start().map(noisy)
    assert all(a[1] != b[1] for a, b in sp.DataLoader(view.zip(view), None))


def test_the_inputs_of_a_named_mix_draw_anew():
    view = sp.source(lambda: iter(range(N))).map(noisy)
    drawn = list(sp.DataLoader(sp.mix({"a": view, "b": view}, {"a": 1, "b": 1}).take(N), None))
    assert len({tuple(three) for _, three in drawn}) == N


@pytest.mark.parametrize("start", [counted, uncounted])
def test_ranks_that_are_seeded_alike_draw_anew_under_torchs_loader_after_set_epoch(start):
    drawn = []
    for rank in range(2):
        seed_all(0)
        pipe = start(rank=rank, world_size=2).map(noisy)
        for _ in range(2):
            pipe.set_epoch(1)
            drawn += [n for _, three in DataLoader(pipe, None) for n in three]
    assert len(set(drawn)) == len(drawn) > N


@pytest.mark.parametrize("start", [counted, uncounted])
def test_manual_seed_changes_augmentations_and_a_program_without_one_resumes(start):
    def batches(seed):
        seed_all(0)
        torch.default_generator.manual_seed(seed)
        return list(loader_of(start().map(noisy)))

    assert batches(1) == batches(1) != batches(2)
    assert batches(0x9E3779B97F4A7C15) == batches(0xBF58476D1CE4E5B9)


def test_a_function_that_first_draws_late_is_seeded_from_its_first_draw():
    def late(item):
        return random.random() if item > 9000 else 0

    def make():
        return sp.DataLoader(sp.source(range(9990)).filter(bool).map(late), 999, collate_fn=list)

    assert len(set(chain(*assert_resumes(make, every=4)))) == 990


def test_hidden_draws_that_begin_late_are_seeded_once_seen_or_raise_before_the_shard():
    def late(item):
        return hidden(item) if item > 100 else 1

    pipe = sp.source(range(9000)).filter(late)
    ends = [list(loader_of(pipe.map(late)))[-1] for _ in range(2)]
    assert ends[0] == ends[1]
    with pytest.raises(sp.PipeOrderError, match="began to draw only after many samples"):
        list(pipe.sharding_filter(rank=0, world_size=2))


def test_code_that_seeds_a_generator_gets_its_own_sequence():
    def stream():
        random.seed(7)
        for _ in range(N):
            yield random.random()

    own = random.Random(7)
    assert list(sp.DataLoader(sp.source(stream), None)) == [own.random() for _ in range(N)]


def test_lanes_draw_alike_on_any_layout_whatever_the_seeds_of_the_ranks():
    def batches(rank, ranks):
        seed_all(rank + ranks)
        pipe = counted(rank=rank, world_size=ranks).map(tokens).pack(5).map(noisy)
        return list(islice(loader_of(pipe, lanes=2), 8 // ranks))

    assert batches(0, 1) == list(chain(*zip(batches(0, 2), batches(1, 2), strict=True)))


def test_levelled_ranks_draw_anew_for_their_last_batches_and_repeat_that_after_a_resume():
    def make():
        pipe = sp.source(range(N)).sharding_filter().filter(lambda n: n % 2 or n < 9).map(noisy)
        return loader_of(pipe, collate_fn=noisy)

    def train(rank):
        seed_all(rank)
        loader, batches = make(), []
        for batch in loader:
            batches.append(batch)
            torch.distributed.barrier()
            if len(batches) == 1:
                state = loader.state_dict()
        (resumed := make()).load_state_dict(state)
        torch.distributed.barrier()
        assert list(resumed) == batches[1:]
        return [drawn for _, drawn in batches]

    first, second = run_ranks(2, train)
    assert len(set(first + second)) == 2 * len(first)


def long_ones(pipe):
    return pipe.filter(lambda row: len(row) > 4).map(sum)


BEFORE_THE_SHARD = {
    "stream": lambda: sp.source(shuffled),
    "prefetch": lambda: sp.source(shuffled).prefetch(4),
    "stateful": lambda: sp.source(Stateful(shuffled)),
    "filter": lambda: sp.source(range(N)).filter(lambda _: torch.rand(()) < 0.5),
    "map, filter": lambda: sp.source(range(N)).map(tokens).filter(lambda x: len(x) > 4).map(sum),
    "hidden map": lambda: sp.source(range(N)).map(hidden).filter(lambda x: x[1][0]).map(repr),
    "threaded map": lambda: long_ones(sp.source(range(N)).map(tokens, num_threads=2)),
    "threaded map, stream": lambda: long_ones(sp.source(shuffled).map(tokens, num_threads=2)),
    "counted prefetch": lambda: long_ones(sp.source(range(N)).map(tokens).prefetch(4)),
    "apply": lambda: sp.source(range(N)).apply(lambda x: np.random.permutation(list(x)).tolist()),
}


@pytest.mark.parametrize("name", BEFORE_THE_SHARD)
@pytest.mark.parametrize("load", [lambda pipe: pipe, lambda pipe: sp.DataLoader(pipe, None)])
def test_ranks_that_are_seeded_differently_agree_before_the_shard(name, load):
    def epochs(rank, ranks):
        seed_all(rank)
        loader = load(BEFORE_THE_SHARD[name]().sharding_filter(rank=rank, world_size=ranks))
        return [list(loader), list(loader)]

    halves, thirds = ([epochs(rank, ranks) for rank in range(ranks)] for ranks in (2, 3))
    for epoch in range(2):
        items = sorted(chain(*(rank[epoch] for rank in halves)))
        assert items == sorted(set(chain(*(rank[epoch] for rank in thirds))))
    assert halves[0][0] != halves[0][1]


@pytest.mark.parametrize("loader", [DataLoader, sp.DataLoader])
def test_workers_agree_before_the_shard(loader):
    options = {"num_workers": 2, "worker_init_fn": seed_all, "persistent_workers": True}
    batches = loader(sp.source(shuffled).sharding_filter(), None, **options)
    first, second = list(batches), list(batches)
    assert sorted(first) == sorted(second) == list(range(N))
    assert first != second


@pytest.mark.parametrize("name", BEFORE_THE_SHARD)
def test_the_audit_finds_each_sample_once(name):
    report = sp.audit(BEFORE_THE_SHARD[name]().sharding_filter(), world_size=2, num_workers=2)
    assert (report.lost, report.duplicated) == (0, 0)


def test_thread_workers_refuse_to_draw_before_the_shard_but_not_after_it():
    options = {"num_workers": 2, "worker_type": "thread"}
    with pytest.raises(sp.PipeOrderError, match="runs in a thread"):
        list(loader_of(sp.source(shuffled).sharding_filter(), **options))
    assert len(set(chain(*loader_of(counted().map(noisy), **options)))) == N


@pytest.mark.parametrize(
    ("data", "fn", "in_threads"),
    [(shuffled, noisy, False), (shuffled, str, True), (range(N), noisy, True)],
)
def test_a_map_gives_up_its_threads_only_if_their_draws_could_change_the_samples(
    data, fn, in_threads
):
    pipe = sp.source(data).map(lambda x: (fn(x), threading.get_ident()), num_threads=2)
    threads = {thread for _, thread in pipe.sharding_filter(rank=0, world_size=2)}
    assert (threading.get_ident() not in threads) == in_threads


def test_direct_iteration_on_one_rank_draws_from_the_programs_generators():
    drawn = [three for _, three in counted().map(noisy)]
    seed_all(0)
    assert drawn == [noise() for _ in range(N)]
