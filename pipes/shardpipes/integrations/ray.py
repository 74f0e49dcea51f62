"""Support for Ray Train."""

from typing import Any

from shardpipes.callstack import CallSite, Library
from shardpipes.torch_compat.hooks import TrainerHooks

RAY = Library("Ray", "2.40 to 2.61", ("ray.train.torch",))

_PREFETCH = CallSite(
    RAY, "train_loop_utils", "_WrappedDataLoader.__iter__", ("_prefetch_next_batch",)
)


class RayHooks(TrainerHooks):
    """Recognises Ray's loader wrapper, which moves each batch to the device one step early."""

    def fetches_ahead(self) -> bool:
        return _PREFETCH.frame() is not None

    def has_prepared(self, loader: Any) -> bool:
        return type(loader).__module__.startswith("ray.")
