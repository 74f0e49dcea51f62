"""The stage behind `.apply()`, which runs a user's generator function or `ResumableStage`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Foreign, Sample, State, tally, unpack
from shardpipes.core.draws import Draws
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.user_code import calls_user_code, label, reraise_in_stage
from shardpipes.order.keys import derive
from shardpipes.stages.expand import checked_outputs
from shardpipes.stages.replay import Replay

T = TypeVar("T")
U = TypeVar("U")


class ResumableStage(ABC, Generic[T, U]):
    """A stage for `pipe.apply` that resumes from a state of its own, with no replay.

    Examples:
        >>> class RunningTotal(sp.ResumableStage):
        ...     def process(self, items, state):
        ...         for item in items:
        ...             state["total"] = state.get("total", 0) + item
        ...             yield state["total"]
        >>> list(sp.source([1, 2, 3]).apply(RunningTotal()))
        [1, 3, 6]
    """

    @abstractmethod
    def process(self, items: Iterator[T], state: dict[str, Any]) -> Iterable[U]:
        """Yield the outputs of one pass.

        Args:
            items: This worker's input, from where the pass starts or resumes.
            state: Empty at the start of a pass. At each `yield` it must hold all that is needed to
                continue with the next item, as numbers, strings, tensors, lists and dicts.

        Examples:
            >>> class Changes(sp.ResumableStage):
            ...     def process(self, items, state):
            ...         for item in items:
            ...             if item != state.get("last"):
            ...                 state["last"] = item
            ...                 yield item
            >>> list(sp.source([1, 1, 2]).apply(Changes()))
            [1, 2]
        """


@dataclass(frozen=True, eq=False)
class Apply(Stage):
    """Implements `.apply()`: passes a worker's items through a user's code.

    A resume runs a plain function again from the start of the epoch. A `ResumableStage` continues
    from its own saved state.
    """

    fn: Callable[[Iterator[Any]], Iterable[Any]] | ResumableStage[Any, Any]

    name = "apply"

    def own_traits(self) -> Traits:
        traits = {Behaviour.REGROUPS, Behaviour.FOLLOWS_SAMPLES, Behaviour.MAY_STOP}
        is_resumable = isinstance(self.fn, ResumableStage)
        return traits | {Behaviour.HAS_LARGE_STATE if is_resumable else Behaviour.REPLAYS}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        draws = Draws.of(self, run)
        if not isinstance(self.fn, ResumableStage):
            replay = Replay(self.parent.cursor, run, state)
            items, sample = self._outputs(replay.parent, self.fn)
            return replay.cursor(draws.in_sequence(items) if draws else items, sample)
        upstream, saved = unpack(state, input=None, own=Foreign({}))
        parent = self.parent.cursor(draws.input_run if draws else run, upstream)
        user_state, process = copy.deepcopy(saved.value), self.fn.process
        if draws:  # A resume does not run the earlier items again, so each gets its own seed.
            parent = parent.through(partial(draws.reseeding, parent.sample))
        items, sample = self._outputs(parent, lambda items: process(items, user_state))
        if draws:
            items = draws.in_sequence(items)

        def current() -> State:
            return {"input": parent.state(), "own": Foreign(copy.deepcopy(user_state))}

        return Cursor(items, current, sample)

    def _outputs(
        self, parent: Cursor, fn: Callable[[Iterator[Any]], Iterable[Any]]
    ) -> tuple[Iterator[Any], Callable[[], Sample]]:
        """The outputs of `fn` over the parent's items, and a function that identifies the last."""
        inputs, taken = tally(parent.items)
        stage = label(self.name, self.fn)
        return outputs_of(
            lambda: checked_outputs(fn(inputs), self.name), stage, taken, parent.sample
        )


def outputs_of(
    start: Callable[[], Iterable[Any]],
    stage: str,
    taken: Callable[[], int],
    last_input: Callable[[], Sample],
) -> tuple[Iterator[Any], Callable[[], Sample]]:
    """Return the items of `start()`, and a function that identifies the latest item.

    An output is identified by the input that was last taken, and by the number of outputs since
    then. Errors from the user's code gain a note that names `stage`.
    """
    since_input = 0

    @calls_user_code
    def outputs() -> Iterator[Any]:
        nonlocal since_input
        seen = 0
        try:
            for item in start():
                since_input, seen = since_input + 1 if seen == taken() else 0, taken()
                yield item
        except Exception as error:
            reraise_in_stage(error, stage)

    def sample() -> Sample:
        source, lap = last_input() if taken() else NO_SAMPLE
        return derive(source, since_input), lap

    return outputs(), sample
