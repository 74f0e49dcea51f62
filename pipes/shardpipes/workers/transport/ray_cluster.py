"""Finding or starting a Ray cluster, and staying connected to it."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipes import checks
from shardpipes.torch_compat.ray_internals import accelerator_names, on_loopback, running_address

_lock = threading.Lock()
_own_node: str | None = None  # the id of the node of a Ray that this process has started


class Cluster:
    """The Ray that this process is connected to, else the one that runs, else a new local one."""

    def __init__(self, workers: int) -> None:
        self._ray: Any = checks.optional_module("ray", "ray")
        with _lock:
            if not self._ray.is_initialized():
                _connect(self._ray, workers)
        self._connection = self._current_connection()
        # A local Ray of our own takes any number of workers, as the machine takes processes.
        self._cpus_each = 0 if self._connection[0] == _own_node else 1
        self.Error: type[Exception] = self._ray.exceptions.RayError

    @property
    def is_connected(self) -> bool:
        return bool(self._ray.is_initialized()) and self._current_connection() == self._connection

    @property
    def ray(self) -> Any:
        self.check_connected()
        return self._ray

    def check_connected(self) -> None:
        """Raise after a shutdown, when Ray's functions would start a new Ray."""
        if not self.is_connected:
            raise RuntimeError("Ray was shut down while the loader's workers ran in it.")

    def new_actor(self, cls: type) -> Any:
        """Start an actor, which ends with this process at the latest."""
        # A strategy also keeps it out of a trainer's placement group, which has no CPU for it.
        options = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
        return self.ray.remote(num_cpus=self._cpus_each, **options)(cls).remote()

    def cpus(self) -> str:
        """Say how many CPUs the cluster has."""
        total, free = (
            resources.get("CPU", 0)
            for resources in (self.ray.cluster_resources(), self.ray.available_resources())
        )
        return f"the Ray cluster has {total:g} CPUs, of which {free:g} are free"

    def _current_connection(self) -> tuple[str, str]:
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()


def _connect(ray: Any, workers: int) -> None:
    """Join the cluster of RAY_ADDRESS or of `ray start`, or else start one for this process."""
    global _own_node
    with _keeping_sigterm():
        if address := running_address():
            ray.init(address)
            return
        others = accelerator_names() - {"GPU"}
        # Ranks take turns, as a user's first Ray makes the token that all later ones read.
        turn = FileLock(Path(tempfile.gettempdir(), f"shardpipes-ray-{os.getuid()}.lock"))
        with turn, on_loopback():
            ray.init(
                address="local",
                _node_ip_address="127.0.0.1",
                include_dashboard=False,
                num_cpus=workers,  # Ray starts a process for each at once.
                num_gpus=0,
                resources=dict.fromkeys(others, 0),  # To detect some, Ray asks a cloud's servers.
                logging_level="warning",
            )
    _own_node = ray.get_runtime_context().get_node_id()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Put back a handler of SIGTERM, which may save a checkpoint, and which `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
