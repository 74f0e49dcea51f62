"""The class forms for files that do more than call a chain method."""

from typing import Any, ClassVar, TypeVar

from shardpipes import checks
from shardpipes.datapipes.base import MISSING, as_datapipe
from shardpipes.datapipes.files.listing import Lister, Masks, UrlLister, absolute, under_root
from shardpipes.datapipes.files.remote import refuse_iopath
from shardpipes.datapipes.files.routing import Handler
from shardpipes.datapipes.forms.classes import Form
from shardpipes.datapipes.forms.shared import with_length
from shardpipes.pipe import Pipe
from shardpipes.torch_compat.torch_datapipe import is_unsharded_torch_datapipe

T_co = TypeVar("T_co", covariant=True)


def _listing(method: str, lister: Lister, root: Any) -> Any:
    """List folders at once, which gives a counted pipe, or lazily if they come from a pipe.

    The folders that a pipe yields may not exist until it runs.
    """
    if isinstance(root, Pipe) or is_unsharded_torch_datapipe(root):
        return as_datapipe(root)._expand(method, lister, **lister.arguments())
    return as_datapipe(Pipe(lister.source(root)))


class FileLister(Form[str]):
    """Start a chain from the sorted files of folders.

    Args:
        root: A folder or a file, or a list or a DataPipe of them.
        masks: A pattern for names, such as "*.csv", or a list of them.
        recursive: Look in the folders inside too.
        abspath: Make the paths absolute.
        non_deterministic: Has no effect.
        length: What `len` gives, unless it is -1.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     _ = Path(folder, "a.txt").write_text("hello")
        ...     [Path(path).name for path in sp.datapipes.iter.FileLister(folder, "*.txt")]
        ['a.txt']
    """

    def __init__(
        self,
        root: Any = ".",
        masks: Masks = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> None:
        lister = Lister(masks, recursive, absolute if abspath else under_root)
        self.datapipe = with_length(_listing("list_files", lister, root), length)


class FSSpecFileLister(Form[str]):
    """`FileLister` for URLs too.

    Args:
        root: A folder or a file, or a list or a DataPipe of them.
        masks: A pattern for names, such as "*.csv", or a list of them.
        **kwargs: The file system's options.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> _ = list(IterableWrapper([("memory://folder/a.txt", "hello")]).save_by_fsspec())
        >>> list(sp.datapipes.iter.FSSpecFileLister("memory://folder"))
        ['memory://folder/a.txt']
    """

    def __init__(self, root: Any, masks: Masks = "", **kwargs: Any) -> None:
        self.datapipe = _listing("list_files_by_fsspec", UrlLister(masks, options=kwargs), root)


class IoPathFileLister(FSSpecFileLister):
    """`FSSpecFileLister`.

    Args:
        root: A folder or a file, or a list or a DataPipe of them.
        masks: A pattern for names, such as "*.csv", or a list of them.
        pathmgr: Must be None.
        handler: Must be None.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     _ = Path(folder, "a.txt").write_text("hello")
        ...     [Path(path).name for path in sp.datapipes.iter.IoPathFileLister(folder)]
        ['a.txt']
    """

    def __init__(
        self, root: Any, masks: Masks = "", *, pathmgr: None = None, handler: None = None
    ) -> None:
        refuse_iopath(pathmgr, handler)
        super().__init__(root, masks)


class RoutedDecoder(Form[T_co], method="routed_decode"):
    def add_handler(self, *handler: Handler) -> None:
        """Add handlers, which are tried before the others.

        Args:
            *handler: As for `routed_decode`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> decoder = sp.datapipes.iter.RoutedDecoder(IterableWrapper([("a.txt", b"hi")]))
            >>> decoder.add_handler(lambda key, data: data.upper())
            >>> list(decoder)
            [('a.txt', b'HI')]
        """
        handlers = [checks.function("a handler", function) for function in handler]
        self.datapipe._graph.fn.handlers[:0] = handlers


class Unavailable(Form[Any]):
    """A DataPipe that we lack. It raises only when called, so that importing it still works."""

    _needs: ClassVar[str]

    def __init_subclass__(cls, like: str = "", needs: str = "") -> None:
        super().__init_subclass__()
        if needs := next((why for why, names in MISSING.items() if like in names), needs):
            cls._needs, cls.__doc__ = needs, f"Not available: it needs {needs}."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs {self._needs}")
