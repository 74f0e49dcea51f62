"""The one file that depends on torch's `IterDataPipe`, as only that may take `shuffle=True`."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.utils.data import DataLoader, get_worker_info

from shardpipes.errors import StateError
from shardpipes.loading import callers
from shardpipes.loading.driver import Driver
from shardpipes.stages.base import Stage

if TYPE_CHECKING:  # torch's stub lists its registry's stages, which a pipe does not have
    from torch.utils.data import IterableDataset as IterDataPipe
else:
    from torch.utils.data import IterDataPipe

T_co = TypeVar("T_co", covariant=True)


class _Hooks(IterDataPipe[Any]):
    """What a loader finds when it walks the graph. Users' calls never arrive here."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.flag: bool | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.driver)

    def set_shuffle(self, shuffle: bool) -> None:
        if self.flag not in (None, bool(shuffle)):
            self.driver.warn(
                f"two loaders share this pipe, and shuffle={shuffle} now holds for both. "
                "Give each its own, for example sp.source(pipe), or use sp.DataLoader."
            )
        self.flag = bool(shuffle)
        self.driver.set_shuffle(self.flag)

    def set_seed(self, seed: int) -> None:
        epochs = self.driver.epochs
        if epochs.join(seed, persistent=get_worker_info() is not None):
            return
        caller = _loader_frame()
        # torch seeds a second time once its workers run, and only `first_iter` tells that call
        # from a new pass. Were it renamed, epochs would skip numbers, alike on all ranks.
        if caller.get("first_iter"):
            epochs.withdraw()
            return
        if getattr(caller.get("loader"), "next_iter_state", None) is not None:
            raise StateError(
                "StatefulDataLoader can't see the state of a pipe, and would lose and repeat "
                "samples. Use sp.DataLoader, or give it pipe.as_dataset()."
            )
        callers.refuse_accelerate_skip()
        self.driver.announce(seed)
        if "loader" in caller:
            self._check_length(caller["loader"])

    def _check_length(self, loader: DataLoader[Any]) -> None:
        """Lightning stops at `len(loader)`, which ignores each worker's partial last batch."""
        size, workers, plan = loader.batch_size, loader.num_workers, self.driver.plan
        if not size or workers < 2 or loader.drop_last or not plan.counted or plan.root.endless:
            return
        if callers.caller(callers.LIGHTNING, "_DataFetcher.") is None:
            return
        items = self.driver.length()
        batches = sum(-(-len(range(worker, items, workers)) // size) for worker in range(workers))
        if batches > (announced := -(-items // size)):
            self.driver.warn(
                f"Lightning stops at len(loader), which is {announced}, but the workers make "
                f"{batches} batches, so samples are lost. Use sp.DataLoader, whose len is exact."
            )

    def apply_sharding(self, instances: int, instance: int) -> None:
        # The numbers are those of the default group, which need not be the shard's.
        self.driver.epochs.arm()


def _loader_frame() -> dict[str, Any]:
    """The locals of the loader's iterator, which is calling a hook."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        starts_a_pass = frame.f_code.co_name in ("__init__", "_reset")
        if starts_a_pass and isinstance(frame.f_locals.get("loader"), DataLoader):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


class _Iteration(Generic[T_co]):
    """Holds `__iter__` where torch's metaclass can't wrap it, at a cost per item."""

    _driver: Driver

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._driver)


class TorchPipe(_Iteration[T_co], IterDataPipe[T_co]):
    """A graph of stages that torch's loaders can shuffle, seed and split."""

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self._driver = Driver(graph, epoch)
        self._hooks = _Hooks(self._driver)

    def __len__(self) -> int:
        return self._driver.length()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Pipe {self._driver.graph.chain()}>"

    __str__ = __repr__

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # torch's registry would supply stages that know nothing of the shard.
            raise AttributeError(f"'Pipe' object has no attribute {name!r}", name=name, obj=self)


def pipe_of(dataset: Any) -> TorchPipe[Any] | None:
    """The pipe that a loader's `dataset` is, seen through the wrapper that torch puts around it."""
    while type(dataset).__name__ == "_IterDataPipeSerializationWrapper":
        dataset = dataset._datapipe
    return dataset if isinstance(dataset, TorchPipe) else None
