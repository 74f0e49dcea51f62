"""h5py's arrays. A forked worker inherits the open file, and a spawned one opens it by its path."""

import copy
import os
import re
import sys
from typing import Any
from weakref import WeakSet

from shardpipes.errors import DataError
from shardpipes.sources.arrays.array import StoredArray

# h5py names a file that it was given as an object by its repr. These have a shared file position.
_LOCAL_FILE_OBJECT = re.compile(r"<(_io\.(Buffered|FileIO)|[\w.]*LocalFileOpener)")

_writable: "WeakSet[Hdf5Array]" = WeakSet()


def dataset_of(data: Any) -> Any:
    """Return the `h5py.Dataset` that `data` is, or is a view of, such as `asstr()`; else None.

    A subclass with its own `__getitem__` is a user's data set, and gives None too.
    """
    if (h5py := sys.modules.get("h5py")) is None:
        return None
    if type(data).__module__ == h5py.Dataset.__module__:
        data = getattr(data, "_dset", data)
    return data if getattr(type(data), "__getitem__", None) is h5py.Dataset.__getitem__ else None


class Hdf5Array(StoredArray):
    """An `h5py.Dataset`, or a view of one. If its file is closed, it is opened for reading."""

    def __init__(self, data: Any) -> None:
        if not (dataset := dataset_of(data)):
            raise ValueError(
                "the h5py array's file is closed. Make the pipe while it is open; "
                "the file may be closed after that."
            )
        file = dataset.file
        self._dataset, self._view = dataset, None if data is dataset else data
        self._path, self._key = os.path.abspath(file.filename), dataset.name
        self._has_path = file.driver != "fileobj" and self._key and os.path.isfile(self._path)
        self._is_swmr, self._process = file.swmr_mode, os.getpid()
        self._shares_position = file.driver == "stdio" or (
            file.driver == "fileobj" and bool(_LOCAL_FILE_OBJECT.match(file.filename))
        )
        self._layout = _layout(dataset)
        if file.mode != "r":
            _writable.add(self)
        # A file object's repr may hold a URL with a secret.
        name = f"the array {self._key!r} of {self._path if self._has_path else 'an HDF5 file'}"
        super().__init__(data, name, dataset.chunks[0] if dataset.chunks else 1)

    def begin_pass(self, workers: int) -> None:
        super().begin_pass(workers)
        if self._shares_position and workers > 1 and os.getpid() != self._process:
            raise DataError(
                f"{self.name} is read through a file object, whose position the workers would "
                "share. Give h5py.File the file's path, or use worker_type='thread'."
            )

    def opened(self) -> Any:
        if self._dataset is None or not self._dataset.id.valid:
            dataset, view = self._reopened(), copy.copy(self._view)
            if view is not None:
                view._dset = dataset
            array = dataset if view is None else view
            if self._digest not in (None, self.digest_of(array)):
                raise self.changed_error()
            self._view, self._dataset, self._shares_position = view, dataset, False
        return self._dataset if self._view is None else self._view

    def _reopened(self) -> Any:
        import h5py

        self._require_path()
        try:
            file = h5py.File(self._path, swmr=self._is_swmr)
        except OSError:
            try:  # The process that made the pipe may hold a writer's lock.
                file = h5py.File(self._path, swmr=self._is_swmr, locking=False)
            except OSError as error:
                error.add_note(
                    f"It was raised by opening {self.name} again, as a spawned worker must. "
                    "If the file is open for writing, close it once the pipe is made."
                )
                raise
        dataset = file.get(self._key)
        if not isinstance(dataset, h5py.Dataset) or _layout(dataset) != self._layout:
            raise self.changed_error()
        return dataset

    def _require_path(self) -> None:
        if not self._has_path:
            raise DataError(
                f"{self.name} can't be opened again after it is closed, or in a spawned worker, "
                "because it has no path. Give h5py.File a path, or keep the file open and use "
                "worker_type='thread'."
            )

    def flush(self) -> None:
        """Store what was written, so that another process sees it and never stores it itself."""
        if self in _writable and self._dataset.id.valid and os.getpid() == self._process:
            self._dataset.file.flush()

    def __getstate__(self) -> dict[str, Any]:
        self._require_path()
        self.flush()
        array = self.opened()
        if (view := copy.copy(self._view)) is not None:
            view._dset = None
        return super().__getstate__() | {
            "_dataset": None,
            "_view": view,
            "_shares_position": False,
            "_digest": self.digest_of(array) if self in _writable else self.digest(),
        }


def _layout(dataset: Any) -> tuple[Any, ...]:
    """Return what stays the same when rows are appended."""
    return dataset.shape and dataset.shape[1:], dataset.dtype, dataset.chunks


def _flush_all() -> None:
    for array in list(_writable):
        array.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_flush_all)
