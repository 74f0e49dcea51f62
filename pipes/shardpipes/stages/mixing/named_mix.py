"""The stage behind `sp.mix` for a dict of pipes."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.mix_totals import Laps, MixTotals, Phases
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Role, Traits
from shardpipes.core.user_code import call, label
from shardpipes.core.view import Samples, View
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions, derive, draws
from shardpipes.order.mixing import Interleaving, Phased
from shardpipes.order.permutation import Permutation
from shardpipes.order.routing import groups
from shardpipes.stages.joins import Route, merged
from shardpipes.stages.mixing.mix import AnyMix
from shardpipes.stages.mixing.scheduler import MixInput, Scheduler


@dataclass(frozen=True, eq=False)
class NamedMix(AnyMix):
    """Implements `sp.mix` for a dict of pipes: interleaves named inputs by weight.

    The weights may apply to the items' sizes (`size=`), follow a schedule, or change on a resume.
    If the mix is counted, `Phased` computes its order. Otherwise a `Scheduler` picks each input.
    """

    names: tuple[str, ...]
    phases: Phases  # each phase has a weight for every input, in the order of `names`
    size: Callable[[Any], float] | None
    # The planner sets this if the pipe ends up uncounted anyway. The mix is then uncounted too, so
    # that each lane has its own position in it.
    per_consumer: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["counted"] &= not self.per_consumer

    def own_traits(self) -> Traits:
        traits = super().own_traits() | {Role.NAMED_MIX}
        if len(self.phases) > 1:
            traits |= {Role.SCHEDULED}
        in_bulk = any(parent.upstream & READ_IN_BULK for parent in self.parents)
        if self.size or (in_bulk and len(self.phases) > 1):
            traits -= {Behaviour.KEEPS_COUNT}
        if self.size:
            traits -= {Behaviour.PASSES_ON}
        return traits

    def never_ends(self) -> bool:
        last = compress(self.parents, self.phases[-1][1].values())
        return (all if self.stop == "first" else any)(parent.endless for parent in last)

    def check(self) -> None:
        used = {name for _, weights in self.phases for name in weights if weights[name]}
        inputs = zip(self.names, self.parents, strict=True)
        finite = [name for name, parent in inputs if name in used and not parent.endless]
        if finite and self.endless and self.stop == "first":
            raise ValueError(
                f"with stop='first', the mix might end with {finite[0]!r} or might never end. "
                "Cycle that input, or give stop='all'."
            )

    def arguments(self) -> dict[str, Any]:
        return {
            "weights": self.phases if len(self.phases) > 1 else self.phases[0][1],
            "size": self.size and True,
            "stop": self.stop,
            "seed": self.seed,
        }

    def code_on(self, inputs: list[str]) -> str:
        named = (f"{name!r}: {code}" for name, code in zip(self.names, inputs, strict=True))
        return f"sp.mix({{{', '.join(named)}}}, ...)"

    def order(self, run: Run) -> tuple[list[View], Phased]:
        """The inputs' views, and the map from the mix's positions to positions in those."""
        input_run = replace(run.of_input(1), lane_bytes=run.lane_bytes)
        views = self.views(input_run)
        if len(self.phases) > 1:  # otherwise each lane would fall into a different phase
            views = [view.interleaved(input_run) for view in views]
        first, taken = run.changed_at or (0, ())
        lengths, counts = [view.length for view in views], dict(taken)
        before = [counts.get(name, 0) for name in self.names]
        until_first = self.stop == "first" and not self.endless
        order = self._phased(run, lengths, first, before, until_first=until_first)
        if run.mix_shuffle is None or not order.length:
            return views, order
        return _shuffled(run.mix_shuffle, views, order.taken(order.length).tolist())

    def _phased(
        self, run: Run, lengths: list[int], first: int, taken: list[int], *, until_first: bool
    ) -> Phased:
        """The order from position `first` on, at which each input had given `taken` items."""
        phased = partial(
            Phased,
            lengths=lengths,
            phases=[(start, list(weights.values())) for start, weights in self.phases],
            first=first,
            taken=taken,
            until_first=until_first,
            kind=self._interleaving(run),
        )
        order = phased(self._key(run))
        if len(self.phases) == 1 or self.endless or run.order_format <= 2:
            return order
        # How much each input has given when the weights change is random, and can decide where the
        # mix ends. `len` and `cycle` need the same length in every epoch and lap.
        reference = phased(0)
        if order.length != reference.length:
            order = phased(self._key(run), like=reference)
        return order

    def open_view(self, run: Run) -> View:
        views, order = self.order(run)
        return self._merged(run, views, order.length, order)

    def _merged(self, run: Run, views: list[View], length: int, order: Route) -> View:
        rows = [list(filter(None, weights.values())) for _, weights in self.phases]

        def mark(samples: Samples, inputs: Positions) -> None:
            for index, indices in groups(inputs):
                samples[indices, 0] = draws(derive(self.names[index]), samples[indices, 0])

        def origins(positions: Positions) -> Samples:
            inputs, inner = order(positions)
            for index, indices in groups(inputs):
                inner[indices] = views[index].lap_of(inner[indices]) * len(views) + index
            return np.stack((inner, inner), axis=1).astype(np.uint64)

        view = merged(views, length, order, max(sum(row) / min(row) for row in rows), mark)
        return replace(view, identify=origins) if run.needs.origins else view

    def open_cursor(self, run: Run, state: State) -> Cursor:
        mix_totals, saved = run.mix_totals or MixTotals(), state["sources"] if state else {}
        # If the mix is cycled, its counts continue from the previous lap.
        counts = mix_totals.read()["sources"] if run.seeds.lap and not state else {}
        lane, consumers = self._share(run)
        inputs = [
            self._input(run, lane, name, parent, saved.get(name), counts.get(name, (0, 0, 0)))
            for name, parent in sorted(zip(self.names, self.parents, strict=True))
        ]
        # Under "random_seed_offset" every rank has the same lanes, and only its offset differs.
        lane = lane + run.seeds.offset if run.order_format >= 3 else 0
        scheduler = Scheduler(inputs, self.phases, lane, consumers, mix_totals.changes, state)
        mix_totals.read = scheduler.account
        return Cursor(
            scheduler.items(until_first=self.stop == "first"), scheduler.state, scheduler.sample
        )

    def _input(
        self, run: Run, lane: int, name: str, parent: Stage, saved: State, counts: Any
    ) -> MixInput:
        """The scheduler's record of one input, from its `saved` state or else from `counts`."""
        share = max(weights[name] / math.fsum(weights.values()) for _, weights in self.phases)
        input_run = run.of_input(
            run.mix_totals.shares.setdefault(name, share) if run.mix_totals else share
        ).on_branch(derive(name))
        fields, laps = saved or MixInput.at_start(*counts), Laps()
        key = run.key(self.seed, self.name, name, lane)
        return MixInput(
            name,
            fields,
            partial(parent.cursor, replace(input_run, laps=laps)),
            partial(self._check_share_not_empty, parent, run),
            self.size and partial(_size_of, label("mix's size", self.size), self.size, name),
            laps,
            key,
            run.needs.states,
            parent.endless,
            at_random=not self.sharded and run.order_format >= 3,
        )


