"""Checking that files still hold what they held when a state was saved.

A state's `data` text has only their names and sizes. The hashes of their content are kept apart
from it, because they depend on where the files are: remote ones get a smaller sample.
"""

from collections.abc import Mapping

from shardpipes.core.graph import sources
from shardpipes.core.stage import Stage
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan


def digests(plan: Plan) -> dict[str, dict[str, str]]:
    """The hashes for each input of the pipe's named mix, or else for the whole pipe under ""."""
    mix = plan.mix.stage if plan.mix else None
    inputs = zip(mix.names, mix.parents, strict=True) if mix else [("", plan.root)]
    return {name: hashes for name, stage in inputs if (hashes := _digests_of(stage))}


def changed(plan: Plan, saved: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The names in `saved` whose hash differs now, for a sample size that both sides have."""
    current = digests(plan) if saved else {}
    return [
        name
        for name, hashes in saved.items()
        if any(hashes.get(size, digest) != digest for size, digest in current.get(name, {}).items())
    ]


def _digests_of(stage: Stage) -> dict[str, str]:
    """One hash over all the stage's files, for each sample size that all its sources have."""
    by_source = (source.content_digests() for source in sources(stage))
    sampled = [hashes for hashes in by_source if hashes is not None]
    return {
        size: f"{derive(*(hashes[size] for hashes in sampled)):016x}"
        for size in (sampled[0] if sampled else ())
        if all(size in hashes for hashes in sampled)
    }
