"""The `pattern` argument of `sp.write`, which gives the shards their names."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardpipes.index import written
from shardpipes.storage.files import hidden
from shardpipes.storage.outputs import Output
from shardpipes.storage.remote_output import check_writable, output_at
from shardpipes.storage.urls import is_url, redacted

# `str.format` is not used, because its fields can read attributes and produce any character.
_NAME = re.compile(r"([^{}]*)\{0?(?::(?:0([0-9]{1,2}))?d?)?\}([^{}]*)")


@dataclass(frozen=True)
class Pattern:
    """A path or URL such as `out/train-{:05}.tar`, as a folder, prefix, number and suffix."""

    given_folder: str = field(repr=False)  # as the user wrote it, so it may hold credentials
    folder: Output
    prefix: str
    digits: int
    suffix: str

    @classmethod
    def checked(cls, pattern: Any, storage_options: Mapping[str, Any] | None) -> "Pattern":
        if not isinstance(pattern, str | os.PathLike):
            raise TypeError(f"the pattern must be a str or a Path, not {type(pattern).__name__}")
        text = os.fsdecode(pattern).removeprefix("file://")
        if is_url(text):
            check_writable(text)
            if "/" not in text.partition("://")[2]:
                raise ValueError(
                    "a URL needs a folder before the file name, as in 's3://bucket/{:05}.parquet'"
                )
            folder, _, name = text.rpartition("/")
            folder += "/"
        else:
            folder, name = os.path.split(os.path.expanduser(text))
        if not (parts := _NAME.fullmatch(name)):
            raise ValueError(
                f"the file name in {redacted(text)!r} must have one {{}} for the shard's number, "
                "as in 'out/train-{:05}.parquet'"
            )
        if hidden(name):
            raise ValueError(f"readers would skip shards with a hidden name such as {name!r}")
        return cls(
            folder, output_at(folder, storage_options), parts[1], int(parts[2] or 1), parts[3]
        )

    def name(self, number: int) -> str:
        return f"{self.prefix}{number:0{self.digits}}{self.suffix}"

    @property
    def job_folder(self) -> str:
        return written.job_folder(self.prefix, self.suffix)

    def in_job(self, name: str) -> str:
        """Return the name, for `folder`, of a file in the job's folder."""
        return f"{self.job_folder}/{name}"

    def present(self) -> dict[str, int]:
        """Return the name and number of each file in the folder that matches the pattern."""
        names = self.folder.names()
        matches = map(written.shard_names(self.prefix, self.suffix).fullmatch, names)
        return {match[0]: int(match[1]) for match in matches if match}

    def __str__(self) -> str:
        return os.path.join(
            redacted(self.given_folder), f"{self.prefix}{{:0{self.digits}}}{self.suffix}"
        )
