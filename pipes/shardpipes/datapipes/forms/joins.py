"""The functional forms with several inputs or several outputs."""

import copy as copying
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar

from shardpipes import checks
from shardpipes.core.graph import sharing_rows
from shardpipes.core.stage import Stage
from shardpipes.datapipes.forms.shared import Forms, Next, graph_of, pipes_of, typed
from shardpipes.datapipes.joins import KeyedZip, MuxLongest, ZipLongest, rejoined
from shardpipes.datapipes.map import IterToMapConverter, MapDataPipe, kept_columns
from shardpipes.datapipes.random_stages import SubsetOfTotal
from shardpipes.pipe import inputs_of
from shardpipes.plan.rules import check_join
from shardpipes.plan.subsets import SplitKey, add_split, has_fixed_positions
from shardpipes.stages.positional import Stride

T_co = TypeVar("T_co", covariant=True)

_COPIES = {"shallow": copying.copy, "deep": copying.deepcopy}


class JoinForms(Forms[T_co]):
    """The chain methods that join pipes or split a pipe."""

    if TYPE_CHECKING:

        def zip_with_map(
            self, map_datapipe: Any, key_fn: Any, *args: Any, **kwargs: Any
        ) -> Next: ...

    def concat(self, *datapipes: Any) -> Next:
        """This pipe's items, followed by those of each other pipe.

        Args:
            *datapipes: The others.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([1]).concat(IterableWrapper([2, 3])))
            [1, 2, 3]
        """
        return typed(super().concat(*pipes_of(datapipes)))

    def mux(self, *datapipes: Any) -> Next:
        """One item of each pipe in turn, until the shortest ends.

        Args:
            *datapipes: The others.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> "".join(IterableWrapper("abc").mux(IterableWrapper("12")))
            'a1b2'
        """
        return typed(super().mux(*pipes_of(datapipes)))

    def mux_longest(self, *datapipes: Any) -> Next:
        """One item of each pipe in turn, until all have ended.

        Args:
            *datapipes: The others.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> "".join(IterableWrapper("abc").mux_longest(IterableWrapper("12")))
            'a1b2c'
        """
        return self._then(MuxLongest(inputs_of("mux_longest", (self, *pipes_of(datapipes)))))

    def zip(self, *datapipes: Any) -> Next:
        """Tuples of one item of each pipe. Maps of one pipe, as after `unzip`, run it only once.

        Args:
            *datapipes: The others, which must be shuffled and split as this one is.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper("ab").zip(IterableWrapper(range(3))))
            [('a', 0), ('b', 1)]
        """
        others = list(pipes_of(datapipes))
        if (stage := rejoined(inputs_of("zip", (self, *others)))) is not None:
            return self._then(stage)
        return typed(super().zip(*others))

    def zip_longest(self, *datapipes: Any, fill_value: Any = None) -> Next:
        """As `zip`, until all pipes have ended.

        Args:
            *datapipes: The others.
            fill_value: Replaces the item of a pipe that has ended.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper("ab").zip_longest(IterableWrapper([1])))
            [('a', 1), ('b', None)]
        """
        inputs = inputs_of("zip_longest", (self, *pipes_of(datapipes)))
        return self._then(ZipLongest(inputs, fill_value))

    def zip_with_iter(
        self,
        ref_datapipe: Any,
        key_fn: Callable[[Any], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10_000,
        merge_fn: Callable[[Any, Any], Any] | None = None,
    ) -> Next:
        """Pair each item with the other pipe's item that has the same key, or raise.

        Args:
            ref_datapipe: The other pipe. Unless it is sharded, each worker reads all of it.
            key_fn: Gives an item's key.
            ref_key_fn: Gives the key of the other's items; by default `key_fn`.
            keep_key: Yield `(key, pair)`.
            buffer_size: How many of the other pipe's items may wait for a match, or None for any.
            merge_fn: Makes one item of the two.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([1, 2]).zip_with_iter(IterableWrapper(["2", "1"]), int))
            [(1, '1'), (2, '2')]
        """
        inputs = self._graph, graph_of(ref_datapipe)
        if inputs[1].sharded:
            check_join("zip_with_iter", inputs)
        stage = KeyedZip(
            inputs,
            checks.function("key_fn", key_fn),
            key_fn if ref_key_fn is None else checks.function("ref_key_fn", ref_key_fn),
            None if merge_fn is None else checks.function("merge_fn", merge_fn),
            keep_key,
            checks.optional_integer("buffer_size", buffer_size),
        )
        return self._then(stage)

    def fork(self, num_instances: int, buffer_size: int = 1000, copy: str | None = None) -> Any:
        """Pipes that each read the data for themselves.

        Args:
            num_instances: How many. For 1, the result is that pipe and no list.
            buffer_size: Has no effect.
            copy: "shallow" or "deep", to give each its own copies of the items.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> [list(pipe) for pipe in IterableWrapper("ab").fork(2)]
            [['a', 'b'], ['a', 'b']]
        """
        forks = super().fork(num_instances)
        if checks.choice("copy", copy, (None, *_COPIES)):
            forks = [fork.map(_COPIES[str(copy)]) for fork in forks]
        return forks[0] if len(forks) == 1 else forks

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[Any]:
        """Sort the items into pipes. Each reads the data for itself.

        Args:
            num_instances: How many.
            classifier_fn: Gives the number of an item's pipe.
            drop_none: Leave out the items for which that is None.
            buffer_size: Has no effect.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> [list(pipe) for pipe in IterableWrapper(range(5)).demux(2, lambda x: x % 2)]
            [[0, 2, 4], [1, 3]]
        """
        return super().demux(num_instances, classifier_fn, drop_none)

    def round_robin_demux(self, num_instances: int, buffer_size: int = 1000) -> list[Next]:
        """Pipes that get the items in turn. Each reads the data for itself.

        Args:
            num_instances: How many.
            buffer_size: Has no effect.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> [list(pipe) for pipe in IterableWrapper("abc").round_robin_demux(2)]
            [['a', 'c'], ['b']]
        """
        count = checks.integer("num_instances", num_instances)
        return [self._then(Stride((self._graph,), first, count)) for first in range(count)]

    def unzip(
        self,
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> list[Next]:
        """A pipe for each column of the items. Each reads the data for itself.

        Args:
            sequence_length: The number of columns in an item.
            buffer_size: Has no effect.
            columns_to_skip: The columns that get no pipe.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> [list(column) for column in IterableWrapper([(1, "a"), (2, "b")]).unzip(2)]
            [[1, 2], ['a', 'b']]
        """
        return [
            typed(self).map(itemgetter(column))
            for column in kept_columns(sequence_length, columns_to_skip)
        ]

    def random_split(
        self,
        weights: Mapping[Any, float] | Sequence[float],
        seed: int,
        total_length: int | None = None,
        target: Any = None,
        *,
        key: SplitKey = None,
    ) -> Any:
        """Split into subsets that share no item. Each has `override_seed`.

        Args:
            weights: Their shares, in a dict by name, or in a list.
            seed: Decides the members.
            total_length: Makes the sizes exact on an uncounted pipe too, if no shuffle or shard
                comes before. Every worker then reads all of that pipe, and it needs no `key`, as
                another number of items is an error.
            target: The name of the one subset to return, in place of a list of all.
            key: As for `Pipe.random_split`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> weights = {"train": 4, "valid": 1}
            >>> train, valid = IterableWrapper(range(10)).random_split(weights, seed=0)
            >>> len(train), len(valid)
            (8, 2)
        """
        subsets = self._reseedable_subsets(weights, seed, total_length, key)
        names = list(weights if isinstance(weights, Mapping) else range(len(weights)))
        if target is None:
            return subsets
        if target not in names:
            raise KeyError(f"target={target!r} is not among the weights, which are for {names}")
        return subsets[names.index(target)]

    def _reseedable_subsets(
        self, weights: Any, seed: int, total_length: int | None, key: SplitKey
    ) -> list[Any]:
        """Make the subsets, each with a function that `override_seed` rebuilds its stage with."""
        shares = checks.weights(weights.values() if isinstance(weights, Mapping) else weights)
        seed = checks.integer("seed", seed, None)
        total = checks.optional_integer("total_length", total_length, 0)
        subsets = []
        for index in range(len(shares)):
            subset = partial(_subset, self._graph, shares, index, total, key)
            subsets.append(pipe := self._then(subset(seed)))
            vars(pipe)["_with_split_seed"] = subset
        return subsets

    def override_seed(self, seed: int) -> Next:
        """Draw this subset of `random_split` again with another seed, and return it.

        Args:
            seed: The seed to draw it with.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> valid = IterableWrapper(range(10)).random_split([4, 1], seed=0, target=1)
            >>> list(valid), list(valid.override_seed(1))
            ([0, 7], [4, 6])
        """
        if (subset := vars(self).get("_with_split_seed")) is None:
            raise TypeError("override_seed works only on a pipe that random_split returned")
        self._runtime.replace(subset(checks.integer("seed", seed, None)))
        return typed(self)

    def to_map_datapipe(self, key_value_fn: Callable[[Any], Any] | None = None) -> MapDataPipe[Any]:
        """A table of this pipe's `(key, value)` items. Each worker reads all of them.

        Args:
            key_value_fn: Makes such a pair of an item.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> IterableWrapper([("a", 1), ("b", 2)]).to_map_datapipe()["b"]
            2
        """
        return IterToMapConverter(self, key_value_fn)


def _subset(
    graph: Stage, shares: Sequence[float], index: int, total: int | None, key: SplitKey, seed: int
) -> Stage:
    """Make one subset's stage, with an exact size if `total` is needed and usable for that."""
    by_place = key in (None, "place") and not sharing_rows(graph)
    if total is None or not by_place or graph.counted or not has_fixed_positions(graph):
        return add_split(graph, shares, index, seed, key)
    add_split(graph, shares, index, seed, "place")  # It raises if the subsets would overlap.
    return SubsetOfTotal((graph,), shares, index, seed, total)
