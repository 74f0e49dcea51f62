"""Finding out, for messages, why a pipe is not counted or its ranks are uneven, and what helps."""

from shardpipes.core.graph import fold, having, sources, walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait
from shardpipes.plan.roles import is_shard, is_source

# A pipe of stages with these effects or traits has the same rows in every epoch.
_LISTABLE_EFFECTS = (Effect.SOURCE, Effect.ONE_TO_ONE, Effect.FILTER, Effect.REORDER)
_LISTABLE_TRAITS = {
    *(Role.SHARD, Role.WHOLE, Role.UNWRITTEN, Role.UNRECORDED),
    *(Behaviour.CHAINS, Behaviour.SELECTS_BY_POSITION, Behaviour.SELECTS_BY_RECORD),
}


def why_uncounted(planned: Stage) -> str:
    """Return why the pipe's length is unknown, as a clause that can follow "because"."""
    if SourceTrait.STREAM in planned.upstream:
        return "its source is a stream"
    if (stage := _uncountable(planned)) is not None:
        return f"{_named(stage)} makes the count depend on the data"
    first = next(stage for stage in walk(planned) if not stage.counted)
    if not is_source(first):
        return f"{_named(first)} makes the count depend on the data"
    return f"the files of {first.name} are not counted ({how_to_count(planned)})"


def counts_would_help(planned: Stage) -> bool:
    """Whether the pipe would be counted if its files had `counts=` or `index=`."""
    return SourceTrait.STREAM not in planned.upstream and _uncountable(planned) is None


def how_to_count(planned: Stage) -> str:
    """Return advice on counting the files, with a caution if that would change a `random_split`."""
    advice = (
        "run `shardpipes index` and give the reader index=, or run `shardpipes count` and give it "
        "counts="
    )
    if any(not stage.counted for stage in having(planned, {Behaviour.SELECTS_BY_POSITION})):
        advice += (
            "; that changes which samples random_split puts in each subset, so a model that was "
            "trained before would be validated on its training data. That is so for key='place', "
            "and not for key='record'"
        )
    return advice


def how_to_keep_count(planned: Stage) -> str:
    """Return the sentences, if any, that show how to give `batch_by` a counted pipe instead."""
    if SourceTrait.STREAM in planned.upstream or planned.endless:
        return ""
    stage = _uncountable(planned)
    if stage is not None and Behaviour.DROPS_FAILURES in stage.traits:
        is_of_reader = all(one.effect is not Effect.ONE_TO_ONE for one in walk(stage))
        if not is_of_reader:
            return " Or, if it is decode that skips errors, move it after batch_by."
    if not all(
        one.effect in _LISTABLE_EFFECTS or one.traits & _LISTABLE_TRAITS for one in walk(planned)
    ):
        return ""
    # Without unsharded(), each rank would list only its own share, and then shard that again.
    # A shuffle would take the rows out of the order in which their lengths are given.
    return (
        " Or, if the rows fit in memory, as a manifest's do, list them after your last filter or "
        "random_split, and shuffle and decode afterwards:\n"
        "    rows = sp.source(list(rows.unsharded().set_shuffle(False)))\n"
        "    pipe = rows.shuffle().sharding_filter().batch_by(...)"
    )


def _named(stage: Stage) -> str:
    """The stage's name, or the argument by which the user made it uncounted."""
    if Behaviour.DROPS_FAILURES in stage.traits:
        return "on_error='skip'"
    return "batch(unique=)" if stage.arguments().get("unique") else stage.name


def _uncountable(planned: Stage) -> Stage | None:
    """Return the first stage that would be uncounted even if all files were counted."""
    countable = {Behaviour.KEEPS_COUNT, Behaviour.SELECTS_BY_POSITION, Behaviour.SELECTS_BY_RECORD}
    return next(
        (stage for stage in walk(planned) if stage.parents and not stage.traits & countable), None
    )


def why_remainder_fails(planned: Stage) -> str | None:
    """Return why `remainder=` can't give the ranks equal counts on any layout, or None."""

    # An empty text means that a branch is fine, and None that its parents decide.
    def at_split(stage: Stage) -> str | None:
        if stage.counted:
            return ""
        if is_shard(stage):
            splits = any(source.split_already == "all" for source in sources(stage))
            return "the stream splits itself" if splits else ""
        if is_source(stage):
            remedy = f" ({how_to_count(planned)})" if counts_would_help(planned) else ""
            return f"the files are not counted{remedy}"
        if Behaviour.KEEPS_COUNT not in stage.traits:
            return f"{_named(stage)} runs after the split and changes the count"
        return None

    def first(stage: Stage, causes: list[str]) -> str:
        return next(filter(None, causes), "")

    return fold(planned, first, at_split) or None


def stage_undoing_remainder(planned: Stage, ranks: int) -> Stage | None:
    """Return a stage that makes the ranks' counts unequal after `remainder=` made them equal."""
    after_split = walk(planned, lambda stage: not (stage.counted or is_shard(stage)))
    return next((stage for stage in after_split if not stage.keeps_ranks_even(ranks)), None)
