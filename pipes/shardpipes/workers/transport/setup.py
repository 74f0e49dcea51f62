"""The arguments and the exit timeout that worker processes and worker threads share."""

from collections.abc import Callable
from typing import NamedTuple

from shardpipes.workers.pinning import Pinner

SECONDS_TO_EXIT = 5.0  # how long a stopped worker is waited for


class Setup(NamedTuple):
    """The arguments that one worker starts with."""

    worker: int  # its id
    workers: int  # the loader's `num_workers`
    base_seed: int
    init: Callable[[int], None] | None  # the loader's `worker_init_fn`
    pinner: Pinner | None
    is_budgeted: bool = False  # whether memory limits the batches made ahead; see `budget.py`
