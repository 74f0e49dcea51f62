"""The chain methods of the file idiom. `Pipe` inherits them."""

import csv
from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from shardpipes import checks
from shardpipes.compat import contents
from shardpipes.compat.handles import open_lazily
from shardpipes.errors import PipeOrderError
from shardpipes.loading.hooks import TorchPipe
from shardpipes.sources.formats.base import MAX_RECORD_BYTES
from shardpipes.sources.formats.csv import Csv
from shardpipes.sources.formats.lines import Lines
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.elementwise import Map
from shardpipes.stages.expand import FlatMap
from shardpipes.stages.shuffle import AnyShuffle

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)


class FileIdiom(TorchPipe[T_co]):
    @abstractmethod
    def _then(self, stage: Stage) -> "Pipe[Any]": ...

    def _expand(self, method: str, fn: Any) -> "Pipe[Any]":
        return self._then(FlatMap((self._driver.graph,), fn, method))

    def open_files(self, mode: str = "r", encoding: str | None = None) -> "Pipe[tuple[str, Any]]":
        """Turn each path or URL into `(path, file)`. The file opens when it is first used."""
        binary = "b" in checks.choice("mode", mode, ("r", "t", "rt", "b", "rb"))
        if binary and encoding is not None:
            raise ValueError(f"encoding={encoding!r} has no meaning in mode {mode!r}; omit it")
        opener = partial(open_lazily, None if binary else encoding or "utf-8")
        return self._then(Map((self._driver.graph,), opener))

    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        return_path: bool = True,
    ) -> "Pipe[Any]":
        """Yield `(path, line)` for each file. Lines of a binary file are bytes unless `decode`."""
        skip, ending = checks.integer("skip_lines", skip_lines, 0), "" if strip_newline else "\n"
        format = Lines(MAX_RECORD_BYTES, encoding)
        return self._expand(
            "readlines", partial(contents.lines, format, skip, ending, decode, return_path)
        )

    def parse_csv(
        self,
        *,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        return_path: bool = False,
        as_tuple: bool = False,
        delimiter: str = ",",
        quoting: int = csv.QUOTE_MINIMAL,
    ) -> "Pipe[Any]":
        """Yield the rows of each file, as lists of str."""
        quoted = (
            checks.choice("quoting", quoting, (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE))
            != csv.QUOTE_NONE
        )
        format = Csv(MAX_RECORD_BYTES, encoding, False, delimiter, quoted, skip_lines)
        return self._expand("parse_csv", partial(contents.rows, format, as_tuple, return_path))

    def parse_json_files(self, **options: Any) -> "Pipe[tuple[str, Any]]":
        """Yield `(path, value)` for each file. `options` go to `json.loads`."""
        return self._then(Map((self._driver.graph,), partial(contents.json_value, options)))

    def load_from_tar(self) -> "Pipe[tuple[str, Any]]":
        """Yield `(path/member, file)` for the members of each archive."""
        return self._expand("load_from_tar", contents.tar_members)

    def load_from_zip(self) -> "Pipe[tuple[str, Any]]":
        """Yield `(path/member, file)` for the members of each archive."""
        return self._expand("load_from_zip", contents.zip_members)

    def webdataset(self) -> "Pipe[dict[str, Any]]":
        """Group neighbouring `(path, content)` items into dicts of `__key__` and `.extension`."""
        stage = contents.WebDataset((self._driver.graph,))
        shuffled = any(isinstance(one, AnyShuffle) for one in stage.walk())
        if stage.effect is not Effect.EXPAND and (stage.sharded or shuffled):
            raise PipeOrderError(
                "webdataset() needs the members of a sample side by side; shuffle and shard "
                "before load_from_tar(), or after webdataset()"
            )
        return self._then(stage)
