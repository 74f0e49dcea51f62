"""`allow_changes=True`: what differs from a saved pipe, and a lane's place in the new one."""

from collections.abc import Mapping
from typing import Any

from shardpipes.core.cursor import State
from shardpipes.core.graph import walk
from shardpipes.core.ranks import World
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.errors import StateError
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch
from shardpipes.state import content
from shardpipes.state.identity import differences, identity, mix_identity
from shardpipes.state.states import saved_fields

HINT = (
    "If that is meant, load_state_dict(state, allow_changes=True) goes on with other weights or "
    "inputs of a mix with named inputs, and from the end of an epoch with any other data."
)


def refusal(cause: str) -> StateError:
    return StateError(
        f"allow_changes can't go on exactly from this state, as {cause}. A state from the end of "
        "an epoch allows any change."
    )


class Changes:
    """`saved` is the `mix_identity` that the state holds, if any."""

    def __init__(self, plan: Plan, world: World, state: Mapping[str, Any], saved: Any) -> None:
        self._plan, self._state, self._saved = plan, state, saved
        batches = not plan.elastic
        self._headers = [
            identity(plan, world, batches=batches, format=state["format"], sampled=sampled)
            for sampled in (False, True)
        ]
        self._mixes = [
            mix_identity(plan, batches=batches, sampled=sampled, format=state["format"])
            for sampled in (False, True)
        ]
        self._other_content = content.changed(plan, saved_fields(state)["files"])

    def _differences(self) -> str:
        header = next((one for one in self._headers if one["data"] == self._state["data"]), None)
        different = differences(header or self._headers[-1], dict(self._state), "in the state")
        return different or "the files have other content"

    def between_epochs(self) -> str:
        """What has changed."""
        other_data = all(one["data"] != self._state["data"] for one in self._headers)
        if (other_data or self._other_content) and any(
            Behaviour.SELECTS_BY_PLACE in one.traits and not self._is_in_same_input(one)
            for one in self._plan.stages
        ):
            raise StateError(
                "allow_changes can't go on with other data, as random_split would move samples "
                "between its subsets. Give it a key= from the start of a run."
            )
        try:
            return self.mid_epoch()
        except StateError:
            return self._differences()

    def _is_in_same_input(self, stage: Any) -> bool:
        if not (self._saved and self._plan.mix):
            return False
        mix, changed = self._plan.mix.stage, self._changed_inputs()
        inputs = zip(mix.names, mix.parents, strict=True)
        return any(name not in changed and stage in set(walk(parent)) for name, parent in inputs)

    def _changed_inputs(self) -> list[str]:
        hashes = [one["inputs"] for one in self._mixes if one]
        return [
            name
            for name, saved in self._saved["inputs"].items()
            if name in hashes[0]
            and (name in self._other_content or all(one[name] != saved for one in hashes))
        ]

    def mid_epoch(self) -> str:
        """What has changed, if that is only the weights and the inputs of the last mix."""
        saved, now, header = self._saved, self._mixes[0], self._headers[0]
        if not (saved and now):
            raise refusal(
                "mid-epoch only the weights and inputs of a mix can change, whose inputs have "
                f"names and which is in no other join; here {self._differences()}"
            )
        # Either of these makes all inputs seem changed.
        if header["seed"] != self._state["seed"]:
            raise refusal(
                f"the pipe's seed, which is the first seed= in it, was {self._state['seed']} and "
                f"is {header['seed']}. Keep the input that has it first, with a weight of 0 if "
                "need be; where there was none, add none"
            )
        if self._plan.counted != ("position" in self._state):
            raise refusal(
                "only one of the two pipes is counted; explain() says why. A mix that has a size= "
                "from the start of a run takes inputs of any kind"
            )
        if changed := self._changed_inputs():
            raise refusal(
                f"the data or the stages of the input {changed[0]!r} have changed. Add new files "
                "as an input of their own"
            )
        if saved["rest"] != now["rest"] or header["distribution"] != self._state["distribution"]:
            raise refusal(f"more has changed than the mix's inputs; {self._differences()}")
        said = [f"{name!r} is added" for name in now["inputs"] if name not in saved["inputs"]]
        said += [f"{name!r} is removed, and its place forgotten" for name in self._removed]
        said.append(f"the weights were {_shown(saved)}, and are {_shown(now)}")
        return "; ".join(said)

    @property
    def _removed(self) -> list[str]:
        assert self._plan.mix is not None
        return [name for name in self._saved["inputs"] if name not in self._plan.mix.stage.names]

    def check_lanes(self, count: int) -> None:
        """Raise unless each of an uncounted pipe's lanes can change its mix by itself."""
        assert self._plan.mix is not None
        mix, after = self._plan.mix
        if mix.counted or any(Behaviour.REPEATS in one.traits for one in after):
            raise reordered()
        if count > 1 and not mix.sharded:
            raise refusal(
                "every lane runs through the whole mix, and each has got to another place in it. "
                "From the start of a run, put sharding_filter right after the mix, without "
                "by='sample' or remainder="
            )

    def place(self, state: State) -> State:
        """The old weights go on until the stages after the mix hold what they held."""
        account, removed = state["account"], self._removed
        if account["ended"]:
            raise ended()

        def kept(by_name: dict[str, Any]) -> dict[str, Any]:
            return {name: one for name, one in by_name.items() if name not in removed}

        marked = _level(state["input"], "sources").get("sources", {})
        held = [
            name
            for name in removed
            if account["sources"].get(name, [0])[0] > marked.get(name, {}).get("items", 0)
        ]
        if held and not self._saved["holds_one"]:
            raise refusal(
                f"a stage after the mix still holds items of the removed input {held[0]!r}. Give "
                "it a weight of 0 for now, and remove it at a later resume"
            )
        counts, upstream = kept(account["sources"]), state["input"]
        change = {"given": account["given"], "total": account["total"]}
        if held:
            changes = [change | {"sources": counts, "last": account["last"]}]
            if account["last"] in removed:
                upstream = _with_field(upstream, "used", 0)
        else:
            changes = [*state["changes"], change | {"weights": self._saved["weights"]}]
        # The name may come back, for other data, before this lane has moved on.
        if removed:
            changes = [one | {"removed": [*one.get("removed", ()), *removed]} for one in changes]
        return {
            "input": _with_field(upstream, "sources", kept(marked)) if marked else upstream,
            "account": account | {"sources": counts},
            "changes": changes,
            "shares": kept(state["shares"]),
        }


