"""The functional forms that list and open files."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from shardpipes import checks
from shardpipes.datapipes.files import handles, remote
from shardpipes.datapipes.files.listing import Lister, Masks, UrlLister, absolute, under_root
from shardpipes.datapipes.forms.shared import Forms, Next, with_length
from shardpipes.stages.elementwise import Map
from shardpipes.storage.paths import expand_braces

T_co = TypeVar("T_co", covariant=True)


class OpeningForms(Forms[T_co]):
    """The chain methods that list files, open them and download them."""

    def list_files(
        self,
        masks: Masks = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> Next:
        """Yield the sorted files of each folder.

        Args:
            masks: A pattern for names, such as "*.csv", or a list of them.
            recursive: Look in the folders inside too.
            abspath: Make the paths absolute.
            non_deterministic: Has no effect.
            length: What `len` gives, unless it is -1.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     _ = Path(folder, "a.txt").write_text("hello")
            ...     [Path(path).name for path in IterableWrapper([folder]).list_files("*.txt")]
            ['a.txt']
        """
        lister = Lister(masks, recursive, absolute if abspath else under_root)
        return with_length(self._expand("list_files", lister, **lister.arguments()), length)

    def list_files_by_fsspec(self, masks: Masks = "", **kwargs: Any) -> Next:
        """`list_files` for URLs too.

        Args:
            masks: A pattern for names, such as "*.csv", or a list of them.
            **kwargs: The file system's options.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> _ = list(IterableWrapper([("memory://listed/a.txt", "hello")]).save_by_fsspec())
            >>> list(IterableWrapper(["memory://listed"]).list_files_by_fsspec("*.txt"))
            ['memory://listed/a.txt']
        """
        lister = UrlLister(masks, options=kwargs)
        return self._expand("list_files_by_fsspec", lister, **lister.arguments())

    def list_files_by_iopath(
        self, masks: Masks = "", *, pathmgr: None = None, handler: None = None
    ) -> Next:
        """`list_files_by_fsspec`.

        Args:
            masks: A pattern for names, such as "*.csv", or a list of them.
            pathmgr: Must be None.
            handler: Must be None.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     _ = Path(folder, "a.txt").write_text("hello")
            ...     [Path(path).name for path in IterableWrapper([folder]).list_files_by_iopath()]
            ['a.txt']
        """
        remote.refuse_iopath(pathmgr, handler)
        return self.list_files_by_fsspec(masks)

    def list_files_by_s3(
        self, length: int = -1, request_timeout_ms: float = -1, region: str = "", masks: Masks = ""
    ) -> Next:
        """Yield the URLs of the objects that begin with each `s3://` prefix.

        Args:
            length: What `len` gives, unless it is -1.
            request_timeout_ms: How long to wait for the server, if above 0.
            region: The bucket's region.
            masks: A pattern for names, such as "*.csv", or a list of them.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> urls = IterableWrapper(["s3://bucket/train-"]).list_files_by_s3(masks="*.tar")
        """
        options = remote.s3_options(request_timeout_ms, region)
        lister = UrlLister(masks, options=options, by_prefix=True)
        return with_length(self._expand("list_files_by_s3", lister, **lister.arguments()), length)

    def shard_expand(self) -> Next:
        """Expand the braces in each name.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(["a-{08..10}.tar"]).shard_expand())
            ['a-08.tar', 'a-09.tar', 'a-10.tar']
        """
        return self._expand("shard_expand", expand_braces)

    def open_files(self, mode: str = "r", encoding: str | None = None, length: int = -1) -> Next:
        """Turn each path or URL into `(path, file)`. The file opens when it is first used.

        Args:
            mode: "r" for text, or "b" for bytes.
            encoding: The encoding of text; UTF-8 by default.
            length: What `len` gives, unless it is -1.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     _ = (path := Path(folder, "a.txt")).write_text("hello")
            ...     [file.read() for _, file in IterableWrapper([path]).open_files()]
            ['hello']
        """
        return with_length(self._each(handles.opener(mode, encoding)), length)

    def open_files_by_fsspec(
        self, mode: str = "r", *, kwargs_for_open: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Next:
        """`open_files`, with options for the file system.

        Args:
            mode: "r" for text, or "b" for bytes.
            kwargs_for_open: Options for the file system's `open`, such as `compression`.
            **kwargs: The file system's options.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> urls = IterableWrapper([("memory://opened/a.txt", "hello")]).save_by_fsspec()
            >>> [file.read() for _, file in urls.open_files_by_fsspec()]
            ['hello']
        """
        opener = handles.opener(mode, None, kwargs)
        if kwargs_for_open:
            opener = partial(remote.open_by_fsspec, mode, kwargs, kwargs_for_open)
        return self._each(opener)

    def open_files_by_iopath(
        self, mode: str = "r", pathmgr: None = None, handler: None = None
    ) -> Next:
        """`open_files`.

        Args:
            mode: "r" for text, or "b" for bytes.
            pathmgr: Must be None.
            handler: Must be None.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     _ = (path := Path(folder, "a.txt")).write_text("hello")
            ...     [file.read() for _, file in IterableWrapper([path]).open_files_by_iopath()]
            ['hello']
        """
        remote.refuse_iopath(pathmgr, handler)
        return self.open_files(mode)

    def load_files_by_s3(
        self,
        request_timeout_ms: float = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
    ) -> Next:
        """`open_files("b")` for `s3://` URLs.

        Args:
            request_timeout_ms: How long to wait for the server, if above 0.
            region: The bucket's region.
            buffer_size: Has no effect.
            multi_part_download: Has no effect.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> files = IterableWrapper(["s3://bucket/a.tar"]).load_files_by_s3(region="us-east-1")
        """
        return self.open_files_by_fsspec("rb", **remote.s3_options(request_timeout_ms, region))

    def read_from_http(
        self, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> Next:
        """Turn each URL into `(url, file)`. Nothing is kept on disk.

        Args:
            timeout: The seconds to wait for a silent server, and to keep retrying a failing one.
            skip_on_error: Leave out, with a warning, the URLs that can't be opened.
            **kwargs: `headers=`, and `auth=(user, password)`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> lines = IterableWrapper(["https://example.com/a.txt"]).read_from_http(30).readlines()
        """
        download = remote.Download(remote.web_options(timeout, kwargs), refuses_drive=False)
        return self._downloading(download, skip_on_error)

    def read_from_remote(
        self, *, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> Next:
        """`read_from_http`. A link to Google Drive is an error.

        Args:
            timeout: As for `read_from_http`.
            skip_on_error: As for `read_from_http`.
            **kwargs: As for `read_from_http`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> lines = IterableWrapper(["https://example.com/a.txt"]).read_from_remote().readlines()
        """
        download = remote.Download(remote.web_options(timeout, kwargs), refuses_drive=True)
        return self._downloading(download, skip_on_error)

    def _downloading(self, download: remote.Download, skip_on_error: bool) -> Next:
        stage = Map((self._graph,), download, checks.flag("skip_on_error", skip_on_error))
        # After `on_disk_cache`, the only URLs that are left may be those that always fail.
        return self._then(remote.SkipUrls((stage,), may_skip_all=True) if stage.skips else stage)
