"""The copy of a loader that `sp.prepare` returns."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardpipes.loading.device import on_device


class PreparedLoader(DataLoader[Any]):
    """Adds epochs and a device to a loader of any class."""

    _device: torch.device | None = None
    _epochs: Any = None
    # The epoch of the pass that has begun, and how often epochs had been named by then.
    _begun: tuple[int, int] | None = None
    _is_accelerate_prepared = False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that a set_epoch between iter() and the first batch still counts.
        self._end_epoch()
        self._begun = begun = self._mark()
        try:
            batches = super().__iter__()
            if self._device is None:
                yield from batches
            else:
                moved = on_device(((batch, None) for batch in batches), self._device)
                yield from (batch for batch, _ in moved)
        finally:
            if self._begun is begun:
                self._end_epoch()

    def _mark(self) -> tuple[int, int] | None:
        epochs = self._epochs
        return None if epochs is None else (epochs.epoch, getattr(epochs, "namings", 0))

    def _end_epoch(self) -> None:
        begun, self._begun = self._begun, None
        if begun is not None and begun == self._mark():  # or the next one is named already
            self._epochs.set_epoch(begun[0] + 1)


@cache
def _prepared_class(base: type) -> type[PreparedLoader]:
    if issubclass(base, PreparedLoader):
        return base
    if base is DataLoader:
        return PreparedLoader
    return type(f"Prepared{base.__name__}", (PreparedLoader, base), {})


def prepared_copy(loader: DataLoader[Any], device: torch.device | None) -> PreparedLoader:
    """A subclass's constructor may take anything, so the attributes are copied instead."""
    base: type = type(loader)
    twin = object.__new__(_prepared_class(base))
    vars(twin).update(vars(loader), _iterator=None, _begun=None)
    if device is not None:
        twin._device = device
    return twin
