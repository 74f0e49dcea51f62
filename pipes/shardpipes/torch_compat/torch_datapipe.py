"""The one file that depends on torch's `IterDataPipe`, as only that may take `shuffle=True`."""

import pickle
from abc import ABCMeta
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from torch.utils.data import ChainDataset
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper
from torch.utils.data.graph import traverse_dps

from shardpipes.callstack import CallSite
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_internals import TORCH
from shardpipes.torch_compat.torchdata_names import counterpart

if TYPE_CHECKING:  # torch's stub lists its registry's stages, which a pipe does not have
    from torch.utils.data import IterableDataset as IterDataPipe
else:
    from torch.utils.data import IterDataPipe

T_co = TypeVar("T_co", covariant=True)

_NEW_LOADER = CallSite(TORCH, "dataloader", "DataLoader.__init__", ("dataset",))
_NEW_ITERATOR = CallSite(TORCH, "dataloader", "_BaseDataLoaderIter.__init__", ("loader",))
_RESET = CallSite(TORCH, "dataloader", "_BaseDataLoaderIter._reset", ("loader", "first_iter"))


class Listener(Protocol):
    """What torch's loaders tell a pipe. `dataset` and `loader` are None if no loader is calling."""

    def switch(self, shuffle: bool, dataset: Any) -> None: ...
    def joins_pass(self, seed: int) -> bool: ...
    def starts_pass(self, seed: int, loader: Any) -> None: ...
    def workers_started(self, loader: Any) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...


class _Hooks(IterDataPipe[Any]):
    """What a loader finds when it walks the graph. Users' calls never arrive here."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener

    def __iter__(self) -> Iterator[Any]:
        return iter(self.listener)

    def set_shuffle(self, shuffle: bool) -> None:
        frame = _NEW_LOADER.frame()
        self.listener.switch(bool(shuffle), frame and frame.f_locals["dataset"])

    def set_seed(self, seed: int) -> None:
        if self.listener.joins_pass(seed):
            return
        frame = _RESET.frame() or _NEW_ITERATOR.frame()
        # torch seeds a second time once its workers run.
        if frame is not None and frame.f_locals.get("first_iter"):
            self.listener.workers_started(frame.f_locals["loader"])
        else:
            self.listener.starts_pass(seed, frame and frame.f_locals["loader"])


class _ShardHooks(_Hooks):
    def apply_sharding(self, instances: int, instance: int) -> None:
        """Has torch refuse a `sharding_filter` of its own after this pipe's.

        The numbers are those of the default group, which need not be the shard's.
        """


class _Iteration(Generic[T_co]):
    """Holds `__iter__` where torch's metaclass can't wrap it, at a cost per item."""

    _hooks: _Hooks

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._hooks.listener)


class DataPipe(_Iteration[T_co], IterDataPipe[T_co]):
    """What torch's loaders can shuffle, seed and split."""

    def __init__(self, listener: Listener, *, sharded: bool) -> None:
        self._hooks = (_ShardHooks if sharded else _Hooks)(listener)

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # torch's registry would supply stages that know nothing of the shard.
            raise AttributeError(
                f"'Pipe' object has no attribute {name!r}{counterpart(name)}", name=name, obj=self
            )


if TYPE_CHECKING:
    _TorchsMeta = ABCMeta
else:
    _TorchsMeta = type(IterDataPipe)


class PlainIteration(_TorchsMeta):
    """Leaves methods as written. torch would add a cost per item, and allow one iterator."""

    def __new__(cls, name: str, bases: Any, namespace: dict[str, Any], **options: Any) -> Any:
        wrapped = namespace.keys() & {"__iter__", "reset"}
        others = {key: value for key, value in namespace.items() if key not in wrapped}
        made = super().__new__(cls, name, bases, others, **options)
        for key in wrapped:
            setattr(made, key, namespace[key])
        return made


def is_registered_with_torch(name: str) -> bool:
    return name in getattr(IterDataPipe, "functions", ())


def is_torchs(data: Any) -> bool:
    """Whether this is one of torch's DataPipes, with no sharding stage of its own."""
    try:
        return isinstance(data, IterDataPipe) and not wrapping(data).has_torch_shard
    except (pickle.PickleError, AttributeError, TypeError):  # torch walks a graph by pickling it
        return False


def unwrapped(dataset: Any) -> Any:
    """A loader's `dataset`, seen through the wrapper that torch puts around it."""
    while isinstance(dataset, _IterDataPipeSerializationWrapper):
        dataset = dataset._datapipe
    return dataset


def passed_on(dataset: Any) -> list[Any]:
    """The data sets whose items `dataset` is known to yield; itself, if it is no such wrapper."""
    inner = unwrapped(hooks.unwrap(unwrapped(dataset)))
    if type(inner) is ChainDataset and isinstance(inner.datasets, list | tuple):
        return [one for member in inner.datasets for one in passed_on(member)]
    return [inner]


class Found(NamedTuple):
    """A pipe in a graph of DataPipes, and what comes after it."""

    listener: Any
    before_torch_shard: bool
    # Whether a DataPipe that is not torch's takes it, and so may do anything with it.
    before_users_code: bool


class Wrapping(NamedTuple):
    pipes: list[Found]
    has_torch_shard: bool


def wrapping(dataset: Any) -> Wrapping:
    pipes, any_shard = [], False
    graph = traverse_dps(dataset) if isinstance(dataset, IterDataPipe) else {}  # type: ignore[arg-type]
    waiting: list[tuple[Any, bool, bool]] = [(graph, False, False)]
    while waiting:
        graph, split, users = waiting.pop()
        for node, inputs in graph.values():
            if isinstance(node, DataPipe):
                pipes.append(Found(node._hooks.listener, split, users))
                continue
            splits = callable(getattr(type(node), "apply_sharding", None))
            any_shard |= splits
            foreign = not type(node).__module__.startswith("torch.utils.data.")
            waiting.append((inputs, split or splits, users or foreign))
    return Wrapping(pipes, any_shard)
