"""Zarr's arrays, of either format. A worker gets a copy, which refers to the same store."""

import os
import pickle
import sys
from typing import Any

from shardpipes.errors import DataError
from shardpipes.sources.arrays.array import StoredArray


def is_zarr(data: Any) -> bool:
    """Whether `data` is a `zarr.Array`, and not of a subclass with its own `__getitem__`."""
    zarr = sys.modules.get("zarr")
    return zarr is not None and getattr(type(data), "__getitem__", None) is zarr.Array.__getitem__


class ZarrArray(StoredArray):
    """A `zarr.Array`. In a sharded one, the chunks are those inside the shards."""

    def __init__(self, array: Any) -> None:
        self._array, self._key, self._process = array, array.path, os.getpid()
        kind = type(array.store).__name__
        self._zip_path = os.path.abspath(array.store.path) if kind == "ZipStore" else None
        self._has_connections = kind in ("FsspecStore", "ObjectStore")
        self._is_checked = True
        name = f"the Zarr array {array.path or '/'!r}"
        name += f" of {array.store.root}" if kind == "LocalStore" else ""
        super().__init__(array, name, array.chunks[0] if array.shape else 1)

    def begin_pass(self, workers: int) -> None:
        super().begin_pass(workers)
        self._is_checked = False

    def opened(self) -> Any:
        if self._array is None or self._process != os.getpid():
            self._array, self._process = self._for_this_process(), os.getpid()
        return self._array

    def _for_this_process(self) -> Any:
        """Return the array with no file position or connection that another process uses too."""
        import zarr

        if self._zip_path is not None:
            store = zarr.storage.ZipStore(self._zip_path, mode="r")
            return zarr.open_array(store, path=self._key, mode="r")
        return pickle.loads(pickle.dumps(self._array)) if self._has_connections else self._array

    def _decoded(self, start: int, stop: int) -> Any:
        # Zarr 2's library has no `store_path`.
        if not self._is_checked and hasattr(self.opened(), "store_path"):
            self._check_store()
        return super()._decoded(start, stop)

    def _check_store(self) -> None:
        """Raise if the array was deleted or replaced, where Zarr would give its fill value."""
        import zarr

        array = self.opened()
        try:
            stored = zarr.open_array(array.store_path, zarr_format=array.metadata.zarr_format)
        except FileNotFoundError as error:
            raise DataError(
                f"{self.name} was moved or deleted, or its path is relative to another directory"
            ) from error
        if _layout(stored) != _layout(array) or stored.shape[0] < array.shape[0]:
            raise self.changed_error()
        self._is_checked = True

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling a ZIP store that was opened for writing would empty its file.
        return super().__getstate__() | ({"_array": None} if self._zip_path else {})


def _layout(array: Any) -> tuple[Any, ...]:
    """Return what stays the same when rows are appended."""
    return array.shape[1:], array.dtype.name, array.chunks, array.shards
