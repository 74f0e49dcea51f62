"""The stage that gives each rank its batch of a step, in an uncounted `sp.mix(per="step")`.

A rank that read only its own share could not know when another rank's share of an input ends. So
every rank makes all the batches of a step, and keeps one. All ranks then have the same state.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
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

_END = object()


def incomplete_step_error(name: str, batches: int, ranks: int) -> DataError:
    """The error for an input whose last step would leave some ranks without a batch."""
    return DataError(
        f"with per='step', each of the {ranks} ranks needs a batch of the mix's input {name!r}, "
        f"but its last step can be cut into only {batches}. To repeat batches there, shuffle the "
        "inputs and give sharding_filter no remainder=. To leave that step out, give the input's "
        "batch drop_last=True."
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
        parent, (rank, ranks) = self.parent.cursor(run, upstream), run.rank_of_ranks
        held: deque[_Held] = deque()
        identity, read = NO_SAMPLE, 0

        def size(batch: Any) -> int:
            return len(batch) if self.splits else 1

        def has_batches() -> bool:
            """Read up to two steps ahead, so that there are enough samples to cut the last one."""
            nonlocal read
            while len(held) < 2 * ranks and (batch := next(parent.items, _END)) is not _END:
                sample = parent.sample() if run.needs.samples else NO_SAMPLE
                held.append(_Held(batch, sample, run.needs.states and parent.state(), read))
                read += size(batch)
            return bool(held)

        def batches() -> Iterator[Any]:
            nonlocal upstream, used, dealt, identity
            while has_batches():
                sizes = [size(entry.batch) for entry in held]
                sizes[0] -= used
                pieces = self._step(sizes, ranks)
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

    def _step(self, sizes: list[int], ranks: int) -> list[tuple[int, int, int]]:
        """The next step, as an index into `sizes` for each rank, with a start and a stop in it."""
        more, possible = -len(sizes) % ranks, sum(sizes) - len(sizes)
        if not more or (more > possible and len(sizes) > ranks):
            return [(index, 0, size) for index, size in enumerate(sizes[:ranks])]
        pieces = split_largest([sizes], min(more, possible))[:ranks]
        return [(index, start, stop or sizes[index]) for [(_, index, start, stop)] in pieces]
