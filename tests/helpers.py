"""Ways to run a pipe on a layout: simulated in this process, or on real gloo ranks."""

import importlib
import multiprocessing
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from shardpipes.core.ranks import World

_GAP = object()
# With a process namespace too, nothing that Ray starts outlives the test.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def opened(pipe, rank=0, ranks=1, worker=0, workers=1, epoch=0):
    """The iterator of one worker of one rank."""
    plan = pipe._runtime.plan
    world = World(rank, ranks, World.current().distribution)
    return plan.open(plan.run(world, worker, workers, epoch=epoch)).items


def consumer(pipe, *place, **named):
    return list(opened(pipe, *place, **named))


def simulate(pipe, ranks=1, workers=1, epoch=0):
    """Each rank's items, in the order in which a loader would poll its workers."""
    shares = [
        [consumer(pipe, rank, ranks, worker, workers, epoch) for worker in range(workers)]
        for rank in range(ranks)
    ]
    return [
        [item for item in chain(*zip_longest(*of_rank, fillvalue=_GAP)) if item is not _GAP]
        for of_rank in shares
    ]


def flat(nested):
    """The leaves of nested lists and tensors."""
    if isinstance(nested, torch.Tensor):
        return nested.flatten().tolist()
    if isinstance(nested, list):
        return [leaf for item in nested for leaf in flat(item)]
    return [nested]


def run_ranks(ranks, body, timeout=60, exit_code=0):
    """Call `body(rank)` in each process of a gloo group, and return what each returned."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(rank, ranks, body, Path(folder)))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(timeout)
            errors = [path.read_text() for path in sorted(Path(folder).glob("error*"))]
            assert not errors, "\n".join(errors)
            assert [process.exitcode for process in processes] == [exit_code] * ranks
        finally:
            for process in processes:
                process.kill()
        results = [] if exit_code else [Path(folder, f"result{rank}") for rank in range(ranks)]
        return [pickle.loads(path.read_bytes()) for path in results]


def run_launched(ranks, body, timeout=60):
    """Call `body()` on ranks that have a launcher's variables, which Accelerate reads.

    Also one process is a fork, as Accelerate keeps its state for good.
    """

    def launched(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(ranks))
        return body()

    return run_ranks(ranks, launched, timeout)


def _rank_main(rank, ranks, body, folder):
    try:
        dist.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=60),
        )
        (folder / f"result{rank}").write_bytes(pickle.dumps(body(rank)))
        dist.barrier()
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        raise


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(ranks, *arguments):
    return [sys.executable, "-m", "torch.distributed.run", *_torchrun_options(ranks, *arguments)]


def _torchrun_options(ranks, *arguments):
    return [
        f"--nproc-per-node={ranks}",
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"),
        *map(str, arguments),
    ]


@contextmanager
def forked_torchrun(ranks, *arguments):
    """torchrun's process. It and its ranks are forks, which saves seconds of imports in each."""
    importlib.import_module("torch.distributed.run")
    importlib.import_module("torch._dynamo")  # as each rank's optimizer would
    options = _torchrun_options(ranks, "--start-method=fork", "--run-path", *arguments)
    launcher = multiprocessing.get_context("fork").Process(target=_torchrun, args=(ranks, options))
    launcher.start()
    try:
        yield launcher
    finally:
        if launcher.is_alive():
            kill_with_children(launcher.pid)
        launcher.join()


def _torchrun(ranks, options):
    """Run torchrun, but let no rank connect to its store until all of them are forked.

    The store's thread looks up the name of each client. A rank that is forked meanwhile inherits
    the resolver's lock, and waits for it forever.
    """
    from torch.distributed import run as torchrun

    all_forked = multiprocessing.get_context("fork").Barrier(ranks)
    run_script = torchrun.run_script_path

    def run_script_path(*arguments):
        all_forked.wait()
        run_script(*arguments)

    torchrun.run_script_path = run_script_path
    torchrun.main(options)


def run_forked_torchrun(ranks, *arguments):
    with forked_torchrun(ranks, *arguments) as launcher:
        launcher.join(240)
        assert not launcher.is_alive(), "the ranks did not end"
    assert launcher.exitcode == 0


def kill_with_children(pid):
    """SIGKILL a process and all below it. Returns them."""
    parent = psutil.Process(pid)
    family = [parent, *parent.children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return family


def run(command, *, env=None, cwd=None, timeout=240):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_on_ray(*arguments, timeout=240):
    """Run a script on a Ray cluster of its own, which can reach nothing but loopback."""
    probe = [*ISOLATED, "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace, and none can be made")
    script = Path(__file__).parent / "scripts/ray_on_loopback.py"
    # Ray's sockets lie under this folder, and the path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]]),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            # One process fewer, and no waits of two seconds for each report.
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
            "RAY_worker_niceness": "0",  # or other tests starve its workers past the time limit
        }
        command = [*ISOLATED, sys.executable, script, *arguments]
        return run(command, env=environment, timeout=timeout)


def private_bytes():
    """The memory that only this process has, copied-on-write pages included and files not."""
    total, anonymous = 0, False
    for fields in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not fields[0].endswith(":"):
            anonymous = fields[4] == "0"
        elif anonymous and fields[0] == "Private_Dirty:":
            total += int(fields[1]) << 10
    return total


def most_open(samples, part_size):
    """The most parts that were begun and not yet finished at any one time."""
    parts = np.array(samples) // part_size
    changes = np.zeros(len(parts) + 1, dtype=int)
    for part in np.unique(parts):
        places = np.flatnonzero(parts == part)
        changes[places[0]] += 1
        changes[places[-1] + 1] -= 1
    return changes.cumsum().max()
