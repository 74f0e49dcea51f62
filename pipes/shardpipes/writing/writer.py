"""The function `sp.write`: it checks its arguments, splits the pipe, and runs the job."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from shardpipes import checks
from shardpipes.core.graph import sources, stopping
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.errors import explaining_full_disk
from shardpipes.formats.tokens import token_type
from shardpipes.order.lanes import Lanes
from shardpipes.pipe import Pipe
from shardpipes.plan import advice, switching
from shardpipes.plan.plan import Plan
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.state.identity import identity
from shardpipes.workers.pool import Workers
from shardpipes.writing.functions import are_comparable, hash_of_functions
from shardpipes.writing.job import (
    ARRAY_DATA,
    FORMAT,
    Description,
    another_job_error,
    finished_with,
    open_job,
)
from shardpipes.writing.pattern import Pattern
from shardpipes.writing.running import write_share
from shardpipes.writing.stage import FULL_DISK_REMEDY, Write
from shardpipes.writing.table import output_format

if TYPE_CHECKING:
    import pyarrow


def write(
    pipe: Pipe[Any],
    pattern: str | os.PathLike[str],
    *,
    max_bytes: int = 256 << 20,
    num_workers: int = 0,
    schema: "pyarrow.Schema | None" = None,
    dtype: Any = None,
    allow_changes: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write a pipe's samples to shards, and return the paths or URLs of this rank's.

    A shard appears only when it is whole. After a kill or an error, the same call finishes the
    job. On several ranks, call it on each; none waits for another.

    Args:
        pipe: Each item is a sample, or a batch of them: an Arrow `RecordBatch` or `Table`, or a
            dict after `.columns()`. Without a `sharding_filter` the pipe is split over the ranks
            too, unless it is `.unsharded()`.
        pattern: A path, or a URL such as `s3://bucket/train-{:05}.tar`, with `{}` for the shard's
            number. It ends in `.jsonl`, `.jsonl.gz`, `.jsonl.zst`, `.parquet`, `.tar`, or `.bin`
            for tokens.
        max_bytes: The most that a shard of more than one sample takes on disk.
        num_workers: The processes that run the pipe and encode. With 0 or 1, on one rank, the
            shards hold the samples in the pipe's order.
        schema: The columns of Parquet shards. By default they follow from the first samples.
        dtype: The integer type of the tokens in `.bin` shards, where a sample is a document. After
            `tokenize` it follows from the vocabulary, and the shards record the tokenizer.
        allow_changes: Continue a job, or keep a finished one, even if its samples or its
            functions have changed.
        storage_options: The settings of a URL's fsspec file system, such as its credentials.

    Examples:
        >>> import os, tempfile
        >>> rows = sp.source(range(3)).map(lambda n: {"n": n, "square": n * n})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paths = sp.write(rows, folder + "/train-{:05}.jsonl.gz")
        ...     [os.path.basename(path) for path in paths], len(sp.read_jsonl(folder))
        (['train-00000.jsonl.gz'], 3)
    """
    if not isinstance(pipe, BasePipe):
        raise TypeError(f"write takes a pipe, not a {type(pipe).__name__}; wrap it in sp.source")
    names = Pattern.checked(pattern, storage_options)
    max_bytes = checks.integer("max_bytes", max_bytes)
    num_workers = checks.integer("num_workers", num_workers, 0)
    if num_workers and names.given_folder.startswith("memory://"):
        raise ValueError("each process has its own memory:// files, so pass num_workers=0")
    compares = not checks.flag("allow_changes", allow_changes)
    options: dict[str, Any] = {} if schema is None else {"schema": schema}
    if dtype is not None:
        options["dtype"] = token_type(dtype).name
    output, options = output_format(names.suffix, options, pipe._runtime.graph)
    world = World.current()

    functions = hash_of_functions(pipe._runtime.graph)
    graph = _split(pipe._runtime.graph, world)
    _check_each_sample_once(Plan(graph), world)
    runtime = PipeRuntime(Write((graph,), names, output.writer, max_bytes, options))
    plan, epoch = runtime.plan, pipe._runtime.clock.last_set or 0
    run = plan.run(world, 0, max(num_workers, 1), epoch=epoch).needing(states=True)
    plan.load(run)
    on_ranks = advice.on_ranks(plan if world.size > 1 else pipe._runtime.plan, world)
    for message in chain(on_ranks, advice.on_stages(plan, run)):
        runtime.warn(message)

    # Stored jobs hold the identity in the wording of state format 2.
    facts = identity(plan, world, batches=True, format=2) | {"epoch": epoch, "max_bytes": max_bytes}
    facts |= {
        "digits": names.digits,
        "options": {key: str(value) for key, value in options.items()},
    }
    # That wording knows an h5py array only by its length, so its content is a fact of its own.
    arrays = (source.chunks_fingerprint(sampled=True, format=3) for source in sources(plan.root))
    if content := "".join(arrays).strip():
        facts[ARRAY_DATA] = content
    wanted = Description(FORMAT, facts, run.consumer.ranks, run.consumer.workers, run.order_format)
    with (
        explaining_full_disk(names.folder.scratch, FULL_DISK_REMEDY),
        open_job(names, wanted, run.consumer.rank, output) as (job, shares),
    ):
        # An unfinished job may go on with other functions, as an edit is how a crash is mended.
        stored = finished_with(names, job)
        is_rerun = compares and are_comparable(functions, stored)
        is_edited = is_rerun and functions not in stored
        run = _with_job_layout(job, run, plan, names)
        for share in shares:
            # With its folder, the pattern could push the counts out of the terminal.
            title = f"writing {str(names).rpartition('/')[2]}"
            title += f", rank {share.rank}" * (job.ranks > 1)
            # The comparison of samples comes first, as its error can say more. It writes nothing.
            if share.finished or not is_edited:
                workers = Workers.for_writing(runtime, num_workers)
                write_share(share, workers, run, title, compares)
            if is_edited:
                raise another_job_error(
                    names,
                    "it was finished with other functions, or with other values of the variables "
                    "that they read (if the samples are the same, as when only a time or a scratch "
                    "path differs, pass allow_changes=True to keep the shards)",
                )
            if not is_rerun:
                share.finish(functions)
    written = sorted((name for share in shares for name in share.shards), key=_by_number)
    return [os.path.join(names.given_folder, name) for name in written]


