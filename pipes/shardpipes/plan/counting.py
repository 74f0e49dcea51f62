"""Why a pipe is not counted, why its ranks are not level, and what would really help."""

from shardpipes.core.graph import fold, having, sources, walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, SourceTrait
from shardpipes.plan.roles import is_shard, is_source


def why_uncounted(planned: Stage) -> str:
    if SourceTrait.STREAM in planned.upstream:
        return "its source is a stream"
    if (stage := _uncountable(planned)) is not None:
        return f"{stage.name} makes the count depend on the data"
    first = next(stage for stage in walk(planned) if not stage.counted)
    if not is_source(first):
        return f"{first.name} makes the count depend on the data"
    return f"the files of {first.name} are not counted ({how_to_count(planned)})"


def counts_would_help(planned: Stage) -> bool:
    return SourceTrait.STREAM not in planned.upstream and _uncountable(planned) is None


def how_to_count(planned: Stage) -> str:
    advice = (
        "run `shardpipes index` and give the reader index=, or run `shardpipes count` and give it "
        "counts="
    )
    if any(not stage.counted for stage in having(planned, {Behaviour.SELECTS_BY_PLACE})):
        advice += (
            "; that changes which samples random_split puts in each subset, so a model that was "
            "trained before would be validated on its training data, unless you split by key="
        )
    return advice


def _uncountable(planned: Stage) -> Stage | None:
    """A stage that would not be counted even if all files were."""
    countable = {Behaviour.KEEPS_COUNT, Behaviour.SELECTS_BY_PLACE}
    return next((one for one in walk(planned) if one.parents and not one.traits & countable), None)


def why_remainder_fails(planned: Stage) -> str | None:
    """Why `remainder=` can level the ranks on no layout."""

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
            return f"{stage.name} runs after the split and changes the count"
        return None

    def first(stage: Stage, causes: list[str]) -> str:
        return next(filter(None, causes), "")

    return fold(planned, first, at_split) or None


def unlevelling(planned: Stage, ranks: int) -> Stage | None:
    """A stage that makes these ranks uneven again, after `remainder=` has levelled them."""
    after_split = walk(planned, lambda one: not (one.counted or is_shard(one)))
    return next((stage for stage in after_split if not stage.keeps_level(ranks)), None)
