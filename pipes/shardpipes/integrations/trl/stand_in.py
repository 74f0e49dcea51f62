"""Running TRL's own preparation on a pipe.

TRL takes only the classes of `datasets`, and prepares one by calling its `map` and `filter` with
functions of one row. A `StandIn` passes for such a data set, and chains those functions to a pipe.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import datasets
from shardpipes.integrations.trl import rows
from shardpipes.integrations.trl.rows import Row
from shardpipes.integrations.trl.version import TRL
from shardpipes.pipe import Pipe

Step = Callable[[Row], Row]

# These options of `map` and `filter` change no row.
_WITHOUT_EFFECT = {"desc", "num_proc"}


class StandIn(datasets.Dataset):  # type: ignore[misc]
    """A pipe that passes for a `datasets.Dataset`. TRL can read only its `first` row."""

    def __init__(self, pipe: Pipe[Any], first: Row, steps: tuple[Step, ...] = ()) -> None:
        self._pipe, self.first, self._steps = pipe, first, steps

    @property
    def pipe(self) -> Pipe[Any]:
        """The pipe, with one map for all the steps, so that no state depends on their number."""
        return self._pipe.map(partial(prepare_row, self._steps)) if self._steps else self._pipe

    def then(self, step: Step) -> "StandIn":
        """This data set, with `step` applied to each row."""
        return StandIn(self._pipe, step(rows.copied(self.first)), (*self._steps, step))

    @property
    def column_names(self) -> list[str]:
        return list(self.first)

    @property
    def format(self) -> dict[str, Any]:
        return {"type": None}

    @property
    def cache_files(self) -> list[Any]:
        return []

    def __iter__(self) -> Iterator[Row]:
        yield rows.copied(self.first)
        raise TRL.changed("preparation that reads only the first row")

    def __len__(self) -> int:
        """Any length will do, as the constructor asks only whether there is one."""
        return 1

    def __getattr__(self, name: str) -> Any:
        """Any other method of `Dataset` ends here, as it looks for the table that is missing."""
        if name.startswith("_") and not name.startswith("__"):
            raise TRL.changed("preparation that only maps and filters rows")
        raise AttributeError(name)

    def __del__(self) -> None:
        """There is no table to release."""

    def __repr__(self) -> str:
        return repr(self.pipe)

    def map(
        self,
        function: Callable[..., Row],
        *,
        fn_kwargs: dict[str, Any] | None = None,
        remove_columns: str | list[str] | None = None,
        batched: bool = False,
        **options: Any,
    ) -> "StandIn":
        if batched or options.keys() - _WITHOUT_EFFECT:
            raise TRL.changed("preparation that maps one row at a time")
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns
        return self.then(Update(function, fn_kwargs or {}, removed or []))

    def filter(self, function: Callable[[Row], bool], **options: Any) -> "StandIn":
        if options.keys() - _WITHOUT_EFFECT:
            raise TRL.changed("preparation that filters one row at a time")
        return StandIn(self.pipe.filter(function), self.first)


def prepare_row(steps: tuple[Step, ...], row: Row) -> Row:
    for step in steps:
        row = step(row)
    return row


@dataclass
class Update:
    """One of TRL's functions, applied as by `Dataset.map`: its result is merged into the row."""

    function: Any
    options: dict[str, Any]
    removed: list[str]

    def __call__(self, row: Row) -> Row:
        changes = self.function(row, **self.options)
        for name in self.removed:
            row.pop(name, None)
        row.update(changes)
        return row

    def __getstate__(self) -> dict[str, Any]:
        """Give the function a plain logger, as Accelerate's raises in a spawned worker."""
        function = self.function
        if "logger" in function.__code__.co_names:
            names = function.__globals__ | {"logger": logging.getLogger(function.__module__)}
            defaults, closure = function.__defaults__, function.__closure__
            function = FunctionType(function.__code__, names, None, defaults, closure)
        return vars(self) | {"function": function}
