"""`sp.fullsync`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from shardpipes.core.ranks import World, has_process_group
from shardpipes.errors import warn
from shardpipes.integrations.torch_datapipe import unwrapped
from shardpipes.loading.driver import Driver, driver_of
from shardpipes.loading.loader import DataLoader
from shardpipes.loading.samplers import RankSampler
from shardpipes.loading.stock import pipe_of

T = TypeVar("T")

# The other ranks wait while what is left is read and counted.
_MOST_COUNTED = 100
_END: Any = object()


def fullsync(loader: Iterable[T]) -> "FullSync[T]":
    """End each epoch on all ranks as soon as one of them runs out, and warn of what is left.

    For loaders whose ranks get different numbers of batches, as after a `filter`. Each step
    costs one small all-reduce, over the pipe's `group` if it has one, so all those ranks must
    iterate together. The result has the loader's attributes and state methods, but no `len`.

    >>> pipe = sp.source(range(8)).sharding_filter().filter(lambda x: x % 2)
    >>> list(sp.fullsync(sp.DataLoader(pipe, batch_size=2)))
    [tensor([1, 3]), tensor([5, 7])]
    """
    if isinstance(loader, FullSync):
        return loader
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise TypeError(
            f"sp.fullsync takes a loader that can be iterated in every epoch, not {loader!r}"
        )
    stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return _StatefulFullSync(loader) if stateful else FullSync(loader)


class FullSync(Generic[T]):
    def __init__(self, loader: Iterable[T]) -> None:
        self._loader: Any = loader

    def __iter__(self) -> Iterator[T]:
        # A generator, since Lightning calls iter() once only to see whether it can.
        with self._silencing_uneven():
            if isinstance(self._loader, DataLoader):
                # Inside the loader, a batch that is fetched but withheld never enters the state.
                yield from self._loader._new_pass(self._together)
            else:
                yield from self._together(iter(self._loader))

    @contextmanager
    def _silencing_uneven(self) -> Iterator[None]:
        warner = self._driver() or getattr(self._loader, "sampler", None)
        if not isinstance(warner, Driver | RankSampler):
            yield
            return
        warner.in_fullsync = True
        try:
            yield
        finally:
            warner.in_fullsync = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _together(self, batches: Iterator[Any]) -> Iterator[Any]:
        if not has_process_group():
            if (ranks := World.current().size) > 1:
                raise RuntimeError(
                    f"sp.fullsync needs a process group to reach the {ranks} ranks; call "
                    "torch.distributed.init_process_group before iterating"
                )
            yield from batches
            return
        group = self._group()
        while True:
            batch = next(batches, _END)
            (ended,) = _sum([batch is _END], group)
            if ended:
                break
            yield batch
        if ended < dist.get_world_size(group):
            self._report(0 if batch is _END else 1 + self._count(batches), group)

    def _driver(self) -> Driver | None:
        if isinstance(self._loader, DataLoader):
            return self._loader._feed.driver
        return driver_of(unwrapped(getattr(self._loader, "dataset", self._loader)))

    def _group(self) -> Any:
        if (driver := self._driver()) is not None:
            return driver.plan.options.ranks.group
        sampler = getattr(self._loader, "sampler", None)
        return sampler.ranks.group if isinstance(sampler, RankSampler) else None

    def _counts_passes(self) -> bool:
        """Whether the next epoch begins even if this one was not read to its end."""
        if isinstance(self._loader, DataLoader):
            return True
        sees_pipe = pipe_of(getattr(self._loader, "dataset", None)) is not None
        return sees_pipe or isinstance(getattr(self._loader, "sampler", None), RankSampler)

    def _count(self, batches: Iterator[Any]) -> int:
        return sum(1 for _ in islice(batches, self._most_counted()))

    def _most_counted(self) -> int | None:
        driver = self._driver()
        endless = driver is not None and driver.plan.root.endless
        return _MOST_COUNTED if endless or self._counts_passes() else None

    def _report(self, left: int, group: Any) -> None:
        most = self._most_counted()
        total, ranks, capped = _sum([left, left > 0, most is not None and left > most], group)
        driver = self._driver()
        if driver is None:
            remedy = ""
        elif driver.plan.counted:
            remedy = " Batches of two or more from sp.DataLoader, or remainder='pad', leave none."
        else:
            remedy = " A counted pipe leaves none; pipe.explain() says why this one is not counted."
        warn(
            f"fullsync ended the epoch with {'at least ' if capped else ''}{total} batches "
            f"undelivered, on {ranks} of {dist.get_world_size(group)} ranks.{remedy}"
        )


class _StatefulFullSync(FullSync[T]):
    """Trainers look for these methods on the class."""

    def state_dict(self, **options: Any) -> Any:
        return self._loader.state_dict(**options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


def _sum(values: list[int], group: Any) -> list[int]:
    # As in "cpu:gloo,cuda:nccl". The CPU is preferred, as reading from a GPU waits for its queue.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    sums = torch.tensor(values, dtype=torch.int64, device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(sums, group=group)
    return sums.tolist()
