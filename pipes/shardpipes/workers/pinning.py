"""Putting batches into pinned memory, without which a copy to a GPU can't overlap compute."""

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
from shardpipes.torch_compat.batch_tensors import map_tensors, pinned
from shardpipes.torch_compat.torch_workers import is_plain
from shardpipes.workers.lane_server import LaneServer

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


@dataclass(frozen=True)
class Pinner:
    """Pins batches for one accelerator."""

    index: int
    # Whether the loader itself copies the batches to a GPU, and so knows when each copy has ended.
    loader_copies: bool

    @classmethod
    def of(cls, device: torch.device | None) -> "Pinner | None":
        """The pinner for a loader's `device=`, or None where torch would not pin either."""
        accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        if not accelerator or accelerator.type == "mps":
            return None
        index = torch.accelerator.current_device_index()
        if device is None or device.type != "cuda":
            return cls(index, False)
        return cls(index if device.index is None else device.index, True)

    def enter_thread(self) -> None:
        """Select the device in the calling thread, which would otherwise allocate on GPU 0."""
        torch.accelerator.set_device_index(self.index)

    def serving(self, server: LaneServer) -> Callable[..., Reply]:
        """Wrap `server.serve`, in this process, so that its batches are pinned.

        Large tensors are collated straight into pinned memory.
        """
        # A pipe with a cache would keep the whole data set in pinned memory.
        allocation = (
            nullcontext if Behaviour.REMEMBERS in server.runtime.graph.upstream else buffers.pinned
        )

        def serve(*arguments: Any) -> Reply:
            with allocation():
                reply = server.serve(*arguments)
            return reply and (pinned(reply[0]), *reply[1:])

        return serve

    def received(self, batch: Any, mappings: "PinnedMappings") -> Any:
        """Pin a batch that came from a worker process, without a copy where that is safe."""
        if not self.loader_copies:
            return pinned(batch)
        # An object that moves itself may keep a tensor on the CPU, or drop one during its copy.
        own_ways = {"to": pinned, "pin_memory": pinned}
        return map_tensors(batch, lambda tensor: pinned(mappings.of(tensor)), own_ways)


@dataclass
class _Mapping:
    """The second mapping of one shared buffer."""

    memory: Bytes
    locked: bool | None = None  # whether CUDA could pin it; None until that has been tried


class PinnedMappings:
    """A second, pinned mapping of each buffer that a worker process shares.

    torch can't tell when a copy from such memory has ended. So a tensor in the pinned mapping must
    never reach the user, who might drop it during a copy and so let the worker overwrite it. Users
    get tensors in the first mapping, which stays unpinned.
    """

    def __init__(self) -> None:
        self._by_address: dict[int, _Mapping] = {}

    def add(self, memory: Bytes, second_mapping: Bytes) -> None:
        """Keep `second_mapping` for as long as `memory`, the first mapping, is alive."""
        self._by_address[memory.ctypes.data] = _Mapping(second_mapping)
        weakref.finalize(memory, self._by_address.pop, memory.ctypes.data)

    def of(self, leaf: torch.Tensor) -> torch.Tensor:
        """The same tensor in its buffer's pinned mapping, or `leaf` itself if there is none."""
        if not is_plain(leaf):
            return leaf
        storage = leaf.untyped_storage()
        for address, mapping in self._by_address.copy().items():
            if 0 <= (start := storage.data_ptr() - address) < mapping.memory.size:
                if mapping.locked is None:
                    mapping.locked = _lock(mapping.memory)
                if mapping.locked:
                    data = buffers.as_tensor(mapping.memory[start : start + storage.nbytes()], leaf)
                    geometry = leaf.shape, leaf.stride(), leaf.storage_offset()
                    return data.view(leaf.dtype).as_strided(*geometry)
        return leaf


def _lock(memory: Bytes) -> bool:
    """Pin `memory` until it is freed. Returns False if CUDA refuses."""
    address = memory.ctypes.data
    if int(torch.cuda.cudart().cudaHostRegister(address, memory.size, _FOR_ALL_DEVICES)):
        return False
    weakref.finalize(
        memory, _unlock, address, torch.cuda.current_device(), os.getpid()
    ).atexit = False
    return True


def _unlock(address: int, device: int, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # CUDA can't be used in a forked child
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)
