"""The stages that record, in an uncounted pipe's state, how much each input of its mix gave.

The planner adds them (`plan/mixes.py`). The totals are what `stats` reports and what
`allow_changes=True` continues from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardpipes.core.cursor import Cursor, State, unpack
from shardpipes.core.mix_totals import Account, MixTotals
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.core.view import View


@dataclass(frozen=True, eq=False)
class _HiddenStage(Stage):
    """The base class of internal stages that messages and a state's list of stages leave out."""

    @property
    def effect(self) -> Effect:
        return Effect.ONE_TO_ONE

    def keeps_ranks_even(self, ranks: int) -> bool:
        return True

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED, Behaviour.PASSES_ON, Role.UNWRITTEN}


@dataclass(frozen=True, eq=False)
class Accounting(_HiddenStage):
    """Passes items on unchanged, and adds the mix's current totals to the state.

    It follows the last stage that has a state, so its state is the state of the whole pipe.
    """

    name = "accounting"

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, saved, changes, shares = unpack(
            state, input=None, account=None, changes=[], shares={}
        )
        mix_totals = MixTotals(changes, dict(shares))
        parent = self.parent.cursor(replace(run, mix_totals=mix_totals), upstream)

        def current() -> State:
            account = mix_totals.read()
            if saved and _total_items(saved) >= _total_items(account) and not account.get("ended"):
                account = saved  # after a resume, buffered items are still being read again
            fields = {"account": account, "changes": changes, "shares": mix_totals.shares}
            return {"input": parent.state(), **fields}

        return Cursor(parent.items, current, parent.sample)


def _total_items(account: Account) -> int:
    return sum(counts[0] for counts in account["sources"].values())


@dataclass(frozen=True, eq=False)
class CountMixInputs(_HiddenStage):
    """Counts the items from each input of a counted mix, in a pipe that ends up uncounted.

    A counted mix has no cursor that could count them. This stage follows the last counted stage.
    """

    names: tuple[str, ...]

    name = "tally"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["counted"] = False

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # A stage that iterates its input itself, as a user's DataPipe does, passes no totals on.
        totals = run.mix_totals or MixTotals()
        earlier = totals.read()["sources"] if run.seeds.lap and not state else {}
        done, counts = unpack(state, input=None, sources=earlier)
        counts = {name: counts.get(name, [0, 0, 0]) for name in self.names}
        parent = self.parent.cursor(run, done)
        origins = _Origins((self.parent,)).cursor(replace(run, watcher=None), done)

        def items() -> Iterator[Any]:
            for item, origin in zip(parent.items, origins.items, strict=True):
                lap, index = divmod(origin, len(self.names))
                taken = counts[self.names[index]][0] + 1
                counts[self.names[index]] = [taken, taken, lap]
                yield item

        totals.read = lambda: {"sources": dict(counts)}
        return Cursor(
            items(), lambda: {"input": parent.state(), "sources": dict(counts)}, parent.sample
        )


@dataclass(frozen=True, eq=False)
class _Origins(_HiddenStage):
    """Yields a number for each item of its parent, which says where in the mix the item is from.

    The number is the input's lap times the number of inputs, plus the index of the input.
    """

    name = "origins"

    def open_view(self, run: Run) -> View:
        view = self.parent.view(run.needing(origins=True))
        return view.yielding(lambda positions: iter(view.identify(positions)[:, 0].tolist()))
