"""The `sampler` attribute of an `sp.DataLoader`, through which trainers set the epoch."""

import weakref
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from shardpipes.loader.epoch_loop import EpochLoop
from shardpipes.torch_compat import hooks


class EpochSampler:
    """Has the `set_epoch` method that trainers expect of a `DistributedSampler`."""

    def __init__(self, loader: Any, epoch_loop: EpochLoop) -> None:
        # The reference is weak, so that dropping the loader stops its persistent workers at once.
        self._loader = weakref.proxy(loader)
        self.epoch_loop = epoch_loop

    def set_epoch(self, epoch: int) -> None:
        if not hooks.set_epoch(self, epoch):
            self.set_loader_epoch(epoch)

    def set_loader_epoch(self, epoch: int) -> None:
        """Set the epoch without asking the trainers' hooks."""
        self._loader.set_epoch(epoch)
        # Lightning sets the epoch after iter(), and may have fetched a batch by then.
        self.epoch_loop.apply_epoch_to_iterator(epoch)

    def steps(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[None]:
        return repeat(None)
