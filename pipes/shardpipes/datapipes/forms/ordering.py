"""The functional forms that shuffle, shard, cut and group."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import get_worker_info

from shardpipes import checks
from shardpipes.datapipes.forms.shared import Forms, Next, typed
from shardpipes.datapipes.random_stages import InBatchShuffle, ShuffledBuckets, ShuffledFlatMap
from shardpipes.loader.fullsync import FullSync
from shardpipes.stages import fields
from shardpipes.stages.expand import itself

T_co = TypeVar("T_co", covariant=True)


class OrderForms(Forms[T_co]):
    """The chain methods that shuffle, shard, cut and group."""

    if TYPE_CHECKING:

        def unbatch(self, unbatch_level: int = 1) -> Next: ...
        def cycle(self, count: int | None = None) -> Next: ...
        def groupby(self, group_key_fn: Callable[[Any], Any], **options: Any) -> Next: ...

    def shuffle(self, *, unbatch_level: int = 0, **options: Any) -> Next:
        """`Pipe.shuffle`.

        Args:
            unbatch_level: The levels of `batch` to undo first.
            **options: The arguments of `Pipe.shuffle`, such as `buffer_size`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(5)).shuffle(seed=1))
            [2, 3, 1, 0, 4]
        """
        if unbatch_level:
            return self.unbatch(unbatch_level).shuffle(**options)
        return typed(super().shuffle(**options))

    def sharding_filter(self, sharding_group_filter: Any = None, **options: Any) -> Next:
        """`Pipe.sharding_filter`.

        Args:
            sharding_group_filter: With torch's `MULTIPROCESSING` priority, split over workers
                alone.
            **options: The arguments of `Pipe.sharding_filter`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(5)).sharding_filter(rank=1, world_size=2))
            [1, 3]
        """
        if getattr(sharding_group_filter, "name", None) != "MULTIPROCESSING":
            return typed(super().sharding_filter(**options))
        if self._graph.sharded:
            return self._then(self._graph)
        return typed(super().sharding_filter(rank=0, world_size=1, **options))

    def sharding_round_robin_dispatch(self, sharding_group_filter: Any = None) -> Next:
        """`sharding_filter`. What comes before it runs in each worker, and not once for all.

        Args:
            sharding_group_filter: As for `sharding_filter`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(3)).sharding_round_robin_dispatch())
            [0, 1, 2]
        """
        return self.sharding_filter(sharding_group_filter)

    def batch(
        self,
        batch_size: int,
        drop_last: bool = False,
        wrapper_class: Any = list,
        *,
        unique: Callable[[T_co], Any] | None = None,
    ) -> Next:
        """Yield lists of items.

        Args:
            batch_size: The items in each.
            drop_last: Leave out a last one that is not full.
            wrapper_class: Is called on each list.
            unique: As for `Pipe.batch`: gives the keys that must not come twice in a list.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(3)).batch(2, wrapper_class=tuple))
            [(0, 1), (2,)]
        """
        batches = super().batch(batch_size, drop_last, unique=unique)
        return typed(batches if wrapper_class is list else batches.map(wrapper_class))

    def header(self, limit: int | None = 10) -> Next:
        """Yield only the first items.

        Args:
            limit: How many, counted over all workers and ranks. None sets no limit.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(9)).header(3))
            [0, 1, 2]
        """
        return self._then(self._graph) if limit is None else typed(super().header(limit))

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Any = None,
        use_in_batch_shuffle: bool = True,
    ) -> Next:
        """Shuffle pools of items, sort each bucket of a pool, and cut that into batches.

        Args:
            batch_size: The items in a batch.
            drop_last: Leave out a last batch that is not full.
            batch_num: The batches in a bucket.
            bucket_num: The buckets in a pool.
            sort_key: It takes a bucket and returns it sorted. Without it, nothing is sorted.
            use_in_batch_shuffle: If true, only `bucket_num` neighbouring batches change places. If
                false, or after a shuffle, all the batches of a pool do.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> sorted(IterableWrapper([3, 0, 2, 1]).bucketbatch(2, sort_key=sorted))
            [[0, 1], [2, 3]]
        """
        pools = super().bucketbatch(batch_size, drop_last, batch_num, bucket_num, sort_key)
        plain: Any = pools._graph
        stage = ShuffledBuckets(
            plain.parents,
            plain.pool_batches,
            plain.sort,
            bucket_num=bucket_num,
            bucket_size=batch_size * batch_num,
            use_in_batch_shuffle=bool(use_in_batch_shuffle),
        )
        return self._then(stage)

    def max_token_bucketize(
        self,
        max_token_count: float,
        len_fn: Callable[[Any], float] = len,
        min_len: float = 0,
        max_len: float | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
        *,
        shuffle: bool | None = None,
    ) -> Next:
        """Batch items of similar length, up to a budget of tokens.

        Args:
            max_token_count: The budget of a batch.
            len_fn: Gives an item's length.
            min_len: Shorter items are left out.
            max_len: Longer items are left out. Without it, an item over the budget is an error.
            buffer_size: The items that are sorted together.
            include_padding: Count each item as long as its batch's longest.
            shuffle: Shuffle each buffer's batches. The default is to do so after a shuffle.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(["aaa", "b", "cc"]).max_token_bucketize(3))
            [['b', 'cc'], ['aaa']]
        """
        limits = max_token_count, len_fn, min_len, max_len, buffer_size
        stage: Any = super().max_token_bucketize(*limits, shuffle=shuffle)._graph
        return self._then(replace(stage, padded=checks.flag("include_padding", include_padding)))

    def in_batch_shuffle(self) -> Next:
        """Permute the items inside each batch, anew in each epoch.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(6)).batch(3).in_batch_shuffle())
            [[1, 2, 0], [5, 3, 4]]
        """
        return self._then(InBatchShuffle((self._graph,), itself))

    def shuffled_flatmap(
        self, fn: Callable[..., Any] | None = None, input_col: Any = None, buffer_size: int = 100
    ) -> Next:
        """`flatmap`, taking each item from a random one of the open iterables.

        Args:
            fn: Gives an iterable; by default the item is one.
            input_col: An index or key, or a list of them, to pass only those.
            buffer_size: The iterables that are open at once.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> "".join(IterableWrapper(["abc", "123"]).shuffled_flatmap())
            '123abc'
        """
        expand = fields.field_reader(itself if fn is None else fn, input_col)
        size = checks.integer("buffer_size", buffer_size)
        return self._then(ShuffledFlatMap((self._graph,), expand, size, input_col))

    def fullsync(self, timeout: float | None = None) -> Next:
        """End on all ranks when the first runs out. With workers, use `sp.fullsync(loader)`.

        Args:
            timeout: Has no effect.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper(range(3)).sharding_filter().fullsync())
            [0, 1, 2]
        """
        return typed(self.apply(_fullsync))


def _fullsync(items: Iterator[Any]) -> Iterator[Any]:
    if get_worker_info() is not None:
        raise RuntimeError(
            ".fullsync() does not work with num_workers > 0, because a worker can't reach the "
            "other ranks. Remove it from the pipe, and iterate sp.fullsync(loader)"
        )
    return iter(FullSync(items, share=False))
