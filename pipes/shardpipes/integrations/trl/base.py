"""What the three trainers add to shardpipes' `Trainer`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

from shardpipes.integrations.transformers import Trainer, gathering
from shardpipes.integrations.transformers.evaluation import Evaluation
from shardpipes.integrations.trl import rows, version
from shardpipes.integrations.trl.evaluation import MetricsEvaluation
from shardpipes.integrations.trl.stand_in import StandIn
from shardpipes.loader.data_loader import DataLoader
from shardpipes.pipe import Pipe
from shardpipes.runtime.torch_loader import BasePipe


class BaseTrainer(Trainer):
    """Takes pipes past the constructor of `_base`, which is the TRL trainer that follows it."""

    # The private methods of `_base` that the subclass overrides.
    _overridden: ClassVar[tuple[str, ...]] = ()
    train_dataset: Any

    def __init__(self, *arguments: Any, lanes: int | None = None, **options: Any) -> None:
        version.check(self._base, *self._overridden)
        self._prepared_pipes: WeakSet[Pipe[Any]] = WeakSet()
        given = inspect.signature(self._base.__init__).bind(self, *arguments, **options)
        data: Any = given.arguments.get("train_dataset")
        if is_pipe(data):
            if (getattr(given.arguments.get("args"), "dataset_num_proc", None) or 1) > 1:
                raise ValueError(
                    "dataset_num_proc has no effect on a pipe, whose rows are prepared as they are "
                    "loaded. Set dataloader_num_workers instead."
                )
            given.arguments["train_dataset"] = stand_in(data)
        super().__init__(*given.args[1:], lanes=lanes, **given.kwargs)
        if isinstance(self.train_dataset, StandIn):
            self.train_dataset = self.train_dataset.pipe

    def _prepared(self, data: Any, prepare: Callable[[StandIn], Pipe[Any]]) -> Any:
        """Apply `prepare` to a pipe, or to the training pipe's stand-in, unless that is done."""
        if not isinstance(data, StandIn) and data in self._prepared_pipes:
            return data
        raw = stand_in(data)
        checked = raw.then(partial(rows.checked, form=rows.form_of(raw.first)))
        self._prepared_pipes.add(pipe := prepare(checked))
        return StandIn(pipe, raw.first) if data is raw else pipe

    def _sampling_strategy(self) -> str:
        """The `train_sampling_strategy` that TRL's own options amount to."""
        strategy: str = self.args.train_sampling_strategy
        if strategy not in ("random", "sequential"):
            raise ValueError(
                f"train_sampling_strategy={strategy!r} needs the lengths of all rows, which a pipe "
                "does not know in advance. Leave it out. In SFT, packing=True or padding_free=True "
                "avoids the padding."
            )
        return strategy

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, BasePipe):
            return super().get_train_dataloader()
        with gathering.replaced(self.args, "train_sampling_strategy", self._sampling_strategy()):
            return super().get_train_dataloader()

    def _evaluation_of(self, loader: DataLoader[Any]) -> Evaluation:
        return MetricsEvaluation(self, loader)


def is_pipe(data: Any) -> bool:
    """Whether `data` is a pipe or its stand-in. A loader raises, as TRL can't prepare its rows."""
    if isinstance(data, DataLoader):
        raise TypeError(
            "TRL's trainers prepare and batch the rows themselves, so give them the pipe, and not "
            "an sp.DataLoader. They take lanes=, and their config has the dataloader_* options."
        )
    return isinstance(data, BasePipe | StandIn)


def stand_in(data: BasePipe[Any] | StandIn) -> StandIn:
    if isinstance(data, StandIn):
        return data
    return StandIn(Pipe(data._runtime.graph), rows.first(data))
