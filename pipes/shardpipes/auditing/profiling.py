"""`sp.profile`, which times each stage of a loader's pipe and suggests how to speed it up."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

from shardpipes import checks
from shardpipes.auditing.advice import Measured, advice, stage_name
from shardpipes.auditing.meters import Trace
from shardpipes.core.run import Run
from shardpipes.loader.data_loader import DataLoader
from shardpipes.pipe import Pipe
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import with_own_sources
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.sources.recognise import recognise
from shardpipes.stages.expand import itself
from shardpipes.workers.transport.shared_memory import Receiver, Sender

_HAND_OVER_TRIALS = 5


@dataclass(frozen=True, repr=False)
class ProfileReport:
    """The result of `sp.profile`. Times are in seconds for one batch."""

    stage_seconds: dict[str, float]  # in one worker
    hand_over_seconds: float  # packing it in a worker and unpacking it here; 0 without processes
    batch_seconds: float  # from one batch to the next, with all workers and nothing else to do
    waiting_share: float | None  # of your loop's time; None if the loader has not run yet
    advice: list[str]

    def __repr__(self) -> str:
        times = self.stage_seconds | {"hand-over": self.hand_over_seconds}
        total, width = sum(times.values()) or 1, max(map(len, times))
        share = self.waiting_share
        return "\n".join(
            [
                *(f"{n:<{width}}  {t * 1e3:9.3f} ms  {t / total:4.0%}" for n, t in times.items()),
                f"The loader can deliver a batch every {self.batch_seconds * 1e3:.3f} ms.",
                "Profile it after some training steps to see how much of each is spent waiting."
                if share is None
                else f"Your loop spent {share:.0%} of each step waiting for it.",
                *self.advice,
            ]
        )


def profile(loader: DataLoader[Any], steps: int = 50) -> ProfileReport:
    """Say where the time for a batch goes, and what to try. The loader keeps its position.

    It makes the epoch's first batches in one worker, to time each stage, and then with all workers.

    Args:
        loader: An `sp.DataLoader`.
        steps: The number of batches to make.

    Examples:
        >>> loader = sp.DataLoader(sp.source(range(100)).map(float), batch_size=4)
        >>> "3. map(float)" in sp.profile(loader).stage_seconds
        True
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"profile takes an sp.DataLoader, not a {type(loader).__name__}")
    steps, epoch_loop = checks.integer("steps", steps), loader._updated_epoch_loop()
    in_subprocess = loader.num_workers > 0 and loader.worker_type == "process"
    runtime = (
        epoch_loop.runtime
        if in_subprocess
        else PipeRuntime(with_own_sources(epoch_loop.runtime.graph))
    )
    runtime.plan.load(run := epoch_loop.first_run())
    measure = partial(_measure, runtime, run, steps)
    # Measure in a worker like the loader's own, as the data may need its worker_init_fn.
    names = ("worker_init_fn", "multiprocessing_context", "worker_type")
    options = {name: getattr(loader, name) for name in names}
    measuring_pipe = Pipe(recognise([0])).map(measure).unsharded()
    [measured] = DataLoader(
        measuring_pipe, None, num_workers=min(loader.num_workers, 1), collate_fn=itself, **options
    )

    stages = dict(zip(runtime.plan.stages, measured.seconds, strict=True))
    interval = _batch_interval(loader, steps) if loader.num_workers else sum(measured.seconds)
    share = epoch_loop.stopwatch.waiting_share
    return ProfileReport(
        {f"{number}. {stage_name(stage)}": stages[stage] for number, stage in enumerate(stages, 1)},
        (measured.hand_over or 0.0) if in_subprocess else 0.0,
        interval,
        share,
        list(advice(loader, measured, interval, share)),
    )


def _measure(runtime: PipeRuntime, run: Run, steps: int, _: Any) -> Measured:
    """Time each stage. This runs as a `map` function, and ignores the item that it is given."""
    plan: Plan = runtime.plan
    trace = Trace(plan, None, {}, follows_samples=False)
    start, active = perf_counter(), _active_seconds()
    last = trace.record(run.needing(unfused=True), steps)
    waits = _active_seconds() - active < (perf_counter() - start) / 2
    if not trace.steps:
        raise ValueError("there is nothing to profile, as this rank's first worker gets no batch")
    seconds = [trace.seconds[trace.name_of(stage)] / len(trace.steps) for stage in plan.stages]
    gaps = sorted((after - before for before, after in pairwise(trace.times)), reverse=True)
    is_uneven = sum(gaps[: round(len(gaps) / 10)]) > sum(gaps) / 3
    hand_over = None
    with suppress(Exception):  # A batch that no process is sent may be of any kind.
        hand_over = _hand_over(last)
    return Measured(seconds, hand_over, waits, is_uneven)


def _active_seconds() -> float:
    """A clock that runs while this process computes, or this thread is queued for a core."""
    queued = 0.0
    with suppress(OSError):
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return process_time() + queued


def _hand_over(batch: Any) -> float:
    """The seconds that it takes to pack a batch in a worker and to unpack it."""
    sender, receiver, times = Sender(), Receiver(), []
    for _ in range(_HAND_OVER_TRIALS):
        start = perf_counter()
        receiver.unpack(*sender.pack(batch))
        sender.take_back(receiver.returns())
        times.append(perf_counter() - start)
    return min(times)


def _batch_interval(loader: DataLoader[Any], steps: int) -> float:
    """The seconds between batches, with all workers running.

    Each worker's first batch includes its start-up, so it is left out if there are later batches.
    """
    batches, times = loader._epoch_loop.from_the_start(loader._spare_workers()), [perf_counter()]
    times += (perf_counter() for _ in islice(batches, steps + loader.num_workers))
    times = times[loader.num_workers :] if len(times) > loader.num_workers + 1 else times
    return (times[-1] - times[0]) / (len(times) - 1)
