"""Sending a graph of stages to another process."""

import io
import mmap
import os
import pickle
from multiprocessing.context import get_spawning_popen
from typing import Any

import cloudpickle
import numpy as np

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage


def dumps(graph: Stage) -> bytes:
    file = io.BytesIO()
    # Only a worker is sure to see the same files; any other copy holds its own data.
    pickler = cloudpickle.Pickler if get_spawning_popen() is None else _WorkerPickler
    pickler(file).dump(list(walk(graph)))  # sources first, so that no depth is too great
    return file.getvalue()


def loads(data: bytes) -> Stage:
    graph: Stage = pickle.loads(data)[-1]
    return graph


class _WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Has the worker map an `np.memmap` again, where pickle would give it a private copy."""

    def reducer_override(self, value: Any) -> Any:
        whole: Any = value if type(value) in (np.ndarray, np.memmap) else None
        while whole is not None and isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (_is_backed_by_file(whole) and value.size):
            return super().reducer_override(value)
        start = value.ctypes.data - whole.ctypes.data
        mapping = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
        return _mapped, (*mapping, type(value), value.shape, value.dtype, start, value.strides)


def _is_backed_by_file(array: Any) -> bool:
    """Not so with mode "c", whose changes are private, or once the file is deleted."""
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return bool(mapped and array.mode != "c" and array.filename and os.path.exists(array.filename))


def _mapped(
    file: str, mode: Any, offset: int, size: int, kind: Any, shape: Any, dtype: Any, *at: Any
) -> Any:
    whole = np.memmap(file, np.uint8, mode, offset, size)
    array = np.ndarray(shape, dtype, whole, *at).view(kind)
    if kind is np.memmap:
        array.filename, array.mode, array.offset = whole.filename, whole.mode, whole.offset
    return array
