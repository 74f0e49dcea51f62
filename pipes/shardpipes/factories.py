"""The functions that start a pipe without reading files: `source`, `from_arrays` and `mix`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, get_args

from shardpipes import checks
from shardpipes.pipe import Pipe, inputs_of
from shardpipes.sources.arrays.source import arrays_source
from shardpipes.sources.recognise import recognise
from shardpipes.stages.cycle import Cycle
from shardpipes.stages.mixing.mix import Mix, Stop
from shardpipes.stages.mixing.named_mix import NamedMix
from shardpipes.stages.mixing.step_mix import StepMix
from shardpipes.stages.mixing.weights import is_schedule, phases_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_Weights: TypeAlias = Sequence[float] | Mapping[str, float]


class _MapStyle(Protocol[T_co]):
    """A data set that is read by index."""

    def __getitem__(self, index: int, /) -> T_co: ...


def source(
    data: Iterable[T] | _MapStyle[T] | Callable[[], Iterable[T]],
    *,
    part_sizes: Iterable[int] | None = None,
    presharded: Literal["none", "workers", "all"] | None = None,
    fingerprint: str | None = None,
) -> Pipe[T]:
    """A pipe over data that is in memory, or that can be iterated.

    Args:
        data: A sequence, an array (also of h5py or Zarr), a data set, a re-iterable or a generator
            function. Given a pipe, this returns a copy of it.
        part_sizes: The sizes of consecutive parts of indexed data, for the shuffles that read a few
            parts at a time.
        presharded: What a stream already splits its samples over by itself: "none", "workers", or
            "all" for ranks and workers.
        fingerprint: A text, such as a version, that tells this data from other data when a state is
            loaded. Without it, lists and arrays are told apart by a sample of their content.

    Examples:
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
    """A pipe over the rows of equally long tensors, lists, or NumPy, h5py or Zarr arrays.

    `.batch().collate()` then indexes each array once for a batch, and builds no single rows.
    h5py and Zarr arrays stay in their files, and are shuffled by blocks of chunks.

    Args:
        *arrays: Arrays whose rows the pipe gives as tuples.
        **named: Arrays whose rows it gives as dicts. Pass all arrays by position, or all by name.

    Examples:
        >>> next(iter(sp.from_arrays(x=torch.arange(4), y=[5, 6, 7, 8]).batch(2).collate()))
        {'x': tensor([0, 1]), 'y': tensor([5, 6])}
    """
    if bool(arrays) == bool(named):
        raise TypeError(
            f"from_arrays got {len(arrays)} arrays by position and {len(named)} by name; "
            "give at least one, and all in the same way"
        )
    return Pipe(arrays_source(arrays or tuple(named.values()), tuple(named) or None))


def mix(
    pipes: Sequence[Pipe[T]] | Mapping[str, Pipe[T]],
    weights: _Weights | Sequence[tuple[float, _Weights]],
    *,
    size: Callable[[T], float] | None = None,
    seed: int | None = None,
    stop: Stop = "first",
    per: Literal["item", "step"] = "item",
) -> Pipe[T]:
    """Interleave pipes in proportion to `weights`. A weight of 0 leaves a pipe out.

    Args:
        pipes: A list, or a dict by name. With names, `loader.stats()` reports on each pipe, and the
            mix may be changed on a resume.
        weights: One for each pipe, or a schedule `[(0, weights), (n, later_weights), ...]`, in
            which n counts what the mix has given to all ranks and workers in this epoch.
        size: A function that gives an item's size, such as `len` for its tokens. The weights and n
            then count sizes instead of items.
        seed: The seed for the order in which the pipes are drawn from.
        stop: "first" ends when one pipe is used up. "all" continues with the others, so that every
            sample comes once. "never" cycles each pipe.
        per: "step" mixes batched pipes so that, in each step, all ranks take a batch of the same
            one. The weights and n then count steps.

    Examples:
        >>> sorted(sp.mix([sp.source([1] * 9), sp.source([2])], [3, 1]))
        [1, 1, 1, 2]
        >>> texts = {"long": sp.source(["aaa"] * 9), "short": sp.source(["b"] * 6)}
        >>> "".join(sp.mix(texts, {"long": 1, "short": 1}, size=len))
        'baaabbbaaabb'
    """
    checks.choice("stop", stop, get_args(Stop))
    checks.choice("per", per, ("item", "step"))
    if per == "step" and size is not None:
        raise ValueError(
            "with per='step' the weights count steps, as the ranks' batches may differ in size=. "
            "Omit size=, and divide each weight by the usual size of that input's batches."
        )
    seed = checks.optional_integer("seed", seed, None)
    inputs = list(pipes.values() if isinstance(pipes, Mapping) else pipes)
    names = tuple(pipes if isinstance(pipes, Mapping) else map(str, range(len(inputs))))
    if bad_names := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"the names of a mix's inputs must be str, not {bad_names[0]!r}")
    phases, graphs = phases_of(names, weights), inputs_of("mix", inputs)
    if stop == "never":
        graphs = tuple(Cycle((graph,), None) for graph in graphs)
    if per == "step":
        return inputs[0]._then(StepMix(graphs, seed, stop, names, phases, None))
    if not (isinstance(pipes, Mapping) or size is not None or is_schedule(weights)):
        shares = list(phases[0][1].values())
        stage = Mix(tuple(compress(graphs, shares)), seed, stop, tuple(filter(None, shares)))
        return inputs[0]._then(stage)
    size = None if size is None else checks.function("size", size)
    return inputs[0]._then(NamedMix(graphs, seed, stop, names, phases, size))
