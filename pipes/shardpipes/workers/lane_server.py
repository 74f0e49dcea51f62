"""What a worker is asked, and how it answers. Each batch brings its lane's state along."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import sources
from shardpipes.core.run import Run
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state import usage
from shardpipes.state.requests import Reply, Request


@dataclass(slots=True)
class _OpenLane:
    cursor: Cursor
    number: int
    run: Run
    state: State


class LaneServer:
    """Holds the lanes of one worker."""

    def __init__(self, runtime: PipeRuntime) -> None:
        self.runtime = runtime
        self._lanes: dict[int, _OpenLane] = {}
        self._pass = 0

    @property
    def dataset(self) -> Any:
        """For `get_worker_info()`: the user's own data set, if the pipe reads just one."""
        given = (getattr(source, "data", None) for source in sources(self.runtime.graph))
        datasets = {id(one): one for one in given if isinstance(one, Dataset)}
        return datasets.popitem()[1] if len(datasets) == 1 else self

    def serve(self, request: Request, number_of_pass: int = 0) -> Reply:
        if number_of_pass != self._pass:
            self._pass, self._lanes = number_of_pass, {}
        _, name, number, turn, opening = request
        if opening is not None:
            run, place, isolated = opening
            plan = self.runtime.plan
            cursor = (plan.open_lane if isolated else plan.open)(run, place.state)
            self._lanes[name] = _OpenLane(cursor, place.number, run, place.state)
        if (lane := self._lanes.get(name)) is None:
            return None
        passed, made = number - lane.number, int(turn is not None)
        batch, earlier = None, lane.state
        for count in filter(None, (passed, made)):
            for batch in islice(lane.cursor.items, count):  # noqa: B007
                lane.number += 1
            earlier, lane.state = lane.state, lane.cursor.state() if lane.run.needs.states else None
        if lane.number < number + made:
            del self._lanes[name]
            return None
        if not (made and lane.state and usage.has_usage(plan := self.runtime.plan)):
            return batch if made else None, lane.state, None
        return batch, lane.state, usage.gained(plan, lane.run, earlier, lane.state)
