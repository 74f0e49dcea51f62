"""Pipes over what is in memory, or can be iterated."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, Literal, Protocol, TypeVar, get_args

from shardpipes import checks
from shardpipes.pipe import Pipe, inputs_of
from shardpipes.sources.memory import Arrays
from shardpipes.sources.recognise import recognise
from shardpipes.stages.cycle import Cycle
from shardpipes.stages.mix import Mix, Stop

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _MapStyle(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


def source(
    data: Iterable[T] | _MapStyle[T] | Callable[[], Iterable[T]],
    *,
    part_sizes: Iterable[int] | None = None,
    presharded: Literal["none", "workers", "all"] | None = None,
    fingerprint: str | None = None,
) -> Pipe[T]:
    """A pipe over a sequence, an array, a data set, a re-iterable or a generator function.

    `part_sizes` cuts indexed data into parts, for the shuffles that keep locality. `presharded`
    says what a stream already splits over by itself. `fingerprint` is a text, such as a version,
    that tells this data from other data when a state is loaded; it stands in for the sample of
    content that lists and arrays get. Given a pipe, this returns a copy of it.

    >>> list(sp.source([3, 1, 2]).map(str))
    ['3', '1', '2']
    """
    if isinstance(data, Pipe):
        for name, value in (("part_sizes", part_sizes), ("fingerprint", fingerprint)):
            if value is not None:
                raise ValueError(f"{name}= can't be given for a pipe; give it to the pipe's source")
        return data._then(data._graph)
    return Pipe(recognise(data, part_sizes, presharded, fingerprint))


def from_arrays(*arrays: Any, **named: Any) -> Pipe[Any]:
    """A pipe over the rows of equally long arrays: tuples, or dicts if the arrays are named.

    `.batch().collate()` then makes no rows, but one gather per array.

    >>> next(iter(sp.from_arrays(x=torch.arange(4), y=[5, 6, 7, 8]).batch(2).collate()))
    {'x': tensor([0, 1]), 'y': tensor([5, 6])}
    """
    if bool(arrays) == bool(named):
        raise TypeError(
            f"from_arrays got {len(arrays)} arrays by position and {len(named)} by name; "
            "give at least one, and all in the same way"
        )
    return Pipe(Arrays((), arrays or tuple(named.values()), tuple(named) or None))


def mix(
    pipes: Sequence[Pipe[T]],
    weights: Sequence[float],
    *,
    seed: int | None = None,
    stop: Stop = "first",
) -> Pipe[T]:
    """Interleave pipes at random, in proportion to `weights`. A weight of 0 leaves a pipe out.

    `stop="first"` ends when one pipe is used up. `"all"` goes on with the others, so that every
    sample comes once. `"never"` cycles each pipe.

    >>> sorted(sp.mix([sp.source([1] * 9), sp.source([2])], [3, 1]))
    [1, 1, 1, 2]
    """
    pipes, shares = list(pipes), checks.weights(weights)
    if len(pipes) != len(shares):
        raise ValueError(f"mix got {len(pipes)} pipes and {len(shares)} weights; give one for each")
    checks.choice("stop", stop, get_args(Stop))
    graphs = tuple(
        Cycle((graph,), None) if stop == "never" else graph
        for graph in compress(inputs_of("mix", pipes), shares)
    )
    seed = checks.optional_integer("seed", seed, None)
    return pipes[0]._then(Mix(graphs, tuple(filter(None, shares)), seed, stop))
