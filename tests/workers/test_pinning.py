"""The way to a GPU, with a stand-in for CUDA whose copies happen as late as they may."""

import contextlib
import ctypes
import gc
import time
from collections import UserDict, UserList, defaultdict, deque
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import psutil
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree

import shardpipes as sp
from shardpipes.core.buffers import LARGE
from shardpipes.loader import device
from shardpipes.torch_compat.batch_tensors import record_stream

REAL_EMPTY, REAL_TO = torch.empty, torch.Tensor.to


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
        self.on_gpu, self.streams_made = [], []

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

    def is_cuda(self, tensor):
        return any(tensor.data_ptr() == one.data_ptr() for one in self.on_gpu)

    def record_stream(self, tensor):
        """torch has this only for dense tensors on a GPU."""
        assert (tensor.layout, tensor.is_nested, tensor.is_quantized) == (
            torch.strided,
            False,
            False,
        )
        assert self.is_cuda(tensor)
        self.recorded.add(tensor.data_ptr())

    def to(self, tensor, device=None, non_blocking=False, **options):
        if getattr(device, "type", None) != "cuda":
            return REAL_TO(tensor, device=device, **options)
        if not non_blocking:
            self.on_gpu.append(tensor.clone())
            return self.on_gpu[-1]
        assert self.is_pinned(tensor)
        self.on_gpu.append(target := torch.zeros_like(tensor))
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
        "cuda.Stream": lambda device: cuda.streams_made.append(device.index) or stream,
        "cuda.current_stream": lambda _: stream,
        "cuda.stream": contextlib.nullcontext,
        "empty": cuda.empty,
        "Tensor.pin_memory": lambda tensor: cuda.pin_memory(tensor),
        "Tensor.to": lambda *given, **how: cuda.to(*given, **how),
        "Tensor.record_stream": lambda tensor, _: cuda.record_stream(tensor),
        "Tensor.is_cuda": property(cuda.is_cuda),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(f"torch.{name}", stand_in)
    device._copy_stream.cache_clear()
    yield cuda
    device._copy_stream.cache_clear()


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
        assert {tensor.data_ptr() for tensor in batch.values()} <= cuda.recorded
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
        return row["image"], SimpleNamespace(image=row["image"]), OwnWay(row["image"], row["image"])

    pipe = sp.source(range(4)).map(sample).map(hidden)
    options = {"num_workers": 1, "device": "cuda", "collate_fn": tuple, "persistent_workers": True}
    batches = list(kept := sp.DataLoader(pipe, None, **options))
    assert (len(cuda.locked), kept.num_workers) == (4, 1)
    assert not any(cuda.is_pinned(batch[1].image) for batch in batches)
    assert all(any(batch[2].stays is one for one in cuda.pinned) for batch in batches)
    del kept, batches
    gc.collect()
    assert cuda.locked == {}


@dataclass
class OwnWay:
    """It moves itself in place, and only in part."""

    goes: torch.Tensor
    stays: torch.Tensor

    def to(self, device):
        self.goes = self.goes.to(device)


class Graph:
    """It has no container's interface, and its parts refer back to it."""

    __slots__ = ("parts",)

    def __init__(self, nodes):
        self.parts = [SimpleNamespace(nodes=nodes, graph=self, library=torch)]

    def to(self, device):
        return Graph(self.parts[0].nodes.to(device))


class Sealed:
    """Only its own methods can reach its tensor."""

    def __init__(self, tensor):
        self.get = lambda: tensor

    def to(self, device):
        return Sealed(self.get().to(device))

    def record_stream(self, stream):
        self.get().record_stream(stream)


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    to: str = "a field, and no method"
    unset: int = field(init=False, default=0)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Registered:
    def __init__(self, x):
        self.x = x


pytree.register_pytree_node(Registered, lambda one: ([one.x], None), lambda x, _: Registered(*x))

