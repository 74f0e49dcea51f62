"""A pipe as a stateful data set or node, for torchdata's loaders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes import checks
from shardpipes.loading.checkpoint import FORMAT, check_header
from shardpipes.loading.driver import Driver, guarded
from shardpipes.loading.opaque import seal, unseal
from shardpipes.plan.identity import identity
from shardpipes.stages.cursor import State

T_co = TypeVar("T_co", covariant=True)


class PipeDataset(IterableDataset[T_co]):
    """A plain `IterableDataset` whose state is that of one consumer. Each `iter()` is an epoch."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._loaded: list[Any] | None = None
        self._current: Callable[[], list[Any]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass. Workers that are not persistent need this before every epoch."""
        self._driver.epochs.name(checks.integer("epoch", epoch, 0))

    def __len__(self) -> int:
        return self._driver.length()

    def __iter__(self) -> Iterator[T_co]:
        epochs, loaded, self._loaded = self._driver.epochs, self._loaded, None
        run, _ = self._driver.next_run(tracked=True)
        state: State = None
        following = run.epoch + 1
        if loaded is not None:
            following = max(run.epoch, loaded[0] + 1)
            run, state = replace(run, epoch=loaded[0]), loaded[1]
        epochs.direct = following
        cursor = self._driver.plan.open(run, state)
        self._current = lambda: [run.epoch, cursor.state()]
        return guarded(cursor.items)

    def state_dict(self) -> dict[str, Any]:
        unstarted = [self._driver.epochs.direct, None]
        place = self._loaded or (self._current() if self._current else unstarted)
        return {"format": FORMAT, **self._identity, **self._consumer(), "place": seal(place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_header(state, self._identity | self._consumer())
        self._loaded = unseal(state.get("place"))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identity(self._driver.plan, self._driver.world(), batches=True)

    def _consumer(self) -> dict[str, str]:
        rank, ranks = self._driver.plan.options.ranks.resolve(self._driver.world())
        info = get_worker_info()
        worker = f"{info.id} of {info.num_workers}" if info else "0 of 1"
        return {"rank": f"{rank} of {ranks}", "worker": worker}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_current": None}
