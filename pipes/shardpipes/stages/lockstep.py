"""The stages behind `.mux()` and `.zip()`, which take one item from each input at a time."""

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
from shardpipes.stages import pairing
from shardpipes.stages.joins import Join, common_arrangement, common_pacing, merged
from shardpipes.stages.replay import Replay
from shardpipes.stages.shuffle import Shuffle


@dataclass(frozen=True, eq=False)
class _Lockstep(Join):
    """The base class of joins that advance all inputs together, until the shortest ends."""

    @property
    def effect(self) -> Effect:
        # If the shard moved before this stage, each consumer would stop at its own shortest input.
        return Effect.BARRIER

    def never_ends(self) -> bool:
        return all(parent.endless for parent in self.parents)

    def _rows(self, run: Run, state: State, strict: bool = False, checked: bool = False) -> Cursor:
        """A cursor over tuples that hold one item of each input.

        If `checked`, it raises where those items come from different places in their sources.
        """
        run = run.needing(samples=True) if checked else run
        # A state of format 1 is the list of the inputs' states, without a dict around it.
        cursors = self.cursors(run, state["inputs"] if isinstance(state, dict) else state)
        rows = zip(*(cursor.items for cursor in cursors), strict=strict)

        def checked_rows() -> Iterator[tuple[Any, ...]]:
            for row in rows:
                pairing.check_row(self, run, cursors)
                yield row

        return Cursor(
            checked_rows() if checked else rows,
            lambda: {"inputs": [cursor.state() for cursor in cursors]},
            cursors[0].sample,
        )


@dataclass(frozen=True, eq=False)
class Mux(_Lockstep):
    """Implements `.mux()`: yields one item of each input in turn."""

    name = "mux"

    def own_traits(self) -> Traits:
        traits = {Behaviour.KEEPS_COUNT, Behaviour.CUTS_SHORT, Behaviour.PASSES_ON}
        if not all(parent.counted for parent in self.parents):
            traits.add(Behaviour.REGROUPS)
        return traits

    def open_view(self, run: Run) -> View:
        views = self.views(run)
        width = len(views)
        length = min(min(view.length for view in views) * width, ENDLESS)
        return merged(
            views, length, lambda positions: (positions % width, positions // width), width
        )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self._rows, run, state)
        return replay.cursor(
            chain.from_iterable(row for [row] in replay.chunks(replay.parent.items, 1))
        )


@dataclass(frozen=True, eq=False)
class Zip(_Lockstep):
    """Implements `.zip()`: yields tuples with one item of each input.

    It refuses inputs that are shuffled or split differently, whose items would be paired wrongly.
    """

    name = "zip"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.PAIRS}

    def check(self) -> None:
        shuffles = {
            tuple(
                stage.call()
                for stage in having(parent, {SourceTrait.SHUFFLES_ITSELF} | ANY_SHUFFLE)
            )
            for parent in self.parents
        }
        if len(shuffles) > 1:
            raise _misaligned("are not shuffled alike")
        if not self.counted and len(set(map(_shuffle_algorithms, self.parents))) > 1:
            raise _misaligned("are shuffled in different ways, as one is a stream and one is not")
        if self.sharded and not self.counted:
            counted = {parent.counted for parent in self.parents}
            may_differ = any(
                Behaviour.KEEPS_COUNT not in stage.traits and (stage.parents or stage.sharded)
                for stage in walk(self)
            )
            if may_differ or len(counted) > 1:
                raise _misaligned("are split over the workers in different ways")
        if not self.counted and SourceTrait.SHUFFLES_ITSELF in self.upstream:
            raise _misaligned("are files that are shuffled independently of each other")

    def open_view(self, run: Run) -> View:
        views = self._aligned_views(run)
        first = views[0].arrangement
        return (
            views[0]
            .yielding(
                lambda positions: zip(*(view.take(positions) for view in views), strict=True),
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
        """Views of the inputs that all have the same order. Raises if there are none.

        A `cycle` or `batch` in one input may have interleaved that input's lanes already. So this
        also tries interleaving all the inputs, and then using a single lane.
        """
        pairing.check_batches(self, run)
        for attempt in (run, replace(run, lanes=Lanes())):
            views = self.views(attempt)
            for chosen in (views, [view.interleaved(attempt) for view in views]):
                if len({view.arrangement.permutations for view in chosen}) == 1:
                    return chosen
        raise _misaligned(f"have different orders (lengths {[view.length for view in views]})")

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # Shuffle buffers with the same seed give the same order only if their inputs are equally
        # long, so shuffled inputs are zipped strictly.
        return self._rows(
            run, state, bool(self.upstream & ANY_SHUFFLE), pairing.check_streams(self, run)
        )


def _shuffle_algorithms(stage: Stage) -> tuple[Any, ...]:
    """The algorithm and the order within lanes that each shuffle up to `stage` will use."""
    shuffles = (earlier for earlier in walk(stage) if isinstance(earlier, Shuffle))
    return tuple((shuffle.algorithm("auto"), shuffle.lanes_order("auto")) for shuffle in shuffles)


def _misaligned(why: str) -> PipeOrderError:
    return PipeOrderError(
        f"the inputs of zip {why}, so their items would not belong together. "
        "Zip them first, and call shuffle and sharding_filter on the result."
    )
