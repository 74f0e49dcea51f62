"""`on_disk_cache()` and `end_caching()`, which save the files that the stages between them make.

Each input item has an entry, which is a path. If the item gives one file at that path, the file is
the whole entry. Otherwise a hidden JSON record beside the path lists the item's files. The stages
run only for items whose files are missing or fail their checks.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardpipes.core.graph import rewrite, sources, walk
from shardpipes.core.ranks import World
from shardpipes.core.stage import Stage
from shardpipes.datapipes.files.handles import pair
from shardpipes.datapipes.files.hashes import Hashes
from shardpipes.datapipes.files.saving import helper_file, local, path_from, staged
from shardpipes.datapipes.files.streams import byte_chunks
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.plan.plan import Plan
from shardpipes.sources.memory import Indexed
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.expand import FlatMap

PathFn = Callable[[Any], Any] | None

# The version of the JSON record that lists an entry's files.
_FORMAT = 1


@dataclass(frozen=True, eq=False)
class CacheStart(OneToOne):
    """The marker that `on_disk_cache` leaves in the graph, and that `end_caching` removes."""

    filepath_fn: PathFn
    hashes: Hashes | None
    extra_check_fn: Callable[[str], Any] | None

    name = "on_disk_cache"

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        raise RuntimeError("on_disk_cache() needs an end_caching() after it")


def cached(graph: Stage, filepath_fn: PathFn, same_fn: bool, timeout: float | None) -> Stage:
    """Replace the last `CacheStart` and all stages after it by one stage that uses the cache."""
    starts: set[CacheStart] = set()
    placeholder = Indexed((), ())

    def replaced(stage: Stage) -> Stage | None:
        if not isinstance(stage, CacheStart):
            return None
        starts.add(stage)
        return placeholder

    work = rewrite(graph, stop=replaced)
    if not starts:
        raise RuntimeError("end_caching() needs an on_disk_cache() of its own before it")
    if len(starts) > 1 or set(sources(work)) != {placeholder} or work.sharded:
        raise PipeOrderError(
            "the stages between on_disk_cache() and end_caching() run for each item by itself, so "
            "they can't shard, or join another pipe. Do that before or after them."
        )
    [start] = starts
    cache = _Cache(
        start.filepath_fn,
        start.hashes,
        start.extra_check_fn,
        work,
        start.filepath_fn if same_fn else filepath_fn,
        timeout,
    )
    # The arguments of the cached stages decide which files an item gives.
    calls = [
        stage.call()
        for stage in walk(work)
        if any(value is not None for value in stage.arguments().values())
    ]
    return FlatMap(start.parents, cache.files_of, start.name, options={"stages": calls or None})


@dataclass(frozen=True)
class _Cache:
    """Finds the cached files of an item, or makes them under a lock."""

    entry_fn: PathFn  # gives an input item's entry
    hashes: Hashes | None
    extra_check_fn: Callable[[str], Any] | None
    work: Stage = field(repr=False)  # the cached stages, over a placeholder source
    filepath_fn: PathFn  # gives an output's path
    timeout: float | None

    def files_of(self, item: Any) -> list[str]:
        entry = local(path_from(self.entry_fn, item))
        if files := self._saved_files(entry):
            return files
        # The lock is beside the entry, because several machines may share that folder. The kernel
        # releases it if the process is killed.
        lock = helper_file(Path(entry), ".lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            acquired = FileLock(lock).acquire(-1 if self.timeout is None else self.timeout)
        except Timeout:
            raise TimeoutError(
                f"another process is still making {entry} after timeout={self.timeout} seconds"
            ) from None
        with acquired:
            return self._saved_files(entry) or self._make_files(entry, item)

    def _saved_files(self, entry: str) -> list[str]:
        """Return the entry's files, or an empty list if any is missing or fails a check."""
        is_file = os.path.isfile(entry)  # check this first: the file appears after its record
        if (files := _read_record(entry)) is None:
            files = [entry] if is_file else []
        for path in files:
            if not os.path.isfile(path) or (self.hashes and not self.hashes.matches_file(path)):
                return []
        if files and self.extra_check_fn and os.path.exists(entry):
            return files if self.extra_check_fn(entry) else []
        return files

    def _make_files(self, entry: str, item: Any) -> list[str]:
        """Run the cached stages on one item, save their outputs, and return the paths."""
        source = Indexed((), [item])
        plan = Plan(rewrite(self.work, stop=lambda stage: None if stage.parents else source))
        files: dict[str, str] = {}
        entry_path, record = os.path.abspath(entry), helper_file(Path(entry), ".json")
        # The file at the entry's path is renamed last. Otherwise, after a kill, it would look like
        # a complete entry of one file.
        with ExitStack() as at_end:
            for metadata, content in map(pair, plan.open(plan.run(World(0, 1, "shard"))).items):
                path = local(path_from(self.filepath_fn, metadata))
                if (absolute := os.path.abspath(path)) in files:
                    raise DataError(
                        f"end_caching would save two items as {path}; filter out one of them, "
                        "or give it a filepath_fn that tells them apart"
                    )
                files[absolute] = entry if absolute == entry_path else path
                with ExitStack() as at_once:
                    temporary = (at_end if absolute == entry_path else at_once).enter_context(
                        staged(path, content, entry_path)
                    )
                    if self.hashes:
                        with temporary.open("rb") as written:
                            self.hashes.check(path, byte_chunks(written))
            # An item that gave no file gets no record, so a skipped download is tried again.
            if files.keys() <= {entry_path}:
                record.unlink(missing_ok=True)
            else:
                with staged(str(record), _record_of(entry, list(files.values())), entry_path):
                    pass
        return list(files.values())


def _folder_of(entry: str) -> str:
    return os.path.join(os.path.dirname(entry.rstrip(os.sep)), "")


def _record_of(entry: str, files: list[str]) -> str:
    """Return the JSON record that lists an entry's files.

    Paths are relative to the entry's folder where possible, so that the folder can be moved.
    """
    folder = _folder_of(entry)
    listed = [[path.startswith(folder), path.removeprefix(folder)] for path in files]
    return json.dumps({"format": _FORMAT, "files": listed})


def _read_record(entry: str) -> list[str] | None:
    """Return the paths that an entry's record lists.

    Return None if there is no record, and an empty list if it is damaged or of another format.
    """
    try:
        record = json.loads(helper_file(Path(entry), ".json").read_bytes())
        files = record["files"] if record["format"] == _FORMAT else []
        return [_folder_of(entry) + name if inside else name for inside, name in files]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        return []
