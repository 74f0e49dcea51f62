"""The functional forms for archives and compressed files."""

from functools import partial
from typing import Any, TypeVar

from shardpipes import checks
from shardpipes.datapipes.files import archives, unpacking
from shardpipes.datapipes.forms.shared import Forms, Next, with_length
from shardpipes.stages.expand import FlatMap

T_co = TypeVar("T_co", covariant=True)


class UnpackingForms(Forms[T_co]):
    """The chain methods that unpack archives and decompress files."""

    def load_from_tar(self, mode: str = "r:*", length: int = -1) -> Next:
        """Yield `(path/member, file)` for the members of each archive, except links.

        Args:
            mode: Any mode for reading. The compression is detected from the content.
            length: What `len` gives, unless it is -1.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     paths = sp.write(sp.source([{"txt": "hello"}]), Path(folder, "{}.tar"))
            ...     members = IterableWrapper(paths).open_files("b").load_from_tar()
            ...     [file.read() for _, file in members]
            [b'hello']
        """
        if not (isinstance(mode, str) and mode.startswith("r")):
            raise ValueError(f"mode must be a mode for reading, such as 'r:*', not {mode!r}")
        return self._members("load_from_tar", archives.in_tar, length)

    def load_from_zip(self, length: int = -1) -> Next:
        """Yield `(path/member, file)` for the members of each archive.

        Args:
            length: What `len` gives, unless it is -1.

        Examples:
            >>> import io, zipfile
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            ...     archive.writestr("a.txt", "hello")
            >>> files = IterableWrapper([("x.zip", data.getvalue())])
            >>> list(files.load_from_zip().read_from_stream())
            [('x.zip/a.txt', b'hello')]
        """
        return self._members("load_from_zip", archives.in_zip, length)

    def load_from_rar(self, *, length: int = -1) -> Next:
        """Yield `(path/member, file)`. It needs the extra `rar`, and unrar if compressed.

        Args:
            length: What `len` gives, unless it is -1.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> members = IterableWrapper(["a.rar"]).open_files("b").load_from_rar()
        """
        checks.optional_module("rarfile", "rar")
        return self._members("load_from_rar", archives.in_rar, length)

    def _members(self, method: str, find: Any, length: int) -> Next:
        stage = FlatMap((self._graph,), partial(unpacking.members, find), method, seeks=True)
        return with_length(self._then(stage), length)

    def load_from_bz2(self, length: int = -1) -> Next:
        """Yield each path without its `.bz2`, and the decompressed file.

        Args:
            length: What `len` gives, unless it is -1.

        Examples:
            >>> import bz2
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.bz2", bz2.compress(b"hi"))]).load_from_bz2().readlines())
            [('a', b'hi')]
        """
        return with_length(self._each(partial(unpacking.without_suffix, "bzip2", ".bz2")), length)

    def load_from_xz(self, length: int = -1) -> Next:
        """Yield each path without its `.xz`, and the decompressed file.

        Args:
            length: What `len` gives, unless it is -1.

        Examples:
            >>> import lzma
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.xz", lzma.compress(b"hi"))]).load_from_xz().readlines())
            [('a', b'hi')]
        """
        return with_length(self._each(partial(unpacking.without_suffix, "xz", ".xz")), length)

    def decompress(self, file_type: Any = None) -> Next:
        """Yield each path with the decompressed file, or with an open `TarFile` or `ZipFile`.

        Args:
            file_type: "gzip", "lzma", "bz2", "zstd", "tar" or "zip". By default the suffix tells.

        Examples:
            >>> import gzip
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> files = IterableWrapper([("a.gz", gzip.compress(b"hi"))])
            >>> list(files.decompress().read_from_stream())
            [('a.gz', b'hi')]
        """
        return self._each(partial(unpacking.decompress, unpacking.file_type_of(file_type)))

    def extract(self, file_type: Any = None) -> Next:
        """`decompress`.

        Args:
            file_type: As for `decompress`.

        Examples:
            >>> import gzip
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> files = IterableWrapper([("a", gzip.compress(b"hi"))])
            >>> list(files.extract("gzip").read_from_stream())
            [('a', b'hi')]
        """
        return self.decompress(file_type)
