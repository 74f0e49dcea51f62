"""Blocks: many records in a few objects, so that moving them needs no Python code per record."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

from shardpipes.order.keys import Positions


class Block(Protocol):
    """A sequence of records, stored as bytes or as Arrow tables. Only `held` copies their data."""

    def __len__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def take(self, positions: Positions, /) -> Self:
        """Return the records at these positions, in that order."""

    def slice(self, start: int, stop: int) -> Self: ...

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        """Return the records of all these blocks, one after another."""

    def held(self) -> Self:
        """Return the records in a form to keep: in memory within `memory_limit`, else on disk."""


class Columnar(Block, Protocol):
    """A block whose records are the rows of an Arrow table."""

    @property
    def is_picked(self) -> bool:
        """Whether each call of `arrow` makes a new copy, which the caller may change."""

    def cut(self, edges: Sequence[int]) -> Iterator["Columnar"]:
        """Return an iterator over the blocks of rows between consecutive `edges`."""

    def arrow(self, *, own: bool = False) -> Any:
        """Return the rows as one Arrow table. With `own`, it keeps no other rows' memory alive."""

    def rows(self) -> Iterator[dict[str, Any]]: ...
