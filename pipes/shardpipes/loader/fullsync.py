"""`sp.fullsync`: a wrapper that ends a loader's epoch on all ranks at the same step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from shardpipes import checks
from shardpipes.core.ranks import World, has_process_group
from shardpipes.errors import warn
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.deliveries import Delivery
from shardpipes.loader.equal_steps import handing_over, summed, until_first_ends
from shardpipes.loader.samplers import RankSampler
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.runtime.torch_loader import pipe_of
from shardpipes.torch_compat.torch_datapipe import unwrapped

T = TypeVar("T")

# The most undelivered batches that are counted for the warning, since the other ranks must wait.
_MOST_COUNTED = 100


def fullsync(loader: Iterable[T], *, share: bool = False) -> "FullSync[T]":
    """End each epoch on all ranks at the same step, and warn of the batches that are left.

    The epoch ends when the first rank runs out. Each step costs one small all-reduce, over the
    pipe's `group` if it has one, so all those ranks must iterate together. The result has the
    loader's attributes and state methods, but no `len`.

    Args:
        loader: A loader whose ranks get different numbers of batches, as after a `filter`.
        share: Ranks that have batches left send them to those that have none, so that fewer batches
            are left than there are ranks.

    Examples:
        >>> pipe = sp.source(range(8)).sharding_filter().filter(lambda x: x % 2)
        >>> list(sp.fullsync(sp.DataLoader(pipe, batch_size=2), share=True))
        [tensor([1, 3]), tensor([5, 7])]
    """
    share = checks.flag("share", share)
    if isinstance(loader, FullSync):
        return fullsync(loader._loader, share=True) if share and not loader._share else loader
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise TypeError(
            f"sp.fullsync takes a loader that can be iterated in every epoch, not {loader!r}"
        )
    if isinstance(loader, DataLoader):
        return FullSyncLoader(loader, share)
    stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    if stateful and share:
        raise TypeError(
            f"a {type(loader).__name__} that has run out of batches saves the start of its next "
            "epoch, so a resume under share=True would repeat samples. Use sp.DataLoader."
        )
    return (_StatefulFullSync if stateful else FullSync)(loader, share)


@contextmanager
def silencing_uneven(source: Any) -> Iterator[None]:
    """Turn off the warning about uneven ranks, if `source` is a runtime or sampler that has it."""
    if not isinstance(source, PipeRuntime | RankSampler):
        yield
        return
    source.in_fullsync = True
    try:
        yield
    finally:
        source.in_fullsync = False


class FullSync(Generic[T]):
    """The result of `sp.fullsync`. It passes the wrapped loader's public attributes through."""

    def __init__(self, loader: Iterable[T], share: bool) -> None:
        self._loader: Any = loader
        self._share = share

    def __iter__(self) -> Iterator[T]:
        # A generator, since Lightning calls iter() once only to see whether it can.
        with silencing_uneven(self._runtime() or getattr(self._loader, "sampler", None)):
            if isinstance(self._loader, DataLoader):
                # Inside the loader, a batch that is fetched but withheld never enters the state.
                yield from self._loader._new_pass(self._synchronised)
            else:
                yield from (
                    batch for batch, _ in self._synchronised(zip(self._loader, repeat(())), 0)
                )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _synchronised(self, batches: Iterator[Delivery], step: int) -> Iterator[Delivery]:
        """Yield `batches` in step with the other ranks. `step` is the number of the first."""
        if not has_process_group():
            if (ranks := World.current().size) > 1:
                raise RuntimeError(
                    f"sp.fullsync needs a process group to reach the {ranks} ranks; call "
                    "torch.distributed.init_process_group before iterating"
                )
            yield from batches
            return
        group = self._group()
        if self._share:
            yield from handing_over(batches, step, group, partial(self._report_remainder, group))
        else:
            yield from until_first_ends(batches, group, partial(self._report, batches, group))

    def _runtime(self) -> PipeRuntime | None:
        if isinstance(self._loader, DataLoader):
            return self._loader._epoch_loop.runtime
        return runtime_of(unwrapped(getattr(self._loader, "dataset", self._loader)))

    def _group(self) -> Any:
        if (runtime := self._runtime()) is not None:
            return runtime.plan.options.ranks.group
        sampler = getattr(self._loader, "sampler", None)
        return sampler.ranks.group if isinstance(sampler, RankSampler) else None

    def _counts_passes(self) -> bool:
        """Whether the next epoch begins even if this one was not read to its end."""
        if isinstance(self._loader, DataLoader):
            return True
        sees_pipe = pipe_of(getattr(self._loader, "dataset", None)) is not None
        return sees_pipe or isinstance(getattr(self._loader, "sampler", None), RankSampler)

    def _most_counted(self) -> int | None:
        """How many undelivered batches to count, or None for all of them.

        A loader that advances its epoch only when it is exhausted must be read to its end.
        """
        runtime = self._runtime()
        endless = runtime is not None and runtime.plan.root.endless
        return _MOST_COUNTED if endless or self._counts_passes() else None

    def _report_remainder(self, group: Any, held: int) -> None:
        """Warn of the batches that are left under `share=True`. All ranks must call this."""
        warn(
            f"fullsync ended the epoch with {summed([held], group)[0]} batches undelivered, "
            f"too few for a step of {dist.get_world_size(group)} ranks."
        )

    def _report(self, batches: Iterator[Delivery], group: Any, held: int) -> None:
        """Count the batches that are left, and warn of them. All ranks must call this."""
        most = self._most_counted()
        left = held and held + sum(1 for _ in islice(batches, most))
        total, ranks, capped = summed([left, left > 0, most is not None and left > most], group)
        runtime = self._runtime()
        if runtime is not None and runtime.plan.counted:
            remedy = " Batches of two or more from sp.DataLoader, or remainder='pad', leave none."
        else:
            remedy = " With share=True, fewer are left than there are ranks."
        warn(
            f"fullsync ended the epoch with {'at least ' if capped else ''}{total} batches "
            f"undelivered, on {ranks} of {dist.get_world_size(group)} ranks.{remedy}"
        )


class _StatefulFullSync(FullSync[T]):
    """A `FullSync` with the state methods defined on its class, where trainers look for them."""

    def state_dict(self, **options: Any) -> Any:
        return self._loader.state_dict(**options)

    def load_state_dict(self, state: Any, *arguments: Any, **options: Any) -> None:
        self._loader.load_state_dict(state, *arguments, **options)


class FullSyncLoader(_StatefulFullSync[T]):
    """A `FullSync` around an `sp.DataLoader`."""

    def skip(self, n: int) -> None:
        """Skip `n` of the steps that the ranks make together. All ranks must call this."""
        self._loader._skip(n, self._synchronised)
