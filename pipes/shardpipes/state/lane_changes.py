"""`allow_changes=True` mid-epoch: adapting an uncounted pipe's lanes to a changed mix."""

from typing import Any

from shardpipes.core.cursor import State
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.errors import StateError
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch
from shardpipes.state.changes import refusal, reordered_error


def check_lanes(plan: Plan, count: int) -> None:
    """Raise unless each of the `count` lanes can switch to the changed mix by itself."""
    assert plan.mix is not None
    mix, after = plan.mix
    if mix.counted or any(Behaviour.REPEATS in stage.traits for stage in after):
        raise reordered_error()
    if count > 1 and not mix.sharded:
        raise refusal(
            "every worker of every rank runs through the whole mix, and each has reached a "
            "different position in it. From the start of training, put sharding_filter right "
            "after the mix, without by='sample' or remainder="
        )


def adapted_state(state: State, saved_mix: Any, removed: list[str]) -> State:
    """Convert a lane's saved state, which is the `Accounting` stage's, to the changed mix.

    A stage after the mix, such as `pack`, may have been holding items. On a resume it reads them
    again, so the mix must first repeat its old choices. The state's "changes" tell it how.
    """
    account = state["account"]
    if account["ended"]:
        raise ended_error()

    def kept(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if name not in removed}

    # The account is up to date, while the mix's own state is from before the held items.
    saved_inputs = _state_with(state["input"], "sources").get("sources", {})
    held = [
        name
        for name in removed
        if account["sources"].get(name, [0])[0] > saved_inputs.get(name, {}).get("items", 0)
    ]
    if held and not saved_mix["holds_one"]:
        raise refusal(
            f"a stage after the mix still holds items of the removed input {held[0]!r}. Give "
            "it a weight of 0 for now, and remove it at a later resume"
        )
    counts, upstream = kept(account["sources"]), _without_jumps(state["input"])
    change = {"given": account["given"], "total": account["total"]}
    if held:
        changes = [change | {"sources": counts, "last": account["last"]}]
        if account["last"] in removed:
            upstream = _with_field(upstream, "used", 0)
    else:
        changes = [*state["changes"], change | {"weights": saved_mix["weights"]}]
    # A later resume may reuse a removed name for other data, before this lane has moved on.
    if removed:
        changes = [entry | {"removed": [*entry.get("removed", ()), *removed]} for entry in changes]
    return {
        "input": _with_field(upstream, "sources", kept(saved_inputs)) if saved_inputs else upstream,
        "account": account | {"sources": counts},
        "changes": changes,
        "shares": kept(state["shares"]),
    }


def holds_only_latest_item(plan: Plan) -> bool:
    """Whether the stages after the mix hold only the mix's latest item, as `pack` does.

    If that item's input is removed, the rest of the item can simply be dropped.
    """
    after = plan.mix.after if plan.mix else []
    while after and (after[-1].effect is Effect.ONE_TO_ONE or is_batch(after[-1])):
        after = after[:-1]
    holders = [
        stage
        for stage in after
        if not (
            stage.effect in (Effect.ONE_TO_ONE, Effect.FILTER)
            or Behaviour.KEEPS_POSITIONS in stage.traits
        )
    ]
    # The holder must come first. An earlier stage that counts its items would miss those dropped.
    first = next(
        (stage for stage in after if Behaviour.KEEPS_POSITIONS in stage.traits or stage in holders),
        None,
    )
    return holders == [first] and Behaviour.HOLDS_ONE in holders[0].traits


def ended_error() -> StateError:
    return refusal("the mix has already ended for some workers or ranks")


def _state_with(state: State, name: str) -> dict[str, Any]:
    """The first state that has the field `name`, going upstream through the stages' states."""
    while state is not None and name not in state:
        state = state["input"]
    return state or {}


def _without_jumps(state: State) -> State:
    """A copy of `state` in which no `SparseReplay` keeps later states of the mix as it was."""
    if not isinstance(state, dict) or "input" not in state:
        return state
    fields = {name: value for name, value in state.items() if name != "jumps"}
    return fields | {"input": _without_jumps(state["input"])}


def _with_field(state: State, name: str, value: Any) -> State:
    """A copy of `state` in which the first field called `name`, going upstream, is `value`."""
    if name in state:
        return state | {name: value}
    return state | {"input": _with_field(state["input"], name, value)}
