"""Opening a stage at several states in a row, without reading the same data for each."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import walk
from shardpipes.core.run import Run

if TYPE_CHECKING:
    from shardpipes.core.stage import Stage


class Reopening:
    """Keeps the latest cursor of each stage up to `root`, for the next time that it is opened.

    Opening `root` at a later state makes most of its cursors anew, which is cheap. One that is in
    the middle of a file or a buffer is moved forward instead (`Cursor.moved`). So the earlier
    cursor of `root` must not be read again, and no stage may read ahead in a thread.
    """

    def __init__(self, root: "Stage") -> None:
        # How often a stage had to read again what it had passed, as after a buffered shuffle.
        self.restarts = 0
        self._latest: dict[Stage, tuple[Run, Cursor]] = {}  # each as it was opened
        self._uses = Counter(walk(root))

    def cursor(self, stage: "Stage", run: Run, state: State, anew: Callable[[], Cursor]) -> Cursor:
        """Return the stage's cursor at `state`: its latest one moved there, or else `anew()`."""
        if stage not in self._uses:  # Another stage has made it for this one cursor.
            return anew()
        earlier_run, earlier = self._latest.get(stage, (None, None))
        if earlier and self._uses[stage] > 1:  # Its several cursors can't be told apart.
            self.restarts += 1
        elif earlier and earlier.moved and earlier_run == run and (cursor := earlier.moved(state)):
            return cursor
        self._latest[stage] = run, (cursor := anew())
        return cursor

    def close(self) -> None:
        """Release the cursors, and so their files."""
        self._latest.clear()


@dataclass(frozen=True)
class ReopeningRun(Run):
    """A run whose stages are opened through `reopening`."""

    reopening: Reopening = field(compare=False, kw_only=True)

    @classmethod
    def of(cls, root: "Stage", run: Run) -> "ReopeningRun":
        """Return a copy of `run` in which to open `root` several times. No watcher sees that."""
        fields = vars(run.needing(states=True)).copy()
        fields.update(reopening=Reopening(root), watcher=None)
        return cls(**fields)


def are_equal(first: State, second: State) -> bool:
    """Whether two states are the same as JSON. A user's own states are not compared, so differ."""
    return json.dumps(first, default=id) == json.dumps(second, default=id)
