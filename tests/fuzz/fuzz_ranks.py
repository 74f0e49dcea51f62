"""Random pipes on real ranks, which level their steps and save each other's positions.

Each check compares them with the same loader on ranks that have no process group, which the other
checks hold to the model. Seeds fix the delays, but a failure may still depend on the timing.
"""

import json
import random
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from unittest import mock

import torch
import torch.distributed as dist
from fuzz_checks import expect, expect_equal, expect_within, samples
from fuzz_generate import generate
from fuzz_groups import on_ranks
from fuzz_loaders import ENDLESS_STEPS, Pass, as_rank, explained, make_loader, run
from fuzz_model import Unfit, need
from fuzz_recipes import Case
from fuzz_samples import key_of, tidy
from fuzz_workers import loader_workers

from shardpipes import settings

# After resumes on other ranks, an endless pipe must stay within what the unbroken run has shown.
_ENDLESS_STEPS_BEFORE, _ENDLESS_STEPS_AFTER = 4, 2


@dataclass(frozen=True)
class RankCase(Case):
    """A case whose `remainder=` may be any, and the loop that its ranks run."""

    collective_every: int = 0  # The loop runs a collective after this many steps, or never if 0.
    longest_delay: float = 0  # A rank sleeps for up to this many seconds between some steps.
    seed: int = 0  # It decides the delays, and which rank saves at which step.

    @cached_property
    def pipe_model(self):
        """The model of the pipe with `remainder="keep"`."""
        return Case.pipe_model.func(self.with_remainder("keep"))

    @cached_property
    def unbroken(self):
        """The passes of the real ranks, by epoch."""
        return run_together(self, self.save_epoch + 2)

    @property
    def remainder(self):
        return next(p.arguments["remainder"] for p in self.recipe.walk() if p.name == "shard")

    def with_remainder(self, remainder):
        def rule(part):
            arguments = part.arguments | {"remainder": remainder}
            return replace(part, arguments=arguments) if part.name == "shard" else part

        return self.but(recipe=self.recipe.rewritten(rule))

    def __str__(self):
        return (
            f"{super().__str__()}, collective_every={self.collective_every}, "
            f"longest_delay={self.longest_delay}, threads={self.threads}"
        )


def generate_for_ranks(seed, processes=False):
    """Return a sharded pipe on several ranks. Most are finite and uncounted, and need levelling."""
    rng = random.Random(seed)
    while True:
        with suppress(Unfit):
            base = generate(rng.randrange(10**12), processes)
            case = RankCase(**{name: getattr(base, name) for name in Case.__dataclass_fields__})
            ranks, lanes = rng.choice([2, 2, 3, 3, 4, 5]), rng.choice([None] * 9 + [1, 2, 3, 4, 6])
            case = case.but(
                ranks=ranks,
                lanes=lanes,
                torch_loader=False,
                threads=bool(case.workers) and not processes and rng.random() < 0.1,
                batch_size=rng.choice([case.batch_size] * 3 + [2, 5, 8]),
                other_ranks=rng.choice([1, 2, 3, 4, 5, ranks]),
                collective_every=rng.choice([0, 0, 1, 1, 2, 3]),
                longest_delay=rng.choice([0, 0.002, 0.01]),
                save_epoch=rng.choice([0, 0, 0, 1]),
                seed=seed,
            )
            model = case.model
            need(model.sharding and not case.recipe.has("unsharded"))
            need(not model.counted or rng.random() < 0.07)
            need(not model.endless or rng.random() < 0.3)
            need(model.samples.least > 2 * ranks or rng.random() < 0.15)
            # The library may refuse an empty lane, which would look like a failure.
            need(not lanes or model.may_starve or not case.but(ranks=lanes).model.may_starve)
            # Levelling is about the last steps and the last stages, so most pipes are kept small.
            need(model.endless or model.items.most < 12 * ranks)
            need(len(list(case.recipe.walk())) < 8 or rng.random() < 0.2)
            is_auto = case.remainder == "keep" and rng.random() < 0.7
            return case.with_remainder("auto") if is_auto else case


