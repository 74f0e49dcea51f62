"""The chain methods that join several pipes into one, or split one pipe into several."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from shardpipes import checks
from shardpipes.pipe.chaining import inputs_of
from shardpipes.pipe.items import ItemMethods
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages import lookups
from shardpipes.stages.concat import Concat
from shardpipes.stages.elementwise import Filter
from shardpipes.stages.lockstep import Mux, Zip

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")


class JoinMethods(ItemMethods[T_co]):
    """The methods of `Pipe` that join and split pipes."""

    def concat(self, *others: "Pipe[U]") -> "Pipe[T_co | U]":
        """Yield this pipe's items, and then the items of each other pipe.

        Args:
            *others: The pipes that follow.

        Examples:
            >>> list(sp.source([1, 2]).concat(sp.source([3])))
            [1, 2, 3]
        """
        # Unlike `_then`, this skips planning. A concat can't fail a check that its inputs passed,
        # and planning at every step of a long chain would be slow.
        return self._new_pipe(Concat(inputs_of("concat", (self, *others))))

    @overload
    def zip(self, second: "Pipe[U]", /) -> "Pipe[tuple[T_co, U]]": ...

    @overload
    def zip(self, second: "Pipe[U]", third: "Pipe[V]", /) -> "Pipe[tuple[T_co, U, V]]": ...

    @overload
    def zip(self, *others: "Pipe[Any]") -> "Pipe[tuple[Any, ...]]": ...

    def zip(self, *others: "Pipe[Any]") -> "Pipe[tuple[Any, ...]]":
        """Yield tuples with one item of each pipe, until the shortest pipe ends.

        Args:
            *others: Pipes that are shuffled and split as this one is.

        Examples:
            >>> list(sp.source([1, 2]).zip(sp.source(["a", "b"])))
            [(1, 'a'), (2, 'b')]
        """
        return self._then(Zip(inputs_of("zip", (self, *others))))

    def mux(self, *others: "Pipe[U]") -> "Pipe[T_co | U]":
        """Yield one item of each pipe in turn, until the shortest pipe ends.

        Args:
            *others: The pipes that take turns with this one.

        Examples:
            >>> list(sp.source([1, 2]).mux(sp.source(["a", "b"])))
            [1, 'a', 2, 'b']
        """
        return self._then(Mux(inputs_of("mux", (self, *others))))

    def zip_with_map(
        self,
        map_datapipe: Any,
        key_fn: Callable[[T_co], Any],
        merge_fn: Callable[[T_co, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> "Pipe[Any]":
        """Yield `(item, map_datapipe[key_fn(item)])`.

        Args:
            map_datapipe: A dict, a list or the like; not a pipe.
            key_fn: A function that returns an item's key in `map_datapipe`.
            merge_fn: Yield `merge_fn(item, value)` instead of the pair.
            keep_key: Yield `(key, result)`.

        Examples:
            >>> list(sp.source(["Cat"]).zip_with_map({"cat": 0, "dog": 1}, str.lower))
            [('Cat', 0)]
        """
        if isinstance(map_datapipe, BasePipe) or not hasattr(map_datapipe, "__getitem__"):
            raise TypeError(f"map_datapipe must be a dict or the like, not {map_datapipe!r}")
        key_fn = checks.function("key_fn", key_fn)
        return self.map(partial(lookups.looked_up, map_datapipe, key_fn, merge_fn, keep_key))

    def fork(self, num_instances: int) -> "list[Pipe[T_co]]":
        """Copies of this pipe. Each reads the data for itself, so nothing is buffered.

        Args:
            num_instances: The number of copies.

        Examples:
            >>> [list(copy) for copy in sp.source([1, 2]).fork(2)]
            [[1, 2], [1, 2]]
        """
        return [
            self._then(self._graph) for _ in range(checks.integer("num_instances", num_instances))
        ]

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[T_co], int | None],
        drop_none: bool = False,
    ) -> "list[Pipe[T_co]]":
        """Sort the items into several pipes. Each reads the data for itself.

        Args:
            num_instances: The number of pipes.
            classifier_fn: A function that returns the number of an item's pipe, from 0.
            drop_none: Leave out the items for which it returns None, instead of raising.

        Examples:
            >>> [list(part) for part in sp.source(range(5)).demux(2, lambda x: x % 2)]
            [[0, 2, 4], [1, 3]]
        """
        count = checks.integer("num_instances", num_instances)
        route = partial(lookups.routed_to, checks.function("classifier_fn", classifier_fn))
        return [
            self._then(
                Filter((self._graph,), partial(route, branch, count, drop_none), {"branch": branch})
            )
            for branch in range(count)
        ]
