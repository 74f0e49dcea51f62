"""A pipe as a stateful data set or node, for torchdata's loaders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes import checks
from shardpipes.core.run import FORMAT
from shardpipes.errors import StateError
from shardpipes.runtime import loader_plan
from shardpipes.runtime.error_guard import guarded
from shardpipes.runtime.pipe_runtime import PipeRuntime, replacing
from shardpipes.runtime.side_by_side import OpenPass
from shardpipes.runtime.starting import start
from shardpipes.state import commits, format1, header
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.state.validation import reporting_damage

T_co = TypeVar("T_co", covariant=True)


class PipeDataset(IterableDataset[T_co]):
    """An `IterableDataset` whose state is that of one worker. Each `iter()` is a new epoch."""

    def __init__(self, runtime: PipeRuntime) -> None:
        self._runtime = runtime
        runtime.torch_loader_clock = runtime.clock  # A state holds one epoch, whoever iterates.
        self._loaded: dict[str, Any] | None = None  # Where the next iterator resumes.
        self._is_loaded_in_worker = False
        self._order_format = FORMAT  # See `Run.order_format`.
        self._current: Callable[[], dict[str, Any]] | None = None  # Reads the latest position.

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch. Counting goes on from there."""
        self._runtime.set_epoch(checks.integer("epoch", epoch, 0))

    def __len__(self) -> int:
        return loader_plan.length(self._runtime)

    def __iter__(self) -> Iterator[T_co]:
        return self._items(pads=False)

    def _items(self, *, pads: bool) -> Iterator[T_co]:
        """Start a pass. `pads` says that it feeds a loader that the call stack does not show."""
        loaded, self._loaded = self._loaded, None
        if loaded and get_worker_info() is not None and not self._is_loaded_in_worker:
            raise StateError(
                "the data set's state was loaded in the main process, so every worker would start "
                "there, in every epoch. Use sp.DataLoader, or load the state of a "
                "StatefulDataLoader into that loader."
            )
        if get_worker_info() is not None and not self._is_loaded_in_worker:
            self._go_to_loaded_commits()
        started = start(self._runtime, self._order_format)
        plan, run, batching = started.plan, started.run, started.batching
        clock, batches = self._runtime.clock, batching and list(batching)
        position = loaded or {"epoch": run.seeds.epoch, "place": None}
        if position["place"] and position.get("batches") != batches:
            raise StateError(
                f"the state was saved by a loader with {_in_words(position.get('batches'))}, but "
                f"this one has {_in_words(batches)}. Resume with the same, or use sp.DataLoader."
            )
        if batches or "batches" in position:
            position = position | {"batches": batches}
        clock.resume(position["epoch"], due=run.seeds.epoch)
        run = replace(run.seeded(epoch=position["epoch"]), order_format=self._order_format)
        run = (plan.padding(run) if pads else run).needing(states=True)
        if position.get("fixed_streams"):
            run = run.needing(fixed_streams=True)
        cursor = plan.open(run, position["place"])
        self._current = lambda: position | {"place": cursor.state()}
        return guarded(started.checked(cursor.items), kept=OpenPass(plan, run))

    def state_dict(self) -> dict[str, Any]:
        unstarted = {"epoch": self._runtime.clock.upcoming, "place": None}
        position = self._loaded or (self._current() if self._current else unstarted)
        state = self._header | self._consumer()
        return state | {"place": with_checksum(position | self._common_fields, state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = header.saved_fields(state)["commits"]
        with replacing([self._runtime], partial(commits.as_saved, saved=saved)):
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        plan = self._runtime.plan
        expected = header.checked_header(state, plan, self._runtime.world(), batches=True)
        header.check_entries(state, self._consumer())
        with reporting_damage():
            if expected["format"] > 1:
                self._loaded = verified_fields(state["place"], expected | self._consumer())
            else:
                self._loaded = format1.dataset_fields(state["place"], plan)
        self._order_format = header.saved_fields(state)["order_format"]
        self._forget_header()
        self._is_loaded_in_worker = get_worker_info() is not None
        if self._is_loaded_in_worker:  # It may end with this pass, and new ones begin the next.
            self._runtime.epoch_channel.report_load(
                self._loaded["epoch"], commits.field_of(plan.root)
            )

    def _go_to_loaded_commits(self) -> None:
        """In a new worker, read the Hub as the workers did that have loaded a state."""
        if saved := self._runtime.epoch_channel.loaded_commits():
            with replacing([self._runtime], partial(commits.as_saved, saved=saved)):
                self._forget_header()

    def _forget_header(self) -> None:
        for cached in ("_header", "_common_fields"):
            vars(self).pop(cached, None)

    @cached_property  # A worker is asked for its state after every batch.
    def _header(self) -> dict[str, Any]:
        return header.header(self._runtime.plan, self._runtime.world(), batches=True)

    @cached_property
    def _common_fields(self) -> dict[str, Any]:
        plan, world = self._runtime.plan, self._runtime.world()
        run = replace(plan.run(world), order_format=self._order_format)
        return header.common_fields(plan, world, run)

    def _consumer(self) -> dict[str, str]:
        """The entries of a state that say which rank and worker saved it."""
        rank, ranks = self._runtime.plan.options.ranks.resolve(self._runtime.world())
        info = get_worker_info()
        worker = f"{info.id} of {info.num_workers}" if info else "0 of 1"
        return {"rank": f"{rank} of {ranks}", "worker": worker}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_current": None}


def _in_words(batches: list[Any] | None) -> str:
    return "batch_size={} and drop_last={}".format(*batches) if batches else "batch_size=None"
