"""The table of shuffle algorithms. An entry says what one does on each kind of input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, TypeAlias

from shardpipes.order import buffer
from shardpipes.order.blocks import SegmentShuffle, SpreadShuffle, block_shuffle
from shardpipes.order.keys import Positions
from shardpipes.order.permutation import Permutation

# Maps output positions to the input positions that they hold.
Order: TypeAlias = Callable[[Positions], Positions]
AlgorithmName: TypeAlias = Literal[
    "auto", "naive", "buffer", "py1s", "py2s", "py1b", "py1br", "py1e", "runs"
]


class Windows(Enum):
    """How files without counts are cut into windows, which are shuffled one at a time."""

    UNSHUFFLED = auto()  # short ranges of one file, left in order
    FILES = auto()  # one whole file each
    BLOCKS = auto()  # one block each
    RAGGED_BLOCKS = auto()  # blocks whose sizes vary at random
    OVERLAPPING_BLOCKS = auto()  # half of one block, and half of the next


@dataclass(frozen=True, kw_only=True)
class InLanes:
    """A shuffle that permutes the parts, cuts them into lanes, and shuffles inside each lane."""

    # Makes a lane's order from a key, its length, a function that returns the edges of its parts,
    # and the block size.
    order: Callable[[int, int, Callable[[], Positions], int], Order]
    # Returns how far apart two neighbours in a part can end up, given the sizes of the largest part
    # and of a block.
    reach: Callable[[int, int], int]
    # Whether lanes that share a part get random subsets of it, rather than contiguous ranges.
    mixes_shared_parts: bool
    # Whether the lanes are cut from short runs from all over the data, and not from whole files.
    in_runs: bool = False


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """One value of `shuffle(algo=)`.

    A field is None if the algorithm can't shuffle that kind of input. No field has a default, so
    that an entry must decide on each kind.
    """

    name: str
    # The argument of `shuffle` that sizes this algorithm.
    size_argument: Literal["buffer_size", "block_size"] | None
    # Makes the order of a whole counted input from a key, the size argument and the length. If
    # `in_lanes` is set too, this is used only for input that has no parts or no end.
    whole: Callable[[int, int, int], Order] | None
    # How it shuffles counted input part by part.
    in_lanes: InLanes | None
    # How it shuffles files without counts.
    windows: Windows | None
    # Whether it works on any stream of items, through a buffer.
    buffers: bool


def _of_parts(name: str, *, mixes_shared_parts: bool) -> Algorithm:
    """Return an algorithm that shuffles inside each part."""
    in_lanes = InLanes(
        order=lambda key, length, edges, block: SegmentShuffle(key, edges()),
        reach=lambda part, block: part,
        mixes_shared_parts=mixes_shared_parts,
    )
    return Algorithm(
        name=name,
        size_argument=None,
        whole=None,
        in_lanes=in_lanes,
        windows=Windows.FILES,
        buffers=False,
    )


def _of_blocks(name: str, order: Callable[[int, int, int], Order], windows: Windows) -> Algorithm:
    """Return an algorithm that shuffles inside blocks, which may span several parts."""
    in_lanes = InLanes(
        order=lambda key, length, edges, block: order(key, length, block),
        reach=lambda part, block: block + block // 4,
        mixes_shared_parts=False,
    )
    return Algorithm(
        name=name,
        size_argument="block_size",
        whole=None,
        in_lanes=in_lanes,
        windows=windows,
        buffers=False,
    )


NAIVE = Algorithm(
    name="naive",
    size_argument=None,
    whole=lambda key, size, length: Permutation(key, length),
    in_lanes=None,
    windows=None,
    buffers=False,
)
BUFFER = Algorithm(
    name="buffer",
    size_argument="buffer_size",
    whole=buffer.BufferOrder,
    in_lanes=InLanes(
        order=lambda key, length, edges, size: buffer.BufferOrder(key, size, length),
        reach=lambda part, size: buffer.reach(size),
        mixes_shared_parts=False,
    ),
    windows=Windows.UNSHUFFLED,
    buffers=True,
)
BLOCKS = _of_blocks("py1b", lambda *args: block_shuffle(*args, ragged=False), Windows.BLOCKS)
assert BLOCKS.in_lanes is not None
RUNS = replace(BLOCKS, name="runs", in_lanes=replace(BLOCKS.in_lanes, in_runs=True), windows=None)
# Permutes the parts and nothing else. The planner uses it; users can't ask for it.
PARTS_ONLY = Algorithm(
    name="parts",
    size_argument=None,
    whole=None,
    in_lanes=InLanes(
        order=lambda key, length, edges, block: lambda offsets: offsets,
        reach=lambda part, block: 0,
        mixes_shared_parts=False,
    ),
    windows=Windows.UNSHUFFLED,
    buffers=False,
)

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        NAIVE,
        BUFFER,
        _of_parts("py1s", mixes_shared_parts=False),
        _of_parts("py2s", mixes_shared_parts=True),
        BLOCKS,
        _of_blocks("py1br", lambda *args: block_shuffle(*args, ragged=True), Windows.RAGGED_BLOCKS),
        _of_blocks("py1e", SpreadShuffle, Windows.OVERLAPPING_BLOCKS),
        RUNS,
        PARTS_ONLY,
    )
}
