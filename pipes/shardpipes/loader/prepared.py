"""The copy of a loader that `sp.prepare` returns."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardpipes.loader.device import on_device
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat.torch_internals import copy_as


class PreparedLoader(DataLoader[Any]):
    """A mixin that makes any `DataLoader` advance its epoch, and move batches to a device."""

    _device: torch.device | None = None
    _epochs: "SamplerEpochs | None" = None
    _check: Callable[[], None] | None = None  # It raises if a pass would be wrong.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that a set_epoch between iter() and the first batch still counts.
        if self._check is not None:
            self._check()
        pass_number = 0 if self._epochs is None else self._epochs.begin()
        try:
            batches = super().__iter__()
            if self._device is None:
                yield from batches
            else:
                moved = on_device(((batch, None) for batch in batches), self._device)
                yield from (batch for batch, _ in moved)
        finally:
            if self._epochs is not None:
                self._epochs.end(pass_number)


class SamplerEpochs:
    """Calls a sampler's `set_epoch` for each pass. An epoch that the user sets takes priority."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._clock = sampler, EpochClock(sampler.epoch)
        # If the sampler's state later differs from this, the user has set an epoch.
        self._last_seen = self._sampler_state()
        self._passes = 0

    def begin(self) -> int:
        """Set the sampler's epoch for a new pass, and return the number to give to `end`."""
        self._synchronise()
        self._clock.take()
        self._passes += 1
        return self._passes

    def end(self, number: int) -> None:
        if number == self._passes:  # Otherwise a newer pass is reading the sampler.
            self._synchronise()

    def _sampler_state(self) -> tuple[int, int]:
        return self._sampler.epoch, getattr(self._sampler, "times_set", 0)

    def _synchronise(self) -> None:
        """Adopt an epoch that the user set on the sampler, or else give it the clock's epoch."""
        if self._sampler_state() != self._last_seen:
            self._clock.set_epoch(self._sampler.epoch)
        elif self._sampler.epoch != self._clock.upcoming:
            self._sampler.set_epoch(self._clock.upcoming)
        self._last_seen = self._sampler_state()


@cache
def _prepared_class(base: type) -> type[PreparedLoader]:
    if issubclass(base, PreparedLoader):
        return base
    if base is DataLoader:
        return PreparedLoader
    return type(f"Prepared{base.__name__}", (PreparedLoader, base), {})


def prepared_copy(loader: DataLoader[Any], device: torch.device | None) -> PreparedLoader:
    base: type = type(loader)
    prepared = copy_as(_prepared_class(base), loader)
    if device is not None:
        prepared._device = device
    return prepared
