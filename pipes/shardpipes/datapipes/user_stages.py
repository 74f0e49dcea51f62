"""The stages that run a user's `IterDataPipe` subclass."""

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
from shardpipes.datapipes.clone import clone_of, copy_attributes
from shardpipes.datapipes.reading_inputs import Input, ReadsInputs
from shardpipes.datapipes.unsplit import as_only_worker
from shardpipes.errors import PipeOrderError, warn
from shardpipes.pipe import Pipe
from shardpipes.plan.rules import check_join
from shardpipes.plan.switching import is_meant_whole
from shardpipes.sources.stream import Stream

# The methods of a user's class that each pass calls, in place of the pipe's own.
HOOKS = ("set_shuffle", "set_epoch", "set_seed", "reset")
# Makes the proxy for an input, given this run's items of the input and the original pipe.
MakeProxy = Callable[[Input, Any], Any]


def stage_of(datapipe: Any, make_proxy: MakeProxy) -> Stage:
    """Make a stage of a user's DataPipe, or a source if it has no pipe among its attributes."""
    pipes_by_id: dict[int, Pipe[Any]] = {}
    clone_of(datapipe, lambda pipe: pipes_by_id.setdefault(id(pipe), pipe))
    pipes = list(pipes_by_id.values())
    # An `.unsharded()` pipe beside other pipes is a lookup table, not an input. The user's code
    # iterates it directly, as it would a pipe inside a `map` function.
    inputs = [pipe for pipe in pipes if not is_meant_whole(pipe._graph)] or pipes
    if not inputs:
        splits = "get_worker_info" in mentions(type(datapipe))
        presharded = getattr(datapipe, "presharded", None if splits else "none")
        return _UserSource((), _NamedGenerator(datapipe), presharded, datapipe=datapipe)
    graphs = tuple(pipe._graph for pipe in inputs)
    check_join(type(datapipe).__name__, graphs)
    return _UserStage(graphs, tuple(inputs), make_proxy, datapipe=datapipe)


@dataclass(frozen=True, eq=False, kw_only=True)
class _UserDataPipe(Stage):
    """What the source and the stage that run a user's DataPipe have in common."""

    datapipe: Any = field(repr=False)
    seed: int | None = None
    enabled: bool | None = None  # the last argument of `set_shuffle`

    def _defines(self, hook: str) -> bool:
        """Whether the user's class defines this method itself."""
        return getattr(type(self.datapipe), hook, None) is not getattr(Pipe, hook, None)

    def own_traits(self) -> Traits:
        varies = self._defines("set_seed") or self._defines("set_epoch")
        return super().own_traits() | {Role.SWITCHED} | ({Behaviour.VARIES} if varies else set())

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "seed": self.seed if self._defines("set_seed") else None,
            "shuffle": self.enabled if self._defines("set_shuffle") else None,
        }

    def nominal_length(self, of: Callable[[Stage], int]) -> int:
        return len(self.datapipe)

    def _one_pass(self, run: Run, replacements: list[tuple[Any, Any]]) -> Iterator[Any]:
        """Iterate a copy of the DataPipe, whose inputs are replaced by their proxies.

        It needs a copy because lanes, threads and the branches of a fork run side by side.
        """
        proxies = {id(pipe): proxy for pipe, proxy in replacements}
        originals = {id(proxy): pipe for pipe, proxy in replacements}
        clone = clone_of(self.datapipe, lambda pipe: proxies.get(id(pipe), pipe))
        self._prepare(clone, run)
        yield from clone
        # Copy the attributes back only if no other consumer shares this process, because what
        # one consumer has seen or counted must not reach another.
        owns_process = run.consumer.workers == 1 or get_worker_info() is not None
        if owns_process and not (run.lanes_differ_from_workers or run.watcher):
            copy_attributes(clone, self.datapipe, lambda pipe: originals.get(id(pipe), pipe))

    def _prepare(self, clone: Any, run: Run) -> None:
        """Call the user's `HOOKS` on the copy that is about to be iterated."""
        if run.needs.fixed_streams and (self._defines("set_seed") or self._defines("set_epoch")):
            if run.seeds.epoch:
                warn(
                    f"{type(clone).__name__} keeps the seed and the epoch of its first pass, "
                    "because a later in_memory_cache or random_split identifies its items by "
                    "position. Put it after that stage, or give random_split a function as key=."
                )
            run = run.seeded(epoch=0, lap=0, loader=None)
        if self.enabled is not None and self._defines("set_shuffle"):
            clone.set_shuffle(self.enabled)
        if self._defines("set_epoch"):
            clone.set_epoch(run.seeds.epoch)
        if self._defines("set_seed"):
            # Before the shard all consumers get the same seed, and after it each gets its own.
            consumer = run.consumer.number if self.sharded else 0
            clone.set_seed(run.key(self.seed, self.name, consumer) >> 32)
        clone.reset()


