"""`sp.fullsync`: a wrapper that gives the ranks of another library's loader equal steps."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, Generic, TypeVar, overload

import torch.distributed as dist

from shardpipes import checks
from shardpipes.core.ranks import World, has_process_group
from shardpipes.errors import StateError, warn
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.equal_steps import exchanged, fetched_for_all, from_each_rank
from shardpipes.loader.samplers import RankSampler
from shardpipes.runtime.pipe_runtime import PipeRuntime, runtime_of
from shardpipes.runtime.torch_loader import pipe_of
from shardpipes.torch_compat.torch_datapipe import unwrapped
from shardpipes.torch_compat.torch_internals import TORCHDATA

T = TypeVar("T")

# The most undelivered batches that are counted for the warning, since the other ranks must wait.
_MOST_COUNTED = 100
# The key that `_StatefulFullSync` adds to a state from the middle of a hand-over, and its format.
_MARKER, _MARKER_FORMAT = "shardpipes_hand_over", 1


@overload
def fullsync(loader: DataLoader[T], *, share: bool = True) -> DataLoader[T]: ...  # type: ignore[overload-overlap]


@overload
def fullsync(loader: Iterable[T], *, share: bool = True) -> "FullSync[T]": ...


def fullsync(loader: Iterable[T], *, share: bool = True) -> Iterable[T]:
    """Give all ranks equally many steps, with a loader other than `sp.DataLoader`.

    Ranks that have batches left send them to those that have none. If too few are left for the last
    step, one is repeated, with a warning. Each step costs one small all-reduce, over the pipe's
    `group` if it has one, so all those ranks must iterate together. The result has the loader's
    attributes and state methods, but no `len`. Each rank must load the state that it saved. Once
    batches change ranks, only torchdata's `StatefulDataLoader` can be saved before the epoch ends.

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


class FullSync(Generic[T]):
    """The result of `sp.fullsync`. It passes the wrapped loader's public attributes through."""

    # Whether the ranks take turns to give their spare batches, which spreads the work of loading.
    _takes_turns = True

    def __init__(self, loader: Iterable[T], share: bool) -> None:
        self._loader: Any = loader
        self._share = share
        self._is_handing_over = False  # Whether some rank has run out, but the epoch goes on.

    def __iter__(self) -> Iterator[T]:
        # A generator, since Lightning calls iter() once only to see whether it can.
        if has_process_group():
            levelled = self._handing_over if self._share else self._until_first_ends
            yield from levelled(self._own_batches(), self._group())
        elif (ranks := World.current().size) > 1:
            raise RuntimeError(
                f"sp.fullsync needs a process group to reach the {ranks} ranks; call "
                "torch.distributed.init_process_group before iterating"
            )
        else:
            yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _own_batches(self) -> Iterator[T]:
        """The loader's batches. Unlike some loaders' iterators, this may be read after its end."""
        yield from self._loader

    def _handing_over(self, batches: Iterator[T], group: Any) -> Iterator[T]:
        """Yield batches, sending spare ones to ranks that have run out, until none are left."""
        for step in count():
            held, counts = fetched_for_all(batches, step * self._takes_turns, group)
            self._is_handing_over = any(counts) and not all(counts)
            if not any(counts):
                return
            if lacking := len(counts) - sum(counts):
                warn(
                    f"fullsync repeats a batch on {lacking} of the ranks, to give each a last "
                    "step. sp.DataLoader cuts the last batches anew instead."
                )
            yield exchanged(held, counts, group) if self._is_handing_over else held[0]

    def _until_first_ends(self, batches: Iterator[T], group: Any) -> Iterator[T]:
        """Yield batches for as long as every rank has one, and warn of those that are left."""
        while all(counts := from_each_rank(len(held := list(islice(batches, 1))), group)):
            yield held[0]
        if not any(counts):
            return
        most = self._most_counted()
        left = from_each_rank(len(held) + sum(1 for _ in islice(batches, most)), group)
        is_capped = most is not None and max(left) > most
        warn(
            f"fullsync ended the epoch with {'at least ' if is_capped else ''}{sum(left)} batches "
            f"undelivered, on {sum(counts)} of {len(counts)} ranks. sp.DataLoader leaves none, and "
            "neither does sp.fullsync(loader) without share=False."
        )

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


class _StatefulFullSync(FullSync[T]):
    """A `FullSync` with the state methods defined on its class, where trainers look for them.

    During a hand-over the ranks stand at different places, so a state from then names its rank.
    """

    _takes_turns = False  # A state does not say whose turn it is, and a resume must be exact.

    def state_dict(self, **options: Any) -> Any:
        if not self._is_handing_over:
            return self._loader.state_dict(**options)
        state = _state_within_epoch(self._loader, options)
        return {**state, _MARKER: {"format": _MARKER_FORMAT, "rank": self._rank()}}

    def load_state_dict(self, state: Any, *arguments: Any, **options: Any) -> None:
        if is_marked := isinstance(state, dict) and _MARKER in state:
            state = dict(state)
            self._check_marker(state.pop(_MARKER))
        self._loader.load_state_dict(state, *arguments, **options)
        self._is_handing_over = is_marked

    def _check_marker(self, marker: Any) -> None:
        fields = marker if isinstance(marker, dict) else {}
        if (version := fields.get("format")) != _MARKER_FORMAT:
            raise StateError(
                f"the state's {_MARKER!r} has format {version!r}. It is damaged, or you must "
                "upgrade shardpipes to read it."
            )
        if (saved := fields.get("rank")) != self._rank():
            raise StateError(
                f"the state is that of rank {saved}, from after a rank had run out of batches, and "
                f"this is rank {self._rank()}. Load each rank's own state, or use sp.DataLoader, "
                "whose state serves all ranks."
            )

    def _rank(self) -> str:
        if not has_process_group():
            return f"{World.current().rank} of {World.current().size}"
        return f"{dist.get_rank(self._group())} of {dist.get_world_size(self._group())}"


def _state_within_epoch(loader: Any, options: dict[str, Any]) -> Any:
    """The loader's state, such that a resume stays in this epoch even if the loader has run out.

    Its rank still has the other ranks' batches to deliver, so it must not begin the next epoch.
    """
    if not any(cls.__name__ == "StatefulDataLoader" for cls in type(loader).__mro__):
        raise StateError(
            f"a rank has run out of batches, and its {type(loader).__name__} might resume in the "
            "next epoch while the others finish this one. Save between epochs, use sp.DataLoader, "
            "or end each epoch with the first rank: sp.fullsync(loader, share=False)."
        )
    TORCHDATA.require(loader, "_iterator")
    if (iterator := loader._iterator) is None:  # It has only loaded a state.
        return loader.state_dict(**options)
    TORCHDATA.require(iterator, "_finished")
    has_finished, iterator._finished = iterator._finished, False
    try:
        return loader.state_dict(**options)
    finally:
        iterator._finished = has_finished
