"""The steps that `sp.DataLoader` would make of the batches that an audit has seen."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from shardpipes.auditing.origins import Origins
from shardpipes.core.run import Run
from shardpipes.loader.ranks.rules import Rules
from shardpipes.order.levelling import WHOLE, batches_to_give, closing_step
from shardpipes.plan.plan import Plan


class Levelled(NamedTuple):
    """What the ranks get in one epoch of `sp.DataLoader`."""

    steps_per_rank: list[int]
    repeated: int  # the items that are delivered again, to give each rank a last step
    dropped: list[tuple[int, int]]  # the rank and the index of each batch that is left out
    # The same for each batch that the audit has seen on two ranks, and that is among `repeated`.
    copies: Sequence[tuple[int, int]] = ()


def of_counted(plan: Plan, run: Run, ranks: int) -> Levelled:
    steps = plan.steps(plan.padding(run))
    # Under "random_seed_offset", or without a shard, every rank is rank 0 of 1.
    in_steps = [rank % steps.ranks for rank in range(ranks)]
    repeated = sum(map(steps.repeats_on, in_steps)) if run.remainder == "keep" else 0
    return Levelled(list(map(steps.of_rank, in_steps)), repeated, [])


def of_step_mix(plan: Plan, run: Run, by_rank: list[list[Origins]]) -> Levelled:
    """A mix with `per="step"` levels the ranks itself, and may give several the same batch."""
    copies = []
    if plan.may_pad and run.rank_of_ranks[1] > 1:
        for step, batches in enumerate(zip(*by_rank, strict=False)):
            keys = [tuple(origin.identity for origin in batch) for batch in batches]
            copies += [(rank, step) for rank, key in enumerate(keys) if key in keys[:rank]]
    return Levelled(list(map(len, by_rank)), len(copies), [], copies)


def as_sent(sizes: list[int], rules: Rules) -> list[int]:
    """The sizes of a lane's batches, with `WHOLE` for each that its worker would collate."""
    ends = zip(sizes, _following(sizes), strict=True)
    return [size if following < rules.lane_reserve else WHOLE for size, following in ends]


def of_uncounted(sizes: list[list[int]], rules: Rules) -> Levelled:
    """`sizes` has what `as_sent` gives for each batch of each rank."""
    ranks, step = len(sizes), 0
    spare, done = [_spare(own, rules.rank_reserve) for own in sizes], [0] * ranks
    while sum(spare) >= ranks:
        steps = max(min(spare), 1)  # While no rank is short, each gives one batch to a step.
        for rank, given in enumerate(batches_to_give(spare, step)):
            spare[rank], done[rank] = spare[rank] - given * steps, done[rank] + given * steps
        step += steps
    left = [dict(list(enumerate(own))[first:]) for own, first in zip(sizes, done, strict=True)]
    while True:
        indices = list(map(list, left))
        plan = closing_step(
            [list(own.values()) for own in left], step, rules.batch_size, rules.remainder
        )
        if not all(plan.batches) or plan.repeating:
            dropped = [(rank, index) for rank, own in enumerate(left) for index in own]
            steps_per_rank = [step + bool(batch) for batch in plan.batches]
            return Levelled(
                steps_per_rank, len(plan.repeating), [] if any(plan.batches) else dropped
            )
        for owner, batch, start, stop in sorted(chain(*plan.batches)):
            if stop is None:
                del left[owner][indices[owner][batch]]
            else:
                left[owner][indices[owner][batch]] -= stop - start
        step += 1


def _spare(sizes: list[int], reserve: int) -> int:
    """How many of a rank's batches come before its reserve."""
    following = _following([size or reserve for size in sizes])
    short = (
        index for index, size in enumerate(sizes) if size != WHOLE and following[index] < reserve
    )
    return next(short, len(sizes))


def _following(sizes: list[int]) -> list[int]:
    """For each batch, the number of samples after it."""
    total = sum(sizes)
    return [total - before for before in accumulate(sizes)]
