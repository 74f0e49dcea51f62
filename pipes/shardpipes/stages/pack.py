"""pack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardpipes.order.keys import derive
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.cursor import Cursor, Sample, State
from shardpipes.stages.run import Run

_TOKENS = (list, np.ndarray, torch.Tensor, Sequence)


@dataclass(frozen=True, eq=False)
class Pack(Stage):
    """When a pack is delivered, only the rest of one document is held, so that is the state."""

    length: int
    drop_last: bool
    boundaries: bool

    name = "pack"

    @property
    def effect(self) -> Effect:
        return Effect.PACK

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "drop_last": self.drop_last or None}

    def open(self, run: Run, state: State) -> Cursor:
        before, number, used = state or (None, 0, 0)
        parent = self.parent.cursor(run, before)

        def packs() -> Iterator[Any]:
            nonlocal before, number, used
            pieces: list[tuple[int, Any]] = []
            room = self.length
            for document in parent.items:
                size = _size(document)
                while size - used >= room:
                    pieces.append((number, document[used : used + room]))
                    used += room
                    yield self._joined(pieces)
                    pieces, room = [], self.length
                if used < size:
                    pieces.append((number, document[used:] if used else document))
                    room -= size - used
                before, number, used = parent.state() if run.tracked else None, number + 1, 0
            if pieces and not self.drop_last:
                yield self._joined(pieces)

        def sample() -> Sample:
            source, lap = parent.sample()
            return derive(source, used), lap

        return Cursor(packs(), lambda: [before, number, used], sample)

    def _joined(self, pieces: list[tuple[int, Any]]) -> Any:
        numbers, parts = zip(*pieces, strict=True)
        tokens: Any
        if isinstance(parts[0], torch.Tensor):
            tokens, like = torch.cat(parts), torch.from_numpy
        elif isinstance(parts[0], np.ndarray):
            tokens, like = np.concatenate(parts), np.asarray  # type: ignore[assignment]
        else:
            tokens, like = [], np.ndarray.tolist  # type: ignore[assignment]
            for part in parts:
                tokens.extend(part)
        return (
            (tokens, like(np.repeat(numbers, list(map(len, parts))))) if self.boundaries else tokens
        )


def _size(document: Any) -> int:
    if isinstance(document, str) or not isinstance(document, _TOKENS):
        raise TypeError(
            f"pack takes lists, arrays or tensors of tokens, not a {type(document).__name__}; "
            "map each document to its tokens first"
        )
    return len(document)
