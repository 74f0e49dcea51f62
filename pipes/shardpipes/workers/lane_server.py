"""The request handler that runs inside each worker.

Every reply has the lane's state beside the batch, so the loader can save a checkpoint without
asking its workers.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import sources
from shardpipes.core.run import Run
from shardpipes.plan.switching import with_own_sources
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state import usage
from shardpipes.state.requests import Ended, Reply, Request
from shardpipes.workers import last_batches

_END = object()


@dataclass(slots=True)
class _OpenLane:
    """A lane that the worker is reading."""

    cursor: Cursor
    number: int  # the number of the lane's next batch
    run: Run
    state: State  # the cursor's state before that batch
    has_usage: bool  # whether replies say what a named mix took from each input
    too_long: Counter[str]  # the run's


class LaneServer:
    """Holds one worker's open lanes, and makes their batches on request."""

    def __init__(self, runtime: PipeRuntime) -> None:
        self.runtime = runtime
        self._lanes: dict[int, _OpenLane] = {}
        self._pass = 0

    @property
    def dataset(self) -> Any:
        """`get_worker_info().dataset`: the user's data set if the pipe reads one, or else self."""
        inputs = (getattr(source, "data", None) for source in sources(self.runtime.graph))
        datasets = {id(data): data for data in inputs if isinstance(data, Dataset)}
        return datasets.popitem()[1] if len(datasets) == 1 else self

    def serve(self, request: Request, pass_number: int = 0) -> Reply:
        """Skip to the requested batch of a lane, and make it unless only a skip was requested.

        Returns None if the lane has ended. A new `pass_number` discards the earlier pass's lanes.
        """
        if pass_number != self._pass:
            self._pass, self._lanes = pass_number, {}
        _, lane_id, number, turn, opening, samples = request
        if opening is not None:
            too_long = Counter[str]()
            opening = opening._replace(run=replace(opening.run, too_long=too_long))
            run, position, plan = opening.run, opening.position, self.runtime.plan
            if samples is not None:
                return last_batches.finish(plan.root, run, samples), None, None, None
            if opening.reserve or opening.taken:
                root = with_own_sources(plan.root) if opening.isolated else plan.root
                cursor = last_batches.open_lane(root, opening)
            else:
                cursor = (plan.open_lane if opening.isolated else plan.open)(run, position.state)
            self._lanes[lane_id] = _OpenLane(
                cursor, position.number, run, position.state, usage.has_usage(plan), too_long
            )
        if (lane := self._lanes.get(lane_id)) is None:
            return None
        cursor, has_states = lane.cursor, lane.run.needs.states
        if lane.number < number:
            lane.number += sum(1 for _ in islice(cursor.items, number - lane.number))
            lane.state = cursor.state() if has_states else None
        lane.too_long.clear()  # What was cut so far belongs to batches that are not delivered here.
        batch = None if turn is None else next(cursor.items, _END)
        if lane.number < number or batch is _END:
            del self._lanes[lane_id]
            return Ended(dict(lane.too_long)) if lane.too_long else None
        if turn is None:
            return None, lane.state, None, None
        lane.number += 1
        earlier, lane.state = lane.state, cursor.state() if has_states else None
        used = None
        if lane.has_usage and lane.state:
            used = usage.gained(self.runtime.plan, lane.run, earlier, lane.state)
        return batch, lane.state, used, dict(lane.too_long) if lane.too_long else None
