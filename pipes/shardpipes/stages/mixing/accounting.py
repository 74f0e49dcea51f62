"""The stages that the planner adds, so that an uncounted pipe's state says what its mix gave."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardpipes.core.cursor import Cursor, State, unpack
from shardpipes.core.ledger import Account, Ledger
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, Traits
from shardpipes.core.view import View


@dataclass(frozen=True, eq=False)
class _Unseen(Stage):
    @property
    def effect(self) -> Effect:
        return Effect.ONE_TO_ONE

    def keeps_level(self, ranks: int) -> bool:
        return True

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Role.UNRECORDED, Behaviour.PASSES_ON, Role.UNWRITTEN}


@dataclass(frozen=True, eq=False)
class Accounting(_Unseen):
    """It follows the last stage that has a state, so the pipe's state is this one's."""

    name = "accounting"

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, saved, changes, shares = unpack(
            state, input=None, account=None, changes=[], shares={}
        )
        ledger = Ledger(changes, dict(shares))
        parent = self.parent.cursor(replace(run, ledger=ledger), upstream)

        def current() -> State:
            account = ledger.read()
            if saved and _items(saved) >= _items(account) and not account.get("ended"):
                account = saved  # what was held is still being read again
            fields = {"account": account, "changes": changes, "shares": ledger.shares}
            return {"input": parent.state(), **fields}

        return Cursor(parent.items, current, parent.sample)


def _items(account: Account) -> int:
    return sum(counts[0] for counts in account["sources"].values())


@dataclass(frozen=True, eq=False)
class Tally(_Unseen):
    """Keeps the account for a counted mix, where the stages after it stop being counted."""

    names: tuple[str, ...]

    name = "tally"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["counted"] = False

    def open_cursor(self, run: Run, state: State) -> Cursor:
        assert run.ledger is not None
        earlier = run.ledger.read()["sources"] if run.seeds.lap and not state else {}
        done, counts = unpack(state, input=None, sources=earlier)
        counts = {name: counts.get(name, [0, 0, 0]) for name in self.names}
        parent = self.parent.cursor(run, done)
        origins = _Origins((self.parent,)).cursor(replace(run, watcher=None), done)

        def items() -> Iterator[Any]:
            for item, origin in zip(parent.items, origins.items, strict=True):
                lap, which = divmod(origin, len(self.names))
                given = counts[self.names[which]][0] + 1
                counts[self.names[which]] = [given, given, lap]
                yield item

        run.ledger.read = lambda: {"sources": dict(counts)}
        return Cursor(
            items(), lambda: {"input": parent.state(), "sources": dict(counts)}, parent.sample
        )


@dataclass(frozen=True, eq=False)
class _Origins(_Unseen):
    name = "origins"

    def open_view(self, run: Run) -> View:
        view = self.parent.view(run.needing(origins=True))
        return view.yielding(lambda at: iter(view.identify(at)[:, 0].tolist()))
