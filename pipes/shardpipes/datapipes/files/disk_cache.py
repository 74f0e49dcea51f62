"""on_disk_cache() and end_caching(): the stages between them run once for each item, ever."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardpipes.core.graph import rewrite, sources
from shardpipes.core.ranks import World
from shardpipes.core.stage import Stage
from shardpipes.datapipes.files.handles import pair
from shardpipes.datapipes.files.hashes import Hashes
from shardpipes.datapipes.files.saving import local, own_file, path_from, staged
from shardpipes.datapipes.files.streams import byte_chunks
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.plan.plan import Plan
from shardpipes.sources.memory import Indexed
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.expand import FlatMap

PathFn = Callable[[Any], Any] | None

# Of the record that lists an entry's files, unless the entry itself is its only one.
_FORMAT = 1


@dataclass(frozen=True, eq=False)
class CacheStart(OneToOne):
    """Only a mark, which `end_caching` takes out."""

    filepath_fn: PathFn
    hashes: Hashes | None
    extra_check_fn: Callable[[str], Any] | None

    name = "on_disk_cache"

    def transform(self, items: Iterator[Any]) -> Iterator[Any]:
        raise RuntimeError("on_disk_cache() needs an end_caching() after it")


def cached(graph: Stage, filepath_fn: PathFn, same_fn: bool, timeout: float | None) -> Stage:
    """One stage in place of all from the last `CacheStart` on."""
    starts: set[CacheStart] = set()
    stand_in = Indexed((), ())

    def replaced(stage: Stage) -> Stage | None:
        if not isinstance(stage, CacheStart):
            return None
        starts.add(stage)
        return stand_in

    work = rewrite(graph, stop=replaced)
    if not starts:
        raise RuntimeError("end_caching() needs an on_disk_cache() of its own before it")
    if len(starts) > 1 or set(sources(work)) != {stand_in} or work.sharded:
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
    return FlatMap(start.parents, cache.files_of, start.name)


@dataclass(frozen=True)
class _Cache:
    """An item's entry is a path: its one file, or the name under which its files are listed."""

    entry_fn: PathFn
    hashes: Hashes | None
    extra_check_fn: Callable[[str], Any] | None
    work: Stage = field(repr=False)
    filepath_fn: PathFn
    timeout: float | None

    def files_of(self, item: Any) -> list[str]:
        entry = local(path_from(self.entry_fn, item))
        if found := self._found(entry):
            return found
        # Beside the entry, as machines may share that folder. The kernel frees it after a kill.
        lock = own_file(Path(entry), ".lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock).acquire(-1 if self.timeout is None else self.timeout)
        except Timeout:
            raise TimeoutError(
                f"another process is still making {entry} after timeout={self.timeout} seconds"
            ) from None
        with held:
            return self._found(entry) or self._made(entry, item)

    def _found(self, entry: str) -> list[str]:
        is_file = os.path.isfile(entry)  # asked first, as it appears after its record
        if (files := _listed(entry)) is None:
            files = [entry] if is_file else []
        for path in files:
            if not os.path.isfile(path) or (self.hashes and not self.hashes.holds_for(path)):
                return []
        if files and self.extra_check_fn and os.path.exists(entry):
            return files if self.extra_check_fn(entry) else []
        return files

    def _made(self, entry: str, item: Any) -> list[str]:
        source = Indexed((), [item])
        plan = Plan(rewrite(self.work, stop=lambda stage: None if stage.parents else source))
        files: dict[str, str] = {}
        whole, record = os.path.abspath(entry), own_file(Path(entry), ".json")
        # The entry's own file comes last, or after a kill it would pass for all of them.
        with ExitStack() as last:
            for metadata, content in map(pair, plan.open(plan.run(World(0, 1, "shard"))).items):
                path = local(path_from(self.filepath_fn, metadata))
                if (place := os.path.abspath(path)) in files:
                    raise DataError(
                        f"end_caching would save two items as {path}; filter out one of them, "
                        "or give it a filepath_fn that tells them apart"
                    )
                files[place] = entry if place == whole else path
                with ExitStack() as now:
                    part = (last if place == whole else now).enter_context(
                        staged(path, content, whole)
                    )
                    if self.hashes:
                        with part.open("rb") as written:
                            self.hashes.check(path, byte_chunks(written))
            # No file at all is not recorded, so what was skipped is tried again.
            if files.keys() <= {whole}:
                record.unlink(missing_ok=True)
            else:
                with staged(str(record), _record_of(entry, list(files.values())), whole):
                    pass
        return list(files.values())


def _folder_of(entry: str) -> str:
    return os.path.join(os.path.dirname(entry.rstrip(os.sep)), "")


def _record_of(entry: str, files: list[str]) -> str:
    """Paths are relative to the entry's folder where they can be, so that it may be moved."""
    folder = _folder_of(entry)
    listed = [[path.startswith(folder), path.removeprefix(folder)] for path in files]
    return json.dumps({"format": _FORMAT, "files": listed})


def _listed(entry: str) -> list[str] | None:
    """None if there is no record, and no files if it is damaged or of another format."""
    try:
        record = json.loads(own_file(Path(entry), ".json").read_bytes())
        files = record["files"] if record["format"] == _FORMAT else []
        return [_folder_of(entry) + name if inside else name for inside, name in files]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        return []
