"""The copy of a loader that `sp.prepare` returns."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardpipes.loader.device import on_device
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat.torch_internals import copy_as


class PreparedLoader(DataLoader[Any]):
    """Adds epochs and a device to a loader of any class."""

    _device: torch.device | None = None
    _epochs: "SamplerEpochs | None" = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that a set_epoch between iter() and the first batch still counts.
        begun = 0 if self._epochs is None else self._epochs.begin()
        try:
            batches = super().__iter__()
            if self._device is None:
                yield from batches
            else:
                moved = on_device(((batch, None) for batch in batches), self._device)
                yield from (batch for batch, _ in moved)
        finally:
            if self._epochs is not None:
                self._epochs.end(begun)


class SamplerEpochs:
    """Gives a sampler each epoch in turn. One that the user gives it names the next pass."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._clock = sampler, EpochClock(sampler.epoch)
        self._told = self._telling()
        self._passes = 0

    def begin(self) -> int:
        self._synchronise()
        self._clock.take()
        self._passes += 1
        return self._passes

    def end(self, number: int) -> None:
        if number == self._passes:  # or a newer pass is reading the sampler
            self._synchronise()

    def _telling(self) -> tuple[int, int]:
        return self._sampler.epoch, getattr(self._sampler, "namings", 0)

    def _synchronise(self) -> None:
        if self._telling() != self._told:
            self._clock.name(self._sampler.epoch)
        elif self._sampler.epoch != self._clock.upcoming:
            self._sampler.set_epoch(self._clock.upcoming)
        self._told = self._telling()


@cache
def _prepared_class(base: type) -> type[PreparedLoader]:
    if issubclass(base, PreparedLoader):
        return base
    if base is DataLoader:
        return PreparedLoader
    return type(f"Prepared{base.__name__}", (PreparedLoader, base), {})


def prepared_copy(loader: DataLoader[Any], device: torch.device | None) -> PreparedLoader:
    base: type = type(loader)
    twin = copy_as(_prepared_class(base), loader)
    if device is not None:
        twin._device = device
    return twin
