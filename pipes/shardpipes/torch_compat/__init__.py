"""Everything that depends on torch's or Ray's private names, and the hooks for trainers.

- `torch_datapipe.py` makes a pipe an `IterDataPipe`, which torch's loader can shuffle and seed.
- `torch_internals.py` reads and sets private parts of torch's loader and process groups.
- `torch_iterators.py` finds the loader, the iterator and the fetcher that are calling a data set.
- `torch_workers.py` sets a worker up and collates as torch's loader does.
- `batch_tensors.py` finds the tensors in a batch, to pin them or move them to a device.
- `distributed_checkpoint.py` supports `torch.distributed.checkpoint`.
- `torchdata_names.py` says, in errors, what to write instead of torchdata's names.
- `ray_internals.py` finds a Ray cluster, keeps a local one on loopback, and uses its store.
- `hooks.py` has `TrainerHooks`, through which loaders consult trainers.
"""
