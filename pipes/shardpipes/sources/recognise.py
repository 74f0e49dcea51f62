"""Choosing the source that fits a user's object."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset

from shardpipes import checks
from shardpipes.core.stage import Source
from shardpipes.sources.arrays.array import StoredArray
from shardpipes.sources.arrays.source import StoredIndexed, as_stored
from shardpipes.sources.memory import Arrays, Indexed
from shardpipes.sources.stream import Stream

# Types that look like data but would not work as expected, each with what to do instead.
_REFUSED: tuple[tuple[Any, str], ...] = (
    (str | bytes | os.PathLike, "read files with sp.read_lines, read_jsonl or another reader"),
    (set | frozenset, "its order differs between processes, so pass sorted(data)"),
    (Mapping, "pass list(data.items()), or use sp.from_arrays(**data) for columns"),
)


def recognise(
    data: Any,
    part_sizes: Iterable[int] | None = None,
    presharded: str | None = None,
    fingerprint: str | None = None,
) -> Source:
    """Return the source for `sp.source(data, ...)`: `Indexed`, `Arrays` or `Stream`."""
    checks.choice("presharded", presharded, ("none", "workers", "all", None))
    if not isinstance(fingerprint, str | None):
        raise TypeError(f"fingerprint must be a str, not {reprlib.repr(fingerprint)}")
    _refuse_unsafe(data := as_stored(data))
    indexed = StoredIndexed if isinstance(data, StoredArray) else Indexed
    if isinstance(data, IterableDataset) or not (
        isinstance(data, Sized) and hasattr(data, "__getitem__")
    ):
        if part_sizes is not None:
            raise ValueError(
                "part_sizes= needs data with a length and indices; omit it for streams"
            )
        return Stream((), data, presharded, fingerprint)
    if presharded not in (None, "none"):
        raise ValueError(
            f"presharded={presharded!r} is for streams. If this rank already holds only its own "
            "samples, use .sharding_filter(rank=0, world_size=1)."
        )
    if part_sizes is None:
        if type(data) is TensorDataset:
            return Arrays((), data.tensors, None, fingerprint)
        return indexed((), data, None, fingerprint)
    sizes = tuple(checks.integer("each of part_sizes", size, 0) for size in part_sizes)
    if sum(sizes) != len(data):
        raise ValueError(f"part_sizes add up to {sum(sizes)}, but the data has {len(data)} samples")
    return indexed((), data, sizes, fingerprint)


def _refuse_unsafe(data: Any) -> None:
    """Raise if `data` can't give the same samples in every epoch and process, or is no data set."""

    def refuse(remedy: str) -> TypeError:
        return TypeError(f"sp.source can't take {reprlib.repr(data)}: {remedy}")

    for types, remedy in _REFUSED:
        if isinstance(data, types):
            raise refuse(remedy)
    if hasattr(data, "iloc"):
        raise refuse("it is indexed by label, so pass data.to_dict('records') or data.to_numpy()")
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise refuse(
            "a one-shot iterator would be empty in the second epoch. "
            "Pass the generator function itself, or a list."
        )
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not (indexed or isinstance(data, Iterable) or callable(data)):
        raise refuse("pass a sequence, an array, a data set, an iterable or a generator function")
