"""The commit that a branch or tag stands for. It is decided once, for all ranks of a job."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from pathlib import Path
from typing import NamedTuple

from shardpipes.errors import DataError
from shardpipes.storage.hub import records
from shardpipes.storage.hub.addresses import COMMIT, Repo
from shardpipes.storage.hub.api import Client, RefusedError

# How long to try a Hub that does not answer, if the cache knows an earlier commit.
_BRIEF_SECONDS = 5
# Another process's answer counts for this long, if it came after this process started. For ranks
# that can't reach each other it may also have come before.
_START_UP_SECONDS = 60
_TIMEOUT_SECONDS = 20


class Name(NamedTuple):
    """A revision of a repository, as the user gave it. None is the default branch."""

    endpoint: str
    repo: Repo
    revision: str | None

    @property
    def is_commit(self) -> bool:
        return COMMIT.fullmatch(self.revision or "") is not None

    @property
    def path(self) -> Path:
        return records.path_for("commits", self.endpoint, str(self.repo), self.revision or "main")


_commits: dict[Path, str] = {}  # by the path of the name's record
_recorded: ContextVar[dict[Name, str] | None] = ContextVar("commits", default=None)
_started = time.time()


def _note_fork() -> None:
    global _started
    _started = time.time()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def recording(given: Mapping[Name, str]) -> Iterator[dict[Name, str]]:
    """Collect the commits that are used in the block. Those `given` replace the job's own."""
    token = _recorded.set(used := dict(given))
    try:
        yield used
    finally:
        _recorded.reset(token)


def is_recording() -> bool:
    return _recorded.get() is not None


def commit_of(client: Client, repo: Repo, revision: str | None) -> str:
    """Return the commit that this job reads for a branch, tag or commit."""
    name, used = Name(client.endpoint, repo, revision), _recorded.get()
    if used is None:
        return _commit_of_job(client, name)
    return used.get(name) or used.setdefault(name, _commit_of_job(client, name))


def agreed(name: Name, commit: str) -> str:
    """Return the job's commit for `name`, which is `commit` unless another rank was first."""
    if name.is_commit:
        return commit
    _commits[name.path] = records.from_job(name.path, str, lambda: commit)
    return _commits[name.path]


def has_moved(client: Client, repo: Repo, revision: str | None) -> bool:
    """Look a name up again, and return whether that gave another commit.

    A process that has uploaded a file then finds it. Ranks never do this, as they would disagree.
    """
    name, used = Name(client.endpoint, repo, revision), _recorded.get()
    known = _commits.get(name.path)
    if known is None or _has_ranks() or (used or {}).get(name, known) != known:
        return False
    _commits[name.path] = latest = _look_up(client, name)
    records.write(name.path, latest)
    if used is not None:
        used[name] = latest
    return latest != known


def _commit_of_job(client: Client, name: Name) -> str:
    if name.is_commit:
        return str(name.revision)
    if (path := name.path) not in _commits:
        with records.locked(path):
            if path not in _commits:
                recent = _recent(path)
                commit = records.from_job(path, str, lambda: recent or _look_up(client, name))
                if commit != recent:
                    records.write(path, commit)
                _commits[path] = commit
    return _commits[path]


def _has_ranks() -> bool:
    sizes = (os.environ.get(name, "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return records.job.is_shared() or any(size != "1" for size in sizes)


def _recent(path: Path) -> str | None:
    """Return the commit that another process has just got from the Hub, if there is one."""
    slack = _START_UP_SECONDS if _has_ranks() and not records.job.is_shared() else 0
    since = max(_started - slack, time.time() - _START_UP_SECONDS)
    try:
        return records.read(path, str) if path.stat().st_mtime > since else None
    except OSError:
        return None


def _look_up(client: Client, name: Name) -> str:
    """Ask the Hub for the commit. If it gives no answer, take the one that was read last."""
    repo, revision, last = name.repo, name.revision or "main", records.read(name.path, str)
    asked = {"repo_type": repo.kind, "revision": revision, "timeout": _TIMEOUT_SECONDS}
    try:
        # Without `expand`, the answer would name every file.
        commit: str = client.call(
            lambda api: api.repo_info(repo.name, expand=["sha"], **asked).sha,
            repo,
            revision,
            _BRIEF_SECONDS if last else inf,
        )
    except DataError as error:
        if last is None or isinstance(error, RefusedError):
            raise
        return last
    if not COMMIT.fullmatch(commit or ""):
        raise DataError(f"the Hub names no commit for {revision!r} of {repo.name}")
    return commit
