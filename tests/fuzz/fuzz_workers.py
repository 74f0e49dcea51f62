"""Workers run in this process, because forking for each pass would take most of the time."""

import pickle
from collections import deque
from unittest import mock

from shardpipes.torch_compat.torch_internals import as_worker
from shardpipes.workers.transport.budget import Inbox, Outbox, Unserved
from shardpipes.workers.transport.processes import WorkerProcess


def loader_workers(processes):
    """Within this block, a loader's workers are real `processes`, or else stand-ins."""
    return mock.patch(
        "shardpipes.workers.pool.WorkerProcess", WorkerProcess if processes else _Worker
    )


class _Worker(Outbox):
    """A stand-in worker with its own copy of the pipe. It makes a batch when one is waited for."""

    def __init__(self, host, setup, context):
        super().__init__(setup.is_budgeted)
        self.setup, self.updates, pickled = setup, deque(), pickle.dumps(host)
        self.requests = iter(Inbox(self.updates.popleft, self.updates.__len__))
        with as_worker(setup.worker, setup.workers, None):
            self.host = pickle.loads(pickled)

    def _write(self, update):
        self.updates.append(update)

    def receive(self, timeout):
        number_of_pass, request = next(self.requests)
        with as_worker(self.setup.worker, self.setup.workers, self.host):
            try:
                reply = self.host.serve(request, number_of_pass) if request else Unserved.WITHDRAWN
            except Exception as error:
                reply = error
        self._note_reply(reply, 0)
        return reply

    def dismiss(self):
        pass

    abort = close = wait = dismiss
