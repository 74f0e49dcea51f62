"""Hiding the other workers from users' code that might split the data by itself.

The pipe already splits that code's output over the workers, so a second split would lose samples.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes.core.user_code import CallingStage
from shardpipes.sources.stream import Stream, each_through
from shardpipes.torch_compat.torch_internals import call_as_worker


def as_only_worker(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Iterate `start()` while `get_worker_info()` reports a single worker to it."""
    info = get_worker_info()
    if info is None or info.num_workers == 1:
        return iter(start())
    call = partial(call_as_worker, 0, 1, info.dataset)
    return each_through(call, call(lambda: iter(start())))


@dataclass(frozen=True, eq=False)
class Unsplit(Stream):
    """A source that reads one of torch's DataPipes as if there were a single worker.

    Any data set inside that DataPipe might split itself by `get_worker_info()`.
    """

    def _iterator(self, caller: CallingStage) -> Iterator[Any]:
        return as_only_worker(partial(super()._iterator, caller))