# For each kind of batch: how to make it of a tensor, and how to get the tensor back.
HOLDERS = {
    "UserDict": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "dict with attributes": (lambda x: Attributes(x=x), lambda batch: batch.x),
    "sequences": (lambda x: UserList([deque([(1, x)])]), lambda batch: batch[0][0][1]),
    "dataclass": (lambda x: Frozen({"x": x}), lambda batch: batch.x["x"]),
    "pytree node": (Registered, lambda batch: batch.x),
    "PackedSequence": (lambda x: pack_sequence([x]), lambda batch: batch.data),
    "own to": (Graph, lambda batch: batch.parts[0].nodes),
    "own record_stream": (Sealed, lambda batch: batch.get()),
}


def delivered(batch, device, **options):
    [result] = sp.DataLoader([0], None, collate_fn=lambda _: batch, device=device, **options)
    return result


@pytest.mark.parametrize("kind", HOLDERS)
def test_every_kind_of_batch_is_moved_and_the_original_is_left_alone(kind):
    make, tensor_of = HOLDERS[kind]
    moved = delivered(batch := make(torch.arange(3)), "meta")
    assert type(moved) is type(batch)
    assert (tensor_of(moved).is_meta, tensor_of(batch).is_cpu) == (True, True)


@pytest.mark.parametrize("kind", HOLDERS)
def test_every_moved_tensor_records_the_stream_that_reads_it(cuda, kind):
    make, tensor_of = HOLDERS[kind]
    tensor = tensor_of(delivered(make(torch.arange(3)), "cuda"))
    assert (tensor.tolist(), cuda.recorded) == ([0, 1, 2], {tensor.data_ptr()})


def test_an_object_decides_which_of_its_tensors_move():
    own, packed = delivered((OwnWay(*torch.eye(2)), pack_sequence([torch.ones(2)])), "meta")
    assert (own.goes.is_meta, own.stays.is_cpu, packed.batch_sizes.is_cpu) == (True, True, True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls some of these a beta
def test_sparse_and_nested_tensors_record_the_stream_on_their_parts(cuda):
    eye, rows = torch.eye(4), [torch.ones(2), torch.ones(3)]
    coo, csr, bsc = eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_bsc((2, 2))
    nested = torch.nested.nested_tensor(rows)
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    quantized = torch.quantize_per_tensor(eye, 1, 0, torch.qint8)
    cuda.on_gpu += [coo.indices(), coo.values(), csr.crow_indices(), csr.col_indices()]
    cuda.on_gpu += [csr.values(), bsc.ccol_indices(), bsc.row_indices(), bsc.values()]
    cuda.on_gpu += [nested.values(), jagged.values(), jagged.offsets(), quantized]
    record_stream({"all": [coo, csr, bsc, nested, jagged, quantized]}, None)
    assert cuda.recorded == {part.data_ptr() for part in cuda.on_gpu}


def test_a_tensor_that_is_not_on_the_cpu_is_not_pinned(cuda):
    assert delivered(torch.empty(3, device="meta"), None, pin_memory=True).is_meta
    assert cuda.extra_copies == []


def test_all_passes_copy_on_one_stream_for_each_gpu(cuda):
    ours = sp.DataLoader(range(4), 2, device="cuda")
    torchs = torch.utils.data.DataLoader(range(4), 2, collate_fn=len)
    for batches in (ours, ours, sp.prepare(torchs, device="cuda:0")):
        assert len(list(batches)) == 2
    assert (ours.batch_at(1).tolist(), cuda.streams_made) == ([2, 3], [0])
    delivered(torch.ones(1), "cuda:1")
    assert cuda.streams_made == [0, 1]


def test_leaving_a_pinned_pass_does_not_wait_for_a_stuck_worker(cuda, monkeypatch):
    monkeypatch.setattr("shardpipes.workers.transport.processes.SECONDS_TO_EXIT", 0.1)
    before = psutil.Process().children()
    pipe = sp.source([0, 9999]).map(time.sleep)
    next(iter(sp.DataLoader(pipe, None, num_workers=2, pin_memory=True)))
    assert psutil.Process().children() == before