def _by_number(name: str) -> tuple[int, str]:
    return len(name), name


def _split(graph: Stage, world: World) -> Stage:
    """Return `graph` split over workers and ranks, unless the user has sharded it already.

    Otherwise every rank would write every sample. An `.unsharded()` pipe is split only over
    workers.
    """
    if graph.sharded:
        return graph
    if world.size == 1 or switching.is_meant_whole(graph):
        return switching.split_over_workers(graph)
    return switching.before_tail(
        graph, lambda parent: Shard((parent,), Sharding(distribution="shard"))
    )


def _check_each_sample_once(plan: Plan, world: World) -> None:
    if plan.root.endless and not stopping(plan.root):
        raise ValueError("the pipe never ends, and would fill the disk; cut it with .header(n)")
    if plan.distribution(world) != "shard" and plan.options.ranks.resolve(world)[1] > 1:
        raise ValueError(
            "with distribution 'random_seed_offset', every rank would write all the samples; "
            "give sharding_filter distribution='shard'"
        )
    if (remainder := plan.options.sample_remainder) != "keep":
        raise ValueError(
            f"remainder={remainder!r} would repeat or lose samples to give the ranks equal "
            "steps, which sp.write does not need; leave it out"
        )


def _with_job_layout(job: Description, run: Run, plan: Plan, names: Pattern) -> Run:
    """Return `run` with the job's orders, and a lane for each worker that it started with."""
    run = replace(run, lanes=Lanes(job.ranks, job.workers), order_format=job.order_format)
    if run.lanes_differ_from_workers and plan.follows_real_ranks:
        raise another_job_error(
            names,
            f"it began on {job.ranks} ranks x {job.workers} workers, and a stream that splits "
            "itself can continue only with the same world size and num_workers",
        )
    return run
