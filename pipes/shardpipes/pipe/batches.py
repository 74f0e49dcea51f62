"""The chain methods that group items into batches or packed rows, or take batches apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from numpy.typing import ArrayLike

from shardpipes import checks
from shardpipes.pipe.chaining import Chaining
from shardpipes.plan import rules
from shardpipes.stages.batch import Batch
from shardpipes.stages.batch_by import BatchBy
from shardpipes.stages.buckets import GroupBy, Rebucket, TokenBuckets
from shardpipes.stages.columns.collate import Collate
from shardpipes.stages.columns.columns import ColumnFormat, Columns
from shardpipes.stages.columns.records import rows_to_columns
from shardpipes.stages.elementwise import Map
from shardpipes.stages.expand import FlatMap, unbatched
from shardpipes.stages.packing.best_fit import TooLong
from shardpipes.stages.packing.pack import pack_stage
from shardpipes.stages.unique_batch import UniqueBatch

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class BatchMethods(Chaining[T_co]):
    """The methods of `Pipe` that make, convert and undo batches."""

    def batch(
        self,
        batch_size: int,
        drop_last: bool = False,
        *,
        unique: Callable[[T_co], Any] | None = None,
    ) -> "Pipe[list[T_co]]":
        """Group items into lists.

        After `sharding_filter`, all ranks get equally many lists if the pipe has a `len()`.

        Args:
            batch_size: The items in a list, on one rank.
            drop_last: Leave out a last step that is not full.
            unique: A function that gives an item's key, or a set of several keys. No key then comes
                twice in a list: an item that clashes waits for a later one. The pipe has no
                `len()`. If too many items wait, lists are shorter, or `drop_last=True` raises.

        Examples:
            >>> list(sp.source(range(5)).batch(2))
            [[0, 1], [2, 3], [4]]
            >>> list(sp.source(["ab", "bc", "de", "fg"]).batch(2, unique=set))
            [['ab', 'de'], ['bc', 'fg']]
        """
        size = checks.integer("batch_size", batch_size)
        drop_last = checks.flag("drop_last", drop_last)
        if unique is None:
            return self._then(Batch((self._graph,), size, drop_last))
        unique = checks.function("unique", unique)
        return self._then(UniqueBatch((self._graph,), size, drop_last, unique))

    def batch_by(
        self, lengths: ArrayLike | str, budget: float, max_size: int | None = None
    ) -> "Pipe[list[T_co]]":
        """Batch items of like length, so that items x longest item fits a budget.

        The batches are planned from the lengths alone. So the pipe keeps its `len()`, which is the
        same in every epoch, and the ranks of a step get like lengths. If the pipe shuffles, each
        epoch has other batches, and its steps come in random order. If not, the longest come first.

        Put it after `shuffle` and `sharding_filter`, and give the loader `batch_size=None`. Only
        one-to-one stages such as `map`, fixed subsets, `expand` and `concat` may come before it. A
        batch draws on all the files, so each worker reads all of a Parquet or compressed source.

        Args:
            lengths: The name of a field of the source's rows, or a number for each row of the whole
                source, in source order, even after a shuffle or a split. After `concat`, those of
                one source follow those of the other. After `expand`, a number for each item that it
                would make of the whole source, record by record.
            budget: The limit for a batch on one rank, padding included, in the unit of `lengths`.
            max_size: The most items in a batch.

        Examples:
            >>> words = ["aaaa", "b", "ccc", "d", "ee"]
            >>> list(sp.source(words).batch_by([4, 1, 3, 1, 2], budget=8))
            [['aaaa', 'ccc'], ['ee', 'b', 'd']]
        """
        if not (budget := checks.number("budget", budget)):
            raise ValueError("budget must be more than 0")
        max_size = checks.optional_integer("max_size", max_size)
        rules.check_counted_for_batch_by(self._runtime.plan.root)
        return self._then(BatchBy.checked(self._graph, lengths, budget, max_size))

    @overload
    def collate(self, collate_fn: None = None) -> "Pipe[Any]": ...

    @overload
    def collate(self, collate_fn: Callable[[T_co], U]) -> "Pipe[U]": ...

    def collate(self, collate_fn: Callable[[T_co], Any] | None = None) -> "Pipe[Any]":
        """Turn each batch into tensors.

        Args:
            collate_fn: A function of a batch. The default works like torch's `default_collate`,
                but a list of numbers in a dict's field becomes one tensor of rows x length.

        Examples:
            >>> list(sp.source(range(3)).batch(2).collate())
            [tensor([0, 1]), tensor([2])]
        """
        return self._then(Collate.checked(self._graph, collate_fn))

    def columns(
        self,
        format: ColumnFormat = "torch",
        fill_null: Any = None,
        pad: Any = None,
        *,
        lengths: bool = False,
    ) -> "Pipe[Any]":
        """Turn each batch of dicts, or each Arrow batch, into columns that keep their dtype.

        Args:
            format: "torch" or "numpy" for a dict of arrays, with lists for strings; "arrow" for a
                `pyarrow.RecordBatch`.
            fill_null: The value that replaces a null, or a dict of values by column. Without it, a
                null among numbers is an error.
            pad: The value that pads the shorter lists of a column, or a dict of values by column.
                Unless named there, labels get -100, and masks and weights 0.
            lengths: Add `<column>_length` for each column of lists: their lengths before padding.

        Examples:
            >>> rows = [{"id": 1, "tokens": [7, 8]}, {"id": None, "tokens": [9]}]
            >>> next(iter(sp.source(rows).batch(2).columns(fill_null=-1, pad=0)))
            {'id': tensor([ 1, -1]), 'tokens': tensor([[7, 8],
                    [9, 0]])}
        """
        return self._then(Columns.checked(self._graph, format, fill_null, pad, lengths))

    @overload
    def unbatch(self: "BatchMethods[list[U]]", unbatch_level: Literal[1] = 1) -> "Pipe[U]": ...

    @overload
    def unbatch(self, unbatch_level: int = 1) -> "Pipe[Any]": ...

    def unbatch(self, unbatch_level: int = 1) -> "Pipe[Any]":
        """Yield the items of each list.

        Args:
            unbatch_level: The levels of `batch` to undo, or -1 for all.

        Examples:
            >>> list(sp.source([[1, 2], [3]]).unbatch())
            [1, 2, 3]
        """
        levels = checks.integer("unbatch_level", unbatch_level, -1)
        expand = partial(unbatched, levels)
        options = {"unbatch_level": None if levels == 1 else levels}
        return self._then(
            FlatMap((self._graph,), expand, "unbatch", ungroups=True, options=options)
        )

    def rows2columnar(
        self, column_names: Sequence[str] | None = None
    ) -> "Pipe[dict[Any, list[Any]]]":
        """Turn each batch of dicts or rows into a dict of lists.

        Args:
            column_names: The names of the columns, for rows that are not dicts.

        Examples:
            >>> list(sp.source([(1, "a"), (2, "b")]).batch(2).rows2columnar(["id", "text"]))
            [{'id': [1, 2], 'text': ['a', 'b']}]
        """
        return self._then(Map((self._graph,), partial(rows_to_columns, column_names)))

    def groupby(
        self,
        group_key_fn: Callable[[T_co], Any],
        *,
        keep_key: bool = False,
        buffer_size: int = 10_000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> "Pipe[Any]":
        """Yield lists of items that have the same key. Each worker groups its own items.

        Args:
            group_key_fn: A function that returns an item's key.
            keep_key: Yield `(key, list)`.
            buffer_size: The most items to buffer. When it is full, the largest group comes early.
            group_size: Yield a group as soon as it has this many items.
            guaranteed_group_size: A group that comes early with fewer items is an error. The
                default is `group_size`.
            drop_remaining: Leave out such a group instead.

        Examples:
            >>> list(sp.source(["a", "bb", "c", "dd"]).groupby(len, group_size=2))
            [['a', 'c'], ['bb', 'dd']]
        """
        buffer_size = checks.integer("buffer_size", buffer_size)
        size = checks.optional_integer("group_size", group_size)
        least = checks.optional_integer("guaranteed_group_size", guaranteed_group_size) or size
        if not (least or 0) <= (size or buffer_size) <= buffer_size:
            raise ValueError(
                f"guaranteed_group_size={least}, group_size={size} and buffer_size={buffer_size} "
                "must be in ascending order"
            )
        key_fn = checks.function("group_key_fn", group_key_fn)
        return self._then(
            GroupBy((self._graph,), key_fn, keep_key, buffer_size, size, least, drop_remaining)
        )

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[T_co]], Iterable[T_co]] | None = None,
    ) -> "Pipe[list[T_co]]":
        """As `batch`, but `batch_num * bucket_num` batches are pooled, sorted and shuffled.

        Args:
            batch_size: The items in a list, on one rank.
            drop_last: Leave out a last step that is not full.
            batch_num: The batches in a bucket.
            bucket_num: The buckets in a pool.
            sort_key: It takes the pool and returns it sorted. The default sorts by `len`, so
                records, such as dicts, need one.

        Examples:
            >>> sorted(sp.source([4, 1, 3, 2]).bucketbatch(2, sort_key=sorted))
            [[1, 2], [3, 4]]
        """
        pool = checks.integer("batch_num", batch_num) * checks.integer("bucket_num", bucket_num)
        sort = None if sort_key is None else checks.function("sort_key", sort_key)
        return self._then(Rebucket((self.batch(batch_size, drop_last)._graph,), pool, sort))

    def max_token_bucketize(
        self,
        max_token_count: float,
        len_fn: Callable[[Any], float] = len,
        min_len: float = 0,
        max_len: float | None = None,
        buffer_size: int = 1000,
        *,
        shuffle: bool | None = None,
    ) -> "Pipe[list[T_co]]":
        """Sort items by length, and batch them so that rows x longest row fits a budget.

        Args:
            max_token_count: The limit for a batch, padding included, in the unit of `len_fn`.
            len_fn: A function that returns an item's length, such as in tokens or seconds. Records,
                such as dicts, need one.
            min_len: Shorter items are left out.
            max_len: Longer items are left out.
            buffer_size: The items that are sorted together.
            shuffle: Give each buffer's batches in a random order, and not the shortest first.
                The default is to do so if the pipe is shuffled before this stage.

        Examples:
            >>> list(sp.source(["aaaa", "b", "cc", "d"]).max_token_bucketize(6))
            [['b', 'd', 'cc'], ['aaaa']]
            >>> list(sp.source([2.5, 0.5, 1.25]).max_token_bucketize(2.5, float))
            [[0.5, 1.25], [2.5]]
        """
        if not (budget := checks.number("max_token_count", max_token_count)):
            raise ValueError("max_token_count must be more than 0")
        stage = TokenBuckets(
            (self._graph,),
            budget,
            checks.function("len_fn", len_fn),
            checks.number("min_len", min_len),
            None if max_len is None else checks.number("max_len", max_len, min_len),
            checks.integer("buffer_size", buffer_size),
            None if shuffle is None else checks.flag("shuffle", shuffle),
        )
        return self._then(stage)

    def pack(
        self,
        length: int,
        split: bool = True,
        pad: float | Mapping[Any, float] | None = None,
        positions: bool = False,
        overlap: int = 0,
        *,
        drop_last: bool = False,
        too_long: TooLong = "error",
    ) -> "Pipe[Any]":
        """Lay documents end to end in rows of `length` tokens.

        A document is a list, array or tensor of tokens, or a dict of equally long ones. With
        dicts, `split=False`, `pad`, `positions` or `overlap`, rows are int64 NumPy arrays.

        Args:
            length: The tokens in a row.
            split: If false, don't cut documents: fit whole documents into rows, and pad the rows.
            pad: The token that fills short rows, or a value for each field. Unless named there,
                labels get -100, and masks and weights 0. With `split=False` the default is 0.
            positions: Yield dicts with "position_ids", which restart at each document and row. Bare
                tokens go under "input_ids". A document's first label becomes -100, and a
                tokenizer's "attention_mask" is left out.
            overlap: Begin each row with this many of the last row's tokens.
            drop_last: Leave out a last row that is short.
            too_long: With `split=False`, "truncate" or "drop" a document that is longer than a row.
                The loader's `stats()` counts those.

        Examples:
            >>> list(sp.source([[1, 2], [3, 4, 5]]).pack(3))
            [[1, 2, 3], [4, 5]]
            >>> list(sp.source([[1, 2], [3, 4, 5], [6]]).pack(4, split=False))
            [array([1, 2, 0, 0]), array([3, 4, 5, 6])]
        """
        stage = pack_stage(
            self._graph,
            length,
            split=split,
            pad=pad,
            positions=positions,
            overlap=overlap,
            drop_last=drop_last,
            too_long=too_long,
        )
        return self._then(stage)
