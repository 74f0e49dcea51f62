"""Two promises that are checked apart, from the second release on.

A stored state always loads, and finishes its epoch as it did in the release. That is permanent.
A new run keeps its order only until someone changes it on purpose, and records it again.
"""

from collections import Counter

from release_replay import (
    as_text,
    compare,
    next_epoch,
    resumed_run,
    steps_before_saving,
    summary,
    unbroken_run,
)

from helpers import flat

SAME_LAYOUT = "same layout"


def record_resumes(case, folder):
    """Save the states of a case, and record each resume from them once it has proved right."""
    steps = steps_before_saving(case, folder)
    unbroken, outcomes = unbroken_run(case, folder, steps), {}
    assert any(unbroken.rest) or case.saved_at == 1.0, "nothing is left to resume"
    for name, resuming in case.resumes.items():
        resumed = resumed_run(resuming, folder, steps, unbroken.states)
        if resuming.allow_changes and not case.after_the_loop:
            _verify_changed(unbroken, resumed, endless=case.limit is not None)
        elif not resuming.allow_changes:
            assert samples(resumed.rest) == samples(unbroken.rest), f"{name}: other samples"
        outcomes[name] = _outcome(case, resumed)
    if SAME_LAYOUT in outcomes:
        compare(SAME_LAYOUT, outcomes[SAME_LAYOUT], _outcome(case, unbroken))
    return {"steps": steps, "states": unbroken.states, "resumes": outcomes}


def check_resumes(case, folder, recorded):
    assert case.resumes.keys() == recorded["resumes"].keys()
    for name, resuming in case.resumes.items():
        resumed = resumed_run(resuming, folder, recorded["steps"], recorded["states"])
        compare(name, _outcome(case, resumed), recorded["resumes"][name])


def new_run(case, recorded, folder):
    """The digests of a run that no stored state steers: of its first epoch, and of its second."""
    run = unbroken_run(case, folder, recorded["steps"])
    first = [before + rest for before, rest in zip(run.before, run.rest, strict=True)]
    return [summary(first), next_epoch(run, case.limit)]


def samples(outputs):
    """The samples in the batches of all ranks, sorted. An item that is no list is one sample."""
    batches = (one if isinstance(one, list) else [one] for of_rank in outputs for one in of_rank)
    return sorted(as_text(sample) for batch in batches for sample in batch)


def delivered(outputs):
    """Two digests, so that a failure tells other samples from the same ones in another order."""
    return {"samples": summary([samples(outputs)]), "order": summary(outputs)}


def _outcome(case, run):
    outcome = delivered(run.rest)
    if case.after_the_loop:  # the epoch that follows is a new one, and may get a new order
        del outcome["order"]
    if case.limit is None and hasattr(run.loaders[0], "epoch"):
        outcome["next epoch"] = [loader.epoch for loader in run.loaders]
    if used := _used(run.loaders):
        outcome["used"] = used
    return outcome


def _used(loaders):
    """The items, size and laps of each input of a named mix, over all ranks."""
    reports = [loader.stats().get("sources") for loader in loaders if hasattr(loader, "stats")]
    if not any(reports):
        return None
    totals = (("items", sum), ("size", sum), ("laps", max))
    return {
        name: [total(report[name][key] for report in reports) for key, total in totals]
        for name in reports[0]
    }


def _verify_changed(unbroken, resumed, *, endless):
    """The tokens of these cases are all different, and their thousands tell their input."""
    before, rest = flat(unbroken.before), flat(resumed.rest)
    assert max(Counter(before + rest).values()) == 1, "a changed mix repeats a token"
    if not endless:
        inputs = {token // 1000 for token in rest}
        lost = set(flat(unbroken.rest)) - set(rest)
        assert not any(token // 1000 in inputs for token in lost), "a changed mix loses a token"
