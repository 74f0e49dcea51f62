"""The description of each published data set, read from catalogue.toml."""

from importlib.resources import files
from typing import Any

import msgspec

from shardpipes import checks
from shardpipes.core.graph import sources
from shardpipes.datasets.hub.features import class_names_in
from shardpipes.pipe import Pipe


class Download(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A published file. Files with the same role and split are alternatives, best first."""

    name: str
    role: str = ""  # such as "images" or "labels", if a split needs several files
    splits: tuple[str, ...] = ()  # the splits that it holds; empty for all
    urls: tuple[str, ...] = ()  # if empty, the file must be in its folder or on the mirror
    checksum: str = ""  # algorithm:digest
    size: int | None = None


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which columns of a tab-separated file make an item."""

    columns: tuple[int, ...]
    types: tuple[str, ...]  # for each column, the name of its conversion in parsers/tables.py
    header: bool = True
    quoted: bool = False
    no_label: str | None = None  # a first column with this value marks a row to skip


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One data set's table in catalogue.toml."""

    format: str  # the name of its parser in published.py
    item: str  # what an item is, in words
    splits: dict[str, int]  # published counts, for the default languages; 0 if there is none
    files: tuple[Download, ...]
    licence: str
    citation: str
    checked: str  # what the tests parse: real files, or archives built in the published layout
    members: dict[str, str] = {}  # for each split, how the paths of its members end
    classes: tuple[str, ...] = ()
    first_label: int = 0
    table: Table | None = None
    test_table: Table | None = None  # if the test split has other columns
    shape: tuple[int, ...] = ()  # of an image
    languages: tuple[str, ...] = ()
    language_checksums: dict[str, str] = {}

    def downloads(self, split: str, language: str = "") -> dict[str, list[Download]]:
        """Return, for each role, the alternative files of which `split` needs one."""
        roles: dict[str, list[Download]] = {}
        for file in self.files:
            if split in (file.splits or self.splits):
                named = msgspec.structs.replace(
                    file,
                    name=file.name.replace("{language}", language),
                    urls=tuple(url.replace("{language}", language) for url in file.urls),
                    checksum=self.language_checksums.get(language, file.checksum),
                )
                roles.setdefault(file.role, []).append(named)
        return roles


CATALOGUE = msgspec.toml.decode(
    (files(__package__) / "catalogue.toml").read_bytes(), type=dict[str, Entry]
)


def class_names(name: str | Pipe[Any], column: str | None = None) -> dict[int, str]:
    """The name of each label of a data set.

    Args:
        name: The data set's name, such as "IMDB", or a pipe that starts at `load`.
        column: For a pipe with several columns of classes, one such as "objects.category".

    Examples:
        >>> sp.datasets.class_names("IMDB")
        {1: 'negative', 2: 'positive'}
    """
    if isinstance(name, Pipe):
        return dict(enumerate(_loaded_classes(name, column)))
    if column is not None:
        raise ValueError("column= is for a pipe from sp.datasets.load, and not for a name")
    named = [known for known, entry in CATALOGUE.items() if entry.classes]
    entry = CATALOGUE[checks.choice("name", name, named)]
    return dict(enumerate(entry.classes, entry.first_label))


def _loaded_classes(pipe: Pipe[Any], column: str | None) -> list[str]:
    descriptions = [source.description for source in sources(pipe._graph)]
    if not all(descriptions):
        raise ValueError("class_names takes a data set's name, or a pipe from sp.datasets.load")
    first, *others = (class_names_in(one.features, column) for one in descriptions if one)
    if any(names != first for names in others):
        raise ValueError("the pipe joins data sets with different classes; pass one of them")
    return first
