"""Seeding the global generators of torch, NumPy and `random` while a stage runs users' code.

The seed follows from the epoch and from what the code is working on, so draws repeat after a
resume, and all consumers agree before the shard. Each call costs some microseconds, so it depends
on what `draw_search.py` finds in the code:

- Code that does not draw runs as it is.
- Code that refers to a global generator is seeded for every call, however late it first draws.
- Any other code is seeded for its first calls, and for all the rest if one of those draws. If none
  does, an occasional call is still seeded, to see whether that has changed.

A counted pipe, or the counted start of a pipe, is seeded once for each item that is read from its
last stage. Each later stage seeds its own function.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from shardpipes.callstack import is_called_by
from shardpipes.core.cursor import Sample, Transform
from shardpipes.core.draw_search import Finding, search
from shardpipes.core.generators import Seeded, differ, global_states
from shardpipes.core.graph import sources, walk, written
from shardpipes.core.run import Run
from shardpipes.core.traits import Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import derive

if TYPE_CHECKING:
    from shardpipes.core.stage import Stage

T = TypeVar("T")

_END: Any = object()
# Of code that may or may not draw: the calls that are seeded at first, and the samples between two
# seeded calls after that. The gaps are primes, so that they meet every phase of a regular pattern.
_FIRST_CALLS = 32
_FIRST_GAP, _LATER_GAP = 8191, 65521
# The fields in which stages hold a user's object that is indexed or iterated, rather than called.
_DATA_SETS = ("data", "datapipe", "fn")
# The latest search of each stage, with its epoch. A program may swap a transform between epochs.
_findings: "WeakKeyDictionary[Stage, tuple[Any, Finding]]" = WeakKeyDictionary()


def with_loader_seed(run: Run, graph: "Stage", rank: int, seed: int) -> Run:
    """Return the `run` of a loader that seeds users' code, given the real rank and torch's seed.

    Ranks may have different seeds, and a resumed job may have new ones. So torch's seed counts
    only where it can't decide which samples a rank gets.
    """
    # Without `manual_seed`, torch takes 64 random bits, which a resumed job would not have.
    chosen = seed < 1 << 32
    if not graph.sharded:  # Each rank reads the whole pipe, and need not agree with the others.
        return run.seeded(draws=derive(seed) if chosen else derive("rank", rank))
    return run.seeded(draws=0, torch=seed if chosen and not run.named_lanes else None)


def narrowed(stage: "Stage", run: Run) -> Run:
    """Return the run with which to open `stage`.

    It lacks torch's seed if `stage` could drop, split or regroup items by what they hold.
    """
    if run.seeds.torch is None or stage.effect is Effect.ONE_TO_ONE or Role.BATCH in stage.traits:
        return run
    return run if stage.counted and Role.BUCKETS not in stage.traits else run.seeded(torch=None)


def call_seeded(stage: "Stage", run: Run, key: int, function: Callable[..., T], *items: Any) -> T:
    """Return `function(*items)`, with the generators seeded from `key` if `stage` may draw."""
    draws = Draws.of(stage, run)
    return function(*items) if draws is None else draws.call(draws.seeded(key), function, *items)


def threads_would_disagree(root: "Stage", run: Run) -> bool:
    """Whether code up to `root` draws before the shard, and so must not run in another thread."""
    # Each item of a counted stage is usually made by one consumer only.
    if root.counted and not (run.needs.whole or _is_before_deal(root, run)):
        return False
    # The audit's plain pass has one consumer, and must draw as the others do.
    return any(
        is_found_to_draw(stage, run)
        and (_must_agree(stage, run) or (run.needs.plain and not stage.sharded))
        for stage in walk(root)
    )


def is_found_to_draw(stage: "Stage", run: Run) -> bool:
    """Whether the stage's own code refers to a global generator, and does not seed it."""
    return _finding(stage, run) & (Finding.DRAWS | Finding.SEEDS) is Finding.DRAWS


