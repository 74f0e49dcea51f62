"""The cache folder that a machine's processes share, and building a file in it exactly once."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock


def cache_root() -> Path:
    root = os.environ.get("SHARDPIPES_CACHE") or platformdirs.user_cache_dir("shardpipes")
    return Path(root).expanduser().absolute()


def lock_for(target: Path, *, wait: bool = True) -> FileLock:
    """Return the lock that guards writing `target`. The kernel frees it if its holder dies."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            error.errno,
            f"can't make the folder {target.parent} ({error.strerror}); "
            f"set SHARDPIPES_CACHE to move the cache, which is at {cache_root()}",
        ) from None
    path = target.with_name(f".{target.name}.lock")
    return FileLock(path, timeout=-1 if wait else 0, poll_interval=0.005)


def partial_for(target: Path) -> Path:
    """Return the temporary path at which the lock's holder writes `target`.

    The path is fixed, so that the next holder finds what a killed process left.
    """
    return target.with_name(f".{target.name}.part")


def build_once(target: Path, build: Callable[[Path], None]) -> Path:
    """Return `target`, a file or folder. If it is missing, one process writes it with `build`."""
    if not target.exists():
        try:
            _build(target, build)
        except FileNotFoundError:
            _build(target, build)  # the cache may have been deleted meanwhile
    return target


def _build(target: Path, build: Callable[[Path], None]) -> None:
    with lock_for(target):
        if not target.exists():
            partial = partial_for(target)
            _remove(partial)
            try:
                build(partial)
                partial.replace(target)
            finally:
                _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
