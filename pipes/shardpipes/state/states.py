"""What all saved states have in common (see docs/resuming.md).

Their keys never change: `torch.distributed.checkpoint` asks a saved folder for the keys of the new
loader, and takes dicts apart. So whatever a later format adds goes inside a string.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardpipes.core.ranks import World
from shardpipes.core.run import FORMAT, Run
from shardpipes.errors import StateError
from shardpipes.plan.plan import Plan
from shardpipes.state import content
from shardpipes.state.checksummed_json import parse
from shardpipes.state.identity import differences, identity

_SAMPLED = re.compile(r" holding #\w+")


class Misfit(StateError):
    """The state is whole, but of another pipe or other data."""


def is_sampled(plan: Plan, world: World) -> bool:
    """A rank that splits nothing may hold data of its own, yet its state must serve all ranks."""
    return world.size == 1 or plan.options.ranks.resolve(world)[1] > 1


def header(plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """What a new state says of its pipe."""
    sampled = is_sampled(plan, world)
    return {"format": FORMAT, **identity(plan, world, batches=batches, sampled=sampled)}


def common_fields(plan: Plan, world: World, run: Run) -> dict[str, Any]:
    """What every kind of state adds to its checksummed JSON."""
    fields = {
        "files": is_sampled(plan, world) and content.digests(plan),
        "order_format": run.order_format < FORMAT and run.order_format,
    }
    return {name: value for name, value in fields.items() if value}


def saved_fields(state: Any) -> dict[str, Any]:
    """The `common_fields` of a saved state. Its checksum is verified later, with the rest of it."""
    if (format := _format_of(state)) < 3:
        return {"files": {}, "order_format": format}
    records = (value for key, value in state.items() if key.startswith(("lanes", "rank_", "place")))
    fields = parse(next((text for text in records if text and isinstance(text, str)), "{}"))
    with refusing_damage():
        return {
            "files": dict(fields.get("files", {})),
            "order_format": whole(fields.get("order_format", format)),
        }


def check_content(state: Any, plan: Plan) -> None:
    """Raise if the files that `state` was saved with have changed."""
    if changed := content.changed(plan, saved_fields(state)["files"]):
        whose = f" of the mix's input {changed[0]!r}" if changed[0] else ""
        raise Misfit(
            f"the state does not fit: the files{whose} have the same names and sizes as when it "
            "was saved, but other content or another order. Restore them as they were."
        )


def fitting_header(state: Any, plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """This pipe's header in the form that `state` has, which must agree with it."""
    format = _format_of(state)
    for sampled in (False, True):
        expected = identity(plan, world, batches=batches, format=format, sampled=sampled)
        if expected["data"] == state.get("data"):
            break
    bare = (_SAMPLED.sub("", str(one.get("data"))) for one in (state, expected))
    if expected["data"] != state.get("data") and len(set(bare)) == 1:
        raise Misfit(
            "the state does not fit: the data is as long as it was, but has other content or "
            "another order. Build it as it was. Where it differs on purpose, give sp.source a "
            "fingerprint= from the start."
        )
    check_fit(state, expected)
    check_content(state, plan)
    return {"format": format, **expected}


def own_header(state: Any) -> dict[str, Any]:
    """What a state says of its own pipe, whatever this one is."""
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


def check_fit(state: Mapping[str, Any], expected: dict[str, Any]) -> None:
    if different := differences(expected, dict(state), "in the state"):
        raise Misfit(f"the state does not fit: {different}")


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, StopIteration) as error:
        raise StateError(f"the state is damaged or incomplete: {error!r}") from error


def other_layout(saved: str, current: str, remedy: str = "") -> StateError:
    return StateError(
        f"the state was saved mid-epoch on {saved}, and can't resume on {current}; "
        + (
            remedy
            or "pipe.explain() says why. Resume on the saved layout, or from the end of an epoch."
        )
    )


def whole(value: Any, minimum: int = 0) -> int:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{value!r} is not a whole number of at least {minimum}")
    return value