def holds_one(plan: Plan) -> bool:
    """Whether the stages after the mix hold only its latest item, whose rest can be left out."""
    after = plan.mix.after if plan.mix else []
    while after and (after[-1].effect is Effect.ONE_TO_ONE or is_batch(after[-1])):
        after = after[:-1]
    holders = [
        one
        for one in after
        if not (
            one.effect in (Effect.ONE_TO_ONE, Effect.FILTER) or Behaviour.KEEPS_PLACES in one.traits
        )
    ]
    # A stage before it that counts its items would miss those that are left out.
    first = next(
        (one for one in after if Behaviour.KEEPS_PLACES in one.traits or one in holders), None
    )
    return holders == [first] and Behaviour.HOLDS_ONE in holders[0].traits


def reordered() -> StateError:
    return refusal(
        "the mix's samples are not delivered in its own order. Shuffle, split and cycle its inputs "
        "rather than the mix. Before a batch, or for Parquet or counted files, give it a size= "
        "from the start of a run"
    )


def ended() -> StateError:
    return refusal("the mix has already ended in some lanes")


def _shown(mix: Mapping[str, Any]) -> Any:
    return mix["weights"][0][1] if len(mix["weights"]) == 1 else mix["weights"]


def _level(state: State, name: str) -> dict[str, Any]:
    """The first state with this field, along a chain of stages."""
    while state is not None and name not in state:
        state = state["input"]
    return state or {}


def _with_field(state: State, name: str, value: Any) -> State:
    if name in state:
        return state | {name: value}
    return state | {"input": _with_field(state["input"], name, value)}
