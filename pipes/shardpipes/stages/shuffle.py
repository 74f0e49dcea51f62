"""The global shuffle, and the local one that may follow the shard."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, get_args

from shardpipes import checks
from shardpipes.order import buffer, parts
from shardpipes.order.keys import Positions, derive
from shardpipes.order.permutation import Permutation
from shardpipes.order.routing import piecewise
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.buffering import buffered
from shardpipes.stages.cursor import Cursor, State
from shardpipes.stages.run import Run
from shardpipes.stages.view import MOST_LOOKAHEAD, LaneCount, View, lanes_for

Algorithm: TypeAlias = Literal["auto", "naive", "buffer", "py1s", "py2s", "py1b", "py1br", "py1e"]

DEFAULT_BUFFER_SIZE = 10_000


@dataclass(frozen=True, eq=False)
class AnyShuffle(Stage):
    """What `set_shuffle` switches."""

    algo: str = "auto"
    buffer_size: int | None = None
    seed: int | None = None
    enabled: bool = True

    @property
    def effect(self) -> Effect:
        return Effect.REORDER

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def varies(self) -> bool:
        return self.enabled

    @cached_property
    def depth(self) -> int:
        """Keeps stacked shuffles independent, while the inputs of a zip get one order."""
        return sum(isinstance(stage, AnyShuffle) for stage in self.parent.walk())

    @property
    def capacity(self) -> int:
        return self.buffer_size or DEFAULT_BUFFER_SIZE

    def key(self, run: Run) -> int:
        return run.key(self.seed, self.name, self.depth)


@dataclass(frozen=True, eq=False)
class Shuffle(AnyShuffle):
    block_size: int | None = None
    lanes: int | None = None

    name = "shuffle"

    @classmethod
    def checked(
        cls, parent: Stage, algo: str, buffer_size: Any, block_size: Any, lanes: Any, seed: Any
    ) -> "Shuffle":
        checks.choice("algo", algo, get_args(Algorithm))
        buffer_size = checks.optional_integer("buffer_size", buffer_size)
        block_size = checks.optional_integer("block_size", block_size)
        lanes = checks.optional_integer("lanes", lanes)
        if algo == "auto" and (buffer_size or block_size):
            algo = "buffer" if buffer_size else "py1b"
        for argument, value, fits in (
            ("buffer_size", buffer_size, algo == "buffer"),
            ("block_size", block_size, algo in parts.BLOCK_ALGORITHMS),
            ("lanes", lanes, algo != "naive"),
        ):
            if value is not None and not fits:
                raise ValueError(f"{argument}={value} has no meaning for algo={algo!r}; omit it")
        seed = checks.optional_integer("seed", seed, None)
        return cls((parent,), algo, buffer_size, seed, True, block_size, lanes)

    def arguments(self) -> dict[str, Any]:
        return {
            "algo": None if self.algo == "auto" else self.algo,
            "buffer_size": self.buffer_size,
            "block_size": self.block_size,
            "lanes": self.lanes,
            "seed": self.seed,
        }

    def algorithm(self, by: str) -> str:
        """What "auto" comes to on this stage's input."""
        if self.algo != "auto":
            return self.algo
        if not self.counted or self.endless:
            return "buffer"
        return "py1b" if by == "file" or self._sequential else "naive"

    def uses_lanes(self, by: str) -> bool:
        """Whether a counted shuffle permutes parts and cuts them into lanes."""
        algo = self.algorithm(by)
        if algo == "buffer":
            return not self.endless and any(source.has_parts for source in self.sources())
        return algo != "naive"

    @property
    def _sequential(self) -> bool:
        return any(source.sequential for source in self.sources())

    def view(self, run: Run) -> View:
        source = self.parent.view(run)
        algo, key = self.algorithm(run.by), self.key(run)
        if self.uses_lanes(run.by):
            return self._in_lanes(source, run, algo, key)
        order = (
            Permutation(key, source.length)
            if algo == "naive"
            else buffer.BufferOrder(key, self.capacity, source.length)
        )
        return source.reindexed(
            order,
            lanes=None,
            lookahead=source.lookahead and min(source.length, MOST_LOOKAHEAD),
            ordering=(*source.ordering, (key, algo, self.buffer_size, source.length)),
        )

    def _in_lanes(self, source: View, run: Run, algo: str, key: int) -> View:
        sizes, files = source.files_of_parts()
        lanes: LaneCount = self.lanes or (1 if run.by == "sample" else "per consumer")
        # One consumer may have to hold a block of every fixed lane.
        default_block = max(source.block_size // source.grain // (self.lanes or 1), 1)
        block = self.capacity if algo == "buffer" else self.block_size or default_block
        cuts = lanes_for(lanes, run).cuts(source.length)
        reach = min(parts.reach(algo, sizes, block), source.length) * source.grain
        view = source.reindexed(
            parts.PartOrder(key, algo, sizes, files, cuts, block),
            lanes=lanes,
            ordering=(
                *source.ordering,
                (key, algo, block, lanes, sizes.tobytes(), files.tobytes()),
            ),
        )
        if not (source.lookahead and reach):
            return view
        # A request that spanned several blocks would have them all read at once.
        request_size = min(source.request_size, max(reach // 8, 64))
        return replace(view, lookahead=source.lookahead + reach, request_size=request_size)

    def open(self, run: Run, state: State) -> Cursor:
        return buffered(self.parent.cursor, run, state, self.key(run), self.capacity)


@dataclass(frozen=True, eq=False)
class LocalShuffle(AnyShuffle):
    name = "local_shuffle"

    def arguments(self) -> dict[str, Any]:
        return {"buffer_size": self.capacity, "seed": self.seed}

    def view(self, run: Run) -> View:
        source = self.parent.view(run).dealt(run)
        key, lanes = self.key(run), run.lanes
        sizes = lanes.sizes(source.length).tolist()
        order = lru_cache(None)(
            lambda lane: buffer.BufferOrder(derive(key, lane), self.capacity, sizes[lane])
        )

        def shuffled(positions: Positions) -> Positions:
            lane, offset = lanes.locate(positions)
            return lanes.position(lane, piecewise(lane, offset, lambda one, at: order(one)(at)))

        delay = min(buffer.reach(self.capacity), source.length) * source.grain
        return source.reindexed(
            shuffled,
            lookahead=source.lookahead and source.lookahead + delay,
            ordering=(*source.ordering, (key, self.capacity, source.length)),
        )

    def open(self, run: Run, state: State) -> Cursor:
        key = derive(self.key(run), run.rank * run.workers + run.worker)
        return buffered(self.parent.cursor, run, state, key, self.capacity)
