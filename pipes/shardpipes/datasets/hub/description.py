"""The description of one config of a data set. It is plain data, which can be stored as JSON."""

from typing import Any

import msgspec


class Description(msgspec.Struct, frozen=True):
    """All that is needed to read one config, with no further help from `datasets`."""

    name: str  # "owner/name", or the absolute path of a folder
    commit: str | None  # None for a folder
    config: str
    configs: list[str]  # all that the data set has
    format: str  # the name of the builder in `datasets`, such as "parquet" or "imagefolder"
    options: dict[str, Any]  # the reader's options that differ from that builder's defaults
    features: dict[str, Any]  # each column's type, as `datasets.Features.to_dict` gives it
    splits: dict[str, list[str]]  # each split's files, in order, as paths below `root`

    @property
    def root(self) -> str:
        """The folder or URL that holds the files, with no separator at its end."""
        return self.name if self.commit is None else f"hf://datasets/{self.name}@{self.commit}"

    def locations(self, split: str) -> list[str]:
        """Return the absolute paths or URLs of a split's files."""
        if split not in self.splits:
            raise ValueError(
                f"{self.name} has no split {split!r}; pass split= one of {list(self.splits)}"
            )
        return [f"{self.root}/{path}" for path in self.splits[split]]
