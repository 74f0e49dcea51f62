"""What runs inside a Ray actor, which may be on another machine than the loader."""

import os
import pickle
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from shardpipes import settings
from shardpipes.core import buffers
from shardpipes.core.ranks import World, has_process_group
from shardpipes.errors import DataError
from shardpipes.runtime import loader_pass
from shardpipes.storage.cache import cache_root, machine
from shardpipes.torch_compat.ray_internals import Notice, set_variables
from shardpipes.torch_compat.torch_workers import (
    ExceptionWrapper,
    become_worker,
    stand_in_for_process_group,
)
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.stalls import activity_of
from shardpipes.workers.transport.ray_pickling import PackedReply, ReplyPacker, load_work
from shardpipes.workers.transport.setup import Setup

SECONDS_TO_NOTICE = 0.5  # After this long on one request, an actor says what it is doing.

# No other variable is sent, as any may hold a credential.
_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "SHARDPIPES_DATASET_DISTRIBUTION",
)
_NEEDS_FILES = (
    "A Ray actor has the files and the credentials of its own node. Each node needs the data at "
    "the same path, with the same size and modification time, or else read it from a URL."
)
_NEEDS_MODULES = (
    "A Ray actor imports modules on its own node. Install them there, or send yours with "
    "ray.init(runtime_env={'working_dir': '.'})."
)
_NEEDS_VARIABLES = (
    "A Ray actor has the environment variables of its own node. Set this one there, or send it "
    "with ray.init(runtime_env={'env_vars': {...}})."
)


class Surroundings(NamedTuple):
    """What a worker process would inherit from the main process, as far as an actor can take it."""

    version: str
    settings: settings.Settings
    variables: dict[str, str | None]
    group: World | None  # that of the default process group
    directory: str
    module_paths: list[str]
    cache: str
    machine: str

    @classmethod
    def current(cls) -> "Surroundings":
        return cls(
            import_module("shardpipes").__version__,
            replace(settings.current),
            {name: os.environ.get(name) for name in _VARIABLES},
            World.current() if has_process_group() else None,
            os.getcwd(),
            list(map(os.path.abspath, sys.path)),
            str(cache_root()),
            machine(),
        )

    def adopt(self) -> None:
        """Take these over in an actor. A folder that its node does not have is left out."""
        if (version := import_module("shardpipes").__version__) != self.version:
            raise RuntimeError(
                f"this node has shardpipes {version}, and the loader has {self.version}; "
                "install the same version on all nodes"
            )
        settings.adopt(self.settings)
        loader_pass.adopt(None)
        set_variables(self.variables)
        if self.group is not None:
            stand_in_for_process_group(self.group.rank, self.group.size)
        with suppress(OSError):
            os.chdir(self.directory)
        sys.path += [path for path in self.module_paths if path not in sys.path]
        may_share = os.access(self.cache, os.W_OK) and "SHARDPIPES_CACHE" not in os.environ
        if may_share or machine() == self.machine:
            os.environ["SHARDPIPES_CACHE"] = self.cache


class ActorServer:
    """The class of the actors. Ray calls its methods in order, in the main thread."""

    def start(self, work: bytes, setup: Setup, surroundings: Surroundings, notice: str) -> None:
        """Become a worker. `work` is the data of a `PickledWork`. An error is kept for `serve`."""
        self._where = f"in DataLoader worker {setup.worker}, a Ray actor on {socket.gethostname()}"
        self._directory, self._packer = surroundings.directory, ReplyPacker({})
        self._failure: ExceptionWrapper | None = None
        self._pool = buffers.use()
        self._busy_since: float | None = time.monotonic()
        threading.Thread(
            target=self._report, args=(Notice(notice),), name="shardpipes stalls", daemon=True
        ).start()
        try:
            surroundings.adopt()
            (runtime, init), classes = load_work(work)
            self._server, self._packer = LaneServer(runtime), ReplyPacker(classes)
            become_worker(setup.worker, setup.workers, setup.base_seed, self._server.dataset)
            if init is not None:
                init(setup.worker)
        except Exception as error:
            self._failure = self._wrapped(error)
        self._busy_since = None

    def serve(self, pass_number: int, request: bytes) -> PackedReply:
        """Answer a pickled request."""
        self._busy_since = time.monotonic()
        try:
            reply = self._failure or self._server.serve(pickle.loads(request), pass_number)
            return self._packer.packed(reply)
        except Exception as error:
            return self._packer.packed(self._wrapped(error))
        finally:
            self._busy_since = None

    def _wrapped(self, error: Exception) -> ExceptionWrapper:
        """The error that is being handled, with what this node may lack as its last line."""
        wrapper = ExceptionWrapper(where=self._where)
        if isinstance(error, ImportError):
            wrapper.exc_msg += _NEEDS_MODULES
        elif isinstance(error, KeyError) and _is_from_environ(error):
            wrapper.exc_msg += _NEEDS_VARIABLES
        elif isinstance(error, OSError) or (
            isinstance(error, DataError) and "can't read" in str(error)
        ):
            wrapper.exc_msg += _NEEDS_FILES
            if not os.path.isdir(self._directory):
                wrapper.exc_msg += f" This one lacks the working directory, {self._directory}."
        return wrapper

    def _report(self, notice: Notice) -> None:
        """Keep `notice` saying what the main thread is doing, while a request takes long."""
        written = ""
        while True:
            time.sleep(SECONDS_TO_NOTICE)
            since, text = self._busy_since, ""
            if since is not None and time.monotonic() - since >= SECONDS_TO_NOTICE:
                text = f"on {socket.gethostname()} {activity_of(threading.main_thread().ident)}"
            if text != written:
                notice.write(text) if text else notice.remove()
                written = text


def _is_from_environ(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_locals.get("self") is os.environ for frame, _ in frames)
