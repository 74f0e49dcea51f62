"""`sp.prepare`: making an existing torch `DataLoader` split its data and reshuffle each epoch."""

from functools import partial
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
from shardpipes.loader.samplers import RankBatchSampler, RankSampler, nested_samplers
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

    An argument that is overruled is ignored with a warning. A loader over a pipe becomes an
    `sp.DataLoader`. No other result has a state, so a map-style `StatefulDataLoader` is refused.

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
    # Which of the arguments about splitting were passed.
    splitting = {"remainder": remainder != "auto", "group": group is not None}

    if (pipe := pipe_of(loader.dataset)) is not None:
        shuffle = shuffle_flag(loader.dataset) if shuffle is None else shuffle
        pipe = _prepared_pipe(pipe, shuffle, seed, sharding if shard else None, splitting)
        return _loader_of_pipe(loader, pipe, device)

    if isinstance(loader.dataset, IterableDataset):
        dataset = loader.dataset
        _warn_ignored("the data set", shuffle=shuffle is not None, seed=seed != 0, **splitting)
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
        differs = shuffle not in (None, getattr(distributed, "shuffle", None))
        other_seed = seed not in (0, getattr(distributed, "seed", 0))
        _warn_ignored("its DistributedSampler", shuffle=differs, seed=other_seed, **splitting)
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
        _warn_ignored("its sampler", shuffle=shuffle is not None and distributed is None)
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
    sharding: Sharding | None,
    splitting: dict[str, bool],
) -> BasePipe[Any]:
    """A copy of `pipe` with `shuffle` applied, and with the seed and sharding if it has none."""
    graph, plan = pipe._runtime.graph, pipe._runtime.plan
    if graph.sharded or is_meant_whole(graph):
        requested, existing = sharding or Sharding(), plan.options
        _warn_ignored(
            "the pipe's sharding_filter",
            remainder=splitting["remainder"] and requested.remainder != existing.remainder,
            group=splitting["group"] and requested.ranks != existing.ranks,
        )
    elif sharding is None:
        graph = unsharded(graph)
    else:
        graph = before_tail(graph, lambda stage: Shard((stage,), sharding))
    if shuffle is not None:
        graph = with_shuffle(graph, shuffle)
    if plan.seed is not None:
        _warn_ignored("the pipe's own seed", seed=seed not in (0, plan.seed))
    elif seed:
        graph = with_seed(graph, seed)
    return type(pipe)(graph, pipe._runtime.clock.last_set)


def _loader_of_pipe(
    loader: DataLoader[T], pipe: BasePipe[Any], device: torch.device | None
) -> DataLoader[T]:
    """An `sp.DataLoader` over `pipe`, with the options of `loader`."""
    names = (*OPTIONS, "batch_size", "collate_fn", "drop_last", "in_order")
    options = {name: getattr(loader, name) for name in names}
    if not type(loader).__module__.startswith(("torch.", "torchdata.", "shardpipes.")):
        warn(
            "sp.prepare turns a loader over a pipe into an sp.DataLoader, without "
            f"what {type(loader).__name__} adds. Subclass sp.DataLoader and use that as it is.",
        )
    if not isinstance(loader, pipe_loader.DataLoader):
        return pipe_loader.DataLoader(pipe, device=device, **options)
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


def _warn_ignored(winner: str, **passed: bool) -> None:
    """Warn that the arguments that were passed are ignored, because `winner` overrules them."""
    if names := [f"{name}=" for name, was_passed in passed.items() if was_passed]:
        warn(
            f"sp.prepare ignores {' and '.join(names)} for this loader, as {winner} decides",
        )