class Draws:
    """Seeds the users' code of one stage during one consumer's pass.

    For a counted stage, that includes the code of all stages before it.
    """

    def __init__(self, stage: "Stage", run: Run, finding: Finding) -> None:
        self._stage, self._run, self._finding = stage, run, finding
        self.is_certain = Finding.DRAWS in finding  # whether the search has found a draw
        self.drew = False  # whether a seeded call has drawn
        self._always = self.is_certain
        self._calls_left = _FIRST_CALLS  # the seeded calls before the next gap
        self._late_draws: int | None = None  # It is None until the first gap.

    @classmethod
    def of(cls, stage: "Stage", run: Run) -> "Draws | None":
        """Return the stage's `Draws`, or None if its code is to run as it is."""
        seeds = run.seeds
        is_loaded = seeds.draws is not None or seeds.loader is not None
        # A program that saved an older state may depend on how it seeds the generators itself.
        if run.order_format < 3 or not (is_loaded or _must_agree(stage, run)):
            return None
        finding = Finding(0)
        for member in walk(stage) if stage.counted else [stage]:
            finding |= _finding(member, run)
        return cls(stage, run, finding) if finding else None

    def seeded(self, *place: int) -> Seeded:
        """Return the generators for the work at `place`, which is unique within the epoch."""
        return Seeded(derive(self._key, *place))

    def of_consumer(self, *place: int) -> Seeded:
        """Like `seeded`, for a place that is unique only among the items of this consumer."""
        return self.seeded(*self._consumer, *place)

    @cached_property
    def sequence(self) -> Seeded:
        """The generators for code that runs through the whole pass, as a stream does."""
        return self.of_consumer()

    def call(self, seeded: Seeded, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)` under `seeded`, if this thread may seed the generators."""
        if not _may_seed():
            return self._call_in_thread(function, *arguments)
        result = seeded.call(function, *arguments)
        if not self.drew and seeded.drew:
            self._note_draw()
        return result

    def each_output(
        self, items: Iterator[T], seeded: Callable[[int], Seeded], samples_each: int = 1
    ) -> Iterator[T]:
        """Return `items`, of which the n-th is made under `seeded(n)`."""

        def stretches() -> Iterator[Iterable[T]]:
            number = 0
            while (item := self.call(seeded(number), next, items, _END)) is not _END:
                yield (item,)
                del item  # A large batch's memory can be reused only once nothing refers to it.
                if gap := self._gap() // samples_each:
                    yield islice(items, gap)
                number += 1 + gap

        return chain.from_iterable(stretches())

    def in_sequence(self, items: Iterator[T]) -> Iterator[T]:
        """Return `items`, all made under `sequence`. A resume must make them all again."""
        return self.each_output(items, lambda number: self.sequence)

    def each_input(
        self, transform: Transform, items: Iterator[Any], sample: Callable[[], Sample]
    ) -> Iterator[Any]:
        """Return `transform(items)`, seeded anew for each input. It must treat each input alone.

        `sample` is that of the input's cursor, which must be opened with `self.input_run`.
        """
        key_of_input = self._input_keys(sample)

        def expanded(outputs: Iterator[Any], seeded: Seeded) -> Iterator[Any]:
            while (output := self.call(seeded, next, outputs, _END)) is not _END:
                yield output

        def stretches() -> Iterator[Iterable[Any]]:
            is_lazy = self._stage.effect is Effect.EXPAND
            gap = gaps = 0
            for item in items:
                # A call after a gap only looks for draws, so it need not identify its sample.
                seeded = self.of_consumer(gaps) if gap else Seeded(key_of_input())
                outputs = transform(iter((item,)))
                yield expanded(outputs, seeded) if is_lazy else self.call(seeded, list, outputs)
                del item
                if gap := self._gap():
                    gaps += 1
                    yield transform(islice(items, gap))

        return chain.from_iterable(stretches())

    @property
    def input_run(self) -> Run:
        """The run with which to open the stage's input, for `each_input` and `reseeding`."""
        return self._run.needing(samples=True) if self.is_certain else self._run

    def _input_keys(self, sample: Callable[[], Sample]) -> Callable[[], int]:
        """Return a function that gives the key of the input that was read last."""
        needs = self.input_run.needs
        consumer = () if self.is_certain else self._consumer
        last, repeats = None, 0

        def key() -> int:
            nonlocal last, repeats
            identity = sample() if needs.samples or needs.states else ()
            last, repeats = identity, repeats + 1 if identity == last else 0
            return derive(self._key, *consumer, *identity, repeats)

        return key

    def reseeding(self, sample: Callable[[], Sample], items: Iterator[T]) -> Iterator[T]:
        """Return the stage's input `items`, each of which seeds `sequence` anew."""
        seeded, key = self.sequence, self._input_keys(sample)

        def reseeded(item: T) -> T:
            if seeded.is_active:
                if not self.drew and seeded.drew:
                    self._note_draw()
                seeded.reseed(key())
            return item

        return map(reseeded, items)

    @cached_property
    def _key(self) -> int:
        stage, seeds = self._stage, self._run.seeds
        # Neither a stage that a state does not record nor a mix's inputs count, as they may change.
        earlier = walk(stage, lambda earlier: Role.NAMED_MIX not in earlier.traits)
        place = () if stage.counted else (stage.name, sum(s.name == stage.name for s in earlier))
        others = (seeds.draws, seeds.torch, seeds.loader, seeds.branch)
        return self._run.key(None, "draws", *place, *map(str, others))

    @cached_property
    def _consumer(self) -> tuple[int, ...]:
        """What sets this consumer apart from those that read other items at this stage."""
        consumer, splits = self._run.consumer, _splits(self._stage)
        if self._stage.sharded or "all" in splits:
            return consumer.rank, consumer.worker
        return (consumer.worker,) if "workers" in splits else ()

    def _gap(self) -> int:
        """Count a seeded call, and return the number of samples that need none after it."""
        self._calls_left -= 1
        if self._always or self._calls_left > 0:
            return 0
        if self._late_draws is None:
            self._late_draws = 0
            return _FIRST_GAP
        return _LATER_GAP

    def _note_draw(self) -> None:
        if self._late_draws == 0:
            # One draw may be a library's own affair, such as the delay before a retry.
            self._late_draws, self._calls_left = 1, _FIRST_CALLS
        elif self._late_draws and _must_agree(self._stage, self._run):
            raise self._disagreement("began to draw only after many samples")
        else:
            self.drew = self._always = True

    def _call_in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` unseeded, and raise if it draws where consumers must agree."""
        is_free = not self.is_certain or Finding.SEEDS in self._finding
        if is_free or not _must_agree(self._stage, self._run):
            return function(*arguments)
        before, result = global_states(), function(*arguments)
        if differ(before, global_states()):
            raise self._disagreement("runs in a thread, which shares them with other threads")
        return result

    def _disagreement(self, cause: str) -> PipeOrderError:
        return PipeOrderError(
            f"{written(self._stage)} draws from the global random generators before the shard, and "
            f"could not be seeded, as it {cause}. Workers and ranks would disagree about the "
            "samples, and lose and repeat some. Move that code after .sharding_filter(), use "
            ".shuffle() or .random_map(fn), or draw from a generator of your own, such as "
            "random.Random(0)."
        )


def _finding(stage: "Stage", run: Run) -> Finding:
    """Search the functions and the data set among the stage's own fields."""
    moment = run.seeds.epoch, run.seeds.loader
    if (known := _findings.get(stage)) is None or known[0] != moment:
        code = (
            value
            for name, value in vars(stage).items()
            if callable(value) or (name in _DATA_SETS and type(value) not in (list, tuple))
        )
        known = _findings[stage] = moment, search(code)
    return known[1]


def _splits(stage: "Stage") -> set[str]:
    return {source.split_already for source in sources(stage)}


def _must_agree(stage: "Stage", run: Run) -> bool:
    """Whether other consumers read the same items at this stage, and each keeps some of them."""
    if _is_before_deal(stage, run):
        return True
    if stage.sharded or run.consumer.count == 1 or "all" in (splits := _splits(stage)):
        return False
    return run.consumer.ranks > 1 or "workers" not in splits


def _is_before_deal(stage: "Stage", run: Run) -> bool:
    """Whether several ranks make the same items at this stage, for a mix with `per="step"`."""
    return run.dealt is not None and run.dealt[1] > 1 and Role.DEALS not in stage.upstream


def _may_seed() -> bool:
    """Whether this thread is the one that trains, or a worker process's own.

    All threads share the generators, so seeding them in another would change that one's draws.
    Ray runs a training function in a thread, while the main thread waits.
    """
    return threading.current_thread() is threading.main_thread() or is_called_by("ray")
