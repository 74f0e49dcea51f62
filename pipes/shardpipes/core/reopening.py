"""Opening a stage at several states in a row, without reading the same data for each."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import walk
from shardpipes.core.mix_totals import MixTotals
from shardpipes.core.run import Run

if TYPE_CHECKING:
    from shardpipes.core.stage import Stage


class Reopening:
    """Keeps the latest cursor of each stage up to `root`, for the next time that it is opened.

    Opening `root` at a later state makes most of its cursors anew, which is cheap. One that is in
    the middle of a file or a buffer is moved forward instead (`Cursor.moved`). So the earlier
    cursor of `root` must not be read again, and no stage may read ahead in a thread.
    """

    def __init__(self, root: "Stage", run: Run) -> None:
        # How often a stage had to read again what it had passed, as after a buffered shuffle.
        self.restarts = 0
        self._latest: dict[Stage, tuple[Run, Cursor]] = {}  # each as it was opened
        self._root, self._run, self._uses = root, run, Counter(walk(root))
        # A named mix in a cycle begins a lap with the totals that it finds, and replaces them with
        # its own. So each opening must find the same ones as the first.
        self._totals = run.mix_totals or MixTotals()
        self._totals_at_start = self._latest_totals = self._totals.read

    def open(self, state: State) -> Cursor:
        """Return a cursor of `root` at `state`, in place of the one before. No watcher sees it."""
        self._latest_totals, self._totals.read = self._totals.read, self._totals_at_start
        run = replace(self._run.needing(states=True), reopening=self, watcher=None)
        return self._root.cursor(run, state)

    def open_last(self, state: State) -> Cursor:
        """Release the cursors and so their files, and return an ordinary one of `root`."""
        self._latest.clear()
        self._totals.read = self._totals_at_start
        return self._root.cursor(self._run, state)

    def cursor(self, stage: "Stage", run: Run, state: State, anew: Callable[[], Cursor]) -> Cursor:
        """Return the stage's cursor at `state`: its latest one moved there, or else `anew()`."""
        if stage not in self._uses:  # Another stage has made it for this one cursor.
            return anew()
        earlier_run, earlier = self._latest.get(stage, (None, None))
        if earlier and self._uses[stage] > 1:  # Its several cursors can't be told apart.
            self.restarts += 1
        elif earlier and earlier.moved and earlier_run == run and (cursor := earlier.moved(state)):
            if run.mix_totals:  # The mix before this stage goes on, and so do its totals.
                run.mix_totals.read = self._latest_totals
            return cursor
        self._latest[stage] = run, (cursor := anew())
        return cursor


def are_equal(first: State, second: State) -> bool:
    """Whether two states are the same as JSON. A user's own states are not compared, so differ."""
    return json.dumps(first, default=id) == json.dumps(second, default=id)
