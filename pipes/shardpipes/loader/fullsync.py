"""`sp.fullsync`: a wrapper that gives the ranks of another library's loader equal steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar, overload

import torch.distributed as dist

from shardpipes import checks
from shardpipes.core.ranks import World, has_process_group
from shardpipes.errors import warn
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.equal_steps import handing_over, summed, until_first_ends
from shardpipes.loader.samplers import RankSampler
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.runtime.torch_loader import pipe_of
from shardpipes.torch_compat.torch_datapipe import unwrapped

T = TypeVar("T")

# The most undelivered batches that are counted for the warning, since the other ranks must wait.
_MOST_COUNTED = 100
_RUN_OUT = "shardpipes_run_out"  # The key that `_StatefulFullSync` adds to a state.


@overload
def fullsync(loader: DataLoader[T], *, share: bool = True) -> DataLoader[T]: ...  # type: ignore[overload-overlap]


@overload
def fullsync(loader: Iterable[T], *, share: bool = True) -> "FullSync[T]": ...


def fullsync(loader: Iterable[T], *, share: bool = True) -> Iterable[T]:
    """Give all ranks equally many steps, with a loader other than `sp.DataLoader`.

    Ranks that have batches left send them to those that have none. If too few are left for the last
    step, one is repeated, with a warning. Each step costs one small all-reduce, over the pipe's
    `group` if it has one, so all those ranks must iterate together. The result has the loader's
    attributes and state methods, but no `len`.

    An `sp.DataLoader` levels its ranks by itself, and is returned as it is. It then also pads a
    last step that it would otherwise leave short, as in an unshuffled pass with a batch size of 1.

    Args:
        loader: A loader whose ranks get different numbers of batches, as after a `filter`.
        share: False ends the epoch when the first rank runs out, and warns of the batches that
            are left.

    Examples:
        >>> pipe = sp.source(range(8)).sharding_filter().filter(lambda x: x % 2)
        >>> list(sp.fullsync(torch.utils.data.DataLoader(pipe, batch_size=2)))
        [tensor([1, 3]), tensor([5, 7])]
    """
    share = checks.flag("share", share)
    if isinstance(loader, FullSync):
        return loader if share == loader._share else fullsync(loader._loader, share=share)
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise TypeError(
            f"sp.fullsync takes a loader that can be iterated in every epoch, not {loader!r}"
        )
    if isinstance(loader, DataLoader):
        loader._epoch_loop.levelled = "always"
        return loader
    stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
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
            yield from self._synchronised(self._own_batches())

    def _own_batches(self) -> Iterator[T]:
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _synchronised(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield `batches` in step with the other ranks."""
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
            yield from handing_over(batches, group, _warn_of_padding)
        else:
            yield from until_first_ends(batches, group, partial(self._report, batches, group))

    def _runtime(self) -> PipeRuntime | None:
        return runtime_of(unwrapped(getattr(self._loader, "dataset", self._loader)))

    def _group(self) -> Any:
        if (runtime := self._runtime()) is not None:
            return runtime.plan.options.ranks.group
        sampler = getattr(self._loader, "sampler", None)
        return sampler.ranks.group if isinstance(sampler, RankSampler) else None

    def _counts_passes(self) -> bool:
        """Whether the next epoch begins even if this one was not read to its end."""
        sees_pipe = pipe_of(getattr(self._loader, "dataset", None)) is not None
        return sees_pipe or isinstance(getattr(self._loader, "sampler", None), RankSampler)

    def _most_counted(self) -> int | None:
        """How many undelivered batches to count, or None for all of them.

        A loader that advances its epoch only when it is exhausted must be read to its end.
        """
        runtime = self._runtime()
        endless = runtime is not None and runtime.plan.root.endless
        return _MOST_COUNTED if endless or self._counts_passes() else None

    def _report(self, batches: Iterator[T], group: Any, held: int) -> None:
        """Count the batches that are left, and warn of them. All ranks must call this."""
        most = self._most_counted()
        left = held and held + sum(1 for _ in islice(batches, most))
        total, ranks, capped = summed([left, left > 0, most is not None and left > most], group)
        warn(
            f"fullsync ended the epoch with {'at least ' if capped else ''}{total} batches "
            f"undelivered, on {ranks} of {dist.get_world_size(group)} ranks. Without share=False, "
            "none are left."
        )


def _warn_of_padding(count: int) -> None:
    warn(
        f"fullsync repeats a batch on {count} of the ranks, to give each a last step. "
        "sp.DataLoader cuts the last batches anew instead."
    )


class _StatefulFullSync(FullSync[T]):
    """A `FullSync` with the state methods defined on its class, where trainers look for them.

    A loader that has run out saves the start of its next epoch, although its rank may still be
    delivering the other ranks' batches. So a state from then is marked, and after loading it the
    rank first makes the rest of that pass with no batches of its own.
    """

    _has_run_out = _resumes_run_out = False

    def __iter__(self) -> Iterator[T]:
        yield from super().__iter__()
        self._has_run_out = False

    def _own_batches(self) -> Iterator[T]:
        self._has_run_out, self._resumes_run_out = self._resumes_run_out, False
        if not self._has_run_out:
            yield from self._loader
        self._has_run_out = True

    def state_dict(self, **options: Any) -> Any:
        state = self._loader.state_dict(**options)
        return {**state, _RUN_OUT: {"format": 1}} if self._has_run_out else state

    def load_state_dict(self, state: Any, *arguments: Any, **options: Any) -> None:
        self._has_run_out = self._resumes_run_out = isinstance(state, dict) and _RUN_OUT in state
        if self._has_run_out:
            state = {name: value for name, value in state.items() if name != _RUN_OUT}
        self._loader.load_state_dict(state, *arguments, **options)
