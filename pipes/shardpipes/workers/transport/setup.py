"""What a worker of either kind is started with."""

from collections.abc import Callable
from typing import NamedTuple

from shardpipes.workers.pinning import Pinner

SECONDS_TO_EXIT = 5.0


class Setup(NamedTuple):
    worker: int
    workers: int
    base_seed: int
    init: Callable[[int], None] | None
    pinner: Pinner | None
