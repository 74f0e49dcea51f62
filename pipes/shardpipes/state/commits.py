"""The commits on the Hub that a state was saved at, and going back to them when it is loaded.

The field "commits" is a list of [repository, revision as the user gave it or null, commit].
"""

from collections.abc import Iterable
from typing import Any

from shardpipes.core.recipes import at_commits, commits_of
from shardpipes.core.stage import Stage
from shardpipes.errors import DataError, StateError
from shardpipes.storage.hub.addresses import COMMIT
from shardpipes.storage.hub.commits import Name, agreed

Saved = list[tuple[str, str | None, str]]


def field_of(root: Stage) -> Saved:
    """The field for a new state. It has nothing of the host or the login."""
    pins = {(str(name.repo), name.revision, commit) for name, commit in commits_of(root)}
    return sorted(pins, key=str)


def checked(field: Iterable[Any]) -> Saved:
    """The field of a saved state. Raises `ValueError` or `TypeError` if it is damaged."""
    saved = [(repo, revision, commit) for repo, revision, commit in field]
    if not all(COMMIT.fullmatch(commit) for _, _, commit in saved):
        raise ValueError("a commit is not a hash")
    return saved


def as_agreed(roots: list[Stage]) -> list[Stage]:
    """Return the pipes at the job's commits. They may predate the process group."""
    wanted = {pin: commit for pin in commits_of(roots[0]) if (commit := agreed(*pin)) != pin[1]}
    return at_commits(roots, wanted) if wanted else roots


def as_saved(roots: list[Stage], saved: Saved, *, allow_changes: bool = False) -> list[Stage]:
    """Return the pipes, which all have the same sources, at the commits of a state."""
    wanted = {
        pin: commit
        for pin in commits_of(roots[0])
        if (commit := _wanted(*pin, saved, allow_changes)) != pin[1]
    }
    try:
        return at_commits(roots, wanted) if wanted else roots
    except (DataError, ValueError) as error:
        old = " and ".join(f"{commit} of {name.repo.name}" for (name, _), commit in wanted.items())
        raise StateError(
            f"the state was saved at the commit {old}, where this pipe can't be built: {error}. To "
            "go on with a later commit, name it as the revision, and pass allow_changes=True."
        ) from None


def _wanted(name: Name, current: str, saved: Saved, allow_changes: bool) -> str:
    """Return the commit at which to read `name`, which stands for `current` in this job."""
    of_repo = [(revision, commit) for repo, revision, commit in saved if repo == str(name.repo)]
    alike = [commit for revision, commit in of_repo if revision == name.revision]
    commits = alike or [commit for _, commit in of_repo]
    if not commits or current in commits:
        return current
    if alike or (name.revision is None and len(set(commits)) == 1):
        return commits[0]
    if allow_changes:
        return current
    raise StateError(
        f"the state was saved at the commit {commits[0]} of {name.repo.name}, but this pipe asks "
        f"for the revision {name.revision or 'main'!r}, which is another. To resume, write "
        f"revision={commits[0]!r}, or @{commits[0]} in a URL. To go on with the other revision "
        "from the end of an epoch, use load_state_dict(state, allow_changes=True)."
    )
