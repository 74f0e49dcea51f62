"""Sending a graph of stages to another process."""

import io
import mmap
import pickle
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any

import cloudpickle
import numpy as np

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage

# How much of a map is compared with its file.
_PLACES, _BYTES = 16, 64

_is_dumping = ContextVar("is dumping a graph", default=False)


def dumps(graph: Stage) -> bytes | list[Stage]:
    """A pipe inside another's stage joins that pickle, so that their data is in it once."""
    stages = list(walk(graph))  # sources first, so that no depth is too great
    if _is_dumping.get():
        return stages
    file, outside = io.BytesIO(), _is_dumping.set(True)
    # Only a worker is sure to see the same files; any other copy holds its own data.
    pickler = cloudpickle.Pickler if get_spawning_popen() is None else _WorkerPickler
    try:
        pickler(file).dump(stages)
    finally:
        _is_dumping.reset(outside)
    return file.getvalue()


def loads(data: bytes | list[Stage]) -> Stage:
    graph: Stage = (pickle.loads(data) if isinstance(data, bytes) else data)[-1]
    return graph


class _WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Has the worker map an `np.memmap` again, where pickle would give it a private copy."""

    def reducer_override(self, value: Any) -> Any:
        whole: Any = value if type(value) in (np.ndarray, np.memmap) else None
        while whole is not None and isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (whole is not None and value.size and _is_backed_by_file(whole)):
            return super().reducer_override(value)
        start = value.ctypes.data - whole.ctypes.data
        mapping = whole.filename, whole.offset, whole.nbytes
        return _mapped, (*mapping, type(value), value.shape, value.dtype, start, value.strides)


def _is_backed_by_file(array: Any) -> bool:
    """Not so with mode "c", whose changes are private, or once the file is deleted or replaced."""
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if not (mapped and array.mode != "c" and array.filename):
        return False
    try:
        stored = np.memmap(array.filename, np.uint8, "r", array.offset, array.nbytes)
    except (OSError, ValueError):
        return False
    held = array.ravel("K").view(np.uint8)
    places = np.arange(0, held.size, held.size // _PLACES + 1)[:, None] + np.arange(_BYTES)
    return np.array_equal(stored[places % held.size], held[places % held.size])


def _mapped(file: str, offset: int, size: int, kind: Any, shape: Any, dtype: Any, *at: Any) -> Any:
    try:  # copy on write, so that a map which works in place leaves the file alone
        whole = np.memmap(file, np.uint8, "c", offset, size)
    except OSError:  # the system may refuse that for a file larger than its memory
        whole = np.memmap(file, np.uint8, "r", offset, size)
    array = np.ndarray(shape, dtype, whole, *at).view(kind)
    if kind is np.memmap:
        array.filename, array.mode, array.offset = whole.filename, whole.mode, whole.offset
    return array
