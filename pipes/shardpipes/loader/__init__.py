"""`sp.DataLoader`, `sp.prepare` and `sp.fullsync`.

`sp.DataLoader`:

- `data_loader.py` has the public class, which delegates to an `EpochLoop`.
- `epoch_loop.py` keeps the epoch and the position, and yields the batches. Start there.
- `epoch_iterator.py` has the iterator that calls it.
- `iterator_phase.py` decides which iterator a `set_epoch` call refers to.
- `epoch_sampler.py` is `loader.sampler`, through which trainers set the epoch.
- `deliveries.py` requests the batches from the workers.
- `seeking.py` implements `skip` and `batch_at`.
- `checkpointer.py` implements `state_dict` and `load_state_dict`, on top of `state/`.
- `ranks/` levels the ranks of an uncounted pipe, and collects their positions for a state.
- `hub_commits.py` takes the pipe to the commits on the Hub that the job or a state uses.
- `worker_count.py` implements `num_workers="auto"`.
- `device.py` moves batches to a GPU, and `stopwatch.py` times the waits for them.

`sp.prepare`:

- `prepare.py` has the function, which decides what to do with each kind of loader.
- `prepared.py` has the copy of the loader that it returns for a data set that is not a pipe.
- `samplers.py` gives that copy one rank's share of the indices.

`sp.fullsync`:

- `fullsync.py` has the function and its wrapper around a loader.
- `equal_steps.py` has the collectives that give other loaders equal steps, and that gather states.
"""
