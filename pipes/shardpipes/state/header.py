"""The entries that every state has, which say which pipe and data it belongs to.

The header is the top-level `format`, `seed`, `distribution`, `data` and `pipe` (see
docs/reference/state-format.md). A state's top-level keys never change, because
`torch.distributed.checkpoint` flattens nested dicts, and looks up the keys of the new loader's
state in the saved folder. So whatever a later format adds goes inside a string of checksummed JSON.
"""

import re
from collections.abc import Mapping
from typing import Any

from shardpipes.core.ranks import World
from shardpipes.core.run import FORMAT, Run
from shardpipes.errors import StateError
from shardpipes.plan.plan import Plan
from shardpipes.state import commits, content
from shardpipes.state.checksummed_json import parse
from shardpipes.state.identity import Texts, differences, identity
from shardpipes.state.validation import PipeMismatch, checked_int, reporting_damage

# The part of a source's fingerprint that is a hash of some of its content.
_SAMPLED = re.compile(r" holding #\w+")


def is_sampled(plan: Plan, world: World) -> bool:
    """Whether states record a hash of some of the data's content.

    They don't if there are several ranks and the pipe is not split over them. Each rank may then
    hold different data, and yet any rank's state must load on all of them.
    """
    return world.size == 1 or plan.options.ranks.resolve(world)[1] > 1


def header(
    plan: Plan, world: World, *, batches: bool, texts: Texts | None = None
) -> dict[str, Any]:
    """The header for a new state. `batches` says whether the batch stage is part of it."""
    sampled = is_sampled(plan, world)
    return {
        "format": FORMAT,
        **identity(plan, world, batches=batches, sampled=sampled, texts=texts),
    }


def common_fields(plan: Plan, world: World, run: Run) -> dict[str, Any]:
    """What every kind of state adds to its checksummed JSON."""
    fields = {
        "files": is_sampled(plan, world) and content.digests(plan),
        "commits": commits.field_of(plan.root),
        "order_format": run.order_format < FORMAT and run.order_format,
    }
    return {name: value for name, value in fields.items() if value}


def saved_fields(state: Any) -> dict[str, Any]:
    """The `common_fields` of a saved state. Its checksum is verified later, with the rest of it."""
    if (format := _format_of(state)) < 3:
        return {"files": {}, "commits": [], "order_format": format}
    records = (value for key, value in state.items() if key.startswith(("lanes", "rank_", "place")))
    fields = parse(next((text for text in records if text and isinstance(text, str)), "{}"))
    with reporting_damage():
        return {
            "files": dict(fields.get("files", {})),
            "commits": commits.checked(fields.get("commits", ())),
            "order_format": checked_int(fields.get("order_format", format)),
        }


def check_content(state: Any, plan: Plan) -> None:
    """Raise if the files that `state` was saved with have changed."""
    if changed := content.changed(plan, saved_fields(state)["files"]):
        of_input = f" of the mix's input {changed[0]!r}" if changed[0] else ""
        raise PipeMismatch(
            f"the state does not fit this pipe: the files{of_input} have other content or another "
            "order than when it was saved. Restore the original files."
        )


def checked_header(state: Any, plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """Raise unless `state` belongs to this pipe. Returns the header in the format of `state`."""
    format = _format_of(state)
    for sampled in (False, True):
        expected = identity(plan, world, batches=batches, format=format, sampled=sampled)
        if expected["data"] == state.get("data"):
            break
    without_content = (_SAMPLED.sub("", str(entries.get("data"))) for entries in (state, expected))
    if expected["data"] != state.get("data") and len(set(without_content)) == 1:
        raise PipeMismatch(
            "the state does not fit this pipe: the data is the same length as when it was saved, "
            "but has other content or another order. Build the data as it was. If its content "
            "differs on purpose, pass fingerprint= to sp.source from the start of training."
        )
    check_entries(state, expected)
    check_content(state, plan)
    return {"format": format, **expected}


def saved_header(state: Any) -> dict[str, Any]:
    """The header that is stored in `state`."""
    names = ("seed", "distribution", "data", "pipe")
    return {"format": _format_of(state), **{name: state[name] for name in names}}


def _format_of(state: Any) -> int:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("this is not a state that shardpipes saved: it has no 'format'")
    if state["format"] not in range(1, FORMAT + 1):
        raise StateError(
            f"the state has format {state['format']!r}, and this version of shardpipes reads "
            f"formats 1 to {FORMAT}; upgrade shardpipes"
        )
    return int(state["format"])


def check_entries(state: Mapping[str, Any], expected: dict[str, Any]) -> None:
    """Raise unless `state` has all the `expected` entries."""
    if different := differences(expected, dict(state), "in the state"):
        raise PipeMismatch(f"the state does not fit this pipe: {different}")
