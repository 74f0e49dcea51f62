"""Sending requests to workers, and getting their batches back.

- `processes.py` and `threads.py` have the two kinds of worker, which have the same methods.
- `setup.py` has the arguments that both kinds start with.
- `batch_pickler.py` separates a batch into a small pickle and the bytes of its tensors and arrays.
- `shared_memory.py` moves those bytes from a worker process to the main process.
- `pinning_thread.py` receives and pins batches in the background.
"""
