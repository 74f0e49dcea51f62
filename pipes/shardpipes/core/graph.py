"""Walking and rewriting a graph of stages. Nothing recurses, as joins may be thousands deep."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar, cast

from shardpipes.core.run import Consumer
from shardpipes.core.traits import Behaviour, Effect, Role, Trait, Traits

if TYPE_CHECKING:
    from shardpipes.core.stage import Source, Stage

T = TypeVar("T")


def walk(root: Stage, enters: Callable[[Stage], object] = bool) -> Iterator[Stage]:
    """Return `root` and all stages before it, sources first.

    A stage for which `enters` is false is left out, with everything before it.
    """
    stages, waiting = [], [root]
    while waiting:
        if enters(stage := waiting.pop()):
            stages.append(stage)
            waiting += stage.parents
    return reversed(stages)


def having(root: Stage, traits: Traits) -> list[Stage]:
    """Return the stages up to `root` that have any of these traits, sources first."""
    return [
        stage
        for stage in walk(root, lambda stage: stage.upstream & traits)
        if stage.traits & traits
    ]


def depth(root: Stage, traits: Traits) -> int:
    """Count the stages up to `root` that have any of these traits, for use in a random key.

    The inputs of a named mix are not counted, so that the key stays the same if they change.
    """
    stages = walk(
        root, lambda stage: stage.upstream & traits and Role.NAMED_MIX not in stage.traits
    )
    return sum(bool(stage.traits & traits) for stage in stages)


def sources(root: Stage) -> list[Source]:
    return [cast("Source", stage) for stage in walk(root) if not stage.parents]


def before_maps(stage: Stage) -> Stage:
    """Return the nearest stage that is not one-to-one: `stage` itself, or one before it."""
    while stage.effect is Effect.ONE_TO_ONE:
        stage = stage.parent
    return stage


def expands_by_count(stage: Stage) -> bool:
    """Whether `stage` makes a known number of items of each input, as `expand` does."""
    return stage.effect is Effect.EXPAND and Behaviour.KEEPS_COUNT in stage.traits


def counted_expands(root: Stage) -> list[Stage]:
    """Return the stages up to `root` for which `expands_by_count` holds."""
    return list(filter(expands_by_count, having(root, {Behaviour.PLANS_FROM_VALUES})))


def sharing_rows(root: Stage) -> list[Stage]:
    """Return the stages up to `root` whose outputs share source rows: `expand` and `windows`."""
    return counted_expands(root) + having(root, {Behaviour.OVERLAPS})


def splits_itself(root: Stage) -> bool:
    """Whether a source is a stream whose own code gives each worker different items."""
    return any(source.split_already in ("workers", "all") for source in sources(root))


def share_number(root: Stage, consumer: Consumer) -> tuple[int, int]:
    """Return the number of the consumer's share of the output of `root`, and how many there are."""
    splits = {source.split_already for source in sources(root)}
    if root.sharded or "all" in splits:
        return consumer.number, consumer.count
    return (consumer.worker, consumer.workers) if "workers" in splits else (0, 1)


def all_sources_have(root: Stage, trait: Trait) -> bool:
    return all(trait in source.traits for source in sources(root))


def fold(
    root: Stage,
    combine: Callable[[Stage, list[T]], T],
    stop: Callable[[Stage], T | None] = lambda stage: None,
) -> T:
    """Compute `combine(stage, results of its parents)` from the sources to `root`.

    Where `stop(stage)` is not None, that is the stage's result, and its parents are not visited.
    """
    results: list[T] = []
    waiting = [(root, False)]
    while waiting:
        stage, ready = waiting.pop()
        if ready:
            first = len(results) - len(stage.parents)
            results[first:] = [combine(stage, results[first:])]
        elif (result := stop(stage)) is not None:
            results.append(result)
        else:
            waiting += [(stage, True), *((parent, False) for parent in reversed(stage.parents))]
    return results[0]


def rewrite(
    root: Stage,
    rule: Callable[[Stage], Stage] = lambda stage: stage,
    stop: Callable[[Stage], Stage | None] = lambda stage: None,
) -> Stage:
    """Return the graph with each stage replaced by `rule(stage)`, sources first.

    Where `stop(stage)` is not None, that replaces the stage and everything before it, and `rule` is
    not applied there. So a `stop` that returns None means "look further towards the source".
    """

    def rebuilt(stage: Stage, parents: list[Stage]) -> Stage:
        return rule(stage if tuple(parents) == stage.parents else stage.on(*parents))

    return fold(root, rebuilt, stop)


def chained(inputs: list[str], call: str) -> str:
    """Return the text of `call` chained on its inputs: `a.call` or `[a, b].call`."""
    return f"[{', '.join(inputs)}].{call}" if len(inputs) > 1 else ".".join([*inputs, call])


def written(root: Stage) -> str:
    """Return an outline of the pipe up to `root`, which names it in messages."""

    def text(stage: Stage, inputs: list[str]) -> str:
        return inputs[0] if Role.UNWRITTEN in stage.traits else chained(inputs, stage.call())

    return fold(root, text)


def suggested(root: Stage) -> str:
    """Return the pipe up to `root` as code, for a message that tells the user what to write."""
    return fold(root, lambda stage, inputs: stage.code_on(inputs))


def stopping(root: Stage) -> list[Stage]:
    """Return the endless stages that a user's code may nevertheless end."""
    return [stage for stage in having(root, {Behaviour.MAY_STOP}) if stage.endless]
