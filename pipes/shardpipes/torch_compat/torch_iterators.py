"""Finding the loader, the iterator and the fetcher of torch's that are calling a data set."""

from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardpipes.callstack import CallSite, is_library_module, own_frames
from shardpipes.torch_compat.torch_internals import TORCH, TORCHDATA

_LOADER_PACKAGES = (*TORCH.packages, *TORCHDATA.packages)
_LENGTH = CallSite(TORCH, "dataloader", "DataLoader.__len__", ("dataset", "batch_size"))
_FETCHER = CallSite(TORCH, "_utils.fetch", "_IterableDatasetFetcher")
_NEW_FETCHER = CallSite(TORCH, "_utils.fetch", "_IterableDatasetFetcher.__init__", ("dataset",))


class Batching(NamedTuple):
    """A loader's `batch_size` and `drop_last`."""

    size: int
    drop_last: bool

    @classmethod
    def of(cls, batcher: Any) -> "Batching | None":
        """That of a loader or of its sampler, or None if it does not batch."""
        size = getattr(batcher, "batch_size", None)
        return None if size is None else cls(size, bool(batcher.drop_last))


class LoaderIterator(NamedTuple):
    """An iterator of torch's or torchdata's loader, and what it was made with."""

    iterator: Any
    dataset: Any
    batching: Batching | None
    workers: int
    persistent: bool
    # Whether torchdata made it for the state of a finished pass, and will replace it unread.
    is_spent: bool


def calling_iterator() -> LoaderIterator | None:
    """The nearest iterator on this process's stack that has begun its pass, if there is one."""
    for frame in _loader_frames():
        if isinstance(found := frame.f_locals.get("self"), _BaseDataLoaderIter):
            if frame.f_code.co_qualname == "_BaseDataLoaderIter.__init__":
                return None
            names = ("_dataset", "_index_sampler", "_num_workers", "_persistent_workers")
            TORCH.require(found, *names, "_num_yielded")
            dataset, sampler, workers, persistent = (getattr(found, name) for name in names)
            is_spent = bool((frame.f_locals.get("next_iter_state") or {}).get("_iterator_finished"))
            return LoaderIterator(
                found, dataset, Batching.of(sampler), workers, persistent, is_spent
            )
    return None


def worker_init_fn() -> Any:
    """In a worker, the loader's `worker_init_fn`, or None."""
    loops = (frame for frame in _loader_frames() if frame.f_code.co_name == "_worker_loop")
    return next((frame.f_locals["init_fn"] for frame in loops), None)


def was_only_peeked_at(attributes: dict[str, Any]) -> bool:
    """Whether the iterator with these attributes gave at most one batch, and may have had more."""
    return bool(attributes["_num_yielded"] <= 1 and attributes.get("_tasks_outstanding", 1))


def measuring_loader() -> Any:
    """The loader whose `len` is being taken, or None."""
    frame = _LENGTH.frame(own_frames())
    return frame and frame.f_locals["self"]


def calling_fetcher() -> Any:
    """The object that reads an iterable data set for this pass of a worker or loader, or None."""
    frame = _FETCHER.frame(own_frames())
    return frame and frame.f_locals["self"]


def fetcher_of_new_iterator() -> Any:
    """The fetcher that will read the iterator that is being made, if no user's code is between."""
    frames = takewhile(lambda frame: is_library_module(_module_of(frame)), own_frames())
    frame = _NEW_FETCHER.frame(frames)
    return frame and frame.f_locals["self"]


def fetch_whole_batches(fetcher: Any) -> None:
    """Make `fetcher` take each item for a batch, which it only has to collate.

    torch itself fills every batch but the last. With batches of 16, a rank with 16 samples would
    then make one step, and a rank with 17 two.
    """
    TORCH.require(fetcher, "auto_collation")
    fetcher.auto_collation = False


def _loader_frames() -> Iterator[FrameType]:
    return (frame for frame in own_frames() if _module_of(frame).startswith(_LOADER_PACKAGES))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
