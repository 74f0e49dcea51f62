"""Recording what a loader does around a saved state, and checking that it still does."""

import hashlib
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from release_files import FIXTURES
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


def summary(outputs):
    """The count and a digest of some lists of batches, as of one list for each rank."""
    text = json.dumps(outputs, default=_plain, sort_keys=True)
    return f"{sum(map(len, outputs))} #{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def record(case, folder):
    steps = case.saved_at
    if isinstance(steps, float):
        lengths = [len(list(islice(loader, case.limit))) for loader in _started(case, folder)]
        steps = max(int(steps * min(lengths)), 1)
    states, unbroken = _run_unbroken(case, folder, steps)
    resumed = _run_resumed(case, folder, steps, states)
    return {"steps": steps, "states": states, "unbroken": unbroken, "resumed": resumed}


def check(case, folder, recorded):
    steps = recorded["steps"]
    states, unbroken = _run_unbroken(case, folder, steps)
    _compare("an unbroken run", unbroken, recorded["unbroken"])
    _compare(
        "a new state's keys", *(list(map(sorted, one)) for one in (states, recorded["states"]))
    )
    resumed = _run_resumed(case, folder, steps, recorded["states"])
    _compare("the run from the release's state", resumed, recorded["resumed"])


def assert_all_hold(cases, folder, records):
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


def load_records(name):
    content = (FIXTURES / name).read_bytes()
    return json.loads(lzma.decompress(content) if name.endswith(".xz") else content)


def _loaders(case, folder):
    return (case.make(Seat(folder, rank, case.ranks)) for rank in range(case.ranks))


def _started(case, folder):
    for loader in _loaders(case, folder):
        if case.epoch:
            loader.set_epoch(case.epoch)
        yield loader


def _run_unbroken(case, folder, steps):
    states, before, rest, following = [], [], [], []
    for loader in _started(case, folder):
        batches = iter(loader)
        before.append(list(batches if case.after_the_loop else islice(batches, steps)))
        states.append(json.loads(json.dumps(loader.state_dict())))
        if case.after_the_loop:
            batches = iter(loader)
        rest.append(list(islice(batches, case.limit and case.limit - steps)))
        following.append(list(islice(loader, case.limit)))
    return states, {"before": summary(before), "rest": summary(rest), "next": summary(following)}


def _run_resumed(case, folder, steps, states):
    rest, following = [], []
    for rank, loader in enumerate(_loaders(case.resumed_by or case, folder)):
        loader.load_state_dict(states[0 if case.resumed_by else rank])
        rest.append(list(islice(loader, case.limit and case.limit - steps)))
        following.append(list(islice(loader, case.limit)))
    return {"rest": summary(rest), "next": summary(following)}


def _compare(what, got, recorded):
    assert got == recorded, f"{what}: got {got}, but recorded {recorded}"


def _plain(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()
