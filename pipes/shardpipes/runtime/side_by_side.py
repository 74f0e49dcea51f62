"""Refusing passes that run side by side, and whose shuffles agree only for data in memory.

Two default shuffles with one seed give equally long data one order, so a program may pair their
items with Python's `zip`. The order of an h5py or Zarr array follows its chunks instead.
"""

from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple
from weakref import WeakValueDictionary

from shardpipes.core.graph import sources
from shardpipes.core.run import FORMAT, Run
from shardpipes.core.traits import READ_IN_BULK, SourceTrait
from shardpipes.errors import PipeOrderError
from shardpipes.order.algorithms import NAIVE
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shuffle
from shardpipes.stages.shuffle import Shuffle

# The open passes by their ids: all of them, and those over an h5py or Zarr array.
_open: "WeakValueDictionary[int, OpenPass]" = WeakValueDictionary()
_open_in_chunks: "WeakValueDictionary[int, OpenPass]" = WeakValueDictionary()


class _Order(NamedTuple):
    """The order of a shuffle's items, and a description of the chunks that it follows, if any."""

    length: int
    permutations: object
    chunks: str


class OpenPass:
    """A pass of this process, which counts as open while this object lives.

    Making one raises if an open pass only seems to have the same order.
    """

    def __init__(self, plan: Plan, run: Run) -> None:
        self._plan, self._run = plan, run
        self._order_of = cache(partial(_order, run=run))
        has_chunks = SourceTrait.CHUNKED in plan.root.upstream
        for reference in (_open if has_chunks else _open_in_chunks).valuerefs():
            if (other := reference()) is not None:
                self._check_beside(other)
        _open[id(self)] = self
        if has_chunks:
            _open_in_chunks[id(self)] = self

    @cached_property
    def _shuffles(self) -> list[Shuffle]:
        """The shuffles whose order follows from the length alone, if no data is in chunks."""
        return [
            shuffle
            for shuffle in self._plan.stages
            if is_shuffle(shuffle) and shuffle.counted and not shuffle.upstream & READ_IN_BULK
        ]

    def _check_beside(self, other: "OpenPass") -> None:
        for own, others in product(self._shuffles, other._shuffles):
            if _settings(own, self._run) != _settings(others, other._run):
                continue
            first, second = self._order_of(own), other._order_of(others)
            # Arrays with like chunks pass, as a loader may take over from one with other options.
            differ = first.chunks != second.chunks and first.permutations != second.permutations
            if differ and first.length == second.length:
                raise PipeOrderError(
                    f"two shuffled pipes with one seed and {first.length} items each are being "
                    "read side by side, but their orders differ, because an h5py or Zarr array is "
                    "shuffled by its chunks. If their items belong together, give the arrays to "
                    "one sp.from_arrays(x, y), or write shuffle(algo='naive') in both, which is "
                    "slower. If not, give each shuffle its own seed=."
                )


def _settings(shuffle: Shuffle, run: Run) -> tuple[object, ...]:
    """Return what gives equally long data in memory one order."""
    return shuffle.key(run), shuffle.algorithm(run.by).name, shuffle.block_size, shuffle.lanes


def _order(shuffle: Shuffle, run: Run) -> _Order:
    view, followed = shuffle.view(run), () if shuffle.running(run) is NAIVE else sources(shuffle)
    chunks = "".join(source.chunks_fingerprint(sampled=False, format=FORMAT) for source in followed)
    return _Order(view.length, view.arrangement.permutations, chunks)
