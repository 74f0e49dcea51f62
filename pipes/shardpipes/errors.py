"""The exceptions that shardpipes raises, and its warning."""

import sys
import warnings
from types import FrameType


class PipeOrderError(ValueError):
    """The stages are chained in an order that would lose, repeat or badly mix samples."""


class StateError(ValueError):
    """A saved state does not fit this loader, or the ranks disagree about the epoch."""


class DataError(ValueError):
    """The data is missing, damaged, or not in the form that a reader or stage expects."""


class ShardpipesWarning(UserWarning):
    """The class of every warning that shardpipes gives."""


def warn(message: str) -> None:
    """Warn at the nearest line of the user's own code."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"shardpipes: {message}", ShardpipesWarning, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("shardpipes.", "torch."))
