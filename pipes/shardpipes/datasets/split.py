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
    dataset: str
    name: str
    entry: Entry
    folder: Path
    languages: tuple[str, ...] = ()
    evaluation_set: str = ""

    def __str__(self) -> str:
        words = (self.dataset, self.name, *self.languages, self.evaluation_set)
        return " ".join(word for word in words if word not in ("", "all"))

    @property
    def downloads(self) -> dict[str, list[Download]]:
        return self.entry.downloads(self.name, *self.languages[:1])

    def fetch(self) -> dict[str, Path]:
        return {role: fetch(self.folder, choices) for role, choices in self.downloads.items()}


@dataclass
class Reading:
    """What a parser works with. `place` follows it, for error messages."""

    split: DatasetSplit
    paths: dict[str, Path]
    # Stores bytes ahead of the first item, and returns their start and stop.
    keep: Callable[[bytes], tuple[int, int]]
    place: str = ""

    def members(self, role: str = "", nested: str = "") -> archives.Members:
        path = self.paths[role]
        self.place = str(path)
        for name, stream in archives.members(path, nested):
            self.place = f"{name} in {path}"
            yield name, stream
            self.place = str(path)

    def named(self, endings: Sequence[str], role: str = "", nested: str = "") -> archives.Members:
        """The member whose path has each of these endings, in the archive's order."""
        missing = list(endings)
        for name, stream in self.members(role, nested):
            if ending := next((one for one in missing if f"/{name}".endswith(f"/{one}")), None):
                yield ending, stream
                missing.remove(ending)
                if not missing:
                    return
        raise ValueError(f"it has no member {missing[0]}")

    def lines(self, role: str = "") -> Iterator[str]:
        """The lines of the split's own member."""
        for _, stream in self.named([self.split.entry.members[self.split.name]], role):
            yield from text(stream)


def text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8")
