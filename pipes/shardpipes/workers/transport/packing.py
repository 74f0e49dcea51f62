"""Pickling a batch with the bytes of its tensors and arrays left out, and not copied."""

import copyreg
import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from shardpipes.core.buffers import as_tensor
from shardpipes.torch_compat.torch_workers import is_plain

_INLINE = 2 << 10  # an array up to this size stays in the pickle
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# Users may add to these at any time.
_REGISTRIES = copyreg.dispatch_table, ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# The bytes, and whether they are a tensor's.
Array = tuple[memoryview, bool]


class Packer:
    """It keeps its pickler, as making one costs a tenth of a small batch's hand-over."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._arrays: list[Array] = []
        self._of_last_tensor, self._copied = None, 0
        self.write = self._chunks.append
        self._renew()

    def pickled(self, value: Any) -> tuple[bytes, list[Array]]:
        if self._registered != _REGISTRIES:
            self._renew()
        try:
            self._pickler.dump(value)
            return b"".join(self._chunks), self._arrays
        finally:
            self._pickler.memo = {}  # `clear_memo` would go through all the room that it ever had
            self._chunks.clear()
            self._arrays, self._of_last_tensor, self._copied = [], None, 0

    def _renew(self) -> None:
        self._registered = by_pickle, by_multiprocessing = tuple(map(dict, _REGISTRIES))
        own: dict[type, Any] = {torch.Tensor: self._reduce_tensor, np.ndarray: _reduce_array}
        for kind, reduce in by_multiprocessing.items():
            if issubclass(kind, torch.UntypedStorage | torch.TypedStorage):
                own[kind] = partial(self._reduce_storage, reduce)
        self._pickler = pickle.Pickler(self, 5, buffer_callback=self._stays_inside)
        self._pickler.dispatch_table = by_pickle | by_multiprocessing | own

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        reduced = _reduce_tensor(tensor)
        self._of_last_tensor = reduced[1][0]
        return reduced

    def _reduce_storage(self, reduce: Callable[[Any], Any], storage: Any) -> Any:
        """torch moves the storage and frees its memory, which an earlier array may be a view of."""
        for at in range(self._copied, len(self._arrays)):
            self._arrays[at] = memoryview(bytes(self._arrays[at][0])), self._arrays[at][1]
        self._copied = len(self._arrays)
        return reduce(storage)

    def _stays_inside(self, array: pickle.PickleBuffer) -> bool:
        if (raw := array.raw()).nbytes <= _INLINE:
            return True
        self._arrays.append((raw, array is self._of_last_tensor))
        return False


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    usable = array.flags.writeable and (array.flags.forc or array.dtype.hasobject)
    return (array if usable else array.copy()).__reduce_ex__(5)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        if not is_plain(tensor):
            return reduce_tensor(tensor)
        resolved = tensor.resolve_conj().resolve_neg()
        return _viewed, (resolved.view(_SAME_SIZE[tensor.itemsize]), tensor.dtype)
    if not array.size:
        return _empty, (array.shape, tensor.dtype)
    if not array.flags.c_contiguous:  # an order of strides, such as channels_last, is kept
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        dense = tensor.permute(order).contiguous()
        return _permuted, (dense, np.argsort(order).tolist())
    return _tensor, (pickle.PickleBuffer(array.data), array.dtype.char, array.shape)


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(np.ndarray(shape, dtype, data))


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype).detach()


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _permuted(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor.permute(order).detach()
