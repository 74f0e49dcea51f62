"""Refusing a `take` after `windows` that reaches the rows which another pipe's `skip` holds out.

Either pipe is right by itself, as when the `take` only looks at a few windows. So the cuts of all
live pipes are noted, and the second pipe of such a pair raises.
"""

import gc
import sys
from collections.abc import Iterator
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from shardpipes.core.graph import having
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait
from shardpipes.errors import PipeOrderError
from shardpipes.plan.roles import holds_out, is_batch, is_skip, is_source, is_take, is_windows
from shardpipes.stages.positional import Header, Stride

_TAKES: WeakKeyDictionary[Stage, None] = WeakKeyDictionary()
_SKIPS: WeakKeyDictionary[Stage, None] = WeakKeyDictionary()
_IN_ORDER = {Behaviour.KEEPS_POSITIONS, Behaviour.PAIRS, Behaviour.CHAINS, Role.SHARD}


class _Cut(NamedTuple):
    """Where a cut falls among the items of `stage`."""

    stage: Stage
    position: int
    reach: int  # the items before the cut are made of those before this position
    gap: int  # a `skip` less than this far beyond `position` is the other half of a split


def check_cut(stage: Stage) -> None:
    """Note a `take` or a `skip`, or raise if it and a noted one make a split that shares rows."""
    if is_take(stage) and stage.limit and Behaviour.OVERLAPS in stage.upstream:
        noted = _TAKES
    elif holds_out(stage):
        noted = _SKIPS
    else:
        return
    if stage in noted:
        return
    if _overlap(stage):
        gc.collect()  # A pipe that the program has dropped must not count.
        if message := _overlap(stage):
            raise PipeOrderError(message)
    noted[stage] = None


def _overlap(stage: Stage) -> str | None:
    """Return the error's text if `stage` shares rows with a noted cut of the other kind."""
    takes = is_take(stage)
    for reference in (_SKIPS if takes else _TAKES).keyrefs():
        if (other := reference()) is None:
            continue
        take, skip = cast(tuple[Header, Stride], (stage, other) if takes else (other, stage))
        # The runs of `within` may have to be read from files, so they are consulted last.
        if all(_shares_rows(take, skip, in_runs=in_runs) for in_runs in (False, True)):
            call = having(take, {Behaviour.OVERLAPS})[0].call()
            return (
                f"one pipe has take({take.limit}) after windows, and another has "
                f"skip({skip.start}) on the same rows. The windows reach past that cut, so "
                "held-out rows would be in training windows. Split the rows first:\n"
                f"    rows.take({skip.start}).{call}\n    rows.skip({skip.start}).{call}\n"
                f"If the two pipes are not a split, write skip({skip.start}, varying=True). "
                "If one is from an earlier attempt, as in a notebook, delete it and its loader."
            )
    return None


def _shares_rows(take: Header, skip: Stride, *, in_runs: bool) -> bool:
    return any(
        taken.position <= skipped.position < min(taken.reach, taken.position + taken.gap)
        and _same_rows(cast(Source, taken.stage), cast(Source, skipped.stage))
        for taken in _at_sources(take.parent, take.limit, in_runs=in_runs)
        for skipped in _at_sources(skip.parent, skip.start, in_runs=False)
    )


def _at_sources(root: Stage, n: int, *, in_runs: bool) -> Iterator[_Cut]:
    """Follow a cut after `n` items of `root` back to the rows of the sources."""
    waiting = [_Cut(root, n, n, n)]
    while waiting:
        stage, position, reach, gap = cut = waiting.pop()
        if is_source(stage):
            yield cut
        elif is_windows(stage):
            # A single window is a look at the data. So are a few, unless the `skip` is as long.
            if position == 1:
                continue
            ahead, last = max(0, *map(max, stage.offsets.values())), sys.maxsize
            gap = gap if position > ahead else 1
            if in_runs:
                edges = stage.run_edges(stage.parent.view(Run()))
                last = int(edges[edges[:-1].searchsorted(min(reach, sys.maxsize))])
            reach = min(reach + ahead, last)
        elif is_take(stage):
            position, reach = min(position, stage.limit), min(reach, stage.limit)
        elif is_skip(stage):
            position, reach = position + stage.start, reach + stage.start
        elif is_batch(stage):
            position, reach, gap = position * stage.size, reach * stage.size, gap * stage.size
        elif not (stage.effect is Effect.ONE_TO_ONE or stage.traits & _IN_ORDER):
            # As after a shuffle, the items may come from any row. Only equal counts show a split.
            reach, gap = sys.maxsize, 1
        parents = stage.parents if Behaviour.PAIRS in stage.traits else stage.parents[:1]
        waiting += [_Cut(parent, position, reach, gap) for parent in parents]


def _same_rows(first: Source, second: Source) -> bool:
    """Whether these are one source, or two that read the same rows of the same files."""
    if first is second:
        return True
    if SourceTrait.READS_FILES not in first.traits & second.traits:
        return False
    own, other = (source.files_read(expanded=False) for source in (first, second))
    return bool(own and other and own[0] == other[0]) and first.outline() == second.outline()
