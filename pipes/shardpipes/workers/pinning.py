"""Getting batches into pinned memory, from which alone a copy to a GPU can overlap compute."""

import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from shardpipes.core import buffers
from shardpipes.core.buffers import Bytes
from shardpipes.core.traits import Behaviour
from shardpipes.state.requests import Reply
from shardpipes.torch_compat.torch_internals import tree_map
from shardpipes.torch_compat.torch_workers import pin_memory
from shardpipes.workers.lane_server import LaneServer

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


@dataclass(frozen=True)
class Pinner:
    kind: str
    index: int
    # Whether the loader itself copies the batches to a GPU, and so knows when each is done with.
    for_own_copy: bool

    @classmethod
    def of(cls, device: torch.device | None) -> "Pinner | None":
        """None where torch would not pin either."""
        accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        if not accelerator or accelerator.type == "mps":
            return None
        index = torch.accelerator.current_device_index()
        if device is None or device.type != "cuda":
            return cls(accelerator.type, index, False)
        return cls("cuda", index if device.index is None else device.index, True)

    def enter_thread(self) -> None:
        """Or a new thread would take memory on GPU 0."""
        torch.accelerator.set_device_index(self.index)

    def serving(self, host: LaneServer) -> Callable[..., Reply]:
        """For lanes in this process, which collate large tensors straight into pinned memory."""
        # A cache would keep the whole data set there.
        making = (
            nullcontext if Behaviour.REMEMBERS in host.runtime.graph.upstream else buffers.pinned
        )

        def serve(*arguments: Any) -> Reply:
            with making():
                reply = host.serve(*arguments)
            return reply and (pin_memory(reply[0], self.kind), *reply[1:])

        return serve

    def received(self, batch: Any, twins: "Twins") -> Any:
        if not self.for_own_copy:
            return pin_memory(batch, self.kind)
        return tree_map(lambda leaf: pin_memory(twins.of(leaf), self.kind), batch)


@dataclass
class _Twin:
    memory: Bytes
    locked: bool | None = None  # None until it is needed


class Twins:
    """A second, pinned mapping of each buffer that a worker process shares.

    torch can't tell when a copy from such memory has ended, so it must never reach the user, who
    might let the worker overwrite it too soon. The first mapping stays unpinned for that reason.
    """

    def __init__(self) -> None:
        self._by_address: dict[int, _Twin] = {}

    def add(self, memory: Bytes, twin: Bytes) -> None:
        self._by_address[memory.ctypes.data] = _Twin(twin)
        weakref.finalize(memory, self._by_address.pop, memory.ctypes.data)

    def of(self, leaf: Any) -> Any:
        """The same tensor in the pinned mapping, if it has one."""
        if type(leaf) is not torch.Tensor or leaf.layout is not torch.strided:
            return leaf
        storage = leaf.untyped_storage()
        for address, twin in self._by_address.copy().items():
            if 0 <= (start := storage.data_ptr() - address) < twin.memory.size:
                if twin.locked is None:
                    twin.locked = _lock(twin.memory)
                if twin.locked:
                    data = buffers.as_tensor(twin.memory[start : start + storage.nbytes()], leaf)
                    place = leaf.shape, leaf.stride(), leaf.storage_offset()
                    return data.view(leaf.dtype).as_strided(*place)
        return leaf


def _lock(memory: Bytes) -> bool:
    address = memory.ctypes.data
    if int(torch.cuda.cudart().cudaHostRegister(address, memory.size, _FOR_ALL_DEVICES)):
        return False
    weakref.finalize(
        memory, _unlock, address, torch.cuda.current_device(), os.getpid()
    ).atexit = False
    return True


def _unlock(address: int, device: int, owner: int) -> None:
    if os.getpid() == owner:  # CUDA can't be used in a forked child
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)
