"""How pipes and loaders consult trainers, such as Lightning, without importing them.

Each file in `integrations/` subclasses `TrainerHooks` for one trainer, and `shardpipes/__init__.py`
registers an instance. The rest of the library calls the functions at the end of this file.
"""

from typing import Any


class TrainerHooks:
    """What a loader needs to know about one trainer. The defaults mean "it is not involved".

    The hooks are called whether or not the trainer is in use, so they must not import it. Most
    find out from the call stack whether it is the one calling. A `sampler` is the `EpochSampler`
    of an `sp.DataLoader`.
    """

    def set_epoch(self, sampler: Any, epoch: int) -> bool:
        """Handle `sampler.set_epoch(epoch)` and return True, if this trainer made the call."""
        return False

    def resumes_in_epoch_zero(self, module: str) -> bool:
        """Whether `module` calls `set_epoch(0)` when it resumes a loader that has no length."""
        return False

    def iterator_begins(self, sampler: Any) -> None:
        """Is called by `iter(loader)`, before the iterator takes its position."""

    def pass_begins(self, sampler: Any, steps_left: int | None) -> None:
        """Is called before the first batch of a pass. `steps_left` is None if it is unknown."""

    def fetches_ahead(self) -> bool:
        """Whether the calling trainer takes each batch one step before it trains on it."""
        return False

    def refuse_split(self) -> None:
        """Raise if the trainer is splitting over its processes data that is split already."""

    def refuse_skip(self) -> None:
        """Raise if the trainer resumes by skipping batches of a loader that it has rebuilt."""

    def warn_of_skip(self) -> None:
        """Warn if the trainer skips batches of a redrawn order, or raise if it surely differs."""

    def unwrap(self, dataset: Any) -> Any:
        """The data set inside this trainer's wrapper, or `dataset` if it is no such wrapper."""
        return dataset

    def has_prepared(self, loader: Any) -> bool:
        """Whether `loader` is this trainer's wrapper, which splits a loader over the ranks."""
        return False

    def mark_prepared(self, loader: Any) -> None:
        """Tell the trainer to use `loader` as it is, because it is split already."""


_trainers: list[TrainerHooks] = []


def register(*trainers: TrainerHooks) -> None:
    _trainers.extend(trainers)


# Each function below asks all registered trainers. See the method of the same name.


def set_epoch(sampler: Any, epoch: int) -> bool:
    return any(trainer.set_epoch(sampler, epoch) for trainer in _trainers)


def resumes_in_epoch_zero(module: str) -> bool:
    return any(trainer.resumes_in_epoch_zero(module) for trainer in _trainers)


def iterator_begins(sampler: Any) -> None:
    for trainer in _trainers:
        trainer.iterator_begins(sampler)


def pass_begins(sampler: Any, steps_left: int | None) -> None:
    for trainer in _trainers:
        trainer.pass_begins(sampler, steps_left)


def fetches_ahead() -> bool:
    return any(trainer.fetches_ahead() for trainer in _trainers)


def refuse_split() -> None:
    for trainer in _trainers:
        trainer.refuse_split()


def refuse_skip() -> None:
    for trainer in _trainers:
        trainer.refuse_skip()


def warn_of_skip() -> None:
    for trainer in _trainers:
        trainer.warn_of_skip()


def unwrap(dataset: Any) -> Any:
    for trainer in _trainers:
        dataset = trainer.unwrap(dataset)
    return dataset


def has_prepared(loader: Any) -> bool:
    return any(trainer.has_prepared(loader) for trainer in _trainers)


def mark_prepared(loader: Any) -> None:
    for trainer in _trainers:
        trainer.mark_prepared(loader)
