"""Errors and checks for a state that can't be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardpipes.errors import StateError, warn


class PipeMismatch(StateError):
    """The state is intact, but belongs to another pipe or other data. See `allow_changes`."""


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn the errors from reading a malformed state into a `StateError`."""
    try:
        yield
    except StateError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, StopIteration) as error:
        raise StateError(f"the state is damaged or incomplete: {error!r}") from error


def warn_of_unused_lanes(wanted: int, kept: int) -> None:
    """Warn that a new `lanes=` would take effect with the next epoch, but there is none."""
    warn(
        f"lanes={wanted} has no effect: this endless pipe continues in the {kept} lanes that it "
        "began with"
    )


def layout_error(saved: str, current: str, remedy: str = "") -> StateError:
    """The error for a state that can't resume on the `current` ranks or workers."""
    return StateError(
        f"the state was saved mid-epoch on {saved}, and can't resume on {current}; "
        + (
            remedy
            or "pipe.explain() says why. Resume with the same number of ranks and num_workers, or "
            "from a state saved at the end of an epoch."
        )
    )


def checked_int(value: Any, minimum: int = 0) -> int:
    """Return `value`, or raise unless it is an integer of at least `minimum`."""
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{value!r} is not a whole number of at least {minimum}")
    return value
