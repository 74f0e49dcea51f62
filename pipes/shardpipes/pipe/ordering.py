"""The chain methods that decide which samples come, in which order, and to which worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from numpy.typing import ArrayLike

from shardpipes import checks
from shardpipes.core.ranks import Ranks
from shardpipes.core.run import SplitBy
from shardpipes.order.algorithms import AlgorithmName
from shardpipes.order.steps import Remainder
from shardpipes.order.weighted import checked_weights
from shardpipes.pipe.chaining import Chaining
from shardpipes.plan import rules, switching
from shardpipes.plan.sampling import add_sample
from shardpipes.plan.subsets import add_split
from shardpipes.settings import Distribution
from shardpipes.stages.cycle import Cycle
from shardpipes.stages.positional import Header, Stride, skips_after
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.stages.shuffle import LocalShuffle, Shuffle

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)


class OrderMethods(Chaining[T_co]):
    """The methods of `Pipe` that shuffle, shard, select and repeat samples."""

    def shuffle(
        self,
        *,
        buffer_size: int | None = None,
        algo: AlgorithmName = "auto",
        block_size: int | None = None,
        lanes: int | None = None,
        seed: int | None = None,
    ) -> "Pipe[T_co]":
        """Give the whole data set a new order in each epoch, agreed by all ranks and workers.

        Args:
            buffer_size: Shuffle through a buffer of this many items.
            algo: "auto" is a full permutation for indexed data, "runs" for large or remote files
                with `index=`, "py1b" for other files, and a buffer for streams.
            block_size: The samples that a block shuffle mixes at a time. Under "auto" it selects
                "py1b", unless that is "runs".
            lanes: A fixed number makes the order of a block shuffle the same for any number of
                ranks and workers.
            seed: With the epoch, it decides the order.

        Examples:
            >>> list(sp.source(range(6)).shuffle(seed=1))
            [5, 2, 3, 1, 0, 4]
        """
        stage = Shuffle.checked(self._graph, algo, buffer_size, block_size, lanes, seed)
        return self._then(rules.add_shuffle(stage))

    def sharding_filter(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        remainder: Remainder = "auto",
        by: SplitBy = "auto",
        distribution: Distribution | None = None,
    ) -> "Pipe[T_co]":
        """Give each worker of each rank its own share.

        The rank is `rank` of `world_size`, else this process's in `group`, else in the default
        group, else torchrun's.

        Args:
            rank: This process's number, from 0. Give it with `world_size`.
            world_size: The number of ranks to split over.
            group: A process group, or a 1-D `DeviceMesh`, to split over.
            remainder: "pad" repeats and "drop" leaves out a few samples, so that all ranks get
                equally many. "keep" does neither. "auto" is "keep", except that a loader over a
                shuffled pipe repeats an item for each rank that would have no last batch.
            by: Split by "file" or by "sample". "auto" chooses what suits the source.
            distribution: "shard", or "random_seed_offset" for all of the data on every rank, in an
                order of its own. The default is that of `sp.configure`.

        Examples:
            >>> list(sp.source(range(7)).sharding_filter(rank=1, world_size=3))
            [1, 4]
        """
        options = Sharding(Ranks.checked(rank, world_size, group), remainder, by, distribution)
        return self._then(rules.add_shard(Shard((self._graph,), options)))

    def sample(self, weights: ArrayLike, num_samples: int) -> "Pipe[T_co]":
        """Draw samples with replacement, anew in each epoch and in a random order.

        The pipe must have a `len()`, and the result has one too. Call it before `sharding_filter`,
        or on a prebuilt data set. It runs before any `map`, so only the drawn samples are decoded.

        Args:
            weights: One for each sample, in source order: a list, an array or a tensor. After
                `random_split`, they may be those of the subset or of the whole source.
            num_samples: The draws of an epoch, over all ranks.

        Examples:
            >>> "".join(sp.source(["a", "b", "c"]).sample([3, 0, 1], 12))
            'aaaaaccaaacc'
        """
        count = checks.integer("num_samples", num_samples)
        return self._then(add_sample(self._graph, checked_weights(weights), count))

    def local_shuffle(self, buffer_size: int) -> "Pipe[T_co]":
        """Shuffle each worker's own share through a buffer, after `sharding_filter`.

        Args:
            buffer_size: The items that the buffer holds.

        Examples:
            >>> sorted(sp.source(range(6)).sharding_filter(rank=0, world_size=2).local_shuffle(3))
            [0, 2, 4]
        """
        size = checks.integer("buffer_size", buffer_size)
        return self._then(LocalShuffle((self._graph,), buffer_size=size))

    def header(self, limit: int = 10) -> "Pipe[T_co]":
        """Stop after `limit` items.

        Args:
            limit: The number of items, over all ranks and workers.

        Examples:
            >>> list(sp.source(range(10)).header(2))
            [0, 1]
        """
        limit = checks.integer("limit", limit, 0)
        return self._then(Header((self._graph,), limit, skips_after(self._graph)))

    def take(self, n: int) -> "Pipe[T_co]":
        """The first `n` items, as `header` gives them.

        Args:
            n: The number of items, over all ranks and workers.

        Examples:
            >>> list(sp.source(range(10)).take(3))
            [0, 1, 2]
        """
        return self.header(checks.integer("n", n, 0))

    def skip(self, n: int, *, varying: bool = False) -> "Pipe[T_co]":
        """Skip the items that `take(n)` yields. To hold out random items, use `random_split`.

        Args:
            n: The number of items, over all ranks and workers. A counted pipe (see `explain`) does
                not read the skipped items.
            varying: Allow the skipped items to change with the epoch, as after a shuffle, or with
                the ranks and workers, or to share rows with the rest, as after `expand` or
                `windows`. Otherwise that raises, as they would not be held out.

        Examples:
            >>> list(sp.source(range(10)).skip(7))
            [7, 8, 9]
            >>> list(sp.source(range(6)).shuffle(seed=1).skip(4, varying=True))
            [0, 4]
        """
        n, varying = checks.integer("n", n, 0), checks.flag("varying", varying)
        rest = self._then(Stride((self._graph,), n, varying=varying))
        if not varying:
            skips_after(self._graph).add(n)
        return rest

    def cycle(self, count: int | None = None) -> "Pipe[T_co]":
        """Repeat the data. A shuffle before this gives each repeat a new order.

        Args:
            count: The number of passes over the data, or None to repeat for ever.

        Examples:
            >>> list(sp.source([1, 2]).cycle(2))
            [1, 2, 1, 2]
        """
        return self._then(Cycle((self._graph,), checks.optional_integer("count", count, 0)))

    def random_split(
        self,
        weights: Sequence[float] | Mapping[Any, float],
        seed: int,
        *,
        key: Literal["record", "place"] | Callable[[T_co], Any] | None = None,
    ) -> "list[Pipe[T_co]]":
        """Disjoint subsets, one for each weight, the same in every epoch and on every rank.

        Args:
            weights: The subsets' proportions, as a list or as the values of a dict.
            seed: It decides which sample goes where.
            key: What decides a sample's subset. Files, and streams that split themselves, need it.
                "record" is the file's name and the record's number in it, so the subsets survive
                new files, appended rows and an index. A function returns an id, so they survive any
                change, but have no `len()`. "place", the default for other data, is the position
                among all samples, so they change with any new data.

        Examples:
            >>> [len(part) for part in sp.source(range(100)).random_split([0.9, 0.1], seed=0)]
            [90, 10]
        """
        shares = checks.weights(weights.values() if isinstance(weights, Mapping) else weights)
        seed, subsets = checks.integer("seed", seed, None), range(len(shares))
        return [self._then(add_split(self._graph, shares, index, seed, key)) for index in subsets]

    def unsharded(self) -> "Pipe[T_co]":
        """The whole data set on this rank, for building a vocabulary or statistics.

        Examples:
            >>> list(sp.source(range(4)).sharding_filter(rank=1, world_size=2).unsharded())
            [0, 1, 2, 3]
        """
        return self._then(switching.unsharded(self._graph))
