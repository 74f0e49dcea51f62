"""The stage behind `.flatmap()`, `.map_batches()` and `.unbatch()`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardpipes.core.cursor import Cursor, State, chunks
from shardpipes.core.draws import Draws
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import calls_user_code, label, reraise_in_stage
from shardpipes.stages.replay import Replay

# Libraries whose tables give columns, not rows, when they are iterated.
_TABLES = ("pandas", "polars", "pyarrow")


@dataclass(frozen=True, eq=False)
class FlatMap(Stage):
    """Implements `.flatmap()`, `.map_batches()` and `.unbatch()`: yields all of `fn(item)`.

    A resume calls `fn` again on the current item, and skips the outputs that were delivered.
    """

    fn: Callable[[Any], Iterable[Any]]
    method: str = "flatmap"  # the chain method, which is also the name of the stage
    # If set, `fn` takes lists of this many items.
    batch_size: int | None = None
    # Whether the items are batches, and `fn` gives their members.
    ungroups: bool = False
    # The method's arguments that decide which items `fn` gives. A saved state must match them.
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.method

    @property
    def effect(self) -> Effect:
        return Effect.EXPAND

    def own_traits(self) -> Traits:
        if self.batch_size is not None:
            return {Behaviour.REGROUPS, Behaviour.COMBINES}
        return {Behaviour.UNGROUPS} if self.ungroups else set()

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, **self.options}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        draws = Draws.of(self, run)
        replay = Replay(self.parent.cursor, draws.input_run if draws else run, state)
        parent, expanded = replay.parent, partial(self._expanded, replay)
        items = parent.items if self.batch_size is None else chunks(parent.items, self.batch_size)
        return replay.cursor(
            draws.each_input(expanded, items, parent.sample) if draws else expanded(items)
        )

    @calls_user_code
    def _expanded(self, replay: Replay, items: Iterator[Any]) -> Iterator[Any]:
        size = self.batch_size
        for item in items:
            try:
                outputs = self.fn(item)
                yield from (
                    outputs if type(outputs) is list else checked_outputs(outputs, self.name, size)
                )
            except Exception as error:
                reraise_in_stage(error, label(self.name, self.fn))
            replay.mark()


def checked_outputs(result: Any, stage: str, batch_size: int | None = None) -> Any:
    """Check that iterating a user function's `result` gives items, and return `result`.

    A dict or a table would give only its keys. With `batch_size`, a string is refused too.
    """
    type_name = type(result).__name__
    is_table = hasattr(result, "columns") and type(result).__module__.startswith(_TABLES)
    if is_table or (isinstance(result, Mapping) and not isinstance(result, Counter)):
        if batch_size is None:
            remedy = "Return a list or yield the items; for one output for each item, use .map(fn)."
        else:
            remedy = (
                f"For whole batches, write .batch({batch_size}).map(fn). For rows, return "
                "[dict(zip(result, row)) for row in zip(*result.values())]."
            )
        raise TypeError(f"{stage} would yield only the keys of this {type_name}. {remedy}")
    if batch_size is not None and isinstance(result, str | bytes):
        raise TypeError(
            f"{stage} would yield the characters of this {type_name} one by one. "
            f"Return a list, or write .batch({batch_size}).map(fn)."
        )
    return result


def itself(*columns: Any) -> Any:
    """The identity function. Several arguments come back as a tuple."""
    return columns[0] if len(columns) == 1 else columns


def unbatched(levels: int, batch: Any) -> Iterator[Any]:
    """Flatten `levels` levels of nested lists, or every level if `levels` is -1."""
    if levels and isinstance(batch, list):
        for item in batch:
            yield from unbatched(levels - 1, item)
    elif levels > 0:
        raise TypeError(f"unbatch expected a list, not a {type(batch).__name__}")
    else:
        yield batch
