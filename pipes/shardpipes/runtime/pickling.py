"""Sending a graph of stages to another process."""

import io
import mmap
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any

import cloudpickle
import numpy as np

from shardpipes.core.generators import NUMPY_GENERATOR, PYTHON_GENERATOR
from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage

# A memory map is compared with its file at this many offsets, for this many bytes each.
_PROBES, _PROBE_BYTES = 16, 64

_is_dumping = ContextVar("is dumping a graph", default=False)


def dumps(graph: Stage) -> bytes | list[Stage]:
    """Pickle the stages with cloudpickle, so that they may hold lambdas.

    A pipe inside a stage of another pipe returns its stages unpickled. They then become part of the
    outer pickle, so that data which both pipes use is stored once.
    """
    stages = list(walk(graph))  # Sources come first, so that pickle does not recurse deeply.
    if _is_dumping.get():
        return stages
    file = io.BytesIO()
    # Only a worker is sure to see the same files; any other copy holds its own data.
    pickler = cloudpickle.Pickler if get_spawning_popen() is None else WorkerPickler
    with in_one_pickle():
        pickler(file).dump(stages)
    return file.getvalue()


@contextmanager
def in_one_pickle() -> Iterator[None]:
    """Make the stages of all pipes part of the pickle that is written in this block."""
    token = _is_dumping.set(True)
    try:
        yield
    finally:
        _is_dumping.reset(token)


def loads(data: bytes | list[Stage]) -> Stage:
    graph: Stage = (pickle.loads(data) if isinstance(data, bytes) else data)[-1]
    return graph


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes the worker map an `np.memmap` again, where pickle would copy all its data.

    A function such as `random.choice` is a method of a global generator. It gets the worker's own
    generator, as a copy would never be seeded.
    """

    def reducer_override(self, value: Any) -> Any:
        if value is PYTHON_GENERATOR or value is NUMPY_GENERATOR:
            return _global_generator, (value is NUMPY_GENERATOR,)
        base: Any = value if type(value) in (np.ndarray, np.memmap) else None
        while base is not None and isinstance(base.base, np.ndarray):
            base = base.base
        if not (base is not None and value.size and _is_backed_by_file(base)):
            return super().reducer_override(value)
        start = value.ctypes.data - base.ctypes.data
        mapping = base.filename, base.offset, base.nbytes
        return _mapped, (*mapping, type(value), value.shape, value.dtype, start, value.strides)


def _global_generator(of_numpy: bool) -> Any:
    return NUMPY_GENERATOR if of_numpy else PYTHON_GENERATOR


def _is_backed_by_file(array: Any) -> bool:
    """Whether `array` is a memory map, and mapping its file again would give the same data.

    That is not so in mode "c", whose changes are private, or once the file is deleted or replaced.
    """
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if not (mapped and array.mode != "c" and array.filename):
        return False
    try:
        stored = np.memmap(array.filename, np.uint8, "r", array.offset, array.nbytes)
    except (OSError, ValueError):
        return False
    in_memory = array.ravel("K").view(np.uint8)
    offsets = np.arange(0, in_memory.size, in_memory.size // _PROBES + 1)[:, None] + np.arange(
        _PROBE_BYTES
    )
    return np.array_equal(stored[offsets % in_memory.size], in_memory[offsets % in_memory.size])


def _mapped(
    file: str,
    offset: int,
    size: int,
    array_type: Any,
    shape: Any,
    dtype: Any,
    *offset_and_strides: Any,
) -> Any:
    """In a worker, map `file` and rebuild the array as a view of it."""
    try:  # Copy on write, so that a function that works in place leaves the file alone.
        memory = np.memmap(file, np.uint8, "c", offset, size)
    except OSError:  # The system may refuse that for a file larger than its memory.
        memory = np.memmap(file, np.uint8, "r", offset, size)
    array = np.ndarray(shape, dtype, memory, *offset_and_strides).view(array_type)
    if array_type is np.memmap:
        array.filename, array.mode, array.offset = memory.filename, memory.mode, memory.offset
    return array
