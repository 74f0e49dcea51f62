"""The base of stages that iterate their inputs themselves, at any time and any number of times."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, discard, tally, unpack
from shardpipes.core.draws import Draws
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.errors import StateError
from shardpipes.order.keys import derive
from shardpipes.stages.custom import outputs_of
from shardpipes.stages.joins import sample_of_input


class Reading:
    """How many items a stage has taken from all its inputs, and where the last came from."""

    def __init__(self) -> None:
        self.taken = 0
        # The input's index, its lap and its cursor.
        self.last: tuple[int, int, Cursor] | None = None

    def sample(self) -> Sample:
        """Return the identity of the item that was taken last."""
        if self.last is None:
            return NO_SAMPLE
        index, laps, cursor = self.last
        source, lap = sample_of_input(index, cursor)
        return source, derive(lap, laps) if laps else lap


class Input:
    """A re-iterable over one input of a stage. Each iteration is another lap of that input."""

    def __init__(self, stage: Stage, run: Run, index: int, reading: Reading) -> None:
        self._stage, self._run, self._index, self._reading = stage, run, index, reading
        self.laps = 0

    def __iter__(self) -> Iterator[Any]:
        lap, reading, self.laps = self.laps, self._reading, self.laps + 1
        cursor = self._stage.cursor(self._run.on_lap(lap).on_branch(self._index), None)
        origin = self._index, lap, cursor
        for item in cursor.items:
            reading.taken, reading.last = reading.taken + 1, origin
            yield item


@dataclass(frozen=True, eq=False)
class ReadsInputs(Stage):
    """A stage that iterates its inputs itself, in `outputs`.

    Its state is only the number of outputs, so a resume runs it again from the start of the epoch.
    """

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, Behaviour.FOLLOWS_SAMPLES, Behaviour.REPLAYS}

    def outputs(self, run: Run, inputs: list[Input]) -> Iterator[Any]:
        raise NotImplementedError

    def open_cursor(self, run: Run, state: State) -> Cursor:
        [done], reading = unpack(state, made=0), Reading()
        input_run = run.of_input(1 / len(self.parents)).needing(states=False)
        inputs = [
            Input(stage, input_run, index, reading) for index, stage in enumerate(self.parents)
        ]
        outputs, sample = outputs_of(
            lambda: self.outputs(run, inputs), self.name, lambda: reading.taken, reading.sample
        )
        draws = Draws.of(self, run)
        items, made = tally(draws.in_sequence(outputs) if draws else outputs)
        discard(items, done)
        if made() < done:
            raise StateError(
                f"the state was saved after {done} items of {self.name}, which now has {made()}"
            )
        return Cursor(items, lambda: {"made": made()}, sample)
