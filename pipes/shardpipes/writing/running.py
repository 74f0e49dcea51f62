"""Running the lanes of a share on the loader's workers, and publishing their drafts in turn."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import count

from tqdm import tqdm

from shardpipes.core.run import Run
from shardpipes.state.requests import LanePosition, Opening, Request
from shardpipes.workers.pool import Workers
from shardpipes.writing.job import Lane, Share
from shardpipes.writing.shards import Draft
from shardpipes.writing.stage import Mark, Task


def write_share(share: Share, workers: Workers, run: Run, title: str, compares: bool) -> None:
    """`run` is this process's, with the job's lanes."""
    runs = [run.of_lane(at * run.lanes.ranks + share.rank) for at in range(len(share.lanes))]
    # Of all lanes that go on, this one answers first, so a refusal comes before any new shard.
    compared = next((at for at, lane in enumerate(share.lanes) if compares and lane.shards), None)
    going = [at for at, lane in enumerate(share.lanes) if not lane.ended or at == compared]
    tasks = {at: Task(share.lanes[at], at == compared, compares, share.finished) for at in going}
    waiting: list[deque[tuple[Draft, Lane] | None]] = [deque() for _ in runs]
    items = [Mark.of(lane).items for lane in share.lanes]

    def requests() -> Iterator[Request]:
        for number in count():
            if not going:
                return
            for at in list(going):
                place = LanePosition(0, tasks[at])
                opening = None if number else Opening(runs[at], place, run.hosts_lanes)
                yield Request(at % run.consumer.workers, at, number, number, opening)

    total = _total(workers, runs[0])
    bar = tqdm(desc=title, total=total, initial=sum(items), unit="item", mininterval=1)
    with bar, closing(workers.replies(run, requests())) as replies:
        if share.finished:
            bar.set_postfix_str("written before")
        for request, reply in replies if going else ():
            if reply is not None:
                report = reply[0]
                waiting[request.lane] += report.drafts
                bar.update(report.items - items[request.lane])
                items[request.lane] = report.items
            elif request.lane in going:
                going.remove(request.lane)
                waiting[request.lane].append(None)
            _publish_in_turn(share, waiting)
        share.finish()
        bar.update((total or bar.n) - bar.n)  # for the last items of lanes that ended before


def _publish_in_turn(share: Share, waiting: list[deque[tuple[Draft, Lane] | None]]) -> None:
    """So the shards' names have no gaps, and don't depend on which worker is faster."""
    while turns := [(lane.shards, at) for at, lane in enumerate(share.lanes) if not lane.ended]:
        if not waiting[at := min(turns)[1]]:
            return
        if (finished := waiting[at].popleft()) is None:
            share.end_lane(at)
        else:
            share.publish(at, *finished)


def _total(workers: Workers, run: Run) -> int | None:
    pipe, me = workers.runtime.plan.root.parent, run.consumer
    return len(range(me.rank, pipe.view(run).length, me.ranks)) if pipe.counted else None
