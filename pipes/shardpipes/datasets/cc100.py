"""CC-100, which is too large to index, and so is read from its compressed file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Unpack

from shardpipes import checks
from shardpipes.datasets.catalogue import CATALOGUE
from shardpipes.datasets.download import Root, folder_for
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.datasets.split import DatasetSplit
from shardpipes.errors import DataError
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.table import FORMATS
from shardpipes.pipe import Pipe
from shardpipes.sources.stream import Stream
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


@dataclass(frozen=True)
class _Lines:
    """An iterable of (language code, line), which downloads its file when first iterated."""

    split: DatasetSplit

    def __iter__(self) -> Iterator[tuple[str, str]]:
        path, (code,) = self.split.fetch()[""], self.split.languages
        data = RecordFiles(expand(path), FORMATS["lines"], Store())
        try:
            yield from zip(repeat(code), data.items(0))
        except DataError as error:
            raise DataError(f"{path} is damaged ({error}); delete it to fetch it again") from error


@dataclass(frozen=True, eq=False)
class _Corpus(Stream):
    """The source stage of CC100."""

    name = "CC100"

    def outline(self) -> str:
        return str(self.data.split)


def CC100(
    root: Root = None, language_code: str = "en", **options: Unpack[Options]
) -> Pipe[tuple[str, str]]:
    """Web text in one of 115 languages, as (language code, line). A blank line ends a document.

    The pipe has no `len()`, and it shuffles with a buffer.

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        language_code: Such as "en" or "sw".
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> swahili = sp.datasets.CC100(language_code="sw", shuffle=True)
    """
    entry = CATALOGUE["CC100"]
    code = checks.choice("language_code", language_code, entry.languages)
    split = DatasetSplit("CC100", "all", entry, folder_for("CC100", root), (code,))
    return prebuilt(Pipe(_Corpus((), _Lines(split))), **options)
