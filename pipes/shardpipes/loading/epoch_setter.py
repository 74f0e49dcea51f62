"""`loader.sampler` of an `sp.DataLoader`, through which trainers name epochs."""

import weakref
from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any

from shardpipes.errors import StateError
from shardpipes.loading.checkpoint import Progress
from shardpipes.loading.lightning import FitLoop

if TYPE_CHECKING:
    from shardpipes.loading.loader import DataLoader


class EpochSetter:
    """Stands where trainers look for a `DistributedSampler`."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        # Weak, so that dropping the loader stops its persistent workers at once.
        self._loader = weakref.proxy(loader)

    def set_epoch(self, epoch: int) -> None:
        fit = FitLoop.training_on(self)
        if fit is None:
            self._name(epoch)
            return
        loader = self._loader
        if not (fit.resuming and self._goes_on_as_loaded(fit, epoch)):
            self._name(epoch)
            self._fetch_again_if_stale(fit, epoch)
        # A count left over from a finished epoch is Lightning's to reset, by the old length.
        if loader._sized and (not fit.resuming or loader._progress.steps):
            fit.end_epoch_at(len(loader))

    def _name(self, epoch: int) -> None:
        loader = self._loader
        running = loader._running()
        loader.set_epoch(epoch)
        # Lightning names the epoch after iter(), and may have fetched a batch by then.
        if running is not None and running.progress.epoch == epoch:
            loader._named = True

    def _goes_on_as_loaded(self, fit: FitLoop, epoch: int) -> bool:
        loader = self._loader
        fit.load_overlooked_states()
        if loader._loaded and loader._sized and not fit.has_one_loader:
            resumed, whole = len(loader), loader._length(Progress(epoch))
            if resumed != whole:
                raise StateError(
                    f"the resumed epoch has {resumed} steps and later ones have {whole}, which "
                    "Lightning can't follow with several training loaders. Resume on the saved "
                    "layout, or join the pipes and use one loader."
                )
        if fit.resuming_mid_epoch:
            if loader._loaded:
                return True  # after max_steps, Lightning names the next epoch too early
            loader._driver.warn(
                f"the checkpoint holds no state of this loader, so epoch {epoch} starts again"
            )
        return False

    def _fetch_again_if_stale(self, fit: FitLoop, epoch: int) -> None:
        loader = self._loader
        running = loader._running()
        if running is None or running.progress.epoch == epoch or not fit.keeps_its_iterator:
            return
        if loader._loaded and running.progress.epoch > epoch:
            return  # the named epoch has no batches left, as Lightning is about to find
        if fit.has_one_loader:
            fit.start_again()
        else:
            loader._driver.warn(
                f"Lightning fetched from epoch {running.progress.epoch} before it named epoch "
                f"{epoch}, so an order is repeated. Call loader.set_epoch({epoch}) before fit."
            )

    def __iter__(self) -> Iterator[None]:
        return repeat(None)
