"""Hugging Face's data sets: what their states leave out, and what their tables hold."""

import sys
from typing import Any

from shardpipes.callstack import Library

DATASETS = Library("Hugging Face datasets", "3.0 to 5.2", ("datasets",))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"datasets.{module}"), name, ()))


def state_loses_samples(stream: Any) -> bool:
    """A shuffled stream's state leaves out its buffer. Whatever is unknown counts as shuffled."""
    if not _is_a(stream, "iterable_dataset", "IterableDataset"):
        return False
    module = sys.modules["datasets.iterable_dataset"]
    buffer = getattr(module, "BufferShuffledExamplesIterable", None)
    step = getattr(module, "_BaseExamplesIterable", None)
    waiting = [getattr(stream, "_ex_iterable", None)]
    if buffer is None or step is None or not isinstance(waiting[0], step):
        return True
    while waiting:
        if isinstance(current := waiting.pop(), buffer):
            return True
        for value in vars(current).values():
            held = value if isinstance(value, list | tuple) else [value]
            waiting += (one for one in held if isinstance(one, step))
    return False


def forget_loaded_state(stream: Any) -> None:
    """A stream would start every later epoch from a state that was once loaded."""
    if _is_a(stream, "iterable_dataset", "IterableDataset"):
        DATASETS.require(stream, "_starting_state_dict")
    if getattr(stream, "_starting_state_dict", None):
        stream.load_state_dict(None)


def is_table(data: Any) -> bool:
    return _is_a(data, "arrow_dataset", "Dataset")


def formats_batches(data: Any) -> bool:
    """Whether a row would depend on those fetched with it, as with padding or a shared dtype."""
    return is_table(data) and data.format["type"] is not None


def stored_rows(table: Any, most: int) -> list[dict[str, Any]]:
    """Evenly spaced rows as they are stored, with no transform run and no image decoded."""
    DATASETS.require(table, "_indices")
    places = range(0, len(table), len(table) // most + 1)
    order = None if table._indices is None else table._indices.column(0)
    rows = places if order is None else (order[place].as_py() for place in places)
    return [table.data.fast_slice(row, 1).to_pylist()[0] for row in rows]
