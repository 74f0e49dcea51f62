"""Workers run in this process, because forking for each pass would take most of the time."""

import pickle
from collections import deque
from unittest import mock

from shardpipes.torch_compat.torch_internals import as_worker
from shardpipes.workers.transport.processes import WorkerProcess


def loader_workers(processes):
    """Within this block, a loader's workers are real `processes`, or else stand-ins."""
    return mock.patch(
        "shardpipes.workers.pool.WorkerProcess", WorkerProcess if processes else _Worker
    )


class _Worker:
    """A stand-in worker with its own copy of the pipe. It makes a batch when one is waited for."""

    def __init__(self, host, setup, context):
        self.setup, self.requests, pickled = setup, deque(), pickle.dumps(host)
        with as_worker(setup.worker, setup.workers, None):
            self.host = pickle.loads(pickled)

    def send(self, number_of_pass, request):
        self.requests.append((request, number_of_pass))

    def receive(self, timeout):
        with as_worker(self.setup.worker, self.setup.workers, self.host):
            try:
                return self.host.serve(*self.requests.popleft())
            except Exception as error:
                return error

    def dismiss(self):
        pass

    abort = close = wait = dismiss
