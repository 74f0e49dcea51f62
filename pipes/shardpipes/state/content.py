"""Checking that files still hold what they held when a state was saved.

A state's `data` text has only their names and sizes. The hashes of their content are kept apart
from it, because they depend on where the files are: remote ones get a smaller sample.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from contextlib import closing
from weakref import WeakKeyDictionary

from shardpipes.core.graph import sources
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.state.file_samples import FileSample
from shardpipes.storage.daemon_pool import DaemonPool

_THREADS = 32
# How long the first state waits for remote files. Answers that come later go into later states.
_WAIT_SECONDS = 5

# Each source's files are read once in a process. The key also says if the source is expanded.
_samples: WeakKeyDictionary[Source, dict[bool, FileSample | None]] = WeakKeyDictionary()


def digests(plan: Plan) -> dict[str, dict[str, str]]:
    """The hashes for each input of the pipe's named mix, or else for the whole pipe under ""."""
    expanded = any(
        stage.effect is Effect.EXPAND or Behaviour.MAY_EXPAND in stage.traits
        for stage in plan.stages
    )
    _take_samples(sources(plan.root), expanded)
    mix = plan.mix.stage if plan.mix else None
    inputs = zip(mix.names, mix.parents, strict=True) if mix else [("", plan.root)]
    return {name: hashes for name, stage in inputs if (hashes := _digests_of(stage, expanded))}


def changed(plan: Plan, saved: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The names in `saved` whose hash differs now, for a sample size that both sides have."""
    current = digests(plan) if saved else {}
    return [
        name
        for name, hashes in saved.items()
        if any(hashes.get(size, digest) != digest for size, digest in current.get(name, {}).items())
    ]


def _take_samples(all_sources: Iterable[Source], expanded: bool) -> None:
    """Sample the files of the sources that have no sample yet."""
    requests = []
    with closing(DaemonPool(_THREADS)) as pool:
        for source in all_sources:
            if expanded not in (known := _samples.setdefault(source, {})):
                files = source.files_read(expanded=expanded)
                known[expanded] = sample = files and FileSample(*files, pool)
                requests += sample.requests if sample else []
    wait(requests, _WAIT_SECONDS)


def _digests_of(stage: Stage, expanded: bool) -> dict[str, str]:
    """One hash over all the stage's files, for each sample size that all its sources have."""
    samples = (_samples[source][expanded] for source in sources(stage))
    sampled = [sample.digests() for sample in samples if sample is not None]
    return {
        size: f"{derive(*(hashes[size] for hashes in sampled)):016x}"
        for size in (sampled[0] if sampled else ())
        if all(size in hashes for hashes in sampled)
    }