@dataclass(frozen=True, eq=False)
class _NamedGenerator:
    """A generator function that has the name of a user's class, for errors and reprs."""

    datapipe: Any
    start: Callable[[], Iterator[Any]] | None = None

    @property
    def __name__(self) -> str:
        return type(self.datapipe).__name__

    def __call__(self) -> Iterator[Any]:
        assert self.start is not None
        return self.start()


@dataclass(frozen=True, eq=False)
class _UserSource(_UserDataPipe, Stream):
    """A user's DataPipe that has no input, read as a stream."""

    @property
    def split_already(self) -> str:
        return self.presharded or "unknown"

    def for_one_lane(self) -> Stream:
        return replace(self, in_lane=True)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        start = partial(self._one_pass, run, [])
        if not hasattr(self.datapipe, "presharded"):
            start = partial(as_only_worker, start)
        stream = Stream(
            (), _NamedGenerator(self.datapipe, start), self.presharded, in_lane=self.in_lane
        )
        return stream.open_cursor(run, state)


@dataclass(frozen=True, eq=False)
class _UserStage(_UserDataPipe, ReadsInputs):
    """A user's DataPipe that reads other pipes."""

    inputs: tuple[Any, ...] = field(repr=False)
    make_proxy: MakeProxy = field(repr=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.datapipe).__name__

    def own_traits(self) -> Traits:
        return super().own_traits() | {Behaviour.MAY_STOP, Behaviour.MAY_EXPAND}

    @property
    def _is_split(self) -> bool:
        """Whether the data is already split over the workers when it reaches this stage."""
        return self.sharded or splits_itself(self)

    def _refuse_second_split(self) -> None:
        """Raise if the class may split its input over the workers, and does not deny that."""
        if getattr(self.datapipe, "presharded", None) == "none":
            return
        # A split needs the number of workers. A seed or a log needs only the worker's id.
        names = mentions(type(self.datapipe))
        if "get_worker_info" in names and any("workers" in name.lower() for name in names):
            raise PipeOrderError(
                f"{self.name} asks get_worker_info(), and uses the number of workers. If it does "
                "so to split the data, remove that code: the workers split this pipe already, and "
                "a second split would lose samples. If not, give the class the attribute "
                "presharded = 'none'."
            )

    def outputs(self, run: Run, inputs: list[Input]) -> Iterator[Any]:
        if self._is_split and run.consumer.workers > 1:
            self._refuse_second_split()
        pairs = zip(self.inputs, inputs, strict=True)
        replacements = [(pipe, self.make_proxy(items, pipe)) for pipe, items in pairs]
        if not self._is_split:
            return as_only_worker(partial(self._one_pass, run, replacements))
        items = self._one_pass(run, replacements)
        return items if run.consumer.count == 1 else self._checking_inputs_were_read(inputs, items)

    def _checking_inputs_were_read(
        self, inputs: list[Input], items: Iterator[Any]
    ) -> Iterator[Any]:
        """Yield the items, and then raise if there were some but no input was read."""
        for first in items:
            yield first
            yield from items
            if not any(source.laps for source in inputs):
                raise PipeOrderError(
                    f"{self.name} read no pipe among its attributes, so every worker and rank has "
                    "yielded the same items. Iterate the attribute itself, not a closure or "
                    "another object that holds the pipe."
                )
