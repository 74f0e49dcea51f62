"""The stages that have no parents, and read the data.

- `recognise.py` chooses the source for an object that is given to `sp.source`.
- `memory.py` has the sources with random access: sequences, arrays and map-style data sets.
- `fetching.py` gets rows from a map-style data set, and `probing.py` fingerprints data in memory.
- `stream.py` has the source for iterables and generator functions.
- `huggingface.py` has the special cases for Hugging Face's data sets.
- `arrays/` has the sources over h5py and Zarr arrays.
- `files/` has the sources of the `read_*` functions.
"""
