"""Iterating a pipe, directly or under torch's and torchdata's loaders.

- `pipe_runtime.py` holds a pipe's mutable state, such as its epoch. Start there.
- `starting.py` decides which epoch and which share a new iterator gets.
- `dataset_use.py` works out whether a loader's data set yields a pipe's items or only reads them.
- `torch_loader.py` has the base class of pipes, and reacts to the calls of torch's `DataLoader`.
- `epoch_channel.py` tells the workers of that loader which epoch it is.
- `loader_pass.py` follows that loader's passes where it calls no pipe, and `held.py` finds the
  pipes inside its data set.
- `loader_plan.py` applies that loader's `shuffle=` and `batch_size=`, and gives it a length.
- `stateful.py` and `torchdata_nodes.py` are `pipe.as_dataset()` and `pipe.as_node()`.
- `indexing.py` is `pipe[i]`.
- `error_guard.py` keeps an iterator that has failed from looking finished.
- `pickling.py` sends a pipe's stages to another process.
- `job.py` lets one rank ask the Hub for all of them.
- `side_by_side.py` refuses two passes that only seem to have one order.
- `rank_check.py` checks that all ranks iterate the same pipe in the same epoch.
"""
