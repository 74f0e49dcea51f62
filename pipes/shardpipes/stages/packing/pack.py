"""The stage behind `.pack()`, which lays documents end to end and cuts them into rows."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, get_args

import numpy as np
import torch

from shardpipes import checks
from shardpipes.core.cursor import Cursor, Sample, State, unpack
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.order.keys import derive
from shardpipes.stages.packing.best_fit import BestFit, TooLong
from shardpipes.stages.packing.documents import size_of
from shardpipes.stages.packing.packed_rows import RowBuilder
from shardpipes.stages.padding import Pad, checked_pad
from shardpipes.stages.tokenizing.tokenize import asking_for_arrays

# Joins slices of documents into one row.
JoinParts = Callable[[list[Any]], Any]


def pack_stage(
    parent: Stage,
    length: int,
    *,
    split: bool,
    pad: Pad,
    positions: bool,
    overlap: int,
    drop_last: bool,
    too_long: TooLong,
) -> Stage:
    """Validate the arguments of `.pack()`, and return its stage."""
    length, overlap = checks.integer("length", length), checks.integer("overlap", overlap, 0)
    drop_last = checks.flag("drop_last", drop_last)
    pad = None if pad is None else checked_pad("pad", pad)
    positions = checks.flag("positions", positions)
    if overlap >= length:
        raise ValueError(f"overlap must be less than the length, {length}, not {overlap}")
    too_long = checks.choice("too_long", too_long, get_args(TooLong))
    if checks.flag("split", split):
        if too_long != "error":
            raise ValueError(
                f"too_long={too_long!r} needs split=False; otherwise a long document goes on in "
                "the next row, and loses nothing"
            )
        return Pack((parent,), length, pad, positions, overlap, drop_last)
    if overlap or drop_last:
        raise ValueError(
            "with split=False each row holds whole documents and is padded, so "
            f"{'overlap' if overlap else 'drop_last'}= has no meaning; leave it out"
        )
    return BestFit((parent,), length, pad, positions, too_long)


@dataclass(frozen=True, eq=False)
class Pack(Stage):
    """Implements `.pack(split=True)`: concatenates documents, and cuts them into rows.

    The state points to the document in which the next row begins. Its field "used" counts the
    tokens that were delivered from that document's start. The last `overlap` of those are repeated
    in the next row, so "used" is 0 only if no tokens are repeated.
    """

    length: int
    pad: Pad
    positions: bool
    overlap: int
    drop_last: bool

    name = "pack"

    @property
    def effect(self) -> Effect:
        return Effect.PACK

    def own_traits(self) -> Traits:
        traits = {Behaviour.REGROUPS}
        if self.overlap <= 1:
            traits.add(Behaviour.HOLDS_ONE)
        if self.drop_last:
            traits.add(Behaviour.DROPS_LAST)
        return traits

    def arguments(self) -> dict[str, Any]:
        options = {"drop_last": self.drop_last or None, "overlap": self.overlap or None}
        return {"length": self.length, **options}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        before, number, used = unpack(state, input=None, document=0, used=0)
        parent = self.parent.cursor(asking_for_arrays(self.parent, run), before)
        # The input's state, number and size for each document that an overlap may reach back to.
        earlier: deque[tuple[State, int, int]] = deque(maxlen=self.overlap)

        def packs() -> Iterator[Any]:
            nonlocal before, number, used
            documents, joined = self._documents_and_joiner(parent.items)
            parts: list[Any] = []
            room, overlap, saves_states = self.length, self.overlap, run.needs.states
            repeated = overlap if used else 0
            used -= repeated
            for document in documents:
                plain = type(document) is np.ndarray or (
                    type(document) is list
                    and document
                    and type(document[0]) is type(document[-1]) is int
                )
                size = len(document) if plain else size_of(document)
                while size - used >= room:
                    parts.append(document[used : used + room])
                    used += room
                    yield joined(parts)
                    if used >= overlap:
                        parts, room = [], self.length
                        used -= overlap
                    else:
                        parts = _tail(parts[:-1], overlap - used)
                        room, used = self.length - (overlap - used), 0
                    repeated = overlap
                if used < size:
                    parts.append(document[used:] if used else document)
                    room -= size - used
                    if overlap:
                        earlier.append((before, number, size))
                before, number, used = parent.state() if saves_states else None, number + 1, 0
            if self.length - room > repeated and not self.drop_last:
                yield joined(parts)

        def current() -> State:
            upstream, first, delivered = before, number, used
            back = 0
            while 0 < delivered < self.overlap:
                upstream, first, size = earlier[back := back - 1]
                delivered += size
            return {"input": upstream, "document": first, "used": delivered}

        def sample() -> Sample:
            source, lap = parent.sample()
            return derive(source, used), lap

        return Cursor(packs(), current, sample)

    def _documents_and_joiner(self, items: Iterator[Any]) -> tuple[Iterator[Any], JoinParts]:
        """Return the documents, and the function that joins their slices into a row.

        Bare tokens keep their type unless `pad`, `positions` or `overlap` is given. All other
        documents are converted to arrays.
        """
        first = list(islice(items, 1))
        documents = chain(first, items)
        needs_arrays = self.pad is not None or self.positions or self.overlap
        if not (needs_arrays or (first and isinstance(first[0], Mapping))):
            return documents, _joined
        builder = RowBuilder(self.length, self.pad, self.positions)
        has_fields = first and isinstance(first[0], Mapping) and len(first[0]) != 1
        if self.positions or has_fields:
            return map(builder.document, documents), builder.joined
        return builder.only_field(documents), builder.joined_arrays


def _joined(parts: list[Any]) -> Any:
    """Concatenate slices of bare tokens into an array, a tensor or a list, as the first is."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    tokens: list[Any] = []
    for part in parts:
        tokens.extend(part)
    return tokens


def _tail(parts: list[Any], size: int) -> list[Any]:
    """The parts that hold the last `size` tokens."""
    first = len(parts) - 1
    while size > len(parts[first]):
        size -= len(parts[first])
        first -= 1
    return [parts[first][-size:], *parts[first + 1 :]]
