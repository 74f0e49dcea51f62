"""The `pattern` argument of `sp.write`, which gives the shards their names."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardpipes.index import written
from shardpipes.storage.files import hidden
from shardpipes.storage.urls import is_url, redacted

# `str.format` is not used, because its fields can read attributes and produce any character.
_NAME = re.compile(r"([^{}]*)\{0?(?::(?:0([0-9]{1,2}))?d?)?\}([^{}]*)")


@dataclass(frozen=True)
class Pattern:
    """A parsed path such as `out/train-{:05}.tar`: a folder, a prefix, a number and a suffix."""

    given_folder: str  # as the user wrote it, for messages and the returned paths
    folder: Path  # absolute
    prefix: str
    digits: int
    suffix: str

    @classmethod
    def checked(cls, pattern: Any) -> "Pattern":
        if not isinstance(pattern, str | os.PathLike):
            raise TypeError(f"the pattern must be a str or a Path, not {type(pattern).__name__}")
        text = os.fsdecode(pattern).removeprefix("file://")
        if is_url(text):
            raise ValueError(
                f"sp.write needs a local or mounted folder, not {redacted(text)}; upload it later"
            )
        folder, name = os.path.split(os.path.expanduser(text))
        if not (parts := _NAME.fullmatch(name)):
            raise ValueError(
                f"the file name in {text!r} must have one {{}} for the shard's number, "
                "as in 'out/train-{:05}.parquet'"
            )
        if hidden(name):
            raise ValueError(f"readers would skip shards with a hidden name such as {name!r}")
        return cls(folder, Path(os.path.abspath(folder)), parts[1], int(parts[2] or 1), parts[3])

    def name(self, number: int) -> str:
        return f"{self.prefix}{number:0{self.digits}}{self.suffix}"

    def path(self, number: int) -> Path:
        return self.folder / self.name(number)

    @property
    def job_folder(self) -> Path:
        return written.job_folder(self.folder, self.prefix, self.suffix)

    def present(self) -> dict[str, int]:
        """Return the name and number of each file in the folder that matches the pattern."""
        names = sorted(os.listdir(self.folder))
        matches = map(written.shard_names(self.prefix, self.suffix).fullmatch, names)
        return {match[0]: int(match[1]) for match in matches if match}

    def __str__(self) -> str:
        return os.path.join(self.given_folder, f"{self.prefix}{{:0{self.digits}}}{self.suffix}")
