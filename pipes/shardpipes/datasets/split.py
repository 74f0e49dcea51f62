"""One split of one data set, and a parser's access to its files."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from shardpipes.datasets import archives
from shardpipes.datasets.catalogue import Download, Entry
from shardpipes.datasets.download import fetch


@dataclass(frozen=True)
class DatasetSplit:
    """One split of one data set: which files it needs, and where they are downloaded to."""

    dataset: str
    name: str
    entry: Entry
    folder: Path
    languages: tuple[str, ...] = ()
    evaluation_set: str = ""  # for IWSLT, such as "tst2013"

    def __str__(self) -> str:
        words = (self.dataset, self.name, *self.languages, self.evaluation_set)
        return " ".join(word for word in words if word not in ("", "all"))

    @property
    def downloads(self) -> dict[str, list[Download]]:
        return self.entry.downloads(self.name, *self.languages[:1])

    def fetch(self) -> dict[str, Path]:
        """Download the files that are missing, and return the path for each role."""
        return {role: fetch(self.folder, choices) for role, choices in self.downloads.items()}


@dataclass
class ParserInput:
    """A parser's access to the downloaded files of a split."""

    split: DatasetSplit
    paths: dict[str, Path]
    # Stores a blob in the record file, before the first item, and returns its start and stop.
    store_blob: Callable[[bytes], tuple[int, int]]
    location: str = ""  # the file or member being read, for error messages

    def members(self, role: str = "", nested: str = "") -> archives.Members:
        """Yield (name, stream) for each member of the file that has this role."""
        path = self.paths[role]
        self.location = str(path)
        for name, stream in archives.members(path, nested):
            self.location = f"{name} in {path}"
            yield name, stream
            self.location = str(path)

    def named(self, endings: Sequence[str], role: str = "", nested: str = "") -> archives.Members:
        """Yield (ending, stream) for the member whose path has each ending, in archive order."""
        missing = list(endings)
        for name, stream in self.members(role, nested):
            if ending := next(
                (suffix for suffix in missing if f"/{name}".endswith(f"/{suffix}")), None
            ):
                yield ending, stream
                missing.remove(ending)
                if not missing:
                    return
        raise ValueError(f"it has no member {missing[0]}")

    def lines(self, role: str = "") -> Iterator[str]:
        """Yield the lines of the member that the catalogue names for this split."""
        for _, stream in self.named([self.split.entry.members[self.split.name]], role):
            yield from text(stream)


def text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8")
