"""The processes and threads that make batches for `sp.DataLoader` and `sp.write`.

- `pool.py` starts and stops a loader's workers, and keeps them supplied with requests.
- `lane_server.py` runs inside a worker, and answers each request with a batch and a state.
- `last_batches.py` leaves a lane's last batches uncollated, and `portable.py` pickles them.
- `stalls.py` warns of a batch that does not come, and raises at `timeout=`.
- `cores.py` counts the cores that this rank may use.
- `pinning.py` puts batches into pinned memory, for the copy to a GPU.
- `transport/` has the worker process and the worker thread, and moves batches out of them.
"""
