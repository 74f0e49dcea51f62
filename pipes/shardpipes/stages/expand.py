"""Stages that turn items, or lists of them, into any number of items."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.calling import blame, calls_user_code, label
from shardpipes.stages.cursor import Cursor, Replay, State, chunks
from shardpipes.stages.run import Run


@dataclass(frozen=True, eq=False)
class FlatMap(Stage):
    fn: Callable[[Any], Iterable[Any]]
    method: str = "flatmap"
    # If set, `fn` takes lists of this many items.
    batch_size: int | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.method

    @property
    def effect(self) -> Effect:
        return Effect.EXPAND

    @property
    def regroups(self) -> bool:
        return self.batch_size is not None

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def open(self, run: Run, state: State) -> Cursor:
        replay = Replay(self.parent.cursor, run, state)
        return replay.cursor(self._expanded(replay))

    @calls_user_code
    def _expanded(self, replay: Replay) -> Iterator[Any]:
        items, size = replay.parent.items, self.batch_size
        for item in items if size is None else chunks(items, size):
            try:
                yield from self.fn(item)
            except Exception as error:
                blame(error, label(self.name, self.fn))
            replay.mark()


def itself(item: Any) -> Any:
    return item


def unbatched(levels: int, batch: Any) -> Iterator[Any]:
    """Open `levels` of lists, or all of them if that is -1."""
    if levels and isinstance(batch, list):
        for item in batch:
            yield from unbatched(levels - 1, item)
    elif levels > 0:
        raise TypeError(f"unbatch expected a list, not a {type(batch).__name__}")
    else:
        yield batch
