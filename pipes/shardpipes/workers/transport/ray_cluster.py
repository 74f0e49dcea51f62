"""Finding or starting a Ray cluster, and staying connected to it."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipes import checks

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


class Notice:
    """A short text in the cluster's key-value store, which an actor can write while it is busy."""

    def __init__(self, key: str) -> None:
        self._key, self._store = f"shardpipes/{key}", import_module("ray.experimental.internal_kv")

    def write(self, text: str) -> None:
        self._store._internal_kv_put(self._key, text.encode(errors="backslashreplace"))

    def read(self) -> str:
        return bytes(self._store._internal_kv_get(self._key) or b"").decode()

    def remove(self) -> None:
        self._store._internal_kv_del(self._key)


def _connect(ray: Any, workers: int) -> None:
    """Join the cluster of RAY_ADDRESS or of `ray start`, or else start one for this process."""
    global _own_node
    address = import_module("ray._private.services").get_ray_address_from_environment(None, None)
    with _keeping_sigterm():
        if address not in (None, "local"):
            ray.init(address)
            return
        accelerators = import_module("ray._private.accelerators")
        others = set(accelerators.get_all_accelerator_resource_names()) - {"GPU"}
        # Ranks take turns, as a user's first Ray makes the token that all later ones read.
        turn = FileLock(Path(tempfile.gettempdir(), f"shardpipes-ray-{os.getuid()}.lock"))
        with turn, _on_loopback():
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
def _on_loopback() -> Iterator[None]:
    """Make a Ray that starts in this block listen on loopback only, and contact no other host."""
    from unittest import mock

    # Ray puts the machine's address in place of 127.0.0.1, unless it may not form a cluster.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    # Without a dashboard, the API server only does usage statistics. Even if they are off, it asks
    # the metadata addresses of several clouds where it is.
    try:
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
        ):
            yield
    finally:
        set_variables(before)


def set_variables(values: dict[str, str | None]) -> None:
    """Set environment variables, and remove those whose value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Put back a handler of SIGTERM, which may save a checkpoint, and which `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
