"""The source stage of a published data set."""

import csv
import hashlib
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.view import View
from shardpipes.datasets.parsers import images, prose, speech, tables, translation
from shardpipes.datasets.records import Damaged, Records, Writer
from shardpipes.datasets.split import DatasetSplit, ParserInput
from shardpipes.errors import DataError
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.compression import damage_errors

# Increase this when a parser's output or the layout of the record file changes.
_REVISION = 1

# For each `format` in the catalogue: its parser, and the method that reads the parsed items back.
_FORMATS: dict[str, tuple[Callable[[ParserInput], Iterable[Any]], Callable[[Records], View]]] = {
    "labelled_csv": (tables.labelled_csv, Records.tuples),
    "table": (tables.table, Records.tuples),
    "imdb": (prose.imdb, Records.tuples),
    "lines": (prose.lines, Records.tuples),
    "whole_lines": (ParserInput.lines, Records.tuples),
    "stripped_lines": (prose.stripped_lines, Records.tuples),
    "conll": (prose.conll, Records.lists),
    "tabbed_conll": (partial(prose.conll, separator="\t"), Records.lists),
    "squad": (prose.squad, Records.tuples),
    "stories": (prose.stories, Records.tuples),
    "parallel": (translation.parallel, Records.tuples),
    "iwslt": (translation.iwslt, Records.tuples),
    "idx": (images.idx, Records.images),
    "cifar10": (images.cifar, Records.images),
    "cifar100": (partial(images.cifar, labels=2), Records.images),
    "speech_commands": (speech.speech_commands, Records.clips),
    "librispeech": (speech.librispeech, Records.clips),
}
_MALFORMED: tuple[type[Exception], ...] = (
    ValueError,
    LookupError,
    csv.Error,
    tarfile.TarError,
    zipfile.BadZipFile,
    ParseError,
)
# Published counts differ on header rows and empty items.
_COUNT_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Published(Source):
    """One split of a published data set, downloaded and parsed when it is first needed."""

    split: DatasetSplit

    name = "dataset"

    def outline(self) -> str:
        return str(self.split)

    def call(self) -> str:
        return f"{self.name}({self.split})"

    def open_view(self, run: Run) -> View:
        split = self.split
        origin = ascii((_REVISION, split.folder, split.downloads))
        name = f"{split} {hashlib.sha256(origin.encode()).hexdigest()[:16]}".replace(" ", "-")
        path = cache_root() / "records" / name
        try:
            records = Records(build_once(path, self._parse), split.entry.shape)
        except Damaged:
            path.unlink(missing_ok=True)
            records = Records(build_once(path, self._parse), split.entry.shape)
        return _FORMATS[split.entry.format][1](records)

    def _parse(self, path: Path) -> None:
        """Download the split's files, and write their items to the record file `path`."""
        split = self.split
        paths = split.fetch()
        with path.open("wb") as out:
            writer = Writer(out)
            inputs = ParserInput(split, paths, writer.store_blob)
            try:
                writer.write(_FORMATS[split.entry.format][0](inputs))
            except _MALFORMED + damage_errors() as error:
                raise DataError(
                    f"can't make {split} from {inputs.location}, "
                    f"after {writer.count} items: {type(error).__name__}: {error}"
                ) from error
        if not writer.count:
            raise DataError(f"{inputs.location} holds no items of {split}")
        # IWSLT's counts depend on the languages.
        published = 0 if split.entry.format == "iwslt" else split.entry.splits[split.name]
        if published and abs(writer.count - published) > published * _COUNT_TOLERANCE:
            raise DataError(
                f"{split} has {writer.count:,} items, where {published:,} are published. Its files "
                f"in {split.folder} have the right checksums, so please report this as a bug. "
                "Meanwhile, you can unpack them and use a reader such as sp.read_csv"
            )
