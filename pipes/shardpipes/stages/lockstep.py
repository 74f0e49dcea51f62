"""mux and zip, which take one item of each input at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import having, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, SourceTrait, Traits
from shardpipes.core.view import View
from shardpipes.errors import PipeOrderError
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.joins import Join, common_arrangement, common_pacing, merged
from shardpipes.stages.replay import Replay
from shardpipes.stages.shuffle import Shuffle


@dataclass(frozen=True, eq=False)
class _Lockstep(Join):
    @property
    def effect(self) -> Effect:
        return Effect.BARRIER  # split earlier, each consumer would stop at its own shortest input

    def never_ends(self) -> bool:
        return all(parent.endless for parent in self.parents)

    def _rows(self, run: Run, state: State, strict: bool = False) -> Cursor:
        # Format 1 held the bare list.
        cursors = self.cursors(run, state["inputs"] if isinstance(state, dict) else state)
        rows = zip(*(cursor.items for cursor in cursors), strict=strict)
        return Cursor(rows, lambda: {"inputs": [one.state() for one in cursors]}, cursors[0].sample)


@dataclass(frozen=True, eq=False)
class Mux(_Lockstep):
    name = "mux"

    def own_traits(self) -> Traits:
        counted = all(parent.counted for parent in self.parents)
        always = {Behaviour.KEEPS_COUNT, Behaviour.CUTS_SHORT, Behaviour.PASSES_ON}
        return always | (set() if counted else {Behaviour.REGROUPS})

    def open_view(self, run: Run) -> View:
        views = self.views(run)
        width = len(views)
        length = min(min(view.length for view in views) * width, ENDLESS)
        return merged(views, length, lambda at: (at % width, at // width), width)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self._rows, run, state)
        return replay.cursor(
            chain.from_iterable(row for [row] in replay.chunks(replay.parent.items, 1))
        )


@dataclass(frozen=True, eq=False)
class Zip(_Lockstep):
    name = "zip"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.PAIRS}

    def check(self) -> None:
        shuffles = {
            tuple(one.call() for one in having(parent, {SourceTrait.SHUFFLES_ITSELF} | ANY_SHUFFLE))
            for parent in self.parents
        }
        if len(shuffles) > 1:
            raise _misaligned("are not shuffled alike")
        if not self.counted and len(set(map(_shuffling_of, self.parents))) > 1:
            raise _misaligned("are shuffled in different ways, as one is a stream and one is not")
        if self.sharded and not self.counted:
            kinds = {parent.counted for parent in self.parents}
            unsure = any(
                Behaviour.KEEPS_COUNT not in one.traits and (one.parents or one.sharded)
                for one in walk(self)
            )
            if unsure or len(kinds) > 1:
                raise _misaligned("are each split in their own way")
        if not self.counted and SourceTrait.SHUFFLES_ITSELF in self.upstream:
            raise _misaligned("are files that are each shuffled in their own way")

    def advice(self, run: Run) -> Iterator[str]:
        if run.consumer.count > 1 and len(set(map(_merges_of_shares, self.parents))) > 1:
            yield (
                "an input of zip is cycled or joined after its shard, where each consumer starts "
                "its next lap or input by itself, so items may be paired wrongly or left out. "
                "Zip them first, and shard the result."
            )

    def open_view(self, run: Run) -> View:
        views = self._aligned_views(run)
        first = views[0].arrangement
        return (
            views[0]
            .yielding(
                lambda at: zip(*(view.take(at) for view in views), strict=True),
                length=min(view.length for view in views),
                arrangement=common_arrangement(views),
                pacing=common_pacing(views, 1),
            )
            .arranged(
                parts=first.parts if len({view.length for view in views}) == 1 else None,
                files=first.files,
                permutations=first.permutations,
            )
        )

    def _aligned_views(self, run: Run) -> list[View]:
        """One input's lanes may have been taken in turn already, as by a cycle or a batch."""
        for attempt in (run, replace(run, lanes=Lanes())):
            views = self.views(attempt)
            for chosen in (views, [view.interleaved(attempt) for view in views]):
                if len({view.arrangement.permutations for view in chosen}) == 1:
                    return chosen
        raise _misaligned(f"have different orders (lengths {[one.length for one in views]})")

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # Buffers of one seed give one order only for inputs of one length.
        return self._rows(run, state, bool(self.upstream & ANY_SHUFFLE))


def _merges_of_shares(stage: Stage) -> tuple[str, ...]:
    after_split = walk(stage, lambda one: one.sharded and not one.counted)
    return tuple(one.call() for one in after_split if one.effect is Effect.MERGE)


def _shuffling_of(stage: Stage) -> tuple[Any, ...]:
    """What decides the order of each shuffle, beyond its arguments."""
    shuffles = (one for one in walk(stage) if isinstance(one, Shuffle))
    return tuple((one.algorithm("auto"), one.lanes_order("auto")) for one in shuffles)


def _misaligned(why: str) -> PipeOrderError:
    return PipeOrderError(
        f"the inputs of zip {why}, so their items would not belong together. "
        "Zip them first, and shuffle and shard the result."
    )
