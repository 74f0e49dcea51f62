"""A user's own DataPipe as a stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import splits_itself
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Role, Traits
from shardpipes.core.user_code import mentions
from shardpipes.datapipes.clone import copy_attributes, twin_of
from shardpipes.datapipes.reading_inputs import Input, ReadsInputs
from shardpipes.datapipes.unsplit import as_only_worker
from shardpipes.errors import PipeOrderError, warn
from shardpipes.pipe import Pipe
from shardpipes.plan.rules import check_join
from shardpipes.plan.switching import is_meant_whole
from shardpipes.sources.stream import Stream

# The methods of a user's class that each pass calls, in place of the pipe's own.
HOOKS = ("set_shuffle", "set_epoch", "set_seed", "reset")
# Makes what stands in for an input, from its items and the input itself.
StandIn = Callable[[Input, Any], Any]


def stage_of(own: Any, stand_in: StandIn) -> Stage:
    found: dict[int, Pipe[Any]] = {}
    twin_of(own, lambda pipe: found.setdefault(id(pipe), pipe))
    pipes = list(found.values())
    # One that is whole on purpose is a table, which is read as any pipe in a function is.
    inputs = [pipe for pipe in pipes if not is_meant_whole(pipe._graph)] or pipes
    if not inputs:
        splits = "get_worker_info" in mentions(type(own))
        presharded = getattr(own, "presharded", None if splits else "none")
        return _OwnSource((), _Named(own), presharded, own=own)
    graphs = tuple(pipe._graph for pipe in inputs)
    check_join(type(own).__name__, graphs)
    return _OwnStage(graphs, tuple(inputs), stand_in, own=own)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Own(Stage):
    own: Any = field(repr=False)
    seed: int | None = None
    enabled: bool | None = None  # as `set_shuffle` last had it

    def _has(self, hook: str) -> bool:
        return getattr(type(self.own), hook, None) is not getattr(Pipe, hook, None)

    def own_traits(self) -> Traits:
        varies = self._has("set_seed") or self._has("set_epoch")
        return super().own_traits() | {Role.SWITCHED} | ({Behaviour.VARIES} if varies else set())

    def arguments(self) -> dict[str, Any]:
        return {
            "seed": self.seed if self._has("set_seed") else None,
            "shuffle": self.enabled if self._has("set_shuffle") else None,
        }

    def nominal_length(self, of: Callable[[Stage], int]) -> int:
        return len(self.own)

    def _one_pass(self, run: Run, stand_ins: list[tuple[Any, Any]]) -> Iterator[Any]:
        """On a copy, since lanes, threads and the branches of a fork run side by side."""
        forth = {id(pipe): stand_in for pipe, stand_in in stand_ins}
        back = {id(stand_in): pipe for pipe, stand_in in stand_ins}
        twin = twin_of(self.own, lambda pipe: forth.get(id(pipe), pipe))
        self._prepare(twin, run)
        yield from twin
        # What one consumer has seen or counted must not reach another.
        has_process = run.consumer.workers == 1 or get_worker_info() is not None
        if has_process and not (run.hosts_lanes or run.watcher):
            copy_attributes(twin, self.own, lambda pipe: back.get(id(pipe), pipe))

    def _prepare(self, twin: Any, run: Run) -> None:
        if run.needs.fixed_streams and (self._has("set_seed") or self._has("set_epoch")):
            if run.seeds.epoch:
                warn(
                    f"{type(twin).__name__} keeps the seed and the epoch of its first pass, "
                    "because in_memory_cache or random_split goes by places in what it yields. "
                    "Put it after those, or split with key=."
                )
            run = run.seeded(epoch=0, lap=0, loader=None)
        if self.enabled is not None and self._has("set_shuffle"):
            twin.set_shuffle(self.enabled)
        if self._has("set_epoch"):
            twin.set_epoch(run.seeds.epoch)
        if self._has("set_seed"):
            # All consumers agree on it, unless each has its own share.
            consumer = run.consumer.number if self.sharded else 0
            twin.set_seed(run.key(self.seed, self.name, consumer) >> 32)
        twin.reset()


@dataclass(frozen=True, eq=False)
class _Named:
    """A generator function that errors and reprs call by the name of a user's class."""

    own: Any
    start: Callable[[], Iterator[Any]] | None = None

    @property
    def __name__(self) -> str:
        return type(self.own).__name__

    def __call__(self) -> Iterator[Any]:
        assert self.start is not None
        return self.start()


@dataclass(frozen=True, eq=False)
class _OwnSource(_Own, Stream):
    @property
    def split_already(self) -> str:
        return self.presharded or "unknown"

    def for_one_lane(self) -> Stream:
        return replace(self, in_lane=True)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        start = partial(self._one_pass, run, [])
        if not hasattr(self.own, "presharded"):
            start = partial(as_only_worker, start)
        stream = Stream((), _Named(self.own, start), self.presharded, in_lane=self.in_lane)
        return stream.open_cursor(run, state)


@dataclass(frozen=True, eq=False)
class _OwnStage(_Own, ReadsInputs):
    inputs: tuple[Any, ...] = field(repr=False)
    stand_in: StandIn = field(repr=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.own).__name__

    def own_traits(self) -> Traits:
        return super().own_traits() | {Behaviour.MAY_STOP, Behaviour.MAY_EXPAND}

    @property
    def _has_a_share(self) -> bool:
        return self.sharded or splits_itself(self)

    def advice(self, run: Run) -> Iterator[str]:
        if self._has_a_share and "get_worker_info" in mentions(type(self.own)):
            yield (
                f"{self.name} asks get_worker_info(). If that is to split the data, take it out: "
                "the workers split this pipe already, and a second split would lose samples."
            )

    def outputs(self, run: Run, inputs: list[Input]) -> Iterator[Any]:
        pairs = zip(self.inputs, inputs, strict=True)
        stand_ins = [(pipe, self.stand_in(items, pipe)) for pipe, items in pairs]
        if not self._has_a_share:
            return as_only_worker(partial(self._one_pass, run, stand_ins))
        items = self._one_pass(run, stand_ins)
        return items if run.consumer.count == 1 else self._if_from(inputs, items)

    def _if_from(self, inputs: list[Input], items: Iterator[Any]) -> Iterator[Any]:
        for first in items:
            yield first
            yield from items
            if not any(one.laps for one in inputs):
                raise PipeOrderError(
                    f"{self.name} read no pipe among its attributes, so every consumer has yielded "
                    "the same items. Iterate the attribute, and not a closure or another object "
                    "that holds the pipe."
                )
