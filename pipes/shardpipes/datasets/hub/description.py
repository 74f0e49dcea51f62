"""The description of one config of a data set. It is plain data, which can be stored as JSON."""

from typing import Any

import msgspec

from shardpipes.datasets.hub.features import Features, element_of, kind_of


class Description(msgspec.Struct, frozen=True):
    """All that is needed to read one config, with no further help from `datasets`."""

    name: str  # "owner/name", or the absolute path of a folder
    commit: str | None  # None for a folder
    config: str
    configs: list[str]  # all that the data set has
    format: str  # the name of the builder in `datasets`, such as "parquet" or "imagefolder"
    options: dict[str, Any]  # the reader's options that differ from that builder's defaults
    features: Features
    splits: dict[str, list[str]]  # each split's files, in order, as paths below `root`
    casts: list[str] = []  # the columns of Parquet or Arrow files whose stored values need a cast

    @property
    def root(self) -> str:
        """The folder or URL that holds the files, with no separator at its end."""
        return root_of(self.name, self.commit)

    def locations(self, split: str) -> list[str]:
        """Return the absolute paths or URLs of a split's files."""
        if not isinstance(split, str):
            raise TypeError(f"split must be one name, or None for a dict of all, not {split!r}")
        if split not in self.splits:
            hint = ""
            if "[" in split or "+" in split:
                hint = ". For a part of a split use random_split or header, and to join use concat"
            raise ValueError(
                f"{self.name} has no split {split!r}; pass split= one of {list(self.splits)}{hint}"
            )
        root = self.root
        return [f"{root}/{path}" for path in self.splits[split]]

    def columns_of(self, kind: str) -> list[str]:
        """Return the columns that hold a feature such as "Image", or lists of it."""
        return [name for name, one in self.features.items() if kind_of(element_of(one)) == kind]


def root_of(name: str, commit: str | None) -> str:
    """Return the folder `name`, or the URL of the repository `name` at `commit`."""
    return name.rstrip("/") if commit is None else f"hf://datasets/{name}@{commit}"
