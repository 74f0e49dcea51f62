"""Memory-mapping files, within the limits of one process."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Linux lets a process have 65,530 maps by default, and each process pays for its page tables.
_MOST_MAPS = 16_384
_MOST_BYTES = 16 << 30
# From this size on, a system call for each record costs less than the page faults of a map.
_LONG_RECORD = 4096

# How many maps each living instance may open.
_reserved: "weakref.WeakKeyDictionary[Maps, int]" = weakref.WeakKeyDictionary()


def mapped(path: str | Path) -> NDArray[np.uint8]:
    """Map a file as an array of bytes.

    This uses torch, because Python's mmap keeps a file descriptor open for each map.
    """
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        # torch takes only names that are valid UTF-8.
        name = str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}"
        return torch.from_file(name, shared=False, size=size, dtype=torch.uint8).numpy()


class Maps:
    """The memory maps of one source's data files, which all its epochs share.

    `allowed` says whether the files should be mapped at all, or read with `pread`.
    """

    def __init__(self, files: int, records: int, record_bytes: int) -> None:
        self._sizes = files, records, record_bytes
        self._open: dict[str, Any] = {}
        room = _MOST_MAPS - sum(list(_reserved.values()))
        self.allowed = files <= room and record_bytes <= min(_MOST_BYTES, records * _LONG_RECORD)
        self.allowed |= not hasattr(os, "pread")
        _reserved[self] = files * self.allowed

    def __reduce__(self) -> tuple[Any, ...]:
        return Maps, self._sizes

    def of(self, path: str, content: Any = None) -> Any:
        """Return the map of `path`. Pass `content` if the file is mapped already.

        The result is a ctypes array, as slicing that gives bytes in one step; a memoryview takes
        two.
        """
        if path not in self._open:
            content = mapped(path) if content is None else content
            self._open[path] = (ctypes.c_char * content.size).from_buffer(content)
        return self._open[path]
