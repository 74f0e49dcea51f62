"""Ray's private names, for what it has no public way to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_START_IT_YOURSELF = "Call ray.init before the first batch, or install"


def _private(name: str, remedy: str = _START_IT_YOURSELF) -> Any:
    """Look a name up, or say what to do about a Ray that lacks it."""
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"worker_type='ray' uses {name}, which Ray {import_module('ray').__version__} does "
            f"not have. {remedy} Ray 2.61, with which shardpipes is tested."
        ) from error


def running_address() -> str | None:
    """The address in RAY_ADDRESS, or else that of the last `ray start` on this machine."""
    address = _private("ray._private.services.get_ray_address_from_environment")(None, None)
    return None if address in (None, "local") else str(address)


def accelerator_names() -> set[str]:
    return set(_private("ray._private.accelerators.get_all_accelerator_resource_names")())


@contextmanager
def on_loopback() -> Iterator[None]:
    """Make a Ray that starts in this block listen on loopback only, and contact no other host."""
    from unittest import mock

    # Ray puts the machine's address in place of 127.0.0.1, unless it may not form a cluster.
    # It reads that variable as it is imported, so this process needs the constant set too.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    _private(may_form_cluster := "ray._private.ray_constants.ENABLE_RAY_CLUSTER")
    # Without a dashboard, the API server only does usage statistics. Even if they are off, it asks
    # the metadata addresses of several clouds where it is.
    _private(start_api_server := "ray._private.services.start_api_server")
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        with (
            mock.patch(may_form_cluster, False),
            mock.patch(start_api_server, return_value=(None, None)),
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


class Notice:
    """A short text in the cluster's key-value store, which an actor can write while it is busy."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._put, self._get, self._delete = (
            _private(f"ray.experimental.internal_kv._internal_kv_{verb}", "Install")
            for verb in ("put", "get", "del")
        )

    def write(self, text: str) -> None:
        self._put(self.key, text.encode(errors="backslashreplace"))

    def read(self) -> str:
        return bytes(self._get(self.key) or b"").decode()

    def remove(self) -> None:
        self._delete(self.key)
