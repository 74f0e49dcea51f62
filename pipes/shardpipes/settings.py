"""The settings of this process, and `sp.configure`, which changes them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from shardpipes import checks

Distribution: TypeAlias = Literal["shard", "random_seed_offset"]


@dataclass
class Settings:
    """The values that `configure` sets. `current` is the instance in use."""

    dataset_distribution: Distribution | None = None
    memory_limit: int = 512 << 20
    retry_seconds: float = 300


current = Settings()


def configure(
    *,
    dataset_distribution: Distribution | None = None,
    memory_limit: int | None = None,
    retry_seconds: float | None = None,
) -> None:
    """Change settings for this process and the workers that it starts from now on.

    Args:
        dataset_distribution: The default for `sharding_filter(distribution=)`. With "shard" an
            epoch passes over the data once, across all ranks. With "random_seed_offset" every rank
            passes over all of it, in an order of its own. A call that sets nothing resets it to
            `SHARDPIPES_DATASET_DISTRIBUTION`, whose default is "shard".
        memory_limit: The bytes of records from files that one worker may hold in memory, 512 MiB
            by default. Records beyond that go to temporary files.
        retry_seconds: How long to keep retrying a failing server, 300 by default.

    Examples:
        >>> sp.configure(memory_limit=2 << 30, retry_seconds=600)
    """
    options = (*get_args(Distribution), None)
    checks.choice("dataset_distribution", dataset_distribution, options)
    memory_limit = checks.optional_integer("memory_limit, in bytes,", memory_limit, 0)
    if retry_seconds is not None and not (
        isinstance(retry_seconds, int | float) and retry_seconds >= 0
    ):
        raise ValueError(f"retry_seconds must be a number of at least 0, not {retry_seconds!r}")
    if dataset_distribution is not None or (memory_limit, retry_seconds) == (None, None):
        current.dataset_distribution = dataset_distribution
    if memory_limit is not None:
        current.memory_limit = memory_limit
    if retry_seconds is not None:
        current.retry_seconds = retry_seconds


def adopt(settings: Settings) -> None:
    """Take over all of `settings`, as a worker does with those of the main process."""
    vars(current).update(vars(settings))
