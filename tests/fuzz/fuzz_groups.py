"""Gloo groups of forked processes. There is one of each size, which runs one job after another."""

import multiprocessing
import socket
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait

import psutil
import torch.distributed as dist

import shardpipes as sp

_TIMEOUT = timedelta(seconds=60)
_groups = {}


class RankError(Exception):
    """A rank raised or died. The message has its traceback."""


@contextmanager
def kept_groups():
    """Keep the groups that `on_ranks` starts until the end of this block."""
    try:
        yield
    finally:
        while _groups:
            _groups.popitem()[1].kill()


def on_ranks(ranks, job):
    """Call `job(rank)` on each rank of a group, and return the results. `job` is pickled."""
    group = _groups.pop(ranks, None) or _Group(ranks)
    try:
        results = group.run(job)
    except BaseException:
        group.kill()  # The other ranks may be waiting for the one that failed.
        raise
    _groups[ranks] = group
    return results


class _Group:
    """The processes of one group. Rank 0 holds their store, which listens on loopback."""

    def __init__(self, ranks):
        context, self._processes, self._connections = multiprocessing.get_context("fork"), [], []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, ranks, listener, theirs, ours))
                process.start()
                theirs.close()
                self._processes.append(process)
                self._connections.append(ours)

    def run(self, job):
        for connection in self._connections:
            connection.send(job)
        results = {}
        while waiting := set(self._connections) - set(results):
            for connection in wait(waiting):
                try:
                    results[connection] = result = connection.recv()
                except EOFError:
                    result = RankError(f"rank {self._connections.index(connection)} died")
                if isinstance(result, Exception):
                    raise result
        return [results[connection] for connection in self._connections]

    def kill(self):
        for process, connection in zip(self._processes, self._connections, strict=True):
            with suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(process.pid).children(recursive=True):
                    worker.kill()
            process.kill()
            process.join()
            connection.close()


def _serve(rank, ranks, listener, connection, parents_end):
    parents_end.close()
    store = dist.TCPStore(
        *listener.getsockname(),
        world_size=ranks,
        is_master=rank == 0,
        timeout=_TIMEOUT,
        master_listen_fd=None if rank else listener.fileno(),
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    with suppress(EOFError):
        while True:
            job = connection.recv()
            try:
                result = job(rank)
            except sp.DataError as error:  # The judge excuses some of these.
                result = sp.DataError(str(error))
            except BaseException:
                result = RankError(f"on rank {rank}: {traceback.format_exc(limit=-6)}")
            connection.send(result)
