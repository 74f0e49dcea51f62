"""`allow_changes=True`: finding what differs from the saved pipe, and whether that is allowed.

Between epochs nearly anything may change. In the middle of an epoch, only the weights of a named
mix may, and which inputs it has. `lane_changes.py` then adapts an uncounted pipe's position.
"""

from collections.abc import Mapping
from typing import Any

from shardpipes.core.graph import walk
from shardpipes.core.ranks import World
from shardpipes.core.traits import Behaviour
from shardpipes.errors import StateError
from shardpipes.plan.plan import Plan
from shardpipes.state import content
from shardpipes.state.header import saved_fields
from shardpipes.state.identity import differences, identity, mix_identity

HINT = (
    "If the change is intended, load_state_dict(state, allow_changes=True) continues with other "
    "weights or inputs of a mix with named inputs, and from the end of an epoch with any other "
    "data."
)


def refusal(cause: str) -> StateError:
    """The error for a change that `allow_changes` can't handle."""
    return StateError(
        f"allow_changes can't resume exactly from this state, because {cause}. A state from the "
        "end of an epoch allows any change."
    )


class Changes:
    """Compares a pipe with the one that saved `state`. `saved` is that pipe's `mix_identity`."""

    def __init__(self, plan: Plan, world: World, state: Mapping[str, Any], saved: Any) -> None:
        self._plan, self._state, self._saved = plan, state, saved
        batches = not plan.elastic
        # The state may or may not have a hash of the content, so both forms are compared.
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
        header = next((form for form in self._headers if form["data"] == self._state["data"]), None)
        different = differences(header or self._headers[-1], dict(self._state), "in the state")
        return different or "the files have other content"

    def between_epochs(self) -> str:
        """Describe the changes, for a state from between epochs. Raise if they are not allowed."""
        other_data = all(header["data"] != self._state["data"] for header in self._headers)
        if (other_data or self._other_content) and any(
            Behaviour.SELECTS_BY_POSITION in stage.traits and not self._is_in_same_input(stage)
            for stage in self._plan.stages
        ):
            raise StateError(
                "allow_changes can't resume with other data, because random_split would move "
                "samples between its subsets. From the start of training, give random_split "
                "key='record' or a function as its key=."
            )
        try:
            return self.mid_epoch()
        except StateError:
            return self._differences()

    def _is_in_same_input(self, stage: Any) -> bool:
        """Whether `stage` belongs to an input of the mix that has not changed."""
        if not (self._saved and self._plan.mix):
            return False
        mix, changed = self._plan.mix.stage, self._changed_inputs()
        inputs = zip(mix.names, mix.parents, strict=True)
        return any(name not in changed and stage in set(walk(parent)) for name, parent in inputs)

    def _changed_inputs(self) -> list[str]:
        """The names of the inputs that both mixes have, but with different data or stages."""
        hashes = [mix["inputs"] for mix in self._mixes if mix]
        return [
            name
            for name, saved in self._saved["inputs"].items()
            if name in hashes[0]
            and (name in self._other_content or all(by_name[name] != saved for by_name in hashes))
        ]

    def mid_epoch(self) -> str:
        """Describe the changes, for a state from mid-epoch. Raise if they are not allowed."""
        saved, current, header = self._saved, self._mixes[0], self._headers[0]
        if not (saved and current):
            raise refusal(
                "mid-epoch it can change only the weights and inputs of a mix whose inputs have "
                "names, and which is not joined with another pipe. The "
                f"difference is that {self._differences()}"
            )
        # These two checks come first, because either difference makes all inputs seem changed.
        if header["seed"] != self._state["seed"]:
            raise refusal(
                f"the pipe's seed, which is the first seed= in it, was {self._state['seed']} and "
                f"is {header['seed']}. Keep the input with that seed first, with a weight of 0 if "
                "necessary. If the pipe had no seed=, don't add one"
            )
        if self._plan.counted != ("position" in self._state):
            raise refusal(
                "only one of the two pipes is counted (its length is known without running it); "
                "explain() says why. A mix that has a size= from the start of training accepts "
                "inputs of any kind"
            )
        if self._plan.counted and self._plan.step_mix:
            raise refusal(
                "a mix with per='step' of counted pipes can't change in mid-epoch. To change its "
                "weights at some step, give it a schedule from the start of training"
            )
        if changed := self._changed_inputs():
            raise refusal(
                f"the data or the stages of the input {changed[0]!r} have changed. Add new files "
                "as an input of their own"
            )
        if (
            saved["rest"] != current["rest"]
            or header["distribution"] != self._state["distribution"]
        ):
            raise refusal(f"more has changed than the mix's inputs; {self._differences()}")
        descriptions = [
            f"{name!r} is added" for name in current["inputs"] if name not in saved["inputs"]
        ]
        descriptions += [
            f"{name!r} is removed, and its position is discarded" for name in self.removed
        ]
        descriptions.append(
            f"the weights were {_weights_of(saved)}, and are {_weights_of(current)}"
        )
        return "; ".join(descriptions)

    @property
    def removed(self) -> list[str]:
        """The names of the saved mix's inputs that this mix no longer has."""
        assert self._plan.mix is not None
        return [name for name in self._saved["inputs"] if name not in self._plan.mix.stage.names]


def reordered_error() -> StateError:
    return refusal(
        "the mix's samples are not delivered in its own order. Shuffle, split and cycle its inputs "
        "rather than the mix. Before a batch, or for Parquet files or files with counts, give the "
        "mix a size= from the start of training"
    )


def _weights_of(mix: Mapping[str, Any]) -> Any:
    return mix["weights"][0][1] if len(mix["weights"]) == 1 else mix["weights"]
