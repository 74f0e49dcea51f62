"""Running one rank's lanes in worker processes, and publishing their drafts in a fixed order."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count

from tqdm import tqdm

from shardpipes.core.run import Run
from shardpipes.state.requests import LanePosition, Opening, Request
from shardpipes.workers.pool import Workers
from shardpipes.workers.stalls import RESUME_ADVICE
from shardpipes.writing.job import LaneRecord, RankShare
from shardpipes.writing.shards import Draft
from shardpipes.writing.stage import PipePosition, Task


@contextmanager
def _advising_a_rerun() -> Iterator[None]:
    """Replace the advice in a worker's failure, which is meant for a loader."""
    try:
        yield
    except RuntimeError as error:
        if str(error).endswith(RESUME_ADVICE):
            error.args = (str(error).replace(RESUME_ADVICE, "Run sp.write again to continue."),)
        raise


@_advising_a_rerun()
def write_share(share: RankShare, workers: Workers, run: Run, title: str, compares: bool) -> None:
    """Write the remaining shards of `share`. `run` is this process's, with the job's lanes.

    With `compares`, first check that the pipe still makes the samples that were written.
    """
    runs = [run.of_lane(index * run.lanes.ranks + share.rank) for index in range(len(share.lanes))]
    # This lane checks that the pipe is unchanged. It replies first, so an error precedes any shard.
    compared = next(
        (index for index, lane in enumerate(share.lanes) if compares and lane.shards), None
    )
    active = [
        index for index, lane in enumerate(share.lanes) if not lane.ended or index == compared
    ]
    tasks = {
        index: Task(share.lanes[index], index == compared, compares, share.finished)
        for index in active
    }
    waiting: list[deque[tuple[Draft, LaneRecord] | None]] = [deque() for _ in runs]
    items = [PipePosition.of(lane).items for lane in share.lanes]

    def requests() -> Iterator[Request]:
        for number in count():
            if not active:
                return
            for index in list(active):
                position = LanePosition(0, tasks[index])
                opening = (
                    None
                    if number
                    else Opening(runs[index], position, run.lanes_differ_from_workers)
                )
                yield Request(index % run.consumer.workers, index, number, number, opening)

    total = _total(workers, runs[0])
    bar = tqdm(desc=title, total=total, initial=sum(items), unit="item", mininterval=1)
    with bar, closing(workers.replies(run, requests())) as replies:
        if share.finished:
            bar.set_postfix_str("written before")
        for request, reply in replies if active else ():
            if reply:
                report = reply[0]
                waiting[request.lane] += report.drafts
                bar.update(report.items - items[request.lane])
                items[request.lane] = report.items
            elif request.lane in active:
                active.remove(request.lane)
                waiting[request.lane].append(None)
            _publish_in_turn(share, waiting)
        bar.update((total or bar.n) - bar.n)  # for the last items of lanes that ended before


def _publish_in_turn(
    share: RankShare, waiting: list[deque[tuple[Draft, LaneRecord] | None]]
) -> None:
    """Publish the waiting drafts, always from the lane with the fewest shards.

    Shard numbers then have no gaps, and don't depend on which worker is faster. A None in `waiting`
    ends its lane.
    """
    while turns := [
        (lane.shards, index) for index, lane in enumerate(share.lanes) if not lane.ended
    ]:
        if not waiting[index := min(turns)[1]]:
            return
        if (finished := waiting[index].popleft()) is None:
            share.end_lane(index)
        else:
            share.publish(index, *finished)


def _total(workers: Workers, run: Run) -> int | None:
    """Return the number of items for this rank's progress bar, or None if it is unknown."""
    pipe, consumer = workers.runtime.plan.root.parent, run.consumer
    return (
        len(range(consumer.rank, pipe.view(run).length, consumer.ranks)) if pipe.counted else None
    )
