"""A case is run by letting each rank in turn build the pipe and iterate its loader."""

import json
import os
import re
import signal
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice

import fuzz_arrays
import fuzz_data
import fuzz_samples
import numpy as np
import torch
from fuzz_model import need
from fuzz_samples import metered, same, tidy

import shardpipes as sp

ENDLESS_STEPS = 24
# On a busy machine a pipe may wait for a processor many times as long as it uses one.
WAITING_FACTOR = 8
PROMISES = {
    2: "exactly once",
    3: "a fresh order",
    4: "no rank waits",
    5: "own share only",
    6: "exact resume",
    7: "elastic resume",
    8: "same global batches",
}
_NAMES = vars(fuzz_samples) | vars(fuzz_data) | vars(fuzz_arrays) | {"np": np, "torch": torch}


class Hang(BaseException):
    """A pipe ran out of time. It is no `Exception`, because on_error="skip" would swallow that."""


@dataclass
class Pass:
    """One rank's epoch.

    `states[n]` and `usage[n]` are the state and the figures of `stats()` after n steps. A pass that
    ended has one more of each, from after the loop.
    """

    length: int | None
    steps: list = field(default_factory=list)
    states: list = field(default_factory=list)
    usage: list = field(default_factory=list)
    ended: bool = False

    def index_of(self, save_point):
        """Where in `states` a save point falls."""
        if isinstance(save_point, float):
            return int(save_point * (len(self.steps) + 1))
        last = len(self.steps) + self.ended
        return min(save_point, last) if save_point >= 0 else max(last + 1 + save_point, 0)


@contextmanager
def as_rank(case, rank):
    """Act as this rank for the life of one pipe, and raise `Hang` if that spins or waits."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(case.ranks))
    try:
        with (
            _time_limit(signal.ITIMER_PROF, signal.SIGPROF, case.seconds),
            _time_limit(signal.ITIMER_REAL, signal.SIGALRM, case.seconds * WAITING_FACTOR),
        ):
            yield
    finally:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]


@contextmanager
def _time_limit(clock, alarm, seconds):
    def interrupt(*_):
        raise Hang(f"no end after {seconds} seconds")

    # The alarm repeats, in case the pipe also hangs while it is being closed.
    handler, timer = signal.signal(alarm, interrupt), signal.setitimer(clock, seconds, seconds)
    try:
        yield
    finally:
        # The test runner's own time limit uses SIGALRM too, so it is put back.
        signal.setitimer(clock, 0)
        signal.signal(alarm, handler)
        signal.setitimer(clock, *timer)


@lru_cache(16)
def _compiled(code):
    return compile(code, "<recipe>", "eval")


def build(case, meter=None):
    """Build the pipe. The samples that it reads and maps are counted under `meter`, if given."""
    if meter is None:
        return eval(_compiled(case.recipe.code()), _NAMES, {"on_read": same})
    meters = {f"on_{what}": partial(metered, (meter, what)) for what in ("read", "map")}
    return eval(_compiled(case.recipe.code(".map(on_map)")), _NAMES, meters)


def explained(case, meter=None):
    """Return explain()'s answers by number, once the loader's options are added as stages."""
    with as_rank(case, case.some_rank):
        pipe = build(case, meter)
        if case.shuffle is not None:
            pipe = pipe.set_shuffle(case.shuffle)
        if case.batch_size and not case.torch_loader:
            pipe = pipe.batch(case.batch_size, case.drop_last)
        lines = re.findall(r"^(\d)\. [^:]+: (.*)", pipe.explain(), re.MULTILINE)
    return {int(number): answer for number, answer in lines}


def promised(case, meter=None):
    """Return the promises that explain() makes."""
    answers = explained(case, meter)
    text = "\n".join(answers.values())
    kept = {name for number, name in PROMISES.items() if answers[number].startswith("yes")}
    # The ranks of a case have no process group, which an uncounted pipe needs for equal steps.
    if "with sp.DataLoader under a process group" in text:
        kept.remove("no rank waits")
    provisos = ("states of all ranks", "the same batch sizes", "then end as", "it holds under")
    return kept | {name for name in provisos if name in text}


def make_loader(case, meter=None):
    # A check may try another batch size, and `sp.DataLoader` refuses 1 after `batch_by`.
    need(case.batch_size != 1 or case.torch_loader or not case.recipe.has("batch_by"))
    return (torch.utils.data.DataLoader if case.torch_loader else sp.DataLoader)(
        build(case, meter),
        batch_size=case.batch_size,
        shuffle=case.shuffle,
        drop_last=case.drop_last,
        num_workers=case.workers,
        persistent_workers=case.persistent and case.workers > 0,
        collate_fn=None if case.pipe_model.plain else same,
        generator=torch.Generator().manual_seed(0) if case.torch_loader else None,
        **({"lanes": case.lanes} if case.lanes else {}),
        **({"worker_type": "thread"} if case.threads else {}),
    )


def run_rank(
    case,
    rank,
    epochs=1,
    *,
    state=None,
    saving=None,
    finishing=None,
    meter=None,
    endless_steps=ENDLESS_STEPS,
):
    """Return the passes of one rank.

    It loads `state` first, and saves a state at every step of pass number `saving`. If `finishing`
    names an epoch and the loaded state is past it, the only pass is an empty one.
    """
    # The cap is far enough beyond the model's count to allow for padding.
    cap = endless_steps if case.model.endless else 4 * case.model.items.most + 100
    with as_rank(case, rank):
        loader = make_loader(case, meter)
        if state is not None:
            loader.load_state_dict(json.loads(state))
        if finishing is not None and loader.epoch > finishing:
            states, usage = [json.dumps(loader.state_dict())], [_usage(case, loader)]
            return [Pass(None, [], states * 2, usage * 2, ended=True)]
        return [_one_pass(case, loader, cap, epoch == saving) for epoch in range(epochs)]


def run(case, epochs=1, **options):
    """Return the passes of all ranks, by epoch."""
    ranks = [run_rank(case, rank, epochs, **options) for rank in range(case.ranks)]
    return list(zip(*ranks, strict=True))


def _usage(case, loader):
    return loader.stats()["sources"] if case.reports_usage else {}


def _one_pass(case, loader, cap, saving):
    try:
        done = Pass(len(loader))
    except TypeError:
        done = Pass(None)

    def save():
        done.usage.append(_usage(case, loader))
        if saving:
            done.states.append(json.dumps(loader.state_dict()))

    batches = iter(loader)
    save()
    for batch in islice(batches, cap):
        done.steps.append(tidy(batch))
        save()
    done.ended = len(done.steps) < cap
    if done.ended:
        save()
    return done
