"""h5py and Zarr arrays, as `sp.source` and `sp.from_arrays` take them.

- `source.py` has the sources, and cuts their rows into parts of whole chunks.
- `array.py` has `StoredArray`, through which an array of either library is read.
- `hdf5.py` and `zarr_array.py` recognise each library's arrays, and open them in other processes.
- `block.py` has the block in which rows wait for their turn.

Neither library is imported here unless the user has passed one of its arrays.
"""
