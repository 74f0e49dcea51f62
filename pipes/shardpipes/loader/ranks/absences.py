"""What a rank says if it has had to go on without other ranks.

A rank that is only late, in a loop without collectives, does no harm, and nothing is said of it.
"""

from contextlib import suppress

from shardpipes.errors import warn
from shardpipes.loader.ranks.peers import Peers, named
from shardpipes.loader.ranks.signs_of_life import Sign, is_in_another_pass
from shardpipes.loader.ranks.store import StoreGone


def warn_of_absent(peers: Peers, *, in_lockstep: bool) -> bool:
    """Warn if some ranks have not joined, and won't. Returns whether some have not joined."""
    with suppress(StoreGone):
        if absent := set(range(peers.ranks)) - set(peers.statuses()):
            if in_lockstep or not (peers.is_late or _may_still_come(peers, absent)):
                warn(
                    f"rank {peers.rank} is iterating a sharded pipe without {named(absent)}, so it "
                    "gets only its own share, and the steps are not levelled. To read all the data "
                    "on one rank, use .unsharded(). If all ranks are meant to iterate, build the "
                    "same pipe and loader on each, and load, skip and begin them together."
                )
            return True
    return False


def report_uneven_end(peers: Peers, *, in_lockstep: bool, is_training: bool) -> None:
    """Say why the ranks may have unequal steps, unless one of them has chosen to stop."""
    with suppress(StoreGone):
        others = {rank: own for rank, own in peers.statuses().items() if rank != peers.rank}
        stopped = {rank for rank, status in others.items() if status.activity.has_stopped}
        behind = {rank for rank, status in others.items() if status.mark[0] < peers.status.mark[0]}
        if others and is_training and not (stopped or behind or peers.status.delivered):
            raise RuntimeError(
                f"rank {peers.rank} has no batch in this epoch, and came too late to be given one, "
                "so the other ranks would wait for it for ever. Call torch.distributed.barrier() "
                "right before the loop over the loader."
            )
        if (in_lockstep and others) or (not stopped and not _are_busy(peers, behind)):
            warn(
                f"rank {peers.rank} has finished its share of an epoch without "
                f"{named(stopped or behind or others)}, which had stopped, or was at another step. "
                "The ranks may have made unequal numbers of steps."
            )


def _may_still_come(peers: Peers, ranks: set[int]) -> bool:
    """Whether `ranks` are busy with something other than a loader."""
    first = peers.global_rank_of(min(ranks))
    return (
        first is not None and _are_busy(peers, ranks) and not is_in_another_pass(peers.store, first)
    )


def _are_busy(peers: Peers, ranks: set[int]) -> bool:
    return all(sign is Sign.BUSY for sign in peers.signs_of(ranks).values())
