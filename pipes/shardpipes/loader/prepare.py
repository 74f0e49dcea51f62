"""`sp.prepare`."""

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
from shardpipes.core.ranks import Ranks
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
from shardpipes.runtime.stateful import PipeDataset
from shardpipes.runtime.torch_loader import BasePipe, pipe_of
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.torch_internals import set_fixed
from shardpipes.workers.pool import OPTIONS

T = TypeVar("T")


def prepare(
    loader: DataLoader[T],
    *,
    shuffle: bool | None = None,
    seed: int = 0,
    shard: bool = True,
    remainder: Remainder = "keep",
    group: Any = None,
    device: torch.device | str | int | None = None,
) -> DataLoader[T]:
    """A copy of `loader` that gives each rank its share, in a new order in each epoch.

    It needs no `set_epoch`, and runs on one process too. The first row that fits decides:

    | The loader has       | Order                          | Split over ranks                  |
    |----------------------|--------------------------------|-----------------------------------|
    | a pipe               | `shuffle=`, else the loader's  | the pipe's `sharding_filter`; one |
    |                      | flag, else the pipe's setting  | is added if it has none           |
    | another iterable     | the data set's, with a warning | the data set's                    |
    | a DistributedSampler | the sampler's, epoch advanced  | the sampler's                     |
    | a batch sampler      | the sampler's, under one seed  | whole batches in turn             |
    | a sampler            | the sampler's, under one seed  | equal steps                       |
    | none of these        | `shuffle=`, else its flag      | equal steps                       |

    An argument that loses is ignored with a warning. A loader over a pipe becomes an
    `sp.DataLoader`. No other result has a state, so a map-style `StatefulDataLoader` is refused.

    Args:
        loader: A torch `DataLoader`, which is left as it is.
        shuffle: Whether to shuffle. None goes by the loader.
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
    splitting = {"remainder": remainder != "keep", "group": group is not None}

    if (pipe := pipe_of(loader.dataset)) is not None:
        pipe = _prepared_pipe(pipe, shuffle, seed, sharding if shard else None, splitting)
        return _loader_of_pipe(loader, pipe, device)

    if isinstance(loader.dataset, IterableDataset):
        dataset = loader.dataset
        if shard and not (isinstance(dataset, PipeDataset) and dataset._runtime.graph.sharded):
            warn(
                f"sp.prepare can't shuffle or split a {type(dataset).__name__}, and "
                "leaves it alone. If it splits itself, pass shard=False; if not, load "
                "sp.source(dataset, presharded=...).shuffle().sharding_filter().",
            )
        _ignore("the data set", shuffle=shuffle is not None, seed=seed != 0, **splitting)
        return loader if device is None else prepared_copy(loader, device)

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
    kept = next((one for one in samplers if isinstance(one, DistributedSampler)), None)
    if kept is not None:
        differs = shuffle not in (None, getattr(kept, "shuffle", None))
        other_seed = seed not in (0, getattr(kept, "seed", 0))
        _ignore("its DistributedSampler", shuffle=differs, seed=other_seed, **splitting)
        alone_has_epochs = [one for one in samplers if hasattr(one, "set_epoch")] == [kept]
        if alone_has_epochs and hasattr(kept, "epoch") and (batched or kept is outermost):
            set_fixed(prepared, sampler=kept, _epochs=SamplerEpochs(kept))
            return prepared

    plain = batched and type(outermost) is BatchSampler
    order = outermost.sampler if plain else outermost
    if (batched and not plain) or not _is_default(order, loader.dataset):
        _ignore("its sampler", shuffle=shuffle is not None and kept is None)
        shuffle = False
    else:
        order, shuffle = None, isinstance(order, RandomSampler) if shuffle is None else shuffle
    share = RankSampler(
        loader.dataset,
        order,
        whole_batches=batched and not plain,
        batch_size=outermost.batch_size if plain else 1,
        drop_last=plain and outermost.drop_last,
        shuffle=shuffle,
        seed=seed,
        ranks=sharding.ranks,
        shard=shard and kept is None,
        remainder=remainder,
    )
    batches = RankBatchSampler(share) if batched else None
    set_fixed(prepared, sampler=share, batch_sampler=batches, _epochs=SamplerEpochs(share))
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


def _prepared_pipe(
    pipe: BasePipe[Any],
    shuffle: bool | None,
    seed: int,
    sharding: Sharding | None,
    splitting: dict[str, bool],
) -> BasePipe[Any]:
    graph, plan = pipe._runtime.graph, pipe._runtime.plan
    if graph.sharded or is_meant_whole(graph):
        asked, own = sharding or Sharding(), plan.options
        _ignore(
            "the pipe's sharding_filter",
            remainder=splitting["remainder"] and asked.remainder != own.remainder,
            group=splitting["group"] and asked.ranks != own.ranks,
        )
    elif sharding is None:
        graph = unsharded(graph)
    else:
        graph = before_tail(graph, lambda stage: Shard((stage,), sharding))
    if shuffle is not None:
        graph = with_shuffle(graph, shuffle)
    if plan.seed is not None:
        _ignore("the pipe's own seed", seed=seed not in (0, plan.seed))
    elif seed:
        graph = with_seed(graph, seed)
    return type(pipe)(graph, pipe._runtime.clock.named)


def _loader_of_pipe(
    loader: DataLoader[T], pipe: BasePipe[Any], device: torch.device | None
) -> DataLoader[T]:
    names = (*OPTIONS, "batch_size", "collate_fn", "drop_last", "in_order")
    options = {name: getattr(loader, name) for name in names}
    if not type(loader).__module__.startswith(("torch.", "torchdata.", "shardpipes.")):
        warn(
            "sp.prepare turns a loader over a pipe into an sp.DataLoader, without "
            f"what {type(loader).__name__} adds. Subclass sp.DataLoader and use that as it is.",
        )
    if not isinstance(loader, pipe_loader.DataLoader):
        return pipe_loader.DataLoader(pipe, device=device, **options)
    twin: pipe_loader.DataLoader[T] = pipe_loader.DataLoader(
        pipe,
        device=device or loader.device,
        lanes=loader.lanes,
        worker_type=loader.worker_type,
        **options,
    )
    if (upcoming := loader._epoch_loop.upcoming()).loaded:
        twin.load_state_dict(loader.state_dict())
    else:
        twin.set_epoch(upcoming.epoch)
    return twin


def _is_default(sampler: Any, dataset: Any) -> bool:
    """Whether torch would have made this sampler from the `shuffle` flag."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not hasattr(dataset, "__len__"):
        return False
    whole = len(sampler) == len(sampler.data_source) == len(dataset)
    return whole and not getattr(sampler, "replacement", False)


def _ignore(winner: str, **given: bool) -> None:
    if names := [f"{name}=" for name, is_given in given.items() if is_given]:
        warn(
            f"sp.prepare ignores {' and '.join(names)} for this loader, as {winner} decides",
        )
