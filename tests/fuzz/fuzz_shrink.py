"""A failing case is made as small as it can be while it still fails in the same way."""

import time
from dataclasses import replace

from fuzz_judge import CHECKS, judge
from fuzz_model import Unfit
from fuzz_table import ROWS

SECONDS = 20
# Each smaller case that still hangs uses up its whole time limit, so the limit is kept short.
SECONDS_TO_HANG = 1
_SIMPLEST_FIRST = {
    "processes": [False],
    "torch_loader": [False],
    "persistent": [False],
    "drop_last": [False],
    "shuffle": [None],
    "batch_size": [None, 1, 2],
    "workers": [0, 2],
    "ranks": [1, 2, 3],
    "save_epoch": [0, 1],
    "other_workers": [0, 2],
    "other_ranks": [1, 2, 3],
}


def shrink(case, verdict, checks=CHECKS):
    """Return the smallest failing case that is found in time, and its verdict."""
    checks = [check for check in checks if verdict.failure.startswith(check.__name__)]
    if not verdict.hung:
        return _smallest(case, verdict, checks)
    smallest, _ = _smallest(case.but(seconds=SECONDS_TO_HANG), verdict, checks)
    # A slow pipe can miss the short limit too, so the result is tried again with the full limit.
    smallest = smallest.but(seconds=case.seconds)
    found = judge(smallest, checks)
    return (smallest, found) if found.failure == verdict.failure else (case, verdict)


def _smallest(case, verdict, checks):
    deadline, tried = time.monotonic() + SECONDS, {repr(case)}
    while True:
        for smaller in _smaller(case):
            if time.monotonic() > deadline:
                return case, verdict
            if repr(smaller) in tried or not _is_valid(smaller):
                continue
            tried.add(repr(smaller))
            if (found := judge(smaller, checks)).failure == verdict.failure:
                case, verdict = smaller, found
                break
        else:
            return case, verdict


def _is_valid(case):
    try:
        _ = case.model
    except Unfit:
        return False
    needs_processes = case.torch_loader and case.workers
    return (case.batch_size or not case.drop_last) and (case.processes or not needs_processes)


def _before(values, current):
    return values[: values.index(current)] if current in values else values


def _smaller(case):
    for part in reversed(list(case.recipe.walk())):
        for simpler in _simpler(part):
            # Equal parts change together, so that the inputs of a zip stay copies of each other.
            yield case.but(recipe=_replaced(case.recipe, part, simpler))
    yield case.but(recipe=case.recipe.over("range"))
    for name, values in _SIMPLEST_FIRST.items():
        for value in _before(values, getattr(case, name)):
            yield case.but(**{name: value})
    for save_point in case.save_points:
        yield case.but(save_points=(save_point,) * len(case.save_points))
    for name in dict.fromkeys(part.name for part in case.recipe.walk() if part.inputs):
        yield case.but(recipe=case.recipe.without(name))


def _replaced(recipe, old, new):
    return recipe.rewritten(lambda part: new if part == old else part)


def _simpler(part):
    yield from part.inputs
    if len(part.inputs) > 2:
        for index in range(len(part.inputs)):
            yield replace(part, inputs=part.inputs[:index] + part.inputs[index + 1 :])
    if not part.inputs:
        yield from (part.over(name) for name in _before(["range", "generator", "gz"], part.name))
    for name, values in ROWS[part.name].choices.items():
        for value in _before(values, part.arguments[name]):
            yield replace(part, arguments=part.arguments | {name: value})
