"""Describing a data set on the Hub once for a whole job, and keeping that for later runs."""

import posixpath

from shardpipes.datasets.hub.describe import describe
from shardpipes.datasets.hub.description import Description
from shardpipes.errors import DataError
from shardpipes.storage.hub import records
from shardpipes.storage.hub.addresses import Repo, address_of
from shardpipes.storage.hub.api import Client
from shardpipes.storage.hub.commits import commit_of
from shardpipes.storage.hub.trees import Tree
from shardpipes.storage.retries import within_quota

# Raise this when `describe` begins to give other results, so that cached ones are made anew.
_FORMAT = 2


def pinned_commit(name: str, revision: str | None) -> str:
    """Return the job's commit for `revision` of the data set `name`."""
    repo = Repo("dataset", name)
    if (address := address_of(f"hf://{repo}")) is None or address.repo != repo:
        raise DataError(f"there is no folder {name!r}, and a name on the Hub is 'owner/name'")
    return commit_of(Client({}), repo, revision)


def described(name: str, config: str | None, revision: str | None) -> Description:
    """Describe a config at the job's commit for `revision`, as the cache or another rank has it."""
    commit = pinned_commit(name, revision)

    def make() -> Description:
        Client({}).check_online(name)
        return within_quota(lambda: describe(name, config, commit), f"hf://datasets/{name}")

    key = _FORMAT, Description.__struct_fields__, name, config, commit
    return records.fetched_once(records.path_for("descriptions", *key), Description, make)


def list_files(description: Description, split: str) -> None:
    """List all of a split's folders at once, and before the workers, which reach no other rank."""
    if folders := {posixpath.dirname(path) for path in description.splits.get(split, ())}:
        Tree(f"{description.root}/{posixpath.commonpath(folders)}", {}).below()
