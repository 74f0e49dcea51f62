"""Special cases for Hugging Face's data sets, which are recognised without importing `datasets`."""

import sys
from typing import Any

from shardpipes.callstack import Library

DATASETS = Library("Hugging Face datasets", "4.1 to 5.2", ("datasets",))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"datasets.{module}"), name, ()))


def state_loses_samples(stream: Any) -> bool:
    """Whether `stream` is a shuffled Hugging Face stream, whose `state_dict` omits its buffer.

    A Hugging Face stream whose internals are not recognised counts as shuffled.
    """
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
            children = value if isinstance(value, list | tuple) else [value]
            waiting += (child for child in children if isinstance(child, step))
    return False


def forget_loaded_state(stream: Any) -> None:
    """Clear a state that was loaded earlier, or the stream would start every epoch from it."""
    if _is_a(stream, "iterable_dataset", "IterableDataset"):
        DATASETS.require(stream, "_starting_state_dict")
    if getattr(stream, "_starting_state_dict", None):
        stream.load_state_dict(None)


def is_table(data: Any) -> bool:
    """Whether `data` is a `datasets.Dataset`."""
    return _is_a(data, "arrow_dataset", "Dataset")


def formats_batches(data: Any) -> bool:
    """Whether a row may depend on the rows fetched with it, as with padding or a shared dtype."""
    return is_table(data) and data.format["type"] is not None


def stored_column(table: Any, name: str) -> Any:
    """Return a column as stored, in the data set's order, as a NumPy array."""
    DATASETS.require(table, "_indices")
    column = table.data.column(name)
    return (column if table._indices is None else column.take(table._indices.column(0))).to_numpy()


def stored_rows(table: Any, most: int) -> list[dict[str, Any]]:
    """Return up to `most` evenly spaced rows as stored, with no transform or image decoding."""
    DATASETS.require(table, "_indices")
    positions = range(0, len(table), len(table) // most + 1)
    order = None if table._indices is None else table._indices.column(0)
    rows = positions if order is None else (order[position].as_py() for position in positions)
    return [table.data.fast_slice(row, 1).to_pylist()[0] for row in rows]
