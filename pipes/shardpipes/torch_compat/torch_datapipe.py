"""The one file that depends on torch's `IterDataPipe`.

torch's `DataLoader` accepts `shuffle=True` for no other kind of iterable data set, so every pipe is
an `IterDataPipe`. The loader walks the graph of DataPipes, and calls `set_shuffle` and `set_seed`
on those that have them. Each pipe holds a `_Hooks` node, which passes these calls to a `Listener`.
"""

import pickle
from abc import ABCMeta
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from torch.utils.data import ChainDataset
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper
from torch.utils.data.graph import traverse_dps

from shardpipes.callstack import CallSite
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_internals import TORCH, TORCHDATA
from shardpipes.torch_compat.torchdata_names import counterpart

if TYPE_CHECKING:  # torch's stub lists its registry's stages, which a pipe does not have
    from torch.utils.data import IterableDataset as IterDataPipe
else:
    from torch.utils.data import IterDataPipe

T_co = TypeVar("T_co", covariant=True)

_NEW_LOADERS = (
    CallSite(TORCH, "dataloader", "DataLoader.__init__", ("dataset",)),
    CallSite(TORCHDATA, "stateful_dataloader", "StatefulDataLoader.__init__", ("dataset",)),
)
_NEW_ITERATOR = CallSite(TORCH, "dataloader", "_BaseDataLoaderIter.__init__", ("loader",))
_RESET = CallSite(TORCH, "dataloader", "_BaseDataLoaderIter._reset", ("loader", "first_iter"))


class Listener(Protocol):
    """Receives the calls that torch's loaders make to a pipe.

    `dataset` and `loader` are None if the call does not come from a loader.
    """

    def set_shuffle(self, shuffle: bool, dataset: Any) -> None:
        """A loader over `dataset` is being built with this `shuffle=`; see `shuffle_flag`."""

    def joins_pass(self, seed: int) -> bool:
        """In a worker, join the pass that the main process began under `seed`.

        Returns False if there is no such pass, or if this is the main process.
        """

    def starts_pass(self, seed: int, loader: Any) -> object:
        """In the main process, `loader` is beginning a pass. Its iterator keeps the result."""

    def pass_has_begun(self, loader: Any) -> None:
        """Any workers of `loader` have started, and torch's collectives for the pass are over."""

    def __iter__(self) -> Iterator[Any]: ...


class _WrapperWithFlag(_IterDataPipeSerializationWrapper):
    """torch's wrapper of a loader's data set, which also holds that loader's `shuffle=`.

    The flag thus reaches the workers, and any loader that a trainer builds from this one.
    """

    def __init__(self, datapipe: Any, flag: bool) -> None:
        super().__init__(datapipe)  # type: ignore[no-untyped-call]
        self.flag = flag

    def __getstate__(self) -> Any:
        return super().__getstate__(), self.flag  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])  # type: ignore[no-untyped-call]
        self.flag = state[1]


class _Hooks(IterDataPipe[Any]):
    """The node that a loader finds when it walks the graph. Users' calls never arrive here."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener

    def __iter__(self) -> Iterator[Any]:
        return iter(self.listener)

    def set_shuffle(self, shuffle: bool) -> None:
        frame = next(filter(None, (site.frame() for site in _NEW_LOADERS)), None)
        dataset = frame and frame.f_locals["dataset"]
        if frame is not None:
            vars(frame.f_locals["self"])["dataset"] = _WrapperWithFlag(dataset, bool(shuffle))
        self.listener.set_shuffle(bool(shuffle), dataset)

    def set_seed(self, seed: int) -> None:
        if self.listener.joins_pass(seed):
            return
        reset = _RESET.frame()
        frame = reset or _NEW_ITERATOR.frame()
        loader = frame and frame.f_locals["loader"]
        # torch seeds a second time once its workers run.
        if reset is None or not reset.f_locals["first_iter"]:
            kept = self.listener.starts_pass(seed, loader)
            if frame is not None and kept is not None:
                vars(frame.f_locals["self"])[f"_kept_for_pipe_{id(self.listener)}"] = kept
        if loader is not None and (reset is not None or not loader.num_workers):
            self.listener.pass_has_begun(loader)


class _ShardHooks(_Hooks):
    """The node of a pipe that has a `sharding_filter`."""

    def apply_sharding(self, instances: int, instance: int) -> None:
        """Do nothing. This exists so that torch refuses its own `sharding_filter` after the pipe's.

        The arguments describe the default process group, which need not be the pipe's.
        """


class _Iteration(Generic[T_co]):
    """Defines `__iter__` out of reach of torch's metaclass, whose wrapper slows every item."""

    _hooks: _Hooks

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._hooks.listener)


