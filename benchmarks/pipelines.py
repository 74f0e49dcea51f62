"""The peers that have workers and no readers. Each task is a whole file, which suits them best."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from typing import Any

from spdl.pipeline import PipelineBuilder
from torchdata import nodes

# Takes a path, and gives all its batches.
Load = Callable[[str], list[Any]]


class Spdl:
    """An SPDL pipeline that loads the files in a random order, as an iterable of batches."""

    def __init__(self, files: list[str], load: Load, workers: int, pool: Executor | None) -> None:
        self.files, self.load, self.workers, self.pool = files, load, workers, pool

    def __iter__(self) -> Iterator[Any]:
        builder = PipelineBuilder().add_source(random.sample(self.files, len(self.files)))
        builder = builder.pipe(self.load, concurrency=self.workers, executor=self.pool)
        pipeline = builder.add_sink().build(num_threads=self.workers)
        with pipeline.auto_stop():
            for batches in pipeline:
                yield from batches


def with_nodes(files: list[str], load: Load, workers: int, method: Any) -> Any:
    source = nodes.IterableWrapper(random.sample(files, len(files)))
    return nodes.Loader(nodes.Unbatcher(nodes.ParallelMapper(source, load, workers, method=method)))


def contenders(files: list[str], load: Load, workers: int, stack: ExitStack) -> dict[str, Any]:
    """The peers' loaders by name. SPDL needs a thread, so it gets one when `workers` is 0."""
    in_threads = {
        "SPDL, threads": Spdl(files, load, max(workers, 1), None),
        "torchdata.nodes, threads": with_nodes(files, load, workers, "thread"),
    }
    if not workers:
        return in_threads
    pool = stack.enter_context(ProcessPoolExecutor(workers, get_context("fork")))
    return in_threads | {
        "SPDL": Spdl(files, load, workers, pool),
        "torchdata.nodes": with_nodes(files, load, workers, "process"),
    }