@dataclass
class RankPass(Pass):
    """A real rank's epoch. `states[n]` is None unless this rank was the one to save there."""

    repeated: int = 0
    used: Counter = field(default_factory=Counter)  # The figures of a mix's inputs at the end.


def run_together(case, epochs=1, *, state=None, endless_steps=ENDLESS_STEPS):
    """Return the passes of real ranks, by epoch. All of them load `state` first."""
    cap = endless_steps if case.model.endless else 4 * case.model.items.most + 100
    job = partial(_run_rank, case.but(), dict(vars(settings.current)), epochs, state, cap)
    return list(zip(*on_ranks(case.ranks, job), strict=True))


def _run_rank(case, configuration, epochs, state, cap, rank):
    with (
        warnings.catch_warnings(action="ignore"),
        loader_workers(case.processes),
        mock.patch.dict(vars(settings.current), configuration),
        as_rank(case, rank),
    ):
        # All the ranks come to every step, so none may be reported as absent or as ahead.
        warnings.filterwarnings("error", r"shardpipes: .*\branks? [\d[]")
        loader = make_loader(case)
        if state is not None:
            loader.load_state_dict(json.loads(state))
        savers, delays = random.Random(case.seed), random.Random(f"{case.seed} {rank}")
        return [
            _one_pass(case, loader, cap, random.Random(savers.random()), delays)
            for _ in range(epochs)
        ]


def _one_pass(case, loader, cap, savers, delays):
    done, repeated_before = RankPass(None), loader.stats()["repeated"]
    with suppress(TypeError):
        done.length = len(loader)

    def save():
        if delays.random() < 0.3:
            time.sleep(delays.random() * case.longest_delay)
        is_saver = savers.randrange(case.ranks) == dist.get_rank()
        done.states.append(json.dumps(loader.state_dict()) if is_saver else None)

    batches = iter(loader)
    save()
    for step, batch in enumerate(islice(batches, cap), 1):
        done.steps.append(tidy(batch))
        if case.collective_every and step % case.collective_every == 0:
            _count_iterating(True)
        save()
    done.ended, done.repeated = len(done.steps) < cap, loader.stats()["repeated"] - repeated_before
    done.states.append(json.dumps(loader.state_dict()) if done.ended else None)
    done.used = _used(loader.stats()["sources"])
    del batches
    # A rank that had fewer steps answers the others' collectives, so that the check can report it.
    while case.collective_every and _count_iterating(False):
        pass
    return done


def _count_iterating(is_iterating):
    dist.all_reduce(total := torch.tensor(int(is_iterating)))
    return int(total)


def _used(sources):
    return Counter({name: figures["items"] for name, figures in sources.items()})


def _steps(passes):
    return [rank_pass.steps for rank_pass in passes]


def _ended(passes):
    return all(rank_pass.ended for rank_pass in passes)


def _comparable(case, passes, start=0, stop=None):
    """The samples of these steps, without their notes if those depend on the batches."""
    delivered = samples(passes, start, stop)
    return Counter(map(key_of, delivered) if case.model.batch_notes else delivered)


def _drops(case):
    drops_last = case.drop_last or (
        not case.batch_size and any(part.arguments.get("drop_last") for part in case.recipe.walk())
    )
    return case.remainder == "drop" or drops_last


