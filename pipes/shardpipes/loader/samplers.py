"""The samplers of a prepared loader, which give one rank its share of a global order.

They split the order by the same rule as pipes do; see `order/steps.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Any

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from shardpipes.core.generators import Seeded
from shardpipes.core.ranks import Ranks, World
from shardpipes.core.view import REQUEST_SIZE
from shardpipes.errors import warn
from shardpipes.order.keys import derive, span
from shardpipes.order.permutation import Permutation
from shardpipes.order.steps import Remainder, Steps
from shardpipes.plan.advice import is_under_fullsync
from shardpipes.runtime.rank_check import RankCheck
from shardpipes.torch_compat import hooks

# Items taken from a user's sampler at a time, since swapping the generators' states is slow.
_CHUNK = 256
_REMEDY = (
    "Give sp.prepare the same data, seed and batch size on every rank, and call set_epoch on all "
    "of them or none. For a sampler that knows its rank, pass shard=False."
)


def nested_samplers(sampler: Any) -> list[Any]:
    """`sampler` and those that it wraps, outermost first."""
    samplers: list[Any] = []
    while sampler is not None and not any(sampler is seen for seen in samplers):
        samplers.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return samplers


def is_shuffled(order: Any) -> bool | None:
    """Whether a user's sampler has a random order, or None if nothing says so."""
    for sampler in nested_samplers(order):
        if isinstance(flag := getattr(sampler, "shuffle", None), bool):
            return flag
        if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
            return True
        if isinstance(sampler, SequentialSampler | range):
            return False
    return None


