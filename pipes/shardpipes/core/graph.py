"""Walking and rewriting a graph of stages. Nothing recurses, as joins may be thousands deep."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, Role, Trait, Traits

T = TypeVar("T")


def walk(root: Stage, enters: Callable[[Stage], object] = bool) -> Iterator[Stage]:
    """`root` and all before it, sources first, leaving out the branches that `enters` refuses."""
    found, waiting = [], [root]
    while waiting:
        if enters(stage := waiting.pop()):
            found.append(stage)
            waiting += stage.parents
    return reversed(found)


def having(root: Stage, traits: Traits) -> list[Stage]:
    """The stages that have any of these traits, sources first."""
    return [one for one in walk(root, lambda one: one.upstream & traits) if one.traits & traits]


def depth(root: Stage, traits: Traits) -> int:
    """How many stages have these traits, for a key that outlasts changes to a named mix."""
    stages = walk(root, lambda one: one.upstream & traits and Role.NAMED_MIX not in one.traits)
    return sum(bool(one.traits & traits) for one in stages)


def sources(root: Stage) -> list[Source]:
    return [stage for stage in walk(root) if isinstance(stage, Source)]


def splits_itself(root: Stage) -> bool:
    """Whether some stream gives each worker other items, by its own code."""
    return any(source.split_already in ("workers", "all") for source in sources(root))


def all_sources_have(root: Stage, trait: Trait) -> bool:
    return all(trait in source.traits for source in sources(root))


def fold(
    root: Stage,
    combine: Callable[[Stage, list[T]], T],
    stop: Callable[[Stage], T | None] = lambda stage: None,
) -> T:
    """Each stage's result from its parents'. Where `stop` gives one, the parents are not asked."""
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
    """The graph with `rule` applied to each stage, sources first, down to where `stop` replaces."""

    def rebuilt(stage: Stage, parents: list[Stage]) -> Stage:
        return rule(stage if tuple(parents) == stage.parents else stage.on(*parents))

    return fold(root, rebuilt, stop)


def chained(inputs: list[str], call: str) -> str:
    return f"[{', '.join(inputs)}].{call}" if len(inputs) > 1 else ".".join([*inputs, call])


def written(root: Stage) -> str:
    """The pipe up to here, as it would be written."""

    def text(stage: Stage, inputs: list[str]) -> str:
        return inputs[0] if Role.UNWRITTEN in stage.traits else chained(inputs, stage.call())

    return fold(root, text)


def stopping(root: Stage) -> list[Stage]:
    """The stages in which a user's code may end what would be endless."""
    return [stage for stage in having(root, {Behaviour.MAY_STOP}) if stage.endless]
