"""Ray Train's device wrapper, which holds one batch in reserve."""

from shardpipes.callstack import CallSite, Library

RAY = Library("Ray", "2.40 to 2.61", ("ray.train.torch",))

_PREFETCH = CallSite(
    RAY, "train_loop_utils", "_WrappedDataLoader.__iter__", ("_prefetch_next_batch",)
)


def fetches_ahead() -> bool:
    return _PREFETCH.frame() is not None
