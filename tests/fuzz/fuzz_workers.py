"""A stand-in for torch's worker processes, as forking for each pass would take most of the time."""

import pickle
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker as torch_worker

_real_iterator = DataLoader._get_iterator


def in_process_workers():
    def iterator(loader):
        return _Workers(loader) if loader.num_workers else _real_iterator(loader)

    return mock.patch.object(DataLoader, "_get_iterator", iterator)


class _Workers:
    """Gives each worker its own copy of a map-style data set, and deals the indices in turn."""

    def __init__(self, loader):
        assert not isinstance(loader.dataset, IterableDataset)
        assert loader.batch_sampler is None
        count, pickled = loader.num_workers, pickle.dumps(loader.dataset)
        self.workers = [
            SimpleNamespace(id=one, num_workers=count, seed=one) for one in range(count)
        ]
        for worker in self.workers:
            with _acting_as(worker):
                worker.dataset = pickle.loads(pickled)
                if loader.worker_init_fn:
                    loader.worker_init_fn(worker.id)
        self._reset(loader)

    def _reset(self, loader, first_iter=False):
        self.requests, self.collate = zip(cycle(self.workers), loader.sampler), loader.collate_fn

    def __iter__(self):
        return self

    def __next__(self):
        worker, index = next(self.requests)
        with _acting_as(worker):
            return self.collate(worker.dataset[index])

    def _shutdown_workers(self):
        pass


@contextmanager
def _acting_as(worker):
    torch_worker._worker_info = worker
    try:
        yield
    finally:
        torch_worker._worker_info = None
