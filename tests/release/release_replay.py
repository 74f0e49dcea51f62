"""Recording what a loader does around a saved state, and checking that it still does."""

import hashlib
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from release_files import RELEASES
from release_sources import Seat


@dataclass(frozen=True)
class Case:
    # Makes the loader of a `Seat`.
    make: Callable
    ranks: int = 1
    epoch: int = 0
    # When the state is saved: after so many steps, or after this share of the shortest rank's.
    saved_at: int | float = 0.5
    after_the_loop: bool = False
    # The most steps that are taken of an epoch.
    limit: int | None = None
    # The loaders that resume, all from rank 0's state, if they are not those that saved.
    resumed_by: "Case | None" = None
    # A run whose states these loaders load before their first step. Its `saved_at` is in steps.
    earlier: "Case | None" = None
    # How many more steps each rank takes than the one before it, until it saves.
    lead: int = 0
    # What each of these loaders is given to load: its "own" rank's state, the "first", or "all".
    loads: str = "own"
    allow_changes: bool = False
    # From the second release on, these are all the loaders that resume, by name.
    resumes: "dict[str, Case]" = field(default_factory=dict)


class Run(NamedTuple):
    """The loaders of all ranks at the end of an epoch, and what each of them gave."""

    loaders: list
    rest: list
    before: list | None = None
    states: list | None = None


def summary(outputs):
    """The count and a digest of some lists of batches, as of one list for each rank."""
    text = as_text(outputs)
    return f"{sum(map(len, outputs))} #{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def record(case, folder):
    steps = steps_before_saving(case, folder)
    states, unbroken = _run_unbroken(case, folder, steps)
    resumed = _run_resumed(case, folder, steps, states)
    return {"steps": steps, "states": states, "unbroken": unbroken, "resumed": resumed}


def check(case, folder, recorded):
    steps = recorded["steps"]
    states, unbroken = _run_unbroken(case, folder, steps)
    resumed = _run_resumed(case, folder, steps, recorded["states"])
    compare("the run from the release's state", resumed, recorded["resumed"])
    compare("a new state's keys", *(list(map(sorted, one)) for one in (states, recorded["states"])))
    compare("an unbroken run", unbroken, recorded["unbroken"])


def unbroken_outputs(case, folder, recorded):
    return _run_unbroken(case, folder, recorded["steps"])[1]


def assert_all_hold(cases, folder, records, check=check):
    """Check each of the named cases, and name all that fail."""
    assert cases
    failures = {}
    for name, case in cases.items():
        try:
            check(case, folder, records[name])
        except Exception as error:
            failures[name] = error
    if failures:
        listed = "\n".join(f"{name}: {error!r}" for name, error in islice(failures.items(), 20))
        message = f"{len(failures)} of {len(cases)} cases differ from the release:\n{listed}"
        raise AssertionError(message) from next(iter(failures.values()))


def load_records(name, release=1):
    content = (RELEASES[release] / name).read_bytes()
    return json.loads(lzma.decompress(content) if name.endswith(".xz") else content)


def with_new_runs(name):
    """The first release's records, with today's order wherever a new run has changed on purpose."""
    records = load_records(name)
    for case, outputs in load_records("new_runs.json").get(name, {}).items():
        records[case] = outputs if name == "orders.json" else records[case] | {"unbroken": outputs}
    return records


def steps_before_saving(case, folder):
    if isinstance(case.saved_at, int):
        return case.saved_at
    lengths = [len(list(islice(loader, case.limit))) for loader in _started(case, folder)]
    return max(int(case.saved_at * min(lengths)), 1)


def unbroken_run(case, folder, steps):
    run = Run([], [], [], [])
    for rank, loader in enumerate(_started(case, folder)):
        batches = iter(loader)
        taken = None if case.after_the_loop else steps + rank * case.lead
        run.before.append(list(islice(batches, taken)))
        run.states.append(json.loads(json.dumps(loader.state_dict())))
        if case.after_the_loop:
            batches = iter(loader)
        run.rest.append(list(islice(batches, case.limit and case.limit - steps)))
        run.loaders.append(loader)
    return run


def resumed_run(case, folder, steps, states):
    run = Run([], [])
    for loader in _loaded(case, folder, states):
        run.rest.append(list(islice(loader, case.limit and case.limit - steps)))
        run.loaders.append(loader)
    return run


def next_epoch(run, limit):
    return summary([list(islice(loader, limit)) for loader in run.loaders])


def as_text(value):
    return json.dumps(value, default=_plain, sort_keys=True)


def _loaders(case, folder):
    return (case.make(Seat(folder, rank, case.ranks)) for rank in range(case.ranks))


def _loaded(case, folder, states):
    options = {"allow_changes": True} if case.allow_changes else {}
    for rank, loader in enumerate(_loaders(case, folder)):
        state = states if case.loads == "all" else states[rank if case.loads == "own" else 0]
        loader.load_state_dict(state, **options)
        yield loader


def _started(case, folder):
    if case.earlier:
        states = unbroken_run(case.earlier, folder, case.earlier.saved_at).states
        yield from _loaded(case, folder, states)
        return
    for loader in _loaders(case, folder):
        if case.epoch:
            loader.set_epoch(case.epoch)
        yield loader


def _run_unbroken(case, folder, steps):
    run = unbroken_run(case, folder, steps)
    outputs = {"before": summary(run.before), "rest": summary(run.rest)}
    return run.states, outputs | {"next": next_epoch(run, case.limit)}


def _run_resumed(case, folder, steps, states):
    if case.resumed_by:
        case = replace(case.resumed_by, loads="first", limit=case.limit)
    run = resumed_run(case, folder, steps, states)
    if case.limit == steps + 1:  # One batch after a load is a peek, which uses up no epoch.
        for loader in run.loaders:
            loader.set_epoch(case.epoch + 1)
    return {"rest": summary(run.rest), "next": next_epoch(run, case.limit)}


def compare(what, got, recorded):
    assert got == recorded, f"{what}: got {got}, but recorded {recorded}"


def _plain(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()