class RankSampler(DistributedSampler[Any]):
    """Yields this rank's indices. It is a `DistributedSampler` so that trainers don't split it.

    The order is that of the user's sampler `order`, or else of the whole `dataset`. With
    `whole_batches`, the items of `order` are batches.
    """

    dataset: Any

    def __init__(
        self,
        dataset: Any,
        order: Any,
        *,
        whole_batches: bool,
        batch_size: int,
        drop_last: bool,
        shuffle: bool,
        seed: int,
        ranks: Ranks,
        shard: bool,
        remainder: Remainder,
    ) -> None:
        self.dataset, self.order, self.whole_batches = dataset, order, whole_batches
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        self.ranks, self._shard = ranks, shard
        shuffled = shuffle if order is None else is_shuffled(order)
        # Without knowing whether the pass is for training, "auto" can only warn of uneven ranks.
        self._warns_if_uneven = remainder == "auto" and shuffled is None
        remainder = "keep" if remainder == "auto" and not shuffled else remainder
        # `_steps` fills in the total and the number of ranks.
        self._shape = Steps(0, 1, batch_size, 0, remainder, drop_last)
        self._rank_check = RankCheck(_REMEDY)
        self._has_set_inner_epoch = False
        self.times_set = 0
        # The epoch of the user's sampler when it was last seen.
        self._seen_inner_epoch = self._inner_epoch()
        self._epoch = self._seen_inner_epoch or 0

    @property
    def epoch(self) -> int:  # type: ignore[override]
        if (epoch := self._inner_epoch()) != self._seen_inner_epoch and epoch is not None:
            # The user has called their own sampler's `set_epoch`.
            self._epoch = self._seen_inner_epoch = epoch
        return self._epoch

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._rank_and_offset()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._rank_and_offset()[1]

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self.times_set = epoch, self.times_set + 1
        self._set_inner_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        items = chain.from_iterable(self.batches())
        return chain.from_iterable(items) if self.whole_batches else items

    def __len__(self) -> int:
        if self.whole_batches:
            raise TypeError(
                "this sampler has no len(), because it wraps a batch sampler; use len(loader)"
            )
        steps = self._steps(self._total())
        return len(range(self.rank, steps.size, steps.ranks))

    def batch_count(self) -> int:
        return self._steps(self._total()).of_rank(self.rank)

    def batches(self) -> Iterator[list[Any]]:
        if self.num_replicas > 1:
            hooks.refuse_split()
        if self._shard:
            self.ranks.check_known(World.current())
        batches = self._whole_data_set() if self.order is None else self._sampled()
        for delivered, batch in enumerate(batches, 1):
            self._rank_check.step(delivered)
            yield batch
        self._rank_check.confirm()

    def _rank_and_offset(self) -> tuple[int, int, int]:
        """The rank, the number of ranks, and an offset for the seed.

        If the data is not split, each rank is rank 0 of 1, with its real rank as the offset.
        """
        world = World.current()
        rank, ranks = self.ranks.resolve(world)
        return (rank, ranks, 0) if self._shard and world.distribution == "shard" else (0, 1, rank)

    def _key(self) -> int:
        return derive("prepare", self.seed, self.epoch, self._rank_and_offset()[2])

    def _steps(self, total: int) -> Steps:
        return replace(self._shape, total=total, ranks=self.num_replicas)

    def _total(self) -> int:
        if self.order is None:
            return len(self.dataset)
        with self._seeded("draw").active():
            return len(self.order)

    def _inner_epoch(self) -> int | None:
        """The `epoch` attribute of the user's sampler, if it has one."""
        epochs = (getattr(sampler, "epoch", None) for sampler in nested_samplers(self.order))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def _seeded(self, purpose: str) -> Seeded:
        key = derive(self._key(), purpose)
        return Seeded(key, nested_samplers(self.order), enabled=self._shard)

    def _set_inner_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the user's samplers."""
        with self._seeded("set_epoch").active():  # Many samplers shuffle in set_epoch.
            for sampler in nested_samplers(self.order):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
        self._seen_inner_epoch, self._has_set_inner_epoch = self._inner_epoch(), True

    def _whole_data_set(self) -> Iterator[list[int]]:
        """This rank's batches of indices, if the user has no sampler."""
        steps, rank = self._steps(len(self.dataset)), self.rank
        self._begin_rank_check(f"epoch {self.epoch}" if self.shuffle else "any epoch")
        permutation = Permutation(self._key(), steps.total) if self.shuffle else None
        stride = max(REQUEST_SIZE // steps.batch, 1) * steps.ranks
        for first in range(rank, steps.batches, stride):
            numbers = span(first, min(first + stride, steps.batches), steps.ranks)
            positions, sizes = steps.positions(numbers)
            indices = iter((permutation(positions) if permutation else positions).tolist())
            yield from (list(islice(indices, size)) for size in sizes.tolist())

    def _sampled(self) -> Iterator[list[Any]]:
        """This rank's batches of the items of the user's sampler.

        The sampler may have no length, or no end. So this reads two steps ahead, and uses `Steps`
        only for the last ones, where the remainder matters.
        """
        rank, ranks = self.rank, self.num_replicas
        step_size = ranks * self._shape.batch
        items = self._drawn()
        held = list(islice(items, 2 * step_size))
        padding = held[:ranks]
        digest = derive(*(_indices_as_text(item) for item in held[:64]))
        self._begin_rank_check(f"a sampler order that starts with #{digest:016x}")
        while len(held) == 2 * step_size:
            yield held[rank:step_size:ranks]
            held = [*held[step_size:], *islice(items, step_size)]
        steps = self._steps(len(held))
        self._warn_if_uneven(steps)
        held += islice(cycle(padding), max(steps.size - len(held), 0))
        steps = self._steps(len(held))
        for number in range(rank, steps.batches, ranks):
            yield [
                held[position] for position in steps.positions(span(number, number + 1))[0].tolist()
            ]

    def _drawn(self) -> Iterator[Any]:
        """The items of the user's sampler. If they are split, all ranks draw them with one seed."""
        if not self._has_set_inner_epoch:
            self._set_inner_epoch(self.epoch)
        if not self._shard:
            yield from self.order
            return
        seeded = self._seeded("draw")
        with seeded.active():
            items = iter(self.order)
        # Some batch samplers yield one list again and again, and refill it.
        items = (list(item) if type(item) is list else item for item in items)
        while True:
            with seeded.active():
                chunk = list(islice(items, _CHUNK))
            yield from chunk
            if len(chunk) < _CHUNK:
                return

    def _begin_rank_check(self, label: str) -> None:
        """Begin the check that all ranks have the same settings and order."""
        facts = {
            "seed": self.seed,
            "shuffle": self.shuffle,
            "the data set's length": len(self.dataset) if self.order is None else None,
            "the batch size": self._shape.batch,
            "the remainder": "drop_last" if self.drop_last else self._shape.remainder,
        }
        self._rank_check.open(self.rank, self.num_replicas, self.ranks.group, facts, label)

    def _warn_if_uneven(self, steps: Steps) -> None:
        extra = steps.batches % steps.ranks
        if extra and self._warns_if_uneven and not is_under_fullsync():
            self._warns_if_uneven = False
            warn(
                f"the ranks are uneven: {extra} of {steps.ranks} get one batch more, so a "
                "collective on the last step may hang. Give sp.prepare remainder='pad' for "
                "training, or 'keep' for evaluation."
            )


class RankBatchSampler(Sampler[Any]):
    """Yields the batches of a `RankSampler`, as a loader's `batch_sampler`."""

    def __init__(self, sampler: RankSampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        batches = self.sampler.batches()
        return chain.from_iterable(batches) if self.sampler.whole_batches else batches

    def __len__(self) -> int:
        return self.sampler.batch_count()


def _indices_as_text(item: Any) -> str:
    """The indices in a sampler's item, leaving out objects that print differently on each rank."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return ",".join(map(_indices_as_text, item))
    return ascii(item) if isinstance(item, int | str) else ""
