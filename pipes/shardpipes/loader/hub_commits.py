"""Moving a loader's pipe to the commits of the Hugging Face Hub that its job or a state uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from shardpipes.core.recipes import commits_of
from shardpipes.core.stage import Stage
from shardpipes.errors import StateError
from shardpipes.runtime.job import job
from shardpipes.runtime.pipe_runtime import PipeRuntime, replacing, runtime_of
from shardpipes.state import commits
from shardpipes.state.header import saved_fields


class HubCommits:
    """Keeps a loader's `runtime`, and the pipe that is its `dataset`, at the same commits."""

    def __init__(self, runtime: PipeRuntime, dataset: Any) -> None:
        self._runtime, self._dataset = runtime, dataset
        self._may_differ = bool(commits_of(runtime.graph))  # from those of the other ranks

    def agree(self) -> None:
        """Go to the job's commits, the first time that this rank can reach the others."""
        if self._may_differ and job.is_shared():
            with self._replacing(commits.as_agreed):
                pass

    def loading(self, state: Any, *, allow_changes: bool) -> AbstractContextManager[None]:
        """Go to the commits of a state, or of a list of states, unless the block raises."""
        first = state[0] if isinstance(state, list | tuple) and state else state
        saved = saved_fields(first)["commits"] if commits_of(self._runtime.graph) else []
        return self._replacing(partial(commits.as_saved, saved=saved, allow_changes=allow_changes))

    def go_to(self, state: Any) -> bool:
        """Go to the commits of a state that is not loaded, and return whether they differ."""
        if not commits_of(before := self._runtime.graph):
            return False
        try:
            saved_fields(state)
        except StateError:  # It is another kind of loader's.
            return False
        with self.loading(state, allow_changes=True):
            return self._runtime.graph is not before

    @contextmanager
    def _replacing(self, change: Callable[[list[Stage]], list[Stage]]) -> Iterator[None]:
        with replacing([self._runtime, *filter(None, [runtime_of(self._dataset)])], change):
            yield
        self._may_differ = False
