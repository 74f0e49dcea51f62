"""Errors that say what to do about a data set that can't be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from shardpipes import checks
from shardpipes.errors import DataError

CONVERSION = "refs/convert/parquet"  # the revision that holds the Hub's copy in Parquet
# What `datasets` raises for a bad card or file. An error of the network is none of these.
_OF_CONTENT = (ValueError, TypeError, LookupError, OverflowError, FileNotFoundError)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn the errors of `datasets` about `name` into a `DataError`."""
    try:
        yield
    except (DataError, ConfigError):
        raise
    except Exception as error:
        hub = checks.optional_module("huggingface_hub.errors", "hub")
        is_network = isinstance(error, hub.LocalEntryNotFoundError)
        if is_network or (message := _message(error, name)) is None:
            raise
        raise DataError(message) from error


def _message(error: Exception, name: str) -> str | None:
    # `datasets` keeps no cause for these errors, so only their text tells them apart.
    if "is a gated dataset" in str(error) or type(error).__name__ == "GatedRepoError":
        return (
            f"{name} is gated. Ask for access on its page on the Hub. Then run `hf auth login` or "
            "set HF_TOKEN, with a token that may read gated repositories"
        )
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
