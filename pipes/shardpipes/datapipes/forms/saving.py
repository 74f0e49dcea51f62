"""The functional forms that check, save and cache files."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardpipes import checks
from shardpipes.datapipes.files import disk_cache, remote
from shardpipes.datapipes.files.hashes import Hashes
from shardpipes.datapipes.files.saving import WRITING_MODES, Save
from shardpipes.datapipes.forms.shared import Forms, Next

T_co = TypeVar("T_co", covariant=True)
PathFn = disk_cache.PathFn


def _optional(name: str, function: Any) -> Any:
    return None if function is None else checks.function(name, function)


class SavingForms(Forms[T_co]):
    """The chain methods that check, save and cache files."""

    def check_hash(
        self, hash_dict: Mapping[Any, str], hash_type: str = "sha256", rewind: bool = True
    ) -> Next:
        """Raise unless each `(path, content)` has the hash of its path.

        Args:
            hash_dict: For each path, the hash in hex.
            hash_type: "md5", "sha1", "sha256" or "sha512".
            rewind: If false, the file's `read` gives nothing more. Later stages that parse or
                unpack it still begin at its start.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> hashes = {"a": "49f68a5c8493ec2c0bf489821c21fc3b"}
            >>> list(IterableWrapper([("a", b"hi")]).check_hash(hashes, "md5"))
            [('a', b'hi')]
        """
        return self._each(Hashes(hash_dict, hash_type, bool(rewind)).check_hash)

    def save_to_disk(self, mode: str = "w", filepath_fn: PathFn = None) -> Next:
        """Save each `(metadata, content)`, and yield its path. Text is saved as UTF-8.

        Args:
            mode: "w" or "wb", and a file appears only when it is whole; "a" or "ab" to append.
            filepath_fn: Gives the path from the metadata; by default that is the path.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     saved = IterableWrapper([(Path(folder, "a.txt"), "hello")]).save_to_disk()
            ...     [Path(path).read_text() for path in saved]
            ['hello']
        """
        return self._each(Save(mode, filepath_fn))

    def save_by_fsspec(
        self,
        mode: str = "w",
        filepath_fn: PathFn = None,
        *,
        kwargs_for_open: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Next:
        """`save_to_disk` for URLs too.

        Args:
            mode: As for `save_to_disk`.
            filepath_fn: Gives the path from the metadata; by default that is the path.
            kwargs_for_open: Options for the file system's `open`, such as `compression`.
            **kwargs: The file system's options.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("memory://saved/a.txt", "hello")]).save_by_fsspec())
            ['memory://saved/a.txt']
        """
        return self._each(Save(mode, filepath_fn, kwargs, kwargs_for_open))

    def save_by_iopath(
        self,
        mode: str = "w",
        filepath_fn: PathFn = None,
        *,
        pathmgr: None = None,
        handler: None = None,
    ) -> Next:
        """`save_by_fsspec`.

        Args:
            mode: As for `save_to_disk`.
            filepath_fn: Gives the path from the metadata; by default that is the path.
            pathmgr: Must be None.
            handler: Must be None.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("memory://saved/b.txt", "hello")]).save_by_iopath())
            ['memory://saved/b.txt']
        """
        remote.refuse_iopath(pathmgr, handler)
        return self.save_by_fsspec(mode, filepath_fn)

    def on_disk_cache(
        self,
        filepath_fn: PathFn = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], Any] | None = None,
    ) -> Next:
        """Run the stages up to `end_caching` only for the items whose files are not yet saved.

        They run for each item by itself, in one of all the processes that share the folder.

        Args:
            filepath_fn: Gives an item's file, or if it has many, a path to remember them by.
            hash_dict: The hash of each file. A saved one that differs is made again.
            hash_type: "md5", "sha1", "sha256" or "sha512".
            extra_check_fn: Is given that path if it exists. If false, the files are made again.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     names = IterableWrapper(["a"]).on_disk_cache(Path(folder).joinpath)
            ...     texts = names.map(lambda name: (name, print("making", name) or "text"))
            ...     paths = texts.end_caching(same_filepath_fn=True)
            ...     list(paths) == list(paths)
            making a
            True
        """
        stage = disk_cache.CacheStart(
            (self._graph,),
            _optional("filepath_fn", filepath_fn),
            None if hash_dict is None else Hashes(hash_dict, hash_type),
            _optional("extra_check_fn", extra_check_fn),
        )
        return self._then(stage)

    def end_caching(
        self,
        mode: str = "wb",
        filepath_fn: PathFn = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float | None = None,
    ) -> Next:
        """Save as `save_to_disk` does, and yield the paths in the order of `on_disk_cache`'s items.

        Args:
            mode: "w" or "wb".
            filepath_fn: Gives the path from the metadata; by default that is the path.
            same_filepath_fn: Use the `filepath_fn` of `on_disk_cache`.
            skip_read: Has no effect, as content is read only if it is a file.
            timeout: The seconds to wait for another process; by default, as long as it lives.

        Examples:
            >>> from pathlib import Path
            >>> from tempfile import TemporaryDirectory
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> with TemporaryDirectory() as folder:
            ...     paths = IterableWrapper([Path(folder, "a.txt")]).on_disk_cache()
            ...     saved = paths.map(lambda path: (path, "hello")).end_caching()
            ...     [Path(path).read_text() for path in saved]
            ['hello']
        """
        checks.choice("mode", mode, WRITING_MODES)
        if same_filepath_fn and filepath_fn is not None:
            raise ValueError("give end_caching a filepath_fn or same_filepath_fn=True, not both")
        seconds = None if timeout is None else checks.number("timeout", timeout)
        path_fn = _optional("filepath_fn", filepath_fn)
        return self._then(disk_cache.cached(self._graph, path_fn, same_filepath_fn, seconds))
