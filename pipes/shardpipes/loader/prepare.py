"""`sp.prepare`: making an existing torch `DataLoader` split its data and reshuffle each epoch."""

from functools import partial
from inspect import isroutine
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from shardpipes import checks
from shardpipes.core.ranks import Ranks, World
from shardpipes.errors import PipeOrderError, warn
from shardpipes.loader import data_loader as pipe_loader
from shardpipes.loader.prepared import SamplerEpochs, prepared_copy
from shardpipes.loader.samplers import RankBatchSampler, RankSampler, is_shuffled, nested_samplers
from shardpipes.order.steps import Remainder
from shardpipes.plan.switching import (
    before_tail,
    is_meant_whole,
    unsharded,
    with_seed,
    with_shuffle,
)
from shardpipes.runtime.dataset_use import holds_shard
from shardpipes.runtime.stateful import PipeDataset
from shardpipes.runtime.torch_loader import BasePipe, pipe_of
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_datapipe import shuffle_flag
from shardpipes.torch_compat.torch_internals import force_attributes
from shardpipes.workers.pool import OPTIONS

T = TypeVar("T")


def prepare(
    loader: DataLoader[T],
    *,
    shuffle: bool | None = None,
    seed: int = 0,
    shard: bool = True,
    remainder: Remainder = "auto",
    group: Any = None,
    device: torch.device | str | int | None = None,
) -> DataLoader[T]:
    """A copy of `loader` that gives each rank its share, in a new order in each epoch.

    It needs no `set_epoch`, and runs on one process too. The first row that fits decides:

    | The loader has       | Order                          | Split over ranks                  |
    |----------------------|--------------------------------|-----------------------------------|
    | a pipe               | `shuffle=`, else the loader's  | the pipe's `sharding_filter`; one |
    |                      | flag, else the pipe's setting  | is added if it has none           |
    | another iterable     | the data set's                 | the data set's, if `shard=False`  |
    | a DistributedSampler | the sampler's, epoch advanced  | the sampler's                     |
    | a batch sampler      | the sampler's, under one seed  | whole batches in turn             |
    | a sampler            | the sampler's, under one seed  | equal steps                       |
    | none of these        | `shuffle=`, else its flag      | equal steps                       |

    An argument that contradicts what decides is an error. One that only may, or a second seed, is
    ignored with a warning. A loader over a pipe becomes an `sp.DataLoader`. No other result has a
    state, so a map-style `StatefulDataLoader` is refused. `prefetch_factor` is kept, even torch's
    default of 2. Set it to None on an `sp.DataLoader` to prefetch by bytes.

    Args:
        loader: A torch `DataLoader`, which is left as it is.
        shuffle: Whether to shuffle. None keeps the loader's setting.
        seed: For the order that all ranks agree on.
        shard: False adds no split and leaves a sampler unseeded, for samplers and data sets that
            know their rank.
        remainder: As for `sharding_filter`.
        group: As for `sharding_filter`.
        device: Move each batch there.

    Examples:
        >>> loader = sp.prepare(torch.utils.data.DataLoader(range(6), batch_size=3, shuffle=True))
        >>> first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
        >>> first != second and sorted(first) == sorted(second)
        True
    """
    _refuse_unfit(loader)
    shuffle = None if shuffle is None else checks.flag("shuffle", shuffle)
    seed, shard = checks.integer("seed", seed, None), checks.flag("shard", shard)
    sharding = Sharding(Ranks.checked(None, None, group), remainder)
    device = None if device is None else torch.device(device)

    if (pipe := pipe_of(loader.dataset)) is not None:
        shuffle = shuffle_flag(loader.dataset) if shuffle is None else shuffle
        pipe = _prepared_pipe(pipe, shuffle, seed, sharding, shard=shard)
        return _loader_of_pipe(loader, pipe, device)

    if isinstance(loader.dataset, IterableDataset):
        dataset = loader.dataset
        _check_overruled("the data set", shuffle, seed, sharding, {})
        if not shard or isinstance(dataset, PipeDataset) or holds_shard(dataset):
            return loader if device is None else prepared_copy(loader, device)
        # The process group may be made only later, so each pass checks again.
        check = partial(_refuse_unsplit, type(dataset).__name__, sharding.ranks)
        check()
        force_attributes(prepared := prepared_copy(loader, device), _check=check)
        return prepared

    if hasattr(loader, "load_state_dict"):
        raise TypeError(
            f"the state of a {type(loader).__name__} holds no epoch, so a resume would lose and "
            "repeat samples. Use sp.DataLoader(dataset, ...), which splits, shuffles and resumes."
        )
    prepared = prepared_copy(loader, device)
    hooks.mark_prepared(prepared)
    batched = loader.batch_sampler is not None
    outermost: Any = loader.batch_sampler if batched else loader.sampler
    samplers = nested_samplers(outermost)
    distributed = next(
        (sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None
    )
    if distributed is not None:
        _check_overruled("its DistributedSampler", shuffle, seed, sharding, _settings(distributed))
        only_it_has_epochs = [sampler for sampler in samplers if hasattr(sampler, "set_epoch")] == [
            distributed
        ]
        if (
            only_it_has_epochs
            and hasattr(distributed, "epoch")
            and (batched or distributed is outermost)
        ):
            force_attributes(prepared, sampler=distributed, _epochs=SamplerEpochs(distributed))
            return prepared

    # torch's own BatchSampler is replaced. Any other batch sampler keeps making the batches.
    plain = batched and type(outermost) is BatchSampler
    order = outermost.sampler if plain else outermost
    if (batched and not plain) or not _is_default(order, loader.dataset):
        if distributed is None:
            _check_overruled("its sampler", shuffle, 0, Sharding(), {"shuffle": is_shuffled(order)})
        shuffle = False
    else:
        order, shuffle = None, isinstance(order, RandomSampler) if shuffle is None else shuffle
    rank_sampler = RankSampler(
        loader.dataset,
        order,
        whole_batches=batched and not plain,
        batch_size=outermost.batch_size if plain else 1,
        drop_last=plain and outermost.drop_last,
        shuffle=shuffle,
        seed=seed,
        ranks=sharding.ranks,
        shard=shard and distributed is None,
        remainder=remainder,
    )
    batches = RankBatchSampler(rank_sampler) if batched else None
    force_attributes(
        prepared, sampler=rank_sampler, batch_sampler=batches, _epochs=SamplerEpochs(rank_sampler)
    )
    return prepared


def _refuse_unfit(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"sp.prepare takes a torch DataLoader, not a {type(loader).__name__}; "
            "wrap a data set in one first, and apply sp.fullsync last"
        )
    if hooks.has_prepared(loader):
        raise PipeOrderError(
            "a trainer has prepared this loader already, and a second split would lose samples. "
            "Call sp.prepare first."
        )


def _refuse_unsplit(dataset_class: str, ranks: Ranks) -> None:
    """Raise if several ranks would each read all of an iterable data set."""
    world = World.current()
    if ranks.resolve(world)[1] > 1 or world.unknown_rank_hint:
        raise PipeOrderError(
            f"sp.prepare can't split a {dataset_class}, so each rank would get all of its samples. "
            "Load sp.source(dataset, presharded=...).shuffle().sharding_filter() instead. If it "
            "splits itself, or is meant to stay unsharded, pass shard=False."
        )


def _prepared_pipe(
    pipe: BasePipe[Any],
    shuffle: bool | None,
    seed: int,
    sharding: Sharding,
    *,
    shard: bool,
) -> BasePipe[Any]:
    """A copy of `pipe` with `shuffle` applied, and with the seed and sharding if it has none."""
    graph, plan = pipe._runtime.graph, pipe._runtime.plan
    if graph.sharded or is_meant_whole(graph):
        own = {
            # "auto" may come to the same as the argument, so it contradicts none.
            "remainder": None if plan.options.remainder == "auto" else plan.options.remainder,
            "group": plan.options.ranks.resolve(World.current()),
        }
        _check_overruled("the pipe's sharding_filter", None, 0, sharding, own)
    elif not shard:
        graph = unsharded(graph)
    else:
        graph = before_tail(graph, lambda stage: Shard((stage,), sharding))
    if shuffle is not None:
        graph = with_shuffle(graph, shuffle)
    if plan.seed is not None:
        _check_overruled("the pipe", None, seed, Sharding(), {"seed": plan.seed})
    elif seed:
        graph = with_seed(graph, seed)
    return type(pipe)(graph, pipe._runtime.clock.last_set)


def _loader_of_pipe(
    loader: DataLoader[T], pipe: BasePipe[Any], device: torch.device | None
) -> DataLoader[T]:
    """An `sp.DataLoader` over `pipe`, with the options of `loader`."""
    names = (*OPTIONS, "batch_size", "collate_fn", "drop_last", "in_order")
    options = {name: getattr(loader, name) for name in names}
    if overridden := _overridden(type(loader)):
        raise TypeError(
            "sp.prepare turns a loader over a pipe into an sp.DataLoader, which would lack "
            f"{overridden[0]}. Subclass sp.DataLoader, and use that without sp.prepare."
        )
    if not isinstance(loader, pipe_loader.DataLoader):
        return pipe_loader.DataLoader(pipe, device=device, **options)
    if loader._has_auto_workers:
        options["num_workers"] = "auto"
    prepared: pipe_loader.DataLoader[T] = pipe_loader.DataLoader(
        pipe,
        device=device or loader.device,
        lanes=loader.lanes,
        worker_type=loader.worker_type,
        **options,
    )
    if (upcoming := loader._epoch_loop.upcoming()).loaded:
        prepared.load_state_dict(loader.state_dict())
    else:
        prepared.set_epoch(upcoming.epoch)
    return prepared


def _is_default(sampler: Any, dataset: Any) -> bool:
    """Whether torch would have made this sampler from the `shuffle` flag."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not hasattr(dataset, "__len__"):
        return False
    whole = len(sampler) == len(sampler.data_source) == len(dataset)
    return whole and not getattr(sampler, "replacement", False)


def _overridden(kind: type) -> list[str]:
    """The methods of a loader that a user's subclass replaces, if they could matter."""
    return [
        f"{base.__name__}.{name}"
        for base in kind.__mro__
        if base is not object
        and not base.__module__.startswith(("torch.", "torchdata.", "shardpipes.", "typing"))
        for name, member in vars(base).items()
        if isroutine(member) and hasattr(pipe_loader.DataLoader, name)
        if name not in ("__init__", "__repr__", "__str__")
    ]


def _settings(sampler: DistributedSampler[Any]) -> dict[str, Any]:
    """What a sampler does, under the names of `prepare`'s arguments. A subclass may not say."""
    settings = {name: getattr(sampler, name, None) for name in ("shuffle", "seed")}
    if type(sampler) is DistributedSampler:
        settings["remainder"] = "drop" if sampler.drop_last else "pad"
        settings["group"] = sampler.rank, sampler.num_replicas
    return settings


def _check_overruled(
    winner: str, shuffle: bool | None, seed: int, sharding: Sharding, own: dict[str, Any]
) -> None:
    """Compare the arguments that were passed with the `own` settings of what overrules them.

    A group is compared as this process's rank in it, and its size.
    """
    passed = {
        "shuffle": shuffle,
        "seed": seed or None,
        "remainder": None if sharding.remainder == "auto" else sharding.remainder,
        "group": sharding.ranks.group and sharding.ranks.resolve(World.current()),
    }
    for name, value in passed.items():
        if value is None or value == own.get(name):
            continue
        # Another seed gives another order of the same samples, which is as good.
        if own.get(name) is not None and name != "seed":
            raise ValueError(
                f"sp.prepare can't apply {name}= to this loader, as {winner} decides otherwise. "
                f"Change that, or leave {name}= out."
            )
        warn(f"sp.prepare ignores {name}= for this loader, as {winner} decides")
