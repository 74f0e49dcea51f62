"""Workers run in this process, because forking for each pass would take most of the time."""

import pickle
from collections import deque
from unittest import mock

from shardpipes.torch_compat.torch_internals import as_worker
from shardpipes.workers.transport.budget import Inbox, Outbox, Unserved
from shardpipes.workers.transport.open_lanes import OpenLanes
from shardpipes.workers.transport.processes import WorkerProcess


def loader_workers(processes):
    """Within this block, a loader's workers are real `processes`, or else stand-ins."""
    return mock.patch(
        "shardpipes.workers.pool.WorkerProcess", WorkerProcess if processes else _Worker
    )


def workers_that_are_lost():
    """Within this block, each worker is replaced after every second reply, as on Ray."""
    return mock.patch("shardpipes.workers.pool.WorkerProcess", _LostWorker)


class _Worker(Outbox):
    """A stand-in worker with its own copy of the pipe. It makes a batch when one is waited for."""

    def __init__(self, host, setup, context):
        super().__init__(setup.is_budgeted)
        self.setup, self.updates, self.pickled = setup, deque(), pickle.dumps(host)
        self.requests = iter(Inbox(self.updates.popleft, self.updates.__len__))
        with as_worker(setup.worker, setup.workers, None):
            self.host = pickle.loads(self.pickled)

    def _serve(self, request, number_of_pass):
        return self.host.serve(request, number_of_pass)

    def _write(self, update):
        self.updates.append(update)

    def receive(self, timeout):
        number_of_pass, request = next(self.requests)
        with as_worker(self.setup.worker, self.setup.workers, self.host):
            try:
                reply = self._serve(request, number_of_pass) if request else Unserved.WITHDRAWN
            except Exception as error:
                reply = error
        self._note_reply(reply, 0)
        return reply

    def dismiss(self):
        pass

    abort = close = wait = dismiss


class _LostWorker(_Worker):
    """A stand-in worker that takes a new copy of the pipe after every second reply."""

    def __init__(self, host, setup, context):
        super().__init__(host, setup, context)
        self.lanes, self.answered = OpenLanes(counted=host.runtime.plan.counted), 0

    def _serve(self, request, number_of_pass):
        reply = self.host.serve(self.lanes.completed(number_of_pass, request), number_of_pass)
        self.lanes.record(number_of_pass, request, reply)
        self.answered += 1
        if self.answered % 2 == 0:
            self.host = pickle.loads(self.pickled)
            self.lanes.note_new_worker()
        return reply
