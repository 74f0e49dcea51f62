"""Checking that files still hold what they held when a state was saved.

A state's `data` text has only their names and sizes. The hashes of their content are kept apart
from it, because they depend on where the files are: remote ones get a smaller sample.
"""

import os
from collections.abc import Mapping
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
# How long the first save waits for remote files. Answers that come later go into later states.
_WAIT_SECONDS = 5

# A source's files are read once in each process, and again if the source lists others.
_samples: WeakKeyDictionary[Source, FileSample] = WeakKeyDictionary()


def digests(plan: Plan, *, loading: bool = False) -> dict[str, dict[str, str]]:
    """The hashes for each input of the pipe's named mix, or else for the whole pipe under ""."""
    if not (samples := _take_samples(plan, loading)):
        return {}
    mix = plan.mix.stage if plan.mix else None
    inputs = zip(mix.names, mix.parents, strict=True) if mix else [("", plan.root)]
    return {name: hashes for name, stage in inputs if (hashes := _digests_of(stage, samples))}


def changed(plan: Plan, saved: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The names in `saved` for which a hash that both sides have differs now."""
    current = digests(plan, loading=True) if saved else {}
    return [
        name
        for name, hashes in saved.items()
        if any(hashes.get(key, digest) != digest for key, digest in current.get(name, {}).items())
    ]


def _take_samples(plan: Plan, loading: bool) -> dict[Source, FileSample]:
    """Return a sample for each source that reads files. A load waits for all remote ones."""
    samples, new, expanded = {}, [], _expanded(plan)
    with closing(DaemonPool(_THREADS)) as pool:
        for source in sources(plan.root):
            if (read := source.files_read(expanded=source in expanded)) is None:
                continue
            (files, store), sample = read, _samples.get(source)
            # A forked process has none of the threads that its parent's requests run in.
            if sample is None or sample.process != os.getpid() or sample.files != files:
                new.append(sample := FileSample(files, store, pool))
            samples[source] = _samples[source] = sample
    awaited = samples.values() if loading else new
    if requests := [request for sample in awaited for request in sample.requests]:
        wait(requests, None if loading else _WAIT_SECONDS)
    return samples


def _expanded(plan: Plan) -> set[Stage]:
    """The stages after which some stage may make several samples of one item."""
    expanded: set[Stage] = set()
    for stage in reversed(plan.stages):
        runs_users_loop = stage.traits & {Behaviour.MAY_EXPAND, Behaviour.MAY_STOP}
        if stage in expanded or stage.effect in (Effect.EXPAND, Effect.PACK) or runs_users_loop:
            expanded.update(stage.parents)
    return expanded


def _digests_of(stage: Stage, samples: Mapping[Source, FileSample]) -> dict[str, str]:
    """For each sample size, one hash over those of the stage's sources that have such a sample.

    The key also says which sources those are, so only hashes over the same ones are compared.
    """
    by_size: dict[str, dict[int, int]] = {}
    for index, source in enumerate(sources(stage)):
        for size, digest in samples[source].digests().items() if source in samples else ():
            by_size.setdefault(size, {})[index] = digest
    return {
        f"{size} of {derive(*hashes) >> 32:08x}": f"{derive(*hashes.values()):016x}"
        for size, hashes in by_size.items()
    }
