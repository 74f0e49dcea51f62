"""The way to a GPU, with a stand-in for CUDA whose copies happen as late as they may."""

import contextlib
import ctypes
import gc
import time
from collections import UserDict
from types import SimpleNamespace

import psutil
import pytest
import torch

import shardpipes as sp
from shardpipes.core.buffers import LARGE

REAL_EMPTY = torch.empty


class Event:
    """It passes, and the copies before it happen, only when it is asked for the third time."""

    def __init__(self, cuda):
        self.cuda, self.asked = cuda, 0
        self.copies, cuda.queued = cuda.queued, []
        cuda.events.append(self)

    def query(self):
        self.asked += 1
        if self.asked >= 3:
            self.synchronize()
        return self.asked >= 3

    def synchronize(self):
        while self.copies:
            target, start, size = self.copies.pop()
            ctypes.memmove(target.data_ptr(), start, size)


class Cuda:
    def __init__(self):
        self.locked, self.pinned, self.queued, self.events = {}, [], [], []
        self.extra_copies, self.refuses, self.ever_locked = [], False, 0
        self.awaited, self.recorded, self.devices = [], set(), set()

    def cudaHostRegister(self, address, size, flags):
        if not self.refuses:
            self.locked[address] = size
            self.ever_locked += 1
        return self.refuses

    def cudaHostUnregister(self, address):
        del self.locked[address]

    def is_pinned(self, tensor):
        places = [*self.locked.items(), *((one.data_ptr(), one.nbytes) for one in self.pinned)]
        return any(0 <= tensor.data_ptr() - start < size for start, size in places)

    def pin_memory(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self.extra_copies.append(tensor.nbytes)
        self.pinned.append(copy := tensor.clone())
        return copy

    def empty(self, *shape, pin_memory=False, **options):
        tensor = REAL_EMPTY(*shape, **options)
        self.pinned += [tensor] * pin_memory
        return tensor

    def to(self, tensor, device, non_blocking):
        assert (device.type, non_blocking, self.is_pinned(tensor)) == ("cuda", True, True)
        target = torch.zeros_like(tensor)
        # Like a GPU, this holds the memory's address and does not keep it alive.
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        self.queued.append((target, start, size))
        return target

    def synchronize(self):
        for event in self.events:
            event.synchronize()


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    stream = SimpleNamespace(
        record_event=lambda: Event(cuda),
        wait_event=cuda.awaited.append,
        synchronize=cuda.synchronize,
    )
    stand_ins = {
        "accelerator.is_available": lambda: True,
        "accelerator.current_accelerator": lambda: torch.device("cuda"),
        "accelerator.current_device_index": lambda: 0,
        "accelerator.set_device_index": cuda.devices.add,
        "cuda.current_device": lambda: 0,
        "cuda.device": contextlib.nullcontext,
        "cuda.cudart": lambda: cuda,
        "cuda.Stream": lambda _: stream,
        "cuda.current_stream": lambda _: stream,
        "cuda.stream": contextlib.nullcontext,
        "empty": cuda.empty,
        "Tensor.pin_memory": lambda tensor: cuda.pin_memory(tensor),
        "Tensor.to": lambda tensor, device, **how: cuda.to(tensor, device, **how),
        "Tensor.record_stream": lambda tensor, _: cuda.recorded.add(id(tensor)),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(f"torch.{name}", stand_in)
    return cuda


def sample(number):
    image = torch.full((LARGE // 8,), number)
    return {"image": image, "mask": image[:9000].bfloat16(), "label": number}


def loader(**options):
    return sp.DataLoader(sp.source(range(40)).map(sample), 2, **options)


def assert_whole(batches):
    wanted = [[number, number + 1] for number in range(0, 40, 2)]
    assert [batch["label"].tolist() for batch in batches] == wanted
    for name in ("image", "mask"):
        assert [batch[name].unique().tolist() for batch in batches] == wanted


@pytest.mark.parametrize(
    ("options", "copied"),
    [
        ({"num_workers": 2}, {16}),
        ({"num_workers": 2, "worker_type": "thread"}, {16, 36_000}),
        ({}, {16, 36_000}),
    ],
)
def test_only_small_tensors_are_copied_on_their_way_to_a_gpu(cuda, options, copied):
    assert_whole(list(loader(device="cuda", **options)))
    assert set(cuda.extra_copies) == copied
    gc.collect()
    assert cuda.locked == {}


def test_a_batch_is_handed_over_after_its_copy_and_its_buffer_is_used_again(cuda):
    batches = []
    for step, batch in enumerate(loader(device="cuda:1", num_workers=1)):
        assert cuda.awaited == cuda.events[: step + 1]
        assert len(cuda.events) == min(step + 2, 20)
        assert set(map(id, batch.values())) <= cuda.recorded
        batches.append(batch)
    assert_whole(batches)
    assert cuda.ever_locked < 40
    assert cuda.devices == {1}


def test_a_cache_is_not_kept_in_pinned_memory(cuda):
    pipe = sp.source(range(4)).map(sample).batch(2).collate().in_memory_cache().map(len)
    assert (list(sp.DataLoader(pipe, None, pin_memory=True)), cuda.pinned) == ([3, 3], [])


def test_the_timeout_runs_only_while_the_caller_waits(cuda):
    pipe = sp.source([0, 1.2, 9999]).map(time.sleep)
    batches = iter(sp.DataLoader(pipe, None, num_workers=1, pin_memory=True, timeout=1))
    next(batches)
    time.sleep(1.2)
    next(batches)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)


def test_memory_that_cannot_be_pinned_in_place_is_copied(cuda):
    cuda.refuses = True
    assert_whole(list(loader(device="cuda", num_workers=2)))
    assert len(cuda.extra_copies) == 60


def test_strides_are_kept(cuda):
    image = torch.rand(4, 3, 99, 99).contiguous(memory_format=torch.channels_last)
    [batch] = sp.DataLoader([image], None, num_workers=1, device="cuda")
    assert (batch.stride(), batch.equal(image), cuda.extra_copies) == (image.stride(), True, [])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_user_gets_only_pinned_memory_that_torch_looks_after(cuda, workers):
    assert_whole(batches := list(loader(pin_memory=True, num_workers=workers)))
    assert all(cuda.is_pinned(tensor) for batch in batches for tensor in batch.values())
    assert cuda.locked == {}


def test_tensors_that_the_loader_does_not_move_are_not_in_a_pinned_mapping(cuda):
    def hidden(row):
        return row["image"], SimpleNamespace(image=row["image"]), UserDict(image=row["image"] + 0)

    pipe = sp.source(range(4)).map(sample).map(hidden)
    options = {"num_workers": 1, "device": "cuda", "collate_fn": tuple, "persistent_workers": True}
    batches = list(kept := sp.DataLoader(pipe, None, **options))
    assert (len(cuda.locked), kept.num_workers) == (4, 1)
    assert not any(cuda.is_pinned(batch[1].image) for batch in batches)
    assert all(any(batch[2]["image"] is one for one in cuda.pinned) for batch in batches)


def test_leaving_a_pinned_pass_does_not_wait_for_a_stuck_worker(cuda, monkeypatch):
    monkeypatch.setattr("shardpipes.workers.transport.processes.SECONDS_TO_EXIT", 0.1)
    before = psutil.Process().children()
    pipe = sp.source([0, 9999]).map(time.sleep)
    next(iter(sp.DataLoader(pipe, None, num_workers=2, pin_memory=True)))
    assert psutil.Process().children() == before