class DataPipe(_Iteration[T_co], IterDataPipe[T_co]):
    """The base class of pipes, which lets torch's loaders shuffle, seed and split them."""

    def __init__(self, listener: Listener, *, sharded: bool) -> None:
        self._hooks = (_ShardHooks if sharded else _Hooks)(listener)

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # torch's registry would supply stages that ignore the pipe's `sharding_filter`.
            raise AttributeError(
                f"'Pipe' object has no attribute {name!r}{counterpart(name)}", name=name, obj=self
            )


if TYPE_CHECKING:
    _TorchsMeta = ABCMeta
else:
    _TorchsMeta = type(IterDataPipe)


class PlainIteration(_TorchsMeta):
    """A metaclass that keeps torch's from wrapping `__iter__` and `reset`.

    torch's wrappers would slow every item, and allow only one iterator at a time.
    """

    def __new__(cls, name: str, bases: Any, namespace: dict[str, Any], **options: Any) -> Any:
        wrapped = namespace.keys() & {"__iter__", "reset"}
        others = {key: value for key, value in namespace.items() if key not in wrapped}
        new_class = super().__new__(cls, name, bases, others, **options)
        for key in wrapped:
            setattr(new_class, key, namespace[key])
        return new_class


def is_registered_with_torch(name: str) -> bool:
    return name in getattr(IterDataPipe, "functions", ())


def is_unsharded_torch_datapipe(data: Any) -> bool:
    """Whether `data` is a torch `IterDataPipe` with none of torch's sharding stages in it."""
    try:
        return isinstance(data, IterDataPipe) and not wrapping(data).has_torch_shard
    except (pickle.PickleError, AttributeError, TypeError):  # torch walks a graph by pickling it
        return False


def unwrapped(dataset: Any) -> Any:
    """A loader's `dataset`, without the wrapper that torch puts around it."""
    while isinstance(dataset, _IterDataPipeSerializationWrapper):
        dataset = dataset._datapipe
    return dataset


def shuffle_flag(dataset: Any) -> bool | None:
    """The `shuffle=` of the loader that has this `dataset`."""
    while isinstance(dataset := hooks.unwrap(dataset), _IterDataPipeSerializationWrapper):
        if isinstance(dataset, _WrapperWithFlag):
            return dataset.flag
        dataset = dataset._datapipe
    return None


def inner_datasets(dataset: Any) -> list[Any]:
    """The data sets inside known wrappers, such as `ChainDataset`, or else `dataset` itself."""
    inner = unwrapped(hooks.unwrap(unwrapped(dataset)))
    if type(inner) is ChainDataset and isinstance(inner.datasets, list | tuple):
        return [leaf for member in inner.datasets for leaf in inner_datasets(member)]
    return [inner]


class WrappedPipe(NamedTuple):
    """A pipe in a graph of DataPipes, and the kinds of DataPipe that read from it."""

    listener: Any
    before_torch_shard: bool  # whether one of torch's sharding stages comes after it
    # Whether a DataPipe that is not torch's reads the pipe, and so may do anything with it.
    before_users_code: bool


class Wrapping(NamedTuple):
    """The pipes in a graph of DataPipes, and whether torch shards anything in that graph."""

    pipes: list[WrappedPipe]
    has_torch_shard: bool
    has_other_shuffle: bool  # whether a DataPipe that is not a pipe takes the loader's `shuffle=`


def wrapping(dataset: Any) -> Wrapping:
    """Walk the graph of DataPipes that ends in `dataset`, and find the pipes in it."""
    pipes, any_shard, any_shuffle, dataset = [], False, False, unwrapped(dataset)
    graph = traverse_dps(dataset) if isinstance(dataset, IterDataPipe) else {}  # type: ignore[arg-type]
    waiting: list[tuple[Any, bool, bool]] = [(graph, False, False)]
    while waiting:
        graph, before_shard, before_user_code = waiting.pop()
        for node, inputs in graph.values():
            if isinstance(node, DataPipe):
                pipes.append(WrappedPipe(node._hooks.listener, before_shard, before_user_code))
                continue
            splits = callable(getattr(type(node), "apply_sharding", None))
            any_shard |= splits
            any_shuffle |= callable(getattr(type(node), "set_shuffle", None))
            foreign = not type(node).__module__.startswith("torch.utils.data.")
            waiting.append((inputs, before_shard or splits, before_user_code or foreign))
    return Wrapping(pipes, any_shard, any_shuffle)
