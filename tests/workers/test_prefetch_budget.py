"""How far workers run ahead by default."""

import multiprocessing
import resource
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch

import shardpipes as sp
from helpers import run_ranks
from shardpipes.workers.transport.budget import BUDGET, MOST_COST, estimated_bytes

kinds = pytest.mark.parametrize("worker_type", ["process", "thread"])


def same(batch):
    return batch


class Counted:
    """A function that counts its calls over all processes."""

    def __init__(self, make):
        self.make, self.calls = make, multiprocessing.get_context("fork").RawValue("i")

    def __call__(self, number):
        self.calls.value += 1
        return self.make(number)

    def loader(self, count=1000, **options):
        pipe = sp.source(range(count)).map(self)
        return sp.DataLoader(pipe, None, num_workers=1, collate_fn=same, **options)

    def settled(self, least):
        """The number of calls, a moment after it has reached `least`."""
        deadline = time.monotonic() + 30
        while self.calls.value < least and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(0.05)
        return self.calls.value


def take(batches, count):
    assert sum(1 for _ in islice(batches, count)) == count


@kinds
@pytest.mark.parametrize("make", [int, lambda _: "x" * 9000, lambda _: torch.ones(3000)])
def test_small_batches_go_deep_as_the_pass_goes_on(worker_type, make):
    counted = Counted(make)
    batches = iter(counted.loader(worker_type=worker_type))
    take(batches, 1)
    assert counted.settled(3) == 3
    take(batches, 99)
    assert 100 + 48 <= counted.settled(100 + 48) <= 100 + 64


@kinds
@pytest.mark.parametrize(("size", "ahead"), [(BUDGET // 4, 4), (BUDGET, 2)])
def test_batches_that_become_large_keep_to_the_budget(worker_type, size, ahead):
    counted = Counted(lambda number: np.empty(size if number >= 100 else 0, "u1"))
    batches = iter(counted.loader(104 + ahead, worker_type=worker_type))
    take(batches, 100)
    assert counted.settled(100 + ahead) == 100 + ahead
    take(batches, 4 + ahead)


@kinds
def test_a_given_prefetch_factor_is_not_limited_by_the_budget(worker_type):
    counted = Counted(lambda _: np.empty(BUDGET // 2, "u1"))
    batches = iter(counted.loader(prefetch_factor=3, worker_type=worker_type))
    take(batches, 1)
    assert counted.settled(4) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda _: np.empty(BUDGET // 4, "u1")[:9],
        lambda _: torch.empty(BUDGET // 4, dtype=torch.uint8)[:9],
        lambda _: torch.empty(BUDGET // 4, dtype=torch.uint8)[:9].numpy(),
    ],
)
def test_a_threads_view_counts_for_the_memory_that_it_keeps(make):
    counted = Counted(make)
    batches = iter(counted.loader(worker_type="thread"))
    take(batches, 20)
    assert counted.settled(24) == 24


def test_a_prepared_loader_keeps_its_prefetch_factor_until_that_is_set_to_none():
    counted = Counted(int)
    pipe = sp.source(range(1000)).map(counted)
    loader = sp.prepare(torch.utils.data.DataLoader(pipe, None, num_workers=1))
    batches = iter(loader)
    take(batches, 20)
    assert counted.settled(22) == 22
    loader.prefetch_factor = None
    batches = iter(loader)
    take(batches, 20)
    assert counted.settled(22 + 36) >= 22 + 36


class Marked(torch.Tensor):
    pass


def test_only_two_batches_wait_in_dev_shm():
    counted = Counted(lambda _: torch.ones(3).as_subclass(Marked))
    batches = iter(counted.loader())
    take(batches, 20)
    assert counted.settled(22) == 22


@kinds
@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_persistent_workers_drop_the_requests_of_a_pass_that_was_left(worker_type, keeps_iterator):
    gate = multiprocessing.get_context("fork").Event()
    counted = Counted(lambda number: (number == 100 and gate.wait(), number)[1])
    loader = counted.loader(200, persistent_workers=True, worker_type=worker_type)
    batches = iter(loader)
    take(batches, 100)
    assert counted.settled(101) == 101
    if keeps_iterator:
        threading.Timer(0.5, gate.set).start()
    else:
        del batches
        gate.set()
    assert list(loader) == list(range(200))
    assert counted.calls.value == 101 + 200


def test_few_descriptors_are_in_transit():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    counted = Counted(lambda number: torch.ones(1 << 16 if number >= 100 else 1))
    batches = iter(counted.loader(300, worker_init_fn=limit))
    take(batches, 100)
    assert counted.settled(104) == 104
    take(batches, 200)


@kinds
def test_ranks_level_their_steps_while_requests_wait_for_room(worker_type, tmp_path):
    for number, count in enumerate([9, 61, 30, 5]):
        lines = (f"{100 * number + line}\n" for line in range(count))
        (tmp_path / f"{number}.jsonl").write_text("".join(lines))

    def collate(numbers):
        return numbers, torch.ones(1).as_subclass(Marked)  # This costs half of the budget.

    def body(rank):
        pipe = sp.read_jsonl(f"{tmp_path}/*.jsonl").sharding_filter()
        options = {"num_workers": 2, "collate_fn": collate, "worker_type": worker_type}
        loaders = (sp.DataLoader(pipe, 2, prefetch_factor=one, **options) for one in (None, 2))
        return [[batch[0] for batch in loader] for loader in loaders]

    (first, first_shallow), (second, second_shallow) = run_ranks(2, body)
    assert (first, second) == (first_shallow, second_shallow)
    assert len(first) == len(second)
    assert len({number for batch in first + second for number in batch}) == 105


def test_the_size_of_a_threads_batch_is_estimated():
    batch = {"x": torch.ones(1000), "texts": ["x" * 936] * 100, "more": (np.ones(10), [])}
    assert estimated_bytes(batch) == 4000 + 100_000 + 80
    (cycle := []).append(cycle)
    for unknown in (object(), cycle, np.array([None]), torch.ones(1, device="meta")):
        assert estimated_bytes([unknown]) == MOST_COST
