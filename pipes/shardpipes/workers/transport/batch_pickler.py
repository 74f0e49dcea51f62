"""Pickling a batch without copying the bytes of its tensors and arrays into the pickle."""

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
# A tensor whose dtype NumPy lacks, such as bfloat16, is sent as the dtype with its item size.
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# The tables of custom pickling functions. Users may add to them at any time.
_REGISTRIES = copyreg.dispatch_table, ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# The bytes of an array that is left out of the pickle, and whether they belong to a tensor.
Array = tuple[memoryview, bool]


class BatchPickler:
    """Splits a batch into a pickle and the bytes of its larger tensors and arrays.

    It reuses one `pickle.Pickler`, as making one costs a tenth of the transfer of a small batch.
    """

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._arrays: list[Array] = []
        # `_copied` is the number of leading `_arrays` that are copies and not views.
        self._last_tensor_buffer, self._copied = None, 0
        # Whether torch has shared part of the last batch itself, through /dev/shm or on a GPU.
        self.torch_shares = False
        self.write = self._chunks.append  # the pickler writes to this object as to a file
        self._make_pickler()

    def pickled(self, value: Any) -> tuple[bytes, list[Array]]:
        """The pickle, and the arrays that `pickle.loads` needs as its `buffers`."""
        if self._registered != _REGISTRIES:
            self._make_pickler()
        self.torch_shares = False
        try:
            self._pickler.dump(value)
            return b"".join(self._chunks), self._arrays
        finally:
            # `clear_memo` takes time in proportion to the largest size that the memo ever had.
            self._pickler.memo = {}
            self._chunks.clear()
            self._arrays, self._last_tensor_buffer, self._copied = [], None, 0

    def _make_pickler(self) -> None:
        self._registered = by_pickle, by_multiprocessing = tuple(map(dict, _REGISTRIES))
        overrides: dict[type, Any] = {torch.Tensor: self._reduce_tensor, np.ndarray: reduced_array}
        for cls, reduce in by_multiprocessing.items():
            if issubclass(cls, torch.UntypedStorage | torch.TypedStorage):
                overrides[cls] = partial(self._reduce_storage, reduce)
        self._pickler = pickle.Pickler(self, 5, buffer_callback=self._keep_in_band)
        self._pickler.dispatch_table = by_pickle | by_multiprocessing | overrides

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        reduced = reduced_tensor(tensor)
        self._last_tensor_buffer = reduced[1][0]
        self.torch_shares |= not tensor.is_cpu
        return reduced

    def _reduce_storage(self, reduce: Callable[[Any], Any], storage: Any) -> Any:
        """Copy the arrays that were collected so far, and then let torch pickle a storage.

        torch moves the storage to shared memory and frees the old memory, of which such an array
        may be a view.
        """
        for index in range(self._copied, len(self._arrays)):
            self._arrays[index] = memoryview(bytes(self._arrays[index][0])), self._arrays[index][1]
        self._copied, self.torch_shares = len(self._arrays), True
        return reduce(storage)

    def _keep_in_band(self, array: pickle.PickleBuffer) -> bool:
        """Return True to keep a small array in the pickle. Collect a larger one in `_arrays`."""
        if (raw := array.raw()).nbytes <= _INLINE:
            return True
        self._arrays.append((raw, array is self._last_tensor_buffer))
        return False


def reduced_array(array: np.ndarray[Any, Any]) -> Any:
    """Pickle a NumPy array, copying it first if it is read-only or not contiguous."""
    usable = array.flags.writeable and (array.flags.forc or array.dtype.hasobject)
    return (array if usable else array.copy()).__reduce_ex__(5)


def reduced_tensor(tensor: torch.Tensor) -> Any:
    """Pickle a plain CPU tensor through NumPy, and any other as torch does."""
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


# The functions below rebuild a tensor when it is unpickled.


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(np.ndarray(shape, dtype, data))


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype).detach()


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _permuted(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor.permute(order).detach()
