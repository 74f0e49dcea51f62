"""Sending requests to workers, and getting their batches back.

- `processes.py`, `threads.py` and `ray_actors.py` have the kinds of worker.
- `budget.py` passes requests to processes and threads, and limits the memory of their replies.
- `setup.py` has the arguments that all kinds start with.
- `batch_pickler.py` separates a batch into a small pickle and the bytes of its tensors and arrays.
- `shared_memory.py` moves those bytes from a worker process to the main process.
- `pinning_thread.py` receives and pins batches in the background.
- `ray_cluster.py` finds or starts Ray, `ray_server.py` runs inside an actor, and `ray_pickling.py`
  packs what travels between the two.
- `open_lanes.py` lets a new worker continue where a lost one stopped.
"""
