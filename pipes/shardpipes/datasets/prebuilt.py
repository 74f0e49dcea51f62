"""The shuffle and the `sharding_filter` that end every prebuilt data set's pipe."""

from dataclasses import replace
from typing import Any, TypedDict, TypeVar, Unpack

from shardpipes import checks
from shardpipes.core.run import SplitBy
from shardpipes.order.steps import Remainder
from shardpipes.pipe import Pipe
from shardpipes.settings import Distribution
from shardpipes.stages.shard import Shard

T = TypeVar("T")


class Options(TypedDict, total=False):
    """The options of every data set: `shuffle`, `seed`, and those of `sharding_filter`."""

    shuffle: bool
    seed: int | None
    rank: int | None
    world_size: int | None
    group: Any
    remainder: Remainder
    by: SplitBy
    distribution: Distribution | None


def prebuilt(pipe: Pipe[T], **options: Unpack[Options]) -> Pipe[T]:
    """Append a shuffle, which is off unless `shuffle=True`, and a `sharding_filter`."""
    sharding: dict[str, Any] = dict(options)
    for name in sharding:
        checks.choice("a data set's option", name, Options.__annotations__)
    enabled = checks.flag("shuffle", sharding.pop("shuffle", False))
    shuffled = pipe.shuffle(seed=sharding.pop("seed", None)).set_shuffle(enabled)
    shard = shuffled.sharding_filter(**sharding)._graph
    assert isinstance(shard, Shard)
    return Pipe(replace(shard, prebuilt=True))
