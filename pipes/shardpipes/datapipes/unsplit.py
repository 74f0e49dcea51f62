"""Users' code that is split over the workers here, and so must not split itself as well."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes.core.user_code import Host
from shardpipes.sources.stream import Stream, each_through
from shardpipes.torch_compat.torch_internals import call_as_worker


def as_only_worker(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """The items of `start()`, to which `get_worker_info()` shows one worker."""
    info = get_worker_info()
    if info is None or info.num_workers == 1:
        return iter(start())
    call = partial(call_as_worker, 0, 1, info.dataset)
    return each_through(call, call(lambda: iter(start())))


@dataclass(frozen=True, eq=False)
class Unsplit(Stream):
    """One of torch's DataPipes. Any data set inside it might go by `get_worker_info()`."""

    def _iterator(self, host: Host) -> Iterator[Any]:
        return as_only_worker(partial(super()._iterator, host))
