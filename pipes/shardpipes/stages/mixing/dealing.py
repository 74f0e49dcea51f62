"""The stage that gives each rank its batch of a step, in an uncounted `sp.mix(per="step")`.

A rank that read only its own share could not know when another rank's share of an input ends. So
every rank makes all the batches of a step, and keeps one. All ranks then have the same state.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, unpack
from shardpipes.core.graph import sources
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.order.keys import derive
from shardpipes.order.levelling import split_largest
from shardpipes.order.steps import Remainder
from shardpipes.stages.repeated_work import timed_batches

# How many batches are read ahead, besides two steps, to find some that can be split. Changing it
# changes orders.
_SEARCHED_BATCHES = 1024
_END = object()


def incomplete_step_error(name: str, batches: int, ranks: int) -> DataError:
    """The error for an input whose last step would leave some ranks without a batch."""
    return DataError(
        f"with per='step', each of the {ranks} ranks needs a batch of the mix's input {name!r}, "
        f"but its last step can be cut into only {batches}. To repeat batches there, shuffle the "
        "inputs and give sharding_filter no remainder=. To leave that step out, give the input's "
        "batch drop_last=True. If the mix has no len(), fewer workers may help too, as each has "
        "its own last step."
    )


class _Held(NamedTuple):
    """A batch that was read, and is not yet delivered in full."""

    batch: Any
    identity: Sample
    after: State  # the parent's state after it
    first: int  # the number of its first sample, among those that this cursor has read


@dataclass(frozen=True, eq=False)
class Deal(Stage):
    """Takes a batch for each rank from its parent, and yields the one of this rank.

    It splits the last batches, so that the last step has one for each rank too.
    """

    input_name: str
    remainder: Remainder  # what happens to a last step that is incomplete even so
    splits: bool

    name = "deal"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP if self.splits else Effect.BARRIER

    def own_traits(self) -> Traits:
        traits = {Behaviour.REGROUPS, Role.DEALS, Role.UNRECORDED, Role.UNWRITTEN}
        return traits | {Behaviour.SPLITS_BATCHES} if self.splits else traits

    def check(self) -> None:
        if any(source.split_already == "all" for source in sources(self)):
            raise PipeOrderError(
                f"with per='step', the ranks must agree on where the input {self.input_name!r} "
                "ends, but it has a stream that splits itself over them. Give sp.source the whole "
                "stream, with presharded='none' or 'workers'."
            )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # "used" samples of the batch after "input" are gone. The last step had "dealt" batches.
        upstream, used, dealt = unpack(state, input=None, used=0, dealt=0)
        rank, ranks = run.rank_of_ranks
        held: deque[_Held] = deque()
        identity, read = NO_SAMPLE, 0

        def size(batch: Any) -> int:
            return len(batch) if self.splits else 1

        parent = timed_batches(self.parent, run, upstream, size)

        def sizes_ahead() -> Iterator[int]:
            """Yield the number of samples left in each batch, and read on if that is needed."""
            nonlocal read
            for index in count():
                if index == len(held):
                    if (batch := next(parent.items, _END)) is _END:
                        return
                    sample = parent.sample() if run.needs.samples else NO_SAMPLE
                    held.append(_Held(batch, sample, run.needs.states and parent.state(), read))
                    read += size(batch)
                yield size(held[index].batch) - (0 if index else used)

        def batches() -> Iterator[Any]:
            nonlocal upstream, used, dealt, identity
            while sizes := _deciding(sizes_ahead(), ranks):
                pieces = _step(sizes, ranks)
                if len(pieces) < ranks and self.remainder == "drop":
                    return
                if len(pieces) < ranks and self.remainder != "pad":
                    raise incomplete_step_error(self.input_name, len(pieces), ranks)
                index, start, stop = pieces[rank % len(pieces)]
                own, offset = held[index], 0 if index else used
                start, stop = start + offset, stop + offset
                identity = derive(own.identity[0], start), own.identity[1]
                if run.watcher:
                    run.watcher.chose(list(range(own.first + start, own.first + stop)))
                index, _, end = pieces[-1]
                is_used_up, dealt = end == sizes[index], len(pieces)
                used = 0 if is_used_up else end + (0 if index else used)
                for _ in range(index + is_used_up):
                    upstream = held.popleft().after
                yield own.batch[start:stop] if self.splits else own.batch

        return Cursor(
            batches(), lambda: {"input": upstream, "used": used, "dealt": dealt}, lambda: identity
        )


def _deciding(sizes_ahead: Iterator[int], ranks: int) -> list[int]:
    """The sizes of the next step's batches, or of all that are left if some may have to be split.

    A step stays whole if later batches have enough samples to fill any last step. That usually
    shows within two steps, but `batch(unique=)` may end in many batches of one sample.
    """
    sizes, spare = list(islice(sizes_ahead, ranks)), 0
    has_spare = sum(sizes) > len(sizes)
    for later, size in enumerate(sizes_ahead, 1):
        sizes.append(size)
        spare += size - 1
        is_safe = spare >= ranks - 1 or not has_spare
        if later >= ranks and (is_safe or later == ranks + _SEARCHED_BATCHES):
            return sizes[:ranks]
    return sizes


def _step(sizes: list[int], ranks: int) -> list[tuple[int, int, int]]:
    """The next step, as an index into `sizes` for each rank, with a start and a stop in it."""
    more, possible = -len(sizes) % ranks, sum(sizes) - len(sizes)
    if not more or (more > possible and len(sizes) > ranks):
        return [(index, 0, size) for index, size in enumerate(sizes[:ranks])]
    pieces = split_largest([sizes], min(more, possible))[:ranks]
    return [(index, start, stop or sizes[index]) for [(_, index, start, stop)] in pieces]
