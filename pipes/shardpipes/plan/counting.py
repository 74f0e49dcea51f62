"""Finding out, for messages, why a pipe is not counted or its ranks are uneven, and what helps."""

from shardpipes.core.graph import fold, having, sources, walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, SourceTrait
from shardpipes.plan.roles import is_shard, is_source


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


def _named(stage: Stage) -> str:
    """The stage's name, with the argument that makes a `batch` uncounted."""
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
