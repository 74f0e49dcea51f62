"""The stage behind `.cycle()`. One pass over its input is called a lap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, Sample, State, discard, tally, unpack
from shardpipes.core.draws import Draws
from shardpipes.core.graph import sources, splits_itself, written
from shardpipes.core.mix_totals import Account
from shardpipes.core.run import Consumer, Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.core.view import REQUEST_SIZE, Pacing, Samples, View
from shardpipes.errors import DataError, warn
from shardpipes.order.keys import Positions, derive, draws
from shardpipes.order.routing import groups
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.joins import routed, routed_shortcuts
from shardpipes.stages.positional import cut_at
from shardpipes.stages.shuffle import Shuffle

# A shuffled share can be empty on some laps by chance. It counts as always empty after this many
# empty laps in a row, multiplied by the number of consumers.
_EMPTY_LAPS = 32
_MOST_EMPTY_LAPS = 256
_LAPS_KEPT_OPEN = 8
_LAPS_PER_REQUEST = 64
_SHORTEST_REQUEST = 256
EMPTY_SHARE_REMEDY = (
    "Use more data, fewer ranks or a lower num_workers, or write "
    ".cycle().sharding_filter(by='sample')."
)


def empty_rank_error(consumer: Consumer, stage: Stage) -> DataError:
    """The error for a rank that gets no items from an endless pipe."""
    return DataError(
        f"rank {consumer.rank} of {consumer.ranks} has an empty share of {written(stage)}, so "
        f"its endless pipe would end, and the other ranks would wait for it. {EMPTY_SHARE_REMEDY}"
    )


@dataclass(frozen=True, eq=False)
class Cycle(Stage):
    """Implements `.cycle()`: repeats its input, with a different seed on each lap."""

    laps: int | None  # None repeats for ever

    name = "cycle"

    @property
    def effect(self) -> Effect:
        return Effect.MERGE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.REPEATS, Behaviour.PASSES_ON}

    def never_ends(self) -> bool:
        return self.laps is None or (self.laps > 0 and self.parent.endless)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.laps}

    def code(self) -> str:
        return self.call()

    def advice(self, run: Run) -> Iterator[str]:
        if self.laps is None and any(source.has_unequal_shares(run) for source in sources(self)):
            yield (
                f"the {run.consumer.count} workers (over all ranks) get unequal shares of the "
                f"files of {written(self)}, so some repeat their records before others have read "
                "theirs. Files stay whole with by='file', if they go unshuffled into a stage such "
                "as apply or groupby, and in a run that began with an older shardpipes. Use more "
                "files, or pass lanes= to sp.DataLoader to make the shares equal."
            )

    def open_view(self, run: Run) -> View:
        cuts, run = run.cuts, replace(run, cuts=())
        size = (once := self.parent.view(run)).length
        laps = ENDLESS if self.laps is None else self.laps
        if laps > 1 and self._is_done_by_shuffle(run, once):
            return self._of_laps(self.parent.view(replace(run, shuffle_laps=laps)), size)

        @lru_cache(_LAPS_KEPT_OPEN)
        def of_lap(lap: int) -> View:
            period = run.lanes.count * run.lanes.batch
            lanes = replace(run.lanes, phase=(run.lanes.phase + lap * size) % period)
            resizes = (one._replace(position=one.position - lap * size) for one in run.resizes)
            on_lap = replace(run.on_lap(lap), lanes=lanes, resizes=tuple(resizes))
            stops = sorted({cut - lap * size for cut in cuts if 0 < cut - lap * size < size})
            view = self.parent.view(cut_at(stops, self.parent, on_lap)).interleaved(on_lap, stops)
            # Only a scheduled mix that keeps the orders of format 2 can have a shorter lap.
            if view.length < size:
                return view.reindexed(lambda positions: positions % view.length)
            return view

        def route(positions: Positions) -> tuple[Positions, Positions]:
            return np.divmod(positions, size)

        def identify(positions: Positions) -> Samples:
            laps, inner = route(positions)
            samples = np.empty((positions.size, 2), dtype=np.uint64)
            for lap, indices in groups(laps):
                samples[indices] = of_lap(lap).identify(inner[indices])
            return samples

        first = of_lap(0)
        if cuts and first.arrangement.follows_layout and run.lanes.count > 1:
            first = first.arranged(permutations=(*first.arrangement.permutations, cuts))
        # Prefetching would open thousands of small laps. If one request can hold a consumer's
        # whole share of a lap, prefetching is not needed, so each lap is opened when it is due.
        request_size = min(first.arrangement.block_size, REQUEST_SIZE)
        share = size * first.arrangement.samples_per_item // run.consumer.count
        lazily = laps > _LAPS_KEPT_OPEN and share <= request_size
        # Each lap that a request touches may have to be planned before its first item.
        request_size = min(request_size, max(share * _LAPS_PER_REQUEST, _SHORTEST_REQUEST))
        view = first.yielding(
            lambda positions: routed(
                lambda lap: of_lap(lap).take, *route(positions), lazily=lazily
            ),
            length=min(size * laps, ENDLESS),
            identify=identify,
            pacing=Pacing(0, request_size) if lazily else first.pacing,
            shortcuts=routed_shortcuts([first], of_lap, route, lazily=lazily),
        )
        return self._of_laps(view, size)

    def _is_done_by_shuffle(self, run: Run, lap: View) -> bool:
        """Whether the laps differ only in one shuffle, so that they need not be opened one by one.

        The order is the same either way. On many ranks, a lap may give each only a few samples.
        """
        stage = self.parent
        while Behaviour.VARIES not in stage.traits and (
            stage.effect is Effect.ONE_TO_ONE or Role.SHARD in stage.traits
        ):
            stage = stage.parent
        if not isinstance(stage, Shuffle) or run.watcher or run.needs.plain:
            return False
        # A request for many laps would fill a cache, or a reader's buffer, once for each of them.
        holds_items = lap.pacing.lookahead or Behaviour.REMEMBERS in self.upstream
        if holds_items or not stage.permutes_laps_together(run, lap):
            return False
        input_varies = Behaviour.VARIES in stage.parent.upstream or lap.arrangement.follows_layout
        return not (input_varies or Draws.of(stage.parent, run))

    def _of_laps(self, view: View, size: int) -> View:
        """Return the cycle's view, given one that lays its laps of `size` items end to end."""

        def identify(positions: Positions) -> Samples:
            samples = view.identify(positions)
            samples[:, 1] = draws(1, samples[:, 1]) + (positions // size).astype(np.uint64)
            return samples

        lap_samples = size * view.arrangement.samples_per_item * (self.laps is None)
        return replace(view, identify=identify).arranged(
            parts=None, lap_samples=view.arrangement.lap_samples or lap_samples
        )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        first_lap, upstream = unpack(state, lap=0, input=None)
        if run.laps is not None and self.laps is None and not self.parent.endless:
            run.laps.read = lambda: lap
            run = replace(run, laps=None)  # No earlier stage may report in this one's place.
        # A named mix before this stage keeps counting from lap to lap, and its order depends on
        # those counts. The state holds the counts from the start of the lap, in case a resume
        # starts the mix at the beginning of that lap.
        counts = state.get("counts") if run.mix_totals and state else None
        if run.mix_totals and counts is not None:
            run.mix_totals.read = partial(dict, sources=counts)
        elif run.mix_totals and first_lap:
            run.mix_totals.read = partial(self._replay_laps, run, first_lap, run.mix_totals.read)
        lap, parent = first_lap, self.parent.cursor(run.on_lap(first_lap), upstream)
        chances = run.consumer.count if self.sharded and Behaviour.VARIES in self.upstream else 1
        max_empty_laps = _EMPTY_LAPS * chances
        if not run.named_lanes:
            max_empty_laps = min(max_empty_laps, _MOST_EMPTY_LAPS)

        def laps() -> Iterator[Iterator[Any]]:
            nonlocal lap, parent, counts
            empty_laps = 0
            while self.laps is None or lap < self.laps:
                items, taken = tally(parent.items)
                yield items
                empty_laps = 0 if taken() else empty_laps + 1
                if lap + 1 == self.laps:
                    return
                if self.laps is None and empty_laps > max_empty_laps:
                    self._report_empty_share(run)
                    return
                counts = run.mix_totals and run.mix_totals.read()["sources"]
                lap, parent = lap + 1, self.parent.cursor(run.on_lap(lap + 1), None)

        def sample() -> Sample:
            source, inner_lap = parent.sample()
            return source, derive(inner_lap, lap)

        def current() -> State:
            fields = {"lap": lap, "input": parent.state()}
            return fields if counts is None else fields | {"counts": counts}

        return Cursor(chain.from_iterable(laps()), current, sample)

    def _replay_laps(self, run: Run, laps: int, at_start: Callable[[], Account]) -> Account:
        """Recompute the mix's counts after `laps` laps, since a state of format 2 lacks them."""
        assert run.mix_totals is not None
        mix_totals = replace(run.mix_totals, read=at_start)
        for lap in range(laps):
            discard(
                self.parent.cursor(replace(run, mix_totals=mix_totals).on_lap(lap), None).items,
                None,
            )
        return mix_totals.read()

    def _report_empty_share(self, run: Run) -> None:
        """Warn if a worker gets no items, and raise if a whole rank gets none.

        An idle worker only slows its rank down, but an idle rank makes all other ranks wait.
        """
        consumer = run.consumer
        if not (self.sharded or splits_itself(self)) or consumer.count == 1:
            return
        # A stream that splits itself shows only this worker's share.
        if run.named_lanes or (
            consumer.workers > 1 and (splits_itself(self) or self._other_workers_have_items(run))
        ):
            warn(
                f"{run.who} has an empty share of {written(self.parent)}, and stays idle. "
                + EMPTY_SHARE_REMEDY
            )
        elif consumer.ranks > 1:
            raise empty_rank_error(consumer, self.parent)

    def _other_workers_have_items(self, run: Run) -> bool:
        consumer = run.consumer
        numbers = (number for number in range(consumer.workers) if number != consumer.worker)
        others = (replace(consumer, worker=number) for number in numbers)
        cursors = (self.parent.cursor(replace(run, consumer=other), None) for other in others)
        return any(list(islice(cursor.items, 1)) for cursor in cursors)
