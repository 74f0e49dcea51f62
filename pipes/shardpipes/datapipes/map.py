"""torchdata's map-style DataPipes: data sets that are read by index or key."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch.utils.data import Dataset

from shardpipes import checks
from shardpipes.datapipes import functions
from shardpipes.datapipes.forms.shared import copied
from shardpipes.datapipes.sources import ChosenItems
from shardpipes.errors import warn
from shardpipes.pipe import Pipe
from shardpipes.stages.expand import itself

if TYPE_CHECKING:
    from shardpipes.datapipes.base import IterDataPipe

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]

T_co = TypeVar("T_co", covariant=True)


class MapDataPipe(Dataset[T_co]):
    """The base class of map-style DataPipes. Subclasses have `__getitem__` and `__len__`.

    Examples:
        >>> from shardpipes.datapipes.map import SequenceWrapper
        >>> squares = SequenceWrapper(range(5)).map(lambda x: x * x)
        >>> squares[3], list(squares.batch(2))
        (9, [[0, 1], [4, 9], [16]])
    """

    functions: ClassVar[dict[str, Any]] = {}

    @classmethod
    def register_datapipe_as_function(cls, name: str, kind: type, /) -> None:
        """Do what `functional_datapipe` does.

        Args:
            name: The new method's name.
            kind: The class that the method calls.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> class Firsts(sp.datapipes.map.Mapper):
            ...     def __init__(self, source):
            ...         super().__init__(source, lambda item: item[0])
            >>> Firsts.register_datapipe_as_function("firsts", Firsts)
            >>> SequenceWrapper(["ab", "cd"]).firsts()[1]
            'c'
        """
        functions.register(MapDataPipe, name, kind)

    def __getattr__(self, name: str) -> Any:
        if name in self.functions:
            return partial(self.functions[name], self)
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self
        )

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} has no __len__")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T_co]:
        return (self[index] for index in range(len(self)))

    def map(self, fn: Callable[[T_co], Any] = itself) -> "MapDataPipe[Any]":
        """Change each item when it is read.

        Args:
            fn: Gives the new item.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> SequenceWrapper("ab").map(str.upper)[1]
            'B'
        """
        return Mapper(self, fn)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = list
    ) -> "MapDataPipe[Any]":
        """Lists of neighbouring items.

        Args:
            batch_size: The items in each.
            drop_last: Leave out a last one that is not full.
            wrapper_class: Is called on each list.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> SequenceWrapper(range(5)).batch(2)[1]
            [2, 3]
        """
        return Batcher(self, batch_size, drop_last, wrapper_class)

    def concat(self, *datapipes: Any) -> "MapDataPipe[Any]":
        """This DataPipe's items, followed by those of each other DataPipe.

        Args:
            *datapipes: The others.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> SequenceWrapper("ab").concat(SequenceWrapper("cd"))[2]
            'c'
        """
        return Concater(self, *datapipes)

    def zip(self, *datapipes: Any) -> "MapDataPipe[tuple[Any, ...]]":
        """Tuples of the items that have the same index.

        Args:
            *datapipes: The others.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> SequenceWrapper("ab").zip(SequenceWrapper(range(2)))[1]
            ('b', 1)
        """
        return Zipper(self, *datapipes)

    def in_memory_cache(self) -> "MapDataPipe[T_co]":
        """Keep each item in this process once it is made.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> SequenceWrapper("ab").map(str.upper).in_memory_cache()[0]
            'A'
        """
        return InMemoryCacheHolder(self)

    def unzip(
        self, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> "list[MapDataPipe[Any]]":
        """A DataPipe for each column of the items.

        Args:
            sequence_length: The number of columns in an item.
            columns_to_skip: The columns that get no DataPipe.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> [list(column) for column in SequenceWrapper([(1, "a"), (2, "b")]).unzip(2)]
            [[1, 2], ['a', 'b']]
        """
        return [
            Mapper(self, itemgetter(column))
            for column in kept_columns(sequence_length, columns_to_skip)
        ]

    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> "IterDataPipe[T_co]":
        """A counted `IterDataPipe` over the items.

        Args:
            indices: The indices of the items to yield; by default all.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> list(SequenceWrapper({"a": 1, "b": 2}).to_iter_datapipe(["b"]))
            [2]
        """
        from shardpipes.datapipes.base import as_datapipe

        if indices is None:
            return as_datapipe(self)
        keys = list(indices)
        return as_datapipe(Pipe(ChosenItems((), Mapper(keys, self.__getitem__), indices=keys)))

    def shuffle(self, *, indices: Iterable[Any] | None = None) -> "IterDataPipe[T_co]":
        """`to_iter_datapipe(indices).shuffle()`.

        Args:
            indices: The indices of the items to yield; by default all.

        Examples:
            >>> from shardpipes.datapipes.map import SequenceWrapper
            >>> list(SequenceWrapper(range(5)).shuffle())
            [0, 3, 4, 2, 1]
        """
        return self.to_iter_datapipe(indices).shuffle()


def kept_columns(sequence_length: int, columns_to_skip: Sequence[int] | None) -> list[int]:
    """Return the indices of the columns that `unzip` makes a DataPipe for."""
    columns = range(checks.integer("sequence_length", sequence_length))
    if not (indices := [column for column in columns if column not in (columns_to_skip or ())]):
        raise ValueError(f"columns_to_skip={columns_to_skip} leaves none of the columns")
    return indices


class SequenceWrapper(MapDataPipe[T_co]):
    """Start a map-style chain.

    Args:
        sequence: A sequence or a dict.
        deepcopy: Work on a copy of it.

    Examples:
        >>> from shardpipes.datapipes.map import SequenceWrapper
        >>> SequenceWrapper({"a": 1})["a"]
        1
    """

    def __init__(self, sequence: Any, deepcopy: bool = True) -> None:
        self.sequence = copied(sequence) if deepcopy else sequence

    def __getitem__(self, index: Any) -> Any:
        return self.sequence[index]

    def __len__(self) -> int:
        return len(self.sequence)


class Mapper(MapDataPipe[T_co]):
    """The class form of `map`.

    Args:
        datapipe: The input.
        fn: Gives the new item.

    Examples:
        >>> sp.datapipes.map.Mapper("ab", str.upper)[1]
        'B'
    """

    def __init__(self, datapipe: Any, fn: Callable[[Any], T_co] = itself) -> None:
        self.datapipe, self.fn = datapipe, checks.function("fn", fn)

    def __getitem__(self, index: Any) -> T_co:
        return self.fn(self.datapipe[index])

    def __len__(self) -> int:
        return len(self.datapipe)


class Batcher(MapDataPipe[Any]):
    """The class form of `batch`.

    Args:
        datapipe: The input.
        batch_size: The items in each batch.
        drop_last: Leave out a last one that is not full.
        wrapper_class: Is called on each list.

    Examples:
        >>> sp.datapipes.map.Batcher(range(5), 2)[1]
        [2, 3]
    """

    def __init__(
        self, datapipe: Any, batch_size: int, drop_last: bool = False, wrapper_class: Any = list
    ) -> None:
        self.datapipe, self.batch_size = datapipe, checks.integer("batch_size", batch_size)
        self.drop_last, self.wrapper_class = drop_last, wrapper_class

    def __getitem__(self, index: int) -> Any:
        start = range(len(self))[index] * self.batch_size
        members = range(start, min(start + self.batch_size, len(self.datapipe)))
        return self.wrapper_class([self.datapipe[member] for member in members])

    def __len__(self) -> int:
        whole, rest = divmod(len(self.datapipe), self.batch_size)
        return whole + bool(rest and not self.drop_last)


class _Join(MapDataPipe[T_co]):
    """The base of the map-style DataPipes that have several inputs."""

    def __init__(self, *datapipes: Any) -> None:
        if not datapipes or any(isinstance(datapipe, Pipe) for datapipe in datapipes):
            raise TypeError(f"{type(self).__name__} takes one or more map-style DataPipes")
        self.datapipes = datapipes


class Concater(_Join[T_co]):
    """The class form of `concat`.

    Args:
        *datapipes: The inputs.

    Examples:
        >>> sp.datapipes.map.Concater("ab", "cd")[2]
        'c'
    """

    def __getitem__(self, index: int) -> Any:
        offset = range(len(self))[index]
        for datapipe in self.datapipes:
            if offset < len(datapipe):
                return datapipe[offset]
            offset -= len(datapipe)

    def __len__(self) -> int:
        return sum(map(len, self.datapipes))


class Zipper(_Join[tuple[Any, ...]]):
    """The class form of `zip`.

    Args:
        *datapipes: The inputs.

    Examples:
        >>> sp.datapipes.map.Zipper("ab", "cd")[1]
        ('b', 'd')
    """

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        if isinstance(index, int) and index < 0:  # the inputs may differ in length
            index = range(len(self))[index]
        return tuple(datapipe[index] for datapipe in self.datapipes)

    def __len__(self) -> int:
        return min(map(len, self.datapipes))


class InMemoryCacheHolder(MapDataPipe[T_co]):
    """The class form of `in_memory_cache`.

    Args:
        source_dp: The input.

    Examples:
        >>> sp.datapipes.map.InMemoryCacheHolder("ab")[0]
        'a'
    """

    def __init__(self, source_dp: Any) -> None:
        self.source_dp = source_dp
        self.cache: dict[Any, T_co] = {}

    def __getitem__(self, index: Any) -> T_co:
        if index not in self.cache:
            self.cache[index] = self.source_dp[index]
        return self.cache[index]

    def __len__(self) -> int:
        return len(self.source_dp)


class IterToMapConverter(MapDataPipe[Any]):
    """The class form of `to_map_datapipe`. It reads the whole pipe when it is first used.

    Args:
        datapipe: A pipe of `(key, value)`.
        key_value_fn: Makes such a pair of an item.

    Examples:
        >>> sp.datapipes.map.IterToMapConverter([("a", 1)])["a"]
        1
    """

    def __init__(self, datapipe: Any, key_value_fn: Callable[[Any], Any] | None = None) -> None:
        # With its shard, each worker would get only a part of the table.
        self.datapipe = datapipe.unsharded() if isinstance(datapipe, Pipe) else datapipe
        self.key_value_fn = checks.function("key_value_fn", key_value_fn or itself)

    @cached_property
    def _table(self) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        repeated = []
        for key, value in map(self.key_value_fn, self.datapipe):
            if key in table:
                repeated.append(key)
            table[key] = value
        if repeated:
            warn(f"to_map_datapipe keeps only the last value of {reprlib.repr(repeated)}")
        return table

    def __getitem__(self, index: Any) -> Any:
        if index not in self._table:
            raise IndexError(f"the DataPipe has no key {index!r}")
        return self._table[index]

    def __len__(self) -> int:
        return len(self._table)


class Shuffler:
    """The class form of `shuffle`. It gives an `IterDataPipe`.

    Args:
        datapipe: The input.
        indices: The indices of the items to yield; by default all.

    Examples:
        >>> list(sp.datapipes.map.Shuffler(range(5)))
        [0, 3, 4, 2, 1]
    """

    def __new__(cls, datapipe: Any, *, indices: Iterable[Any] | None = None) -> Any:
        return Mapper(datapipe).shuffle(indices=indices)


class UnZipper:
    """The class form of `unzip`. It gives a list of DataPipes.

    Args:
        source_datapipe: The input.
        sequence_length: The number of columns in an item.
        columns_to_skip: The columns that get no DataPipe.

    Examples:
        >>> [list(column) for column in sp.datapipes.map.UnZipper([(1, "a")], 2)]
        [[1], ['a']]
    """

    def __new__(
        cls,
        source_datapipe: Any,
        sequence_length: int,
        columns_to_skip: Sequence[int] | None = None,
    ) -> Any:
        return Mapper(source_datapipe).unzip(sequence_length, columns_to_skip)