def _shuffled(key: int, views: list[View], counts: list[int]) -> tuple[list[View], Phased]:
    """Shuffle the first `counts[i]` samples of each input i, and spread them over the whole mix.

    One permutation of the mix would do as well, but what each input has given by some position
    could then be found only by looking at every sample. States depend on this order.
    """
    views = [
        view.reindexed(Permutation(derive(key, "input", index), count), lanes=None)
        for index, (view, count) in enumerate(zip(views, counts, strict=True))
    ]
    none = [0] * len(counts)
    return views, Phased(key, counts, [(0, counts)], 0, none, until_first=False, kind=Interleaving)


def _size_of(stage: str, function: Callable[[Any], Any], name: str, item: Any) -> float:
    """Call the user's `size` function on an item of input `name`, and validate the result."""
    if function is len and isinstance(item, Mapping):
        raise TypeError(
            f"size=len would count the {len(item)} keys of each dict from {name!r}. Name the "
            "field, as in size=lambda row: len(row['input_ids'])."
        )
    size = call(stage, function, item)
    if type(size) is not int:
        size = size.item() if getattr(size, "ndim", None) == 0 else size
    if not (isinstance(size, int | Real) and 0 <= size < math.inf):  # type: ignore[operator]
        raise DataError(
            f"mix's size must give a number of at least 0, not {reprlib.repr(size)} for "
            f"{reprlib.repr(item)} from {name!r}"
        )
    return size if type(size) is int else float(size)
