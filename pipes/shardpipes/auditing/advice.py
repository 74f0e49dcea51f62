"""What `sp.profile` suggests. Each suggestion is made only where the measurements speak for it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardpipes.core.stage import Stage
from shardpipes.core.traits import SourceTrait
from shardpipes.core.user_code import label
from shardpipes.loader.data_loader import DataLoader
from shardpipes.workers.cores import cores_of_rank

_NEGLIGIBLE_WAIT = 0.02  # as a share of the training loop's time
_DOMINANT_SHARE = 0.4  # a cost with this share of a batch's time gets advice of its own
_SECONDS_WORTH_A_WORKER = 0.0005  # for a batch
_DEEP_PREFETCH = 16
_THREADS = 16  # With few, one slow sample holds up the others, as they keep their order.


class Measured(NamedTuple):
    """What one worker measured. Times are in seconds for one batch."""

    seconds: list[float]  # for each stage of the plan
    hand_over: float | None  # None if the batch can't be pickled
    waits: bool  # whether most of the time went into waiting, and not into computing
    is_uneven: bool  # whether a few batches took much of the time


def stage_name(stage: Stage) -> str:
    return label(stage.name, stage.fn) if hasattr(stage, "fn") else stage.name


def advice(
    loader: DataLoader[Any], measured: Measured, interval: float, waiting_share: float | None
) -> Iterator[str]:
    """Yield what to try. `interval` is the time from batch to batch with all workers."""
    if waiting_share is not None and waiting_share < _NEGLIGIBLE_WAIT:
        yield "The loader keeps up, so a faster one would not shorten a step."
        return
    factor = loader.prefetch_factor
    if loader.num_workers > 1 and measured.is_uneven and factor and factor < _DEEP_PREFETCH:
        yield (
            f"A few batches take far longer than the others, and with prefetch_factor={factor} the "
            "other workers stand idle meanwhile. Set loader.prefetch_factor = None, which lets "
            "them run further ahead."
        )
    yield from _about_workers(loader, measured, interval)
    stages = dict(zip(loader._epoch_loop.plan.stages, measured.seconds, strict=True))
    slowest, total = max(stages, key=stages.__getitem__), sum(measured.seconds)
    if loader.num_workers and loader.worker_type != "thread":
        total += measured.hand_over or 0
    if (share := stages[slowest] / total) >= _DOMINANT_SHARE:
        remedy = _remedy_for_waiting(slowest) if measured.waits else _remedy_for_work(slowest)
        yield f"{stage_name(slowest)} takes {share:.0%} of the time. {remedy}"


def _about_workers(loader: DataLoader[Any], measured: Measured, interval: float) -> Iterator[str]:
    making, hand_over = sum(measured.seconds), measured.hand_over
    cores, workers, in_threads = cores_of_rank(), loader.num_workers, loader.worker_type == "thread"
    suits_processes = hand_over is not None and hand_over <= _DOMINANT_SHARE * (making + hand_over)
    if workers and not in_threads and not suits_processes:
        yield (
            "Much of the time goes into the hand-over of batches from the workers to the main "
            "process. Send a few tensors or arrays rather than many Python objects"
            + (", or try num_workers=0." if making < interval else ".")
        )
    elif making < _SECONDS_WORTH_A_WORKER or not (suits_processes or in_threads):
        return
    elif measured.waits:
        yield (
            f"Try num_workers={max(2 * workers, 4)}. The pipe mostly waits, so workers need no "
            "core of their own."
        )
    elif in_threads and min(workers, cores) > 1 and interval > 0.8 * making:
        if suits_processes:
            yield "The threads take turns, as the pipe holds the GIL. Try worker_type='process'."
    elif max(workers, 1) < cores and loader.worker_type != "ray":
        yield f"Try more workers: there are {workers}, and this rank may use {cores} cores."


def _remedy_for_waiting(stage: Stage) -> str:
    if threads := getattr(stage, "threads", 0):
        return f"It mostly waits, so try num_threads={max(4 * threads, _THREADS)}."
    if stage.parents and hasattr(stage, "fn"):
        return (
            "It mostly waits. If that work is safe in threads, keep the workers and do it in "
            f"map(fn, num_threads={_THREADS})."
        )
    return "It mostly waits. Keep what it reads on a local disk."


def _remedy_for_work(stage: Stage) -> str:
    if SourceTrait.READS_FILES in stage.traits:
        return "Read fewer columns, or keep the files uncompressed or in zstd."
    if not stage.parents:
        return "Make the data set faster, or do its work once beforehand."
    if hasattr(stage, "fn"):
        return "Make it faster, or do its work once beforehand."
    return "Its cost is per item, so give it fewer and larger items, such as arrays."
