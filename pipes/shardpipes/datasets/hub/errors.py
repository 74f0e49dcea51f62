"""Errors that say what to do about a data set that can't be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardpipes import checks
from shardpipes.errors import DataError

CONVERSION = "refs/convert/parquet"  # the revision that holds the Hub's copy in Parquet
# What `datasets` raises for a bad card or file. An error of the network is none of these.
_OF_CONTENT = (ValueError, TypeError, LookupError, OverflowError, FileNotFoundError)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the errors of `huggingface_hub` and `datasets` about `name` into a `DataError`."""
    try:
        yield
    except (DataError, ConfigError):
        raise
    except Exception as error:
        # `datasets` raises its own errors from those of `huggingface_hub`.
        message = _of_hub(error.__cause__ or error, name, revision) or _of_datasets(error, name)
        if message is None:
            raise
        raise DataError(message) from error


def _of_hub(error: Any, name: str, revision: str | None) -> str | None:
    hub = checks.optional_module("huggingface_hub.errors", "hub")
    if isinstance(error, hub.GatedRepoError):
        if error.response.status_code == 401:
            return f"{name} is gated. Accept its terms on its page on the Hub, and {_LOG_IN}"
        return (
            f"{name} is gated, and your token has no access. Ask for access on its page on the "
            "Hub, and check that the token may read gated repositories"
        )
    if isinstance(error, hub.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a data set that you can see on the Hub. Check the "
            f"spelling; if it is private, {_LOG_IN}"
        )
    if isinstance(error, hub.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; pass revision= a branch, a tag or a commit"
    return None


def _of_datasets(error: Exception, name: str) -> str | None:
    if isinstance(error, RuntimeError) and "scripts are no longer supported" in str(error):
        other = (
            "Move the script away, or read the data files with a reader such as sp.read_jsonl"
            if os.path.isdir(name)
            else f"Pass revision={CONVERSION!r} for the Hub's copy in Parquet, if it made one"
        )
        return f"{name} is loaded by a Python script, and shardpipes never runs one. {other}"
    if type(error).__name__ in ("DataFilesNotFoundError", "EmptyDatasetError"):
        return (
            f"{name} has no data files of a known kind. Name them under data_files in its "
            "README.md, or give their paths to a reader such as sp.read_lines"
        )
    is_yaml = type(error).__module__.startswith("yaml.")
    if is_yaml or isinstance(error, _OF_CONTENT):
        cause = str(error).partition(" with any supported extension")[0]
        return f"datasets can't work out the files or columns of {name}: {cause:.500}"
    return None


def unsupported(name: str, what: str) -> DataError:
    """Return the error for a data set that only `datasets` itself can read."""
    return DataError(
        f"{name} has {what}, which sp.datasets.load does not read. Load it with "
        "datasets.load_dataset, and pass the split to sp.source"
    )


def unknown_config(name: str, config: str | None, configs: list[str]) -> "ConfigError":
    """Return the error for a `config` that is not one of `configs`."""
    problem = "no default config" if config is None else f"no config {config!r}"
    return ConfigError(f"{name} has {problem}; pass config= one of {configs}", configs)


class ConfigError(ValueError):
    """A config is unknown, or none was named and there is no default."""

    def __init__(self, message: str, configs: list[str] | None = None) -> None:
        super().__init__(message)
        self.configs = configs or []
