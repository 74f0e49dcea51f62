"""Building a source that reads from the Hub a second time, for another commit.

A state records the commits that a pipe reads. If a branch has moved on when the state is loaded,
the call that made the source is repeated with the old commit, and its stages are swapped in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec

from shardpipes.core.graph import fold, rewrite, sources, walk
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.storage.hub import commits
from shardpipes.storage.hub.commits import Name

if TYPE_CHECKING:
    from shardpipes.core.stage import Source, Stage

P = ParamSpec("P")


@dataclass(frozen=True, eq=False)
class Recipe:
    """The call that made a source, and the commit that it read for each name."""

    build: Callable[[], Stage] = field(repr=False)  # Its arguments may hold a token.
    commits: dict[Name, str]
    depth: int  # how many stages the call put after the source


class Memo:
    """A stage's field that keeps what was read of the data, and that its copies share."""

    def renewed(self, new: Mapping[Source, Source]) -> Memo:
        """Return one that has read nothing yet, for a pipe in which these sources are replaced."""
        raise NotImplementedError


def with_recipe(build: Callable[P, Stage], /, *arguments: P.args, **options: P.kwargs) -> Stage:
    """Call `build`, which lists files and returns a new source, or a chain of stages on one.

    If it reads from the Hub, the source gets the recipe, so `build` must be one that pickles.
    """
    if commits.is_recording():  # An outer call has the recipe.
        return build(*arguments, **options)
    kept = {name: _kept(value) for name, value in options.items()}
    return _built(partial(build, *map(_kept, arguments), **kept), {})


def commits_of(root: Stage) -> list[tuple[Name, str]]:
    """Return the names that the pipe reads from the Hub, each with its commit."""
    recipes = (source.recipe for source in sources(root) if source.recipe)
    return list(dict.fromkeys(pin for recipe in recipes for pin in recipe.commits.items()))


def at_commits(roots: list[Stage], wanted: Mapping[tuple[Name, str], str]) -> list[Stage]:
    """Return the pipes at other commits. `wanted` has them by the entries of `commits_of`."""
    rebuilt: dict[Recipe, Stage] = {}
    new: dict[Source, Source] = {}
    for source in (source for root in roots for source in sources(root)):
        if (recipe := source.recipe) and any(pin in wanted for pin in recipe.commits.items()):
            if recipe not in rebuilt:
                given = {pin[0]: wanted.get(pin, pin[1]) for pin in recipe.commits.items()}
                rebuilt[recipe] = _built(recipe.build, given)
            [new[source]] = sources(rebuilt[recipe])
    deepest = max((recipe.depth for recipe in rebuilt), default=0)

    def replacement(stage: Stage) -> Stage | None:
        depth = 0
        while depth < deepest and len(stage.parents) == 1 and not _goes_before_maps(stage):
            stage, depth = stage.parent, depth + 1
        source = stage
        while _goes_before_maps(source):
            source = source.parent
        recipe: Any = getattr(source, "recipe", None)
        if recipe not in rebuilt or recipe.depth != depth:
            return None
        rows = fold(stage, on_new_data, new.get)  # type: ignore[arg-type]
        return rewrite(rebuilt[recipe], stop=lambda one: None if one.parents else rows)

    def on_new_data(stage: Stage, parents: list[Stage]) -> Stage:
        if tuple(parents) == stage.parents:
            return stage
        values = {one.name: getattr(stage, one.name) for one in fields(stage)}
        memos = {name: one.renewed(new) for name, one in values.items() if isinstance(one, Memo)}
        return replace(stage, **memos).on(*parents)  # type: ignore[arg-type]

    return [fold(root, on_new_data, replacement) for root in roots]


def _goes_before_maps(stage: Stage) -> bool:
    """Whether `stage`, chained on the result of a recipe, is put before the recipe's maps."""
    if Behaviour.SELECTS_BY_POSITION in stage.traits:
        return stage.effect is Effect.FILTER
    return bool(stage.traits & {Behaviour.SELECTS_BY_RECORD, Behaviour.RESAMPLES})


def _built(build: Callable[[], Stage], given: Mapping[Name, str]) -> Stage:
    with commits.recording(given) as used:
        root = build()
    # The files of a branch are often read by URLs with its commit, which add nothing to it.
    named = {commit for name, commit in used.items() if not name.is_commit}
    if pins := {name: commit for name, commit in used.items() if name.revision not in named}:
        source, *rest = walk(root)
        vars(source)["recipe"] = Recipe(build, pins, len(rest))  # Nothing else has it yet.
    return root


def _kept(argument: Any) -> Any:
    """Return an argument in a form that can be used again, whatever the caller does with it."""
    return list(argument) if isinstance(argument, Iterator) or type(argument) is list else argument
