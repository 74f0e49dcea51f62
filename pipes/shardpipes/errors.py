"""The exceptions that shardpipes raises, and its warning."""

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardpipes.callstack import user_stacklevel


class PipeOrderError(ValueError):
    """The stages are chained in an order that would lose, repeat or badly mix samples.

    Examples:
        >>> try:
        ...     sp.source(range(4)).sharding_filter().shuffle()
        ... except sp.PipeOrderError:
        ...     print("shuffle first")
        shuffle first
    """


class StateError(ValueError):
    """A saved state does not fit this loader, or the ranks disagree about the epoch.

    Examples:
        >>> state = sp.DataLoader(range(4)).state_dict()
        >>> try:
        ...     sp.DataLoader(range(5)).load_state_dict(state)
        ... except sp.StateError:
        ...     print("other data")
        other data
    """


class DataError(ValueError):
    """The data is missing, damaged, or not in the form that a reader or stage expects.

    Examples:
        >>> try:
        ...     sp.read_jsonl("no-such-folder/*.jsonl")
        ... except sp.DataError:
        ...     print("no files")
        no files
    """


class ShardpipesWarning(UserWarning):
    """The class of every warning that shardpipes gives.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=sp.ShardpipesWarning):
        ...     list(sp.source(["1", "x"]).map(int, on_error="skip"))
        [1]
    """


@contextmanager
def explaining_full_disk(folder: str | os.PathLike[str], remedy: str) -> Iterator[None]:
    """Name `folder` in the `OSError` of a full disk, unless it came from a user's function."""
    try:
        yield
    except OSError as error:
        code = error.errno or 0
        is_bare = error.strerror == os.strerror(code) and not hasattr(error, "__notes__")
        if code in (errno.ENOSPC, errno.EDQUOT) and is_bare:
            raise OSError(code, f"can't write in {folder} ({error.strerror}). {remedy}") from None
        raise


def warn(message: str) -> None:
    """Warn at the nearest line of the user's own code."""
    warnings.warn(f"shardpipes: {message}", ShardpipesWarning, stacklevel=user_stacklevel())
