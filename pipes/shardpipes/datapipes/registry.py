"""The `functional_datapipe` decorator, which adds a chain method to all DataPipes."""

from collections.abc import Callable
from typing import TypeVar

from shardpipes.datapipes.base import IterDataPipe
from shardpipes.datapipes.map import MapDataPipe

T = TypeVar("T", bound=type)


def functional_datapipe(name: str) -> Callable[[T], T]:
    """Make a DataPipe class a chain method of all DataPipes of its kind.

    Args:
        name: The method's name, which must not be taken yet.

    Examples:
        >>> from shardpipes.datapipes.iter import IterableWrapper
        >>> @sp.datapipes.functional_datapipe("doubled")
        ... class Doubler(sp.datapipes.iter.IterDataPipe):
        ...     def __init__(self, source):
        ...         self.source = source
        ...     def __iter__(self):
        ...         return (2 * x for x in self.source)
        >>> list(IterableWrapper([1, 2]).doubled())
        [2, 4]
    """

    def register(cls: T) -> T:
        for base in (IterDataPipe, MapDataPipe):
            if isinstance(cls, type) and issubclass(cls, base):
                base.register_datapipe_as_function(name, cls)
                return cls
        raise TypeError(
            f"functional_datapipe takes a subclass of shardpipes.datapipes' IterDataPipe or "
            f"MapDataPipe, not {cls!r}; import its base class from there too"
        )

    return register
