"""The base of the class forms, and the class forms that start a chain."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from torch.utils.data import SequentialSampler

from shardpipes.datapipes import functions
from shardpipes.datapipes.base import IterDataPipe, as_datapipe, described
from shardpipes.datapipes.forms.shared import copied, graph_of
from shardpipes.datapipes.map import Mapper
from shardpipes.datapipes.sources import SamplerSource
from shardpipes.factories import mix
from shardpipes.pipe import Pipe
from shardpipes.sources.stream import Stream

T_co = TypeVar("T_co", covariant=True)


class Form(IterDataPipe[T_co]):
    """A DataPipe class that stands for a chain, which its `__init__` stores in `datapipe`.

    By default that chain is the method named by the class keyword `method=`, called on the first
    argument. Calling the class returns the chain, unless a user's subclass overrides `__iter__`.
    """

    _method: ClassVar[str]
    datapipe: Any

    def __init_subclass__(cls, method: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if method is not None:
            cls._method, cls.__doc__ = method, f"The class form of `IterDataPipe.{method}`."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        first, *others = functions.split_input(type(self), args, kwargs)
        self.datapipe = getattr(as_datapipe(first), self._method)(*others, **kwargs)

    def _as_pipe(self) -> Any:
        if type(self).__iter__ is not Form.__iter__:
            return super()._as_pipe()
        # A list of pipes can't be wrapped, and a subset would lose its `override_seed`.
        if type(self.datapipe) is list or "_with_split_seed" in vars(self.datapipe):
            return self.datapipe
        return described(self.datapipe._graph, self)

    def __iter__(self) -> Iterator[T_co]:
        yield from self.datapipe

    def __len__(self) -> int:
        return len(self.datapipe)


class IterableWrapper(Form[T_co]):
    """Start a chain from a sequence, something that can be iterated again, or a pipe.

    Args:
        iterable: What `sp.source` takes, or a str, a dict or one of its views.
        deepcopy: Copy each item, so that later stages may change it in place.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> list(IterableWrapper(range(5)).filter(filter_fn=lambda x: x % 2))
        [1, 3]
    """

    def __init__(self, iterable: Iterable[T_co], deepcopy: bool = True) -> None:
        self.iterable, self.datapipe = iterable, as_datapipe(iterable)
        if deepcopy and not isinstance(iterable, Pipe | range | str | bytes):
            self.datapipe = self.datapipe.map(copied)


class MapToIterConverter(Form[T_co]):
    """The class form of `MapDataPipe.to_iter_datapipe`.

    Args:
        datapipe: A map-style DataPipe.
        indices: The indices of the items to yield; by default all.

    Examples:
        >>> list(sp.datapipes.iter.MapToIterConverter({"a": 1, "b": 2}, ["b"]))
        [2]
    """

    def __init__(self, datapipe: Any, indices: Iterable[Any] | None = None) -> None:
        self.datapipe = Mapper(datapipe).to_iter_datapipe(indices)


class SampleMultiplexer(Form[T_co]):
    """Draw each item from a random one of several pipes, until all have ended.

    Args:
        pipes_to_weights_dict: The weight of each pipe, above 0.
        seed: The seed of the draws.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> weights = {IterableWrapper("aaa"): 3, IterableWrapper("b"): 1}
        >>> "".join(sp.datapipes.iter.SampleMultiplexer(weights, seed=0))
        'abaa'
    """

    def __init__(self, pipes_to_weights_dict: Mapping[Any, float], seed: int | None = None) -> None:
        pipes, weights = pipes_to_weights_dict, list(pipes_to_weights_dict.values())
        if not weights or min(weights) <= 0:
            raise ValueError(f"SampleMultiplexer takes weights above 0, not {weights}")
        self.datapipe = mix(list(map(as_datapipe, pipes)), weights, seed=seed, stop="all")


class Sampler(Form[Any]):
    """Yield the indices, not the items, that one of torch's samplers draws.

    Args:
        datapipe: The sampler's `data_source`. It must have a length.
        sampler: The sampler's class.
        sampler_args: The sampler's other positional arguments.
        sampler_kwargs: The sampler's keyword arguments.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> list(sp.datapipes.iter.Sampler(IterableWrapper("abc")))
        [0, 1, 2]
    """

    def __init__(
        self,
        datapipe: Any,
        sampler: Any = SequentialSampler,
        sampler_args: tuple[Any, ...] | None = None,
        sampler_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        length = len(datapipe)  # raises now if the DataPipe has no length
        args, kwargs = sampler_args or (), sampler_kwargs or {}
        source = graph_of(sampler(*args, data_source=datapipe, **kwargs))
        if type(source) is Stream:
            source = SamplerSource((), source.data, length=length, args=args, kwargs=kwargs)
        self.datapipe = as_datapipe(Pipe(source))
