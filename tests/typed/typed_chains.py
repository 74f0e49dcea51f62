"""What a type checker makes of users' chains. `make lint` checks this file, and nothing runs it.

mypy reports a `type: ignore` that is not needed, so each one asserts that the mistake is caught.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import shardpipes as sp


def stack(rows: list[int]) -> Tensor:
    raise NotImplementedError


def is_short(text: str) -> bool:
    raise NotImplementedError


def collate(numbers: sp.Pipe[int], texts: sp.Pipe[str]) -> None:
    assert_type(numbers.batch(2).collate(stack), sp.Pipe[Tensor])
    assert_type(numbers.batch(2).collate(), sp.Pipe[Any])
    texts.batch(2).collate(stack)  # type: ignore[arg-type]
    numbers.collate(stack)  # type: ignore[arg-type]


def zip_and_unbatch(numbers: sp.Pipe[int], texts: sp.Pipe[str], rows: sp.Pipe[Any]) -> None:
    assert_type(numbers.zip(texts), sp.Pipe[tuple[int, str]])
    assert_type(numbers.zip(texts, numbers), sp.Pipe[tuple[int, str, int]])
    assert_type(numbers.zip(texts, texts, texts), sp.Pipe[tuple[Any, ...]])
    assert_type(numbers.zip(rows), sp.Pipe[tuple[int, Any]])
    assert_type(numbers.batch(2).unbatch(), sp.Pipe[int])
    assert_type(numbers.batch(2).batch(2).unbatch(), sp.Pipe[list[int]])
    assert_type(numbers.batch(2).batch(2).unbatch(-1), sp.Pipe[Any])
    assert_type(rows.unbatch(), sp.Pipe[Any])


def filter(numbers: sp.Pipe[int], texts: sp.Pipe[str]) -> None:
    assert_type(texts.filter(is_short), sp.Pipe[str])
    assert_type(texts.filter(lambda text: text.strip()), sp.Pipe[str])
    assert_type(numbers.zip(texts).filter(is_short, 1), sp.Pipe[tuple[int, str]])
    numbers.filter(is_short)  # type: ignore[arg-type]
    numbers.filter(lambda number: number.strip())  # type: ignore[attr-defined]


def loaders(numbers: sp.Pipe[int], arrays: sp.Pipe[NDArray[np.int64]]) -> None:
    loader = sp.DataLoader(numbers, 8, num_workers=2, collate_fn=stack)
    assert_type(next(iter(loader)), Tensor)
    assert_type(loader.batch_at(0), Tensor)
    assert_type(sp.fullsync(loader), sp.DataLoader[Tensor])
    assert_type(next(iter(sp.fullsync(numbers.batch(2)))), list[int])
    batches = numbers.batch(2)
    assert_type(sp.DataLoader(batches.collate(stack), batch_size=None), sp.DataLoader[Tensor])
    assert_type(sp.DataLoader(batches, None, collate_fn=stack), sp.DataLoader[Tensor])
    # What torch's own collating and converting make of an item is not the item's type.
    assert_type(sp.DataLoader(numbers, 8), sp.DataLoader[Any])
    assert_type(sp.DataLoader(arrays, None), sp.DataLoader[Any])
    assert_type(sp.DataLoader(range(8), 2, True, None, None, 2), sp.DataLoader[Any])
    sp.DataLoader(numbers, 8, num_workers="2")  # type: ignore[call-overload]


def from_source_to_item() -> None:
    pipe = sp.source(["a"]).shuffle().sharding_filter().map(len).skip(1, varying=True).take(2)
    assert_type(pipe[0], int)
    pipe[:2]  # type: ignore[index]
    assert_type(next(iter(pipe.filter(bool).batch(2))), list[int])
