"""The functional forms that work on each item or batch by itself."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import default_collate

from shardpipes import checks
from shardpipes.datapipes import rows
from shardpipes.datapipes.concurrent import Awaiting, Initialised
from shardpipes.datapipes.forms.shared import Forms, Next, typed
from shardpipes.datapipes.lengths import LengthOf, StatedLength
from shardpipes.errors import warn
from shardpipes.stages import fields
from shardpipes.stages.expand import FlatMap, itself
from shardpipes.torch_compat.torch_workers import pinned

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class _Multiplies(FlatMap):
    """A flatmap that yields `times` outputs for each item, and so has a nominal length."""

    times: int = 1

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"times": None if self.batch_size else self.times}

    def nominal_length(self, of: LengthOf) -> int:
        return of(self.parent) * self.times


def _repeated(times: int, item: Any) -> Iterable[Any]:
    return repeat(item, times)


def _as_list(*columns: Any) -> list[Any]:
    return list(columns)


class ItemForms(Forms[T_co]):
    """The chain methods that work on each item or batch by itself."""

    if TYPE_CHECKING:

        def map(self, fn: Callable[..., Any], *columns: Any, **options: Any) -> Next: ...
        def flatmap(self, fn: Any = None, input_col: Any = None) -> Next: ...
        def enumerate(self, starting_index: int = 0) -> Next: ...
        def prefetch(self, buffer_size: int = 10) -> Next: ...

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> Next:
        """Keep the items for which `filter_fn` is true.

        Args:
            filter_fn: Is given each item, or its `input_col`.
            input_col: An index or key, or a list of them, to pass only those.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(5)).filter(filter_fn=lambda x: x % 2))
            [1, 3]
        """
        return typed(super().filter(checks.function("filter_fn", filter_fn), input_col))

    def collate(self, conversion: Any = None, collate_fn: Any = None) -> Next:  # type: ignore[override]
        """Merge each batch, by default with torch's `default_collate`.

        Args:
            conversion: A function of a batch.
            collate_fn: Another name for `conversion`. It wins if both are given.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(4)).batch(2).collate())
            [tensor([0, 1]), tensor([2, 3])]
        """
        conversion = default_collate if conversion is None else conversion
        return typed(super().collate(conversion if collate_fn is None else collate_fn))

    def map_batches(self, fn: Callable[..., Any], batch_size: int, input_col: Any = None) -> Next:
        """Call `fn` on lists of items, and yield its results singly.

        Args:
            fn: Returns any number of results.
            batch_size: The items in each list.
            input_col: An index or key, or a list of them, to give `fn` only those of each item.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(4)).map_batches(reversed, batch_size=2))
            [1, 0, 3, 2]
        """
        if input_col is None:
            return typed(super().map_batches(fn, batch_size))
        pick = _as_list if isinstance(input_col, list | tuple) else itself
        stage: Any = (
            self.map(fields.field_reader(pick, input_col)).map_batches(fn, batch_size)._graph
        )
        return self._then(replace(stage, options={"input_col": input_col}))

    def threadpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., Any] | None = None,
        initargs: Sequence[Any] = (),
        thread_name_prefix: str = "",
    ) -> Next:
        """`map` in threads, keeping the order.

        Args:
            fn: Is given each item, or its `input_col`.
            input_col: As for `map`.
            output_col: As for `map`.
            scheduled_tasks: A bound on the threads.
            max_workers: The threads; by default as many as `ThreadPoolExecutor` has.
            initializer: Is called once in each thread.
            initargs: The arguments of `initializer`.
            thread_name_prefix: Has no effect.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([-1, -2]).threadpool_map(abs, max_workers=2))
            [1, 2]
        """
        default_threads = min(32, (os.cpu_count() or 1) + 4)  # ThreadPoolExecutor's default
        threads = checks.optional_integer("max_workers", max_workers) or default_threads
        threads = min(threads, checks.integer("scheduled_tasks", scheduled_tasks))
        if initializer is not None:
            fn = Initialised(checks.function("fn", fn), partial(initializer, *initargs))
        return self.map(fn, input_col, output_col, num_threads=threads)

    def async_map_batches(
        self,
        async_fn: Callable[..., Any],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> Next:
        """Await a coroutine for a batch of items at once. Each batch has an event loop.

        Args:
            async_fn: Is given each item, or its `input_col`.
            batch_size: The items that are awaited together.
            input_col: As for `map`.
            output_col: As for `map`.
            max_concurrency: The most that run at a time.
            flatten: If false, yield each batch's results as a list.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> async def doubled(x):
            ...     return 2 * x
            >>> list(IterableWrapper(range(3)).async_map_batches(doubled, batch_size=2))
            [0, 2, 4]
        """
        awaiting = Awaiting(
            fields.field_reader(checks.function("async_fn", async_fn), input_col),
            fields.result_storer(input_col, output_col),
            checks.integer("max_concurrency", max_concurrency),
        )
        size = checks.integer("batch_size", batch_size)
        if not flatten:
            return typed(self.batch(size).map(awaiting))
        return self._then(_Multiplies((self._graph,), awaiting, "async_map_batches", size))

    def repeat(self, times: int) -> Next:
        """Yield each item several times in a row.

        Args:
            times: How often.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper("ab").repeat(2))
            ['a', 'a', 'b', 'b']
        """
        times = checks.integer("times", times)
        return self._then(
            _Multiplies((self._graph,), partial(_repeated, times), "repeat", times=times)
        )

    def drop(self, indices: Any) -> Next:
        """Leave out parts of each tuple, list or dict.

        Args:
            indices: An index or key, or a list of them.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([(1, 2, 3)]).drop(1))
            [(1, 3)]
        """
        return self.map(partial(rows.drop, indices))

    def slice(self, index: Any, stop: int | None = None, step: int | None = None) -> Next:
        """Keep parts of each tuple, list or dict.

        Args:
            index: Where a slice starts, or a dict's key, or a list of indices or keys.
            stop: Where the slice ends.
            step: The slice's step.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([(1, 2, 3)]).slice(0, 2))
            [(1, 2)]
        """
        return self.map(partial(rows.sliced, index, stop, step))

    def flatten(self, indices: Any = None) -> Next:
        """Open one level of nesting in each tuple, list or dict.

        Args:
            indices: An index or key, or a list of them; by default all.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([(1, (2, 3))]).flatten())
            [(1, 2, 3)]
        """
        return self.map(partial(rows.flatten, indices))

    def add_index(self, index_name: str = "index") -> Next:
        """Give each dict its number, as `enumerate` counts.

        Args:
            index_name: The key for the number.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([{"a": 7}]).add_index())
            [{'a': 7, 'index': 0}]
        """
        return self.enumerate().map(partial(rows.add_index, index_name))

    def rows2columnar(self, column_names: Sequence[str] | None = None) -> Next:
        """Turn each batch into a dict of lists. A key that some rows lack has a shorter list.

        Args:
            column_names: The keys to keep of dicts, or names for the fields of lists and tuples.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> dict(IterableWrapper([(1, 2), (3, 4)]).batch(2).rows2columnar(["x", "y"])[0])
            {'x': [1, 3], 'y': [2, 4]}
        """
        return self.map(partial(rows.rows2columnar, column_names))

    def set_length(self, length: int) -> Next:
        """State a length. The items stay the same.

        Args:
            length: What `len` gives.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> len(IterableWrapper(range(5)).filter(bool).set_length(4))
            4
        """
        return self._then(StatedLength((self._graph,), checks.integer("length", length, 0)))

    def in_memory_cache(self, size: int | None = None) -> Next:
        """Keep each sample in this process once it is made.

        Args:
            size: Has no effect, and gives a warning. The cache has no limit.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper("ab").map(str.upper).in_memory_cache())
            ['A', 'B']
        """
        if size is not None:
            warn(f"in_memory_cache keeps every sample, even beyond size={size} megabytes")
        return typed(super().in_memory_cache())

    def pin_memory(self, device: Any = None, pin_memory_fn: Any = None) -> Next:
        """Pin each item's tensors, if there is an accelerator. It raises in a worker.

        Args:
            device: Is passed to `pin_memory_fn`.
            pin_memory_fn: Is called with the item and `device`, in place of torch's.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([torch.ones(1)]).pin_memory())
            [tensor([1.])]
        """
        pin = pinned if pin_memory_fn is None else checks.function("pin_memory_fn", pin_memory_fn)
        return self.map(partial(_with_device, pin, device))


def _with_device(pin: Callable[[Any, Any], Any], device: Any, item: Any) -> Any:
    return pin(item, device)