def _expect_level(case, passes, wanted, what, *, is_resumed=False):
    """The ranks made equal steps with the `wanted` samples, as far as both are possible."""
    steps, repeated = [len(p.steps) for p in passes], [p.repeated for p in passes]
    what, answers = f"{what}steps {steps}, repeats {repeated}", explained(case)
    is_counted = passes[0].length is not None
    expect(_ended(passes), f"{what}: the epoch does not end")
    # Only the last batch of a rank can be a repeat.
    expect(max(repeated) <= 1 and sum(repeated) < case.ranks, f"{what}: too many repeats")
    first_times = [replace(p, steps=p.steps[: len(p.steps) - p.repeated]) for p in passes]
    got = _comparable(case, first_times)
    expect_within(got, wanted, f"{what}: adds")
    expect_within(set(map(key_of, samples(passes))), case.model.keys, f"{what}: not in the data")
    if not _drops(case):
        expect_within(wanted, got, f"{what}: loses")
    elif case.model.depth == bool(case.batch_size):
        most = (case.ranks - 1) * (case.batch_size or 1)
        expect(is_counted or (wanted - got).total() <= most, f"{what}: drops {wanted - got}")

    batches = [batch for rank_pass in first_times for batch in rank_pass.steps]
    if case.batch_size:
        sizes = range(case.batch_size if case.drop_last else 1, case.batch_size + 1)
        expect(all(len(batch) in sizes for batch in batches), f"{what}: batches {batches}")
    is_shuffled, is_even = answers[3] == "yes", len(set(steps)) == 1
    may_pad = case.remainder == "pad" or (case.remainder == "auto" and is_shuffled)
    expect(may_pad or not any(repeated), f"{what}: repeats unasked")
    expect(is_even or not (may_pad or case.remainder == "drop"), f"{what}: uneven")
    expect(max(steps) - min(steps) <= 1, f"{what}: more than the last step is short")
    # A counted pipe whose state counts its batches can split those, but not join them.
    joins = "same batch sizes" not in answers[7]
    has_enough = (case.batch_size or 1) > 1 and sum(map(len, batches)) >= case.ranks
    if has_enough and joins:
        expect(is_even and not any(repeated), f"{what}: a cut would have levelled them")
    # explain() can't know that an uncounted pipe, or the rest of a pass, has hardly any items.
    # Nor does it know of `lanes=`, under which the batches are cut as for so many ranks.
    is_known = (joins or not case.lanes) if is_counted else len(batches) >= case.ranks
    if is_known and not is_resumed:
        expect(is_even or not answers[4].startswith("yes"), f"{what}: explain() says {answers[4]}")
        expect(answers[2] != "yes" or not any(repeated), f"{what}: explain() says exactly once")


def _own_samples(case, epochs, epoch):
    """The samples of an epoch without a process group, and without the padding of "auto"."""
    if case.remainder == "auto" and epochs[epoch][0].length is not None:
        epochs = run(case.with_remainder("keep"), epoch + 1)
    return _comparable(case, epochs[epoch])


def levelled_steps(case, epochs, _):
    """Real ranks deliver the samples of ranks without a group, in equally many steps."""
    for epoch, (passes, alone) in enumerate(zip(case.unbroken, epochs, strict=True)):
        what, is_counted = f"epoch {epoch}: ", alone[0].length is not None
        if is_counted or not any(rank_pass.ended for rank_pass in (*alone, *passes)):
            # Towards its cap, a pipe that turns out to be finite may already be levelled.
            shown = None if is_counted or case.model.items.least == float("inf") else 1
            got, wanted = ([steps[:shown] for steps in _steps(p)] for p in (passes, alone))
            expect_equal(got, wanted, f"{what}the batches")
        if not _ended(alone) or (case.model.endless and not _ended(passes)):
            continue
        if is_counted and case.remainder in ("pad", "drop"):
            expect(len({len(steps) for steps in _steps(passes)}) == 1, f"{what}uneven")
            continue
        _expect_level(case, passes, _own_samples(case, epochs, epoch), what)
        if case.reports_usage and not (is_counted or _drops(case)):
            got = sum((rank_pass.used for rank_pass in passes), Counter())
            wanted = sum((_used(rank_pass.usage[-1]) for rank_pass in alone), Counter())
            expect_equal(got, wanted, f"{what}stats()")
    return True


