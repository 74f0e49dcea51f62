"""The keys of random pipes as h5py and Zarr arrays."""

import os
from pathlib import Path

import h5py
import numpy as np
import zarr

import shardpipes as sp
from shardpipes.sources.arrays.source import StoredArrays, as_stored


class SmallBlocks(StoredArrays):
    """Arrays whose few rows are shuffled as those of large ones are: in several blocks of parts."""

    _part_rows = 3

    def open_view(self, run):
        return super().open_view(run).arranged(block_size=8).paced(lookahead=4, request_size=8)


def in_hdf5(keys):
    """Return the keys from a file of this process's own, which is written on first use."""
    path = Path(os.environ["FUZZ_FILES"], f"{os.getpid()}-{keys.start}-{keys.stop}.h5")
    if not path.exists():
        with h5py.File(path, "w") as file:
            file.create_dataset("id", data=np.array(keys, int), chunks=(3,), maxshape=(None,))
    return h5py.File(path)["id"]


def in_zarr(keys):
    return zarr.create_array({}, data=np.array(keys, int), chunks=(16,), compressors=None)


def in_small_blocks(array, keys):
    return sp.Pipe(SmallBlocks((), (as_stored(array), np.array(keys, int)), ("id", "other")))
