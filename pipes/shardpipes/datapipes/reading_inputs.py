"""Stages that read their inputs when and as often as they like."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, discard, tally, unpack
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.errors import StateError
from shardpipes.order.keys import derive
from shardpipes.stages.custom import outputs_of
from shardpipes.stages.joins import sample_of_input


class Reading:
    """What a stage has taken of all its inputs."""

    def __init__(self) -> None:
        self.taken = 0
        self.last: tuple[int, int, Cursor] | None = None

    def sample(self) -> Sample:
        if self.last is None:
            return NO_SAMPLE
        which, laps, cursor = self.last
        source, lap = sample_of_input(which, cursor)
        return source, derive(lap, laps) if laps else lap


class Input:
    """One input. Each iteration of it is another lap."""

    def __init__(self, stage: Stage, run: Run, which: int, reading: Reading) -> None:
        self._stage, self._run, self._which, self._reading = stage, run, which, reading
        self.laps = 0

    def __iter__(self) -> Iterator[Any]:
        lap, reading, self.laps = self.laps, self._reading, self.laps + 1
        cursor = self._stage.cursor(self._run.on_lap(lap), None)
        place = self._which, lap, cursor
        for item in cursor.items:
            reading.taken, reading.last = reading.taken + 1, place
            yield item


@dataclass(frozen=True, eq=False)
class ReadsInputs(Stage):
    """A resume runs it again from the start of the epoch."""

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, Behaviour.FOLLOWS_SAMPLES}

    def outputs(self, run: Run, inputs: list[Input]) -> Iterator[Any]:
        raise NotImplementedError

    def _inputs(self, run: Run, reading: Reading) -> list[Input]:
        return [Input(one, run, which, reading) for which, one in enumerate(self.parents)]

    def open_cursor(self, run: Run, state: State) -> Cursor:
        [done], reading = unpack(state, made=0), Reading()
        inputs = self._inputs(run.of_input(1 / len(self.parents)).needing(states=False), reading)
        outputs, sample = outputs_of(
            lambda: self.outputs(run, inputs), self.name, lambda: reading.taken, reading.sample
        )
        items, made = tally(outputs)
        discard(items, done)
        if made() < done:
            raise StateError(f"the state is {done} items into {self.name}, which now has {made()}")
        return Cursor(items, lambda: {"made": made()}, sample)
