"""The stages behind `.shuffle()` and `.local_shuffle()`.

On a counted pipe they permute positions, with the algorithms in `order/`. On an uncounted pipe they
pass the items through a buffer.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, get_args

import numpy as np

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import depth
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import (
    ANY_SHUFFLE,
    READ_IN_BULK,
    Behaviour,
    Effect,
    Role,
    SourceTrait,
    Traits,
)
from shardpipes.core.view import LaneCount, View, lanes_for
from shardpipes.order import buffer
from shardpipes.order.algorithms import (
    ALGORITHMS,
    BLOCKS,
    BUFFER,
    NAIVE,
    RUNS,
    Algorithm,
    AlgorithmName,
    InLanes,
    Order,
)
from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.parts import PartOrder
from shardpipes.order.permutation import LAP_TABLE_LIMIT, LapPermutations
from shardpipes.order.routing import by_segment, edges_of
from shardpipes.order.runs import Runs
from shardpipes.order.steps import ENDLESS
from shardpipes.stages.buffer_shuffle import buffer_shuffled

DEFAULT_BUFFER_SIZE = 10_000
# See `_in_pieces`. It decides orders.
_PIECES_IN_A_BLOCK = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class AnyShuffle(Stage):
    """The base class of both shuffle stages. `set_shuffle` switches them on and off."""

    buffer_size: int | None = None
    seed: int | None = None
    enabled: bool = True

    @property
    def effect(self) -> Effect:
        return Effect.REORDER

    def own_traits(self) -> Traits:
        traits = {Behaviour.KEEPS_COUNT, Behaviour.PASSES_ON}
        if self.enabled:
            traits.add(Behaviour.VARIES)
        return traits

    @cached_property
    def depth(self) -> int:
        """The number of earlier shuffles, which goes into the key.

        It makes stacked shuffles independent, while the inputs of a zip still get the same order.
        """
        return depth(self.parent, ANY_SHUFFLE)

    @property
    def capacity(self) -> int:
        return self.buffer_size or DEFAULT_BUFFER_SIZE

    def key(self, run: Run) -> int:
        return run.key(self.seed, self.name, self.depth)

    def _finite_length(self, source: View) -> int | None:
        """The input's length, or None if it is endless, where the order doesn't depend on it."""
        return None if self.endless else source.length


@dataclass(frozen=True, eq=False, kw_only=True)
class Shuffle(AnyShuffle):
    """Implements `.shuffle()`: gives the whole data set an order that all consumers agree on."""

    algo: str | None = None  # a key of `ALGORITHMS`, or None to choose one that suits the input
    block_size: int | None = None
    lanes: int | None = None
    implied: bool = False  # whether `algo` was inferred from `buffer_size` or `block_size`
    # Whether a default shuffle may follow an array's chunks, or the inputs of a named mix. The
    # planner clears it before a `zip`.
    follows_input: bool = True

    name = "shuffle"

    @classmethod
    def checked(
        cls, parent: Stage, algo: str, buffer_size: Any, block_size: Any, lanes: Any, seed: Any
    ) -> "Shuffle":
        """Validate the arguments of `.shuffle()`, and return the stage."""
        chosen = ALGORITHMS.get(checks.choice("algo", algo, get_args(AlgorithmName)))
        buffer_size = checks.optional_integer("buffer_size", buffer_size)
        block_size = checks.optional_integer("block_size", block_size)
        lanes = checks.optional_integer("lanes", lanes)
        implied = chosen is None
        chosen = chosen or (BUFFER if buffer_size else BLOCKS if block_size else None)
        sizes = {"buffer_size": buffer_size, "block_size": block_size, "lanes": lanes}
        for argument, value in sizes.items():
            if value is None or chosen is None:
                continue
            if argument not in (chosen.size_argument, chosen.in_lanes and "lanes"):
                raise ValueError(
                    f"{argument}={value} has no meaning for algo={chosen.name!r}; omit it"
                )
        seed = checks.optional_integer("seed", seed, None)
        return cls(
            (parent,), algo=chosen.name if chosen else None, seed=seed, implied=implied, **sizes
        )

    def own_traits(self) -> Traits:
        return super().own_traits() | {Role.SHUFFLE}

    def arguments(self) -> dict[str, Any]:
        names = ("algo", "buffer_size", "block_size", "lanes", "seed")
        return {name: getattr(self, name) for name in names}

    def code(self) -> str:
        return self.call()

    @property
    def chosen(self) -> Algorithm | None:
        """The algorithm that the user's arguments select, or None if they leave it open."""
        return None if self.algo is None else ALGORITHMS[self.algo]

    def algorithm(self, by: str) -> Algorithm:
        """The algorithm that runs, with "auto" resolved for this input and the shard's `by=`."""
        finite = self.counted and not self.endless
        open_to_runs = self.chosen is None or (self.implied and self.chosen is BLOCKS)
        if SourceTrait.PREFERS_RUNS in self.upstream and open_to_runs and finite and by != "file":
            return RUNS
        if self.chosen is not None:
            return self.chosen
        if not finite:
            return BUFFER
        return BLOCKS if by == "file" or SourceTrait.FORWARD_ONLY in self.upstream else NAIVE

    def running(self, run: Run, source: View | None = None) -> Algorithm:
        """The algorithm that runs in `run`, on the input's view `source` if that is open already.

        Arrays in chunks are shuffled by blocks, unless one block would hold all their rows.
        """
        algorithm = self.algorithm(run.by)
        if not (self._is_by_chunks(run) and algorithm is NAIVE):
            return algorithm
        source = source or self.parent.view(run)
        return BLOCKS if source.length > _default_block(source) else NAIVE

    def _is_by_chunks(self, run: Run) -> bool:
        is_default = self.chosen is None or (self.implied and self.chosen is BLOCKS)
        has_chunks = SourceTrait.CHUNKED in self.upstream and run.order_format >= 3
        keeps_files = run.by == "file" or bool(self.upstream & READ_IN_BULK)
        return has_chunks and is_default and self.follows_input and not keeps_files

    def is_done_by_mix(self, run: Run) -> bool:
        """Whether a named mix before this default shuffle does its work; see `Run.mix_shuffle`."""
        mix = self.parent
        while mix.effect is Effect.ONE_TO_ONE or Role.SHARD in mix.traits:
            mix = mix.parent
        is_finite_mix = Role.NAMED_MIX in mix.traits and not any(p.endless for p in mix.parents)
        is_default = self.chosen is None and self.algorithm(run.by) is NAIVE
        is_free = self.follows_input and not self._is_by_chunks(run)
        return is_finite_mix and is_default and is_free and run.has_new_orders

    def lanes_order(self, by: str) -> InLanes | None:
        """How the algorithm shuffles within lanes, or None if it uses no lanes on this input."""
        algorithm = self.algorithm(by)
        by_part = not self.endless and SourceTrait.HAS_PARTS in self.upstream
        return algorithm.in_lanes if self.counted and (by_part or not algorithm.whole) else None

    def open_view(self, run: Run) -> View:
        in_lanes, key = self.lanes_order(run.by), self.key(run)
        input_run = replace(run, shuffle_laps=1) if run.shuffle_laps > 1 else run
        if by_mix := self.is_done_by_mix(run):
            input_run = replace(input_run, mix_shuffle=key)
        if in_lanes and in_lanes.in_runs:
            input_run = input_run.needing(runs=True)
        source = self.parent.view(input_run)
        if (algorithm := self.running(run, source)) is BLOCKS and self._is_by_chunks(run):
            source, in_lanes = _in_pieces(source), BLOCKS.in_lanes
        if in_lanes is not None:
            return self._in_lanes(source, run, algorithm, in_lanes, key)
        kind = "by mix" if by_mix else algorithm.name
        permutation = (key, kind, self.buffer_size, self._finite_length(source))
        view = source.reindexed(
            np.asarray if by_mix else self._whole_order(run, algorithm, key, source.length),
            lanes=None,
            permutations=(*source.arrangement.permutations, permutation),
        )
        if run.shuffle_laps > 1:
            view = replace(view, length=min(view.length * run.shuffle_laps, ENDLESS))
        ahead = source.pacing.lookahead
        delay = buffer.reach(self.capacity) * source.arrangement.samples_per_item
        reach = ahead + delay if algorithm.buffers else source.length
        return view.paced(lookahead=ahead and min(reach, MOST_LOOKAHEAD))

    def permutes_laps_together(self, run: Run, lap: View) -> bool:
        """Whether one view can hold all the laps of a cycle; see `Run.shuffle_laps`."""
        is_naive = self.running(run, lap) is NAIVE and not self.is_done_by_mix(run)
        return is_naive and run.has_new_orders and lap.length > LAP_TABLE_LIMIT

    def _whole_order(self, run: Run, algorithm: Algorithm, key: int, length: int) -> Order:
        """The order of a shuffle without lanes. Those of format 3 spare a rank the others' work."""
        in_cycle = run.seeds.lap or run.shuffle_laps > 1
        if run.has_new_orders and algorithm is NAIVE and in_cycle and length > LAP_TABLE_LIMIT:
            return LapPermutations(self.key(run.seeded(lap=0)), length, run.seeds.of_lap)
        if algorithm is BUFFER and self._has_grid(run):
            return buffer.GridBufferOrder(key, self.capacity, length)
        assert algorithm.whole is not None
        return algorithm.whole(key, self.capacity, length)

    def _has_grid(self, run: Run) -> bool:
        """Whether the buffer has a grid. Counted data and a stream must agree, to stay aligned."""
        return run.has_new_orders and self.capacity >= buffer.SMALLEST_GRID

    def _in_lanes(
        self, source: View, run: Run, algorithm: Algorithm, in_lanes: InLanes, key: int
    ) -> View:
        """Permute the parts of `source`, cut them into lanes, and shuffle within each lane."""
        (sizes, files), before = source.files_of_parts(), source.arrangement
        lanes: LaneCount = self.lanes or (1 if run.by == "sample" else "per consumer")
        # One consumer may have to hold a block of every fixed lane.
        held = lanes_for(lanes, run).count if self.lanes or run.lanes.fixed else 1
        default_block = max(_default_block(source) // held, 1)
        block = self.capacity if algorithm.buffers else self.block_size or default_block
        cuts = lanes_for(lanes, run).cuts(source.length)
        runs_are_parts = in_lanes.in_runs and SourceTrait.FORWARD_ONLY in self.upstream
        # A zip must tell the two kinds of runs apart, but an older state goes on as it began.
        kind = (algorithm.name, runs_are_parts and run.order_format >= 3)
        permutation = (key, kind, block, lanes, sizes.tobytes(), files.tobytes())
        if runs_are_parts:
            files = span(0, sizes.size)
        elif in_lanes.in_runs:
            lane_length = max(int(cuts[1]), 1)
            runs = Runs(
                derive(key, algorithm.name), source.length, lane_length // -(-lane_length // block)
            )
            source, sizes, files = source.reindexed(runs), np.array([source.length]), span(0, 1)
        view = source.reindexed(
            PartOrder(key, in_lanes, sizes, files, cuts, block),
            lanes=lanes,
            follows_layout=before.follows_layout or lanes == "per consumer",
            permutations=(*before.permutations, permutation),
        )
        reach = min(in_lanes.reach(int(sizes.max(initial=0)), block), source.length)
        if not (source.pacing.lookahead and (reach := reach * before.samples_per_item)):
            return view
        # A request that spanned several blocks would have them all read at once.
        request_size = min(source.pacing.request_size, max(reach // 8, 64))
        return view.paced(lookahead=source.pacing.lookahead + reach, request_size=request_size)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        kind = buffer.GridBufferOrder if self._has_grid(run) else buffer.BufferOrder
        return buffer_shuffled(self.parent.cursor, run, state, self.key(run), self.capacity, kind)


def _default_block(source: View) -> int:
    """Return how many items of `source` are shuffled together by default."""
    return source.arrangement.block_size // source.arrangement.samples_per_item


def _in_pieces(source: View) -> View:
    """Cut the parts that are too long to be mixed with others, as a list beside an array is."""
    (sizes, files), block = source.files_of_parts(), _default_block(source)
    counts = np.where(sizes > block // 2, -(-sizes // (block // _PIECES_IN_A_BLOCK + 1)), 1)
    if (counts == 1).all():
        return source
    numbers = span(0, int(counts.sum())) - edges_of(counts)[:-1].repeat(counts)
    sizes = (sizes.repeat(counts) + numbers) // counts.repeat(counts)
    # Each piece counts as a file, since a shuffle keeps the parts of a file together.
    starts_file = (np.diff(files.repeat(counts), prepend=-1) != 0) | (numbers > 0)
    return source.arranged(parts=sizes, files=np.cumsum(starts_file) - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalShuffle(AnyShuffle):
    """Implements `.local_shuffle()`: shuffles each consumer's own share through a buffer."""

    name = "local_shuffle"

    def own_traits(self) -> Traits:
        return super().own_traits() | {Role.LOCAL_SHUFFLE, Behaviour.PER_CONSUMER}

    def arguments(self) -> dict[str, Any]:
        return {"buffer_size": self.capacity, "seed": self.seed}

    def code(self) -> str:
        return f"{self.name}({self.capacity})"

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run).interleaved(run)
        key, lanes, before = self.key(run), run.lanes, source.arrangement
        sizes = lanes.sizes(source.length).tolist()
        order = lru_cache(None)(
            lambda lane: buffer.BufferOrder(derive(key, lane), self.capacity, sizes[lane])
        )

        def shuffled(positions: Positions) -> Positions:
            lane, offset = lanes.locate(positions)
            return lanes.position(
                lane, by_segment(lane, offset, lambda number, offsets: order(number)(offsets))
            )

        permutations = (*before.permutations, (key, self.capacity, self._finite_length(source)))
        delay = min(buffer.reach(self.capacity), source.length) * before.samples_per_item
        lookahead = source.pacing.lookahead and source.pacing.lookahead + delay
        return source.reindexed(shuffled, permutations=permutations).paced(lookahead=lookahead)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        consumer = run.consumer
        key = derive(self.key(run), consumer.rank * consumer.workers + consumer.worker)
        return buffer_shuffled(self.parent.cursor, run, state, key, self.capacity)