def batches_changed_hands(case, epochs, _):
    """This checks nothing more. It counts the cases in which levelling had something to do."""
    return list(map(_steps, case.unbroken)) != list(map(_steps, epochs))


def _saves(passes, rng, first=0, last=None):
    """Each step from `first` to `last` with its state, in an order that favours the last steps."""
    saves = [
        (step, state)
        for rank_pass in passes
        for step, state in enumerate(rank_pass.states[:-1])
        if state and step >= first and (last is None or step <= last)
    ]
    end = max((step for step, _ in saves), default=0) + 1
    return sorted(saves, key=lambda save: rng.random() * min(end - save[0], 6) ** 2)


def same_layout_resume(case, *_):
    """One rank's state gives all ranks the batches that they would have got."""
    rng, (passes, following) = random.Random(case.seed), case.unbroken[case.save_epoch :]
    for number, (step, state) in enumerate(_saves(passes, rng)[:2]):
        where = f"resumed after step {step} of epoch {case.save_epoch}"
        epochs = 2 if _ended(passes) and not number else 1
        rest, *later = run_together(case, epochs, state=state)
        shown = None if _ended(passes) else max(map(len, _steps(passes))) - step
        got, wanted = [s[:shown] for s in _steps(rest)], [s[step:] for s in _steps(passes)]
        expect_equal(got, wanted, where)
        # A counted pipe's state has only one rank's usage, if each rank has an epoch of its own.
        if _ended(passes) and (case.model.ranks_share or passes[0].length is None):
            expect_equal([p.used for p in rest], [p.used for p in passes], f"stats(), {where}")
        if later:
            expect_equal(_steps(later[0]), _steps(following), f"{where}, in the next epoch")
    if _ended(passes):
        [rest] = run_together(case, state=passes[case.some_rank].states[-1])
        expect_equal(_steps(rest), _steps(following), f"from rank {case.some_rank}, after the loop")
    return True


def other_layout_resume(case, epochs, _):
    """One rank's state gives other ranks and workers exactly the rest, twice in a row."""
    rng, passes = random.Random(-case.seed), case.unbroken[case.save_epoch]
    ended, is_counted = _ended(passes), passes[0].length is not None
    if not explained(case)[7].startswith("yes") or ended != _ended(epochs[case.save_epoch]):
        return False
    if not case.model.ranks_share:
        return False  # Each rank has an epoch of its own, so other ranks have other samples.
    if is_counted and (not ended or _drops(case) or case.remainder == "pad"):
        return False  # What these pad, drop or show first depends on the layout.
    if not ended and case.model.items.least < float("inf"):
        return False  # Some lanes may end, and the others then get further than was shown.
    left = _own_samples(case, epochs, case.save_epoch) if ended else _comparable(case, passes)
    layouts = [
        case.but(ranks=case.other_ranks, workers=case.other_workers),
        case.but(ranks=rng.randint(1, 5), workers=rng.choice([0, 0, 2])),
    ]
    story = f"epoch {case.save_epoch}, "
    for number, layout in enumerate(layouts):
        layout = layout.but(threads=layout.threads and layout.workers > 0)
        latest = max(map(len, _steps(passes))) - rng.choice([0, 1, 1, 1])
        saves = _saves(passes, rng, 0 if number else 1, latest if ended else _ENDLESS_STEPS_BEFORE)
        if not saves:
            return bool(number)
        (step, state), *_ = saves
        left -= _comparable(case, passes, 0, step)
        story += f"saved after {step} more steps, and resumed as\n{layout}\n"
        cap = 4 * ENDLESS_STEPS if ended else _ENDLESS_STEPS_AFTER
        [passes] = run_together(layout, state=state, endless_steps=cap)
        if ended:
            _expect_level(layout, passes, left, story, is_resumed=True)
        else:
            expect_within(_comparable(case, passes), left, f"{story}adds")
    return True


RANK_CHECKS = [levelled_steps, batches_changed_hands, same_layout_resume, other_layout_resume]
