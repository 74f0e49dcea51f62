"""Check `worker_type="ray"` on a real Ray: ray_workers.py FOLDER [CHECK...]

An actor takes seconds to import torch, so each check asks much of few actors. The functions and
classes here are in `__main__`, which an actor can't import.
"""

import gc
import os
import random
import signal
import sys
import time
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import pytest
import ray
import ray.cluster_utils
import torch
import torch.distributed as dist
from ray_on_loopback import node_options
from torch.utils.data import get_worker_info

import shardpipes as sp
from helpers import wait_until
from shardpipes.workers.transport import ray_actors

FOLDER = Path(sys.argv[1])
STARTED_AS = None


class Row(NamedTuple):
    number: Any
    image: Any
    draw: Any
    surroundings: Any


def note_start(worker):
    global STARTED_AS
    STARTED_AS = worker


def misbehave(number):
    """Do what a file in the working directory asks for at this sample."""
    if Path(f"die-once-{number}").exists():
        Path(f"die-once-{number}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if Path(f"die-{number}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if Path(f"hang-{number}").exists():
        time.sleep(600)
    if Path(f"open-{number}").exists():
        Path("absent.txt").read_text()
    if Path(f"secret-{number}").exists():
        return os.environ["SECRET_KEY"]
    return number


def make_row(number):
    info, limit = get_worker_info(), sp.settings.current.memory_limit
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", -1))
    surroundings = [STARTED_AS, info.id, info.num_workers, info.seed, limit, rank]
    image = torch.full((3, 128, 128), number)  # A batch of these goes through Ray's store.
    return Row(number, image, random.random(), torch.tensor(surroundings))


def make_loader(worker_type, *, counted, workers=2, **options):
    pipe = sp.read_jsonl("data/*.jsonl").shuffle(seed=1).sharding_filter()
    pipe = (pipe if counted else pipe.filter(lambda n: n % 7)).map(misbehave).map(make_row)
    options |= {"num_workers": workers, "worker_init_fn": note_start}
    return sp.DataLoader(pipe, 4, worker_type=worker_type, **options)


def steps(loader):
    """Each batch as plain values, with the state after it."""
    for batch in loader:
        assert type(batch) is Row
        batch.image.add_(1)
        sums = batch._replace(image=batch.image.sum((1, 2, 3)))
        yield [field.tolist() for field in sums], loader.state_dict()


def assert_same(delivered, expected):
    for step, (one, other) in enumerate(zip(delivered, expected, strict=True)):
        assert one == other, f"step {step}:\n{one}\n{other}"


@contextmanager
def asking_for(name):
    Path(name).touch()
    yield
    Path(name).unlink(missing_ok=True)


def actors():
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "ray::ActorServer" in " ".join(process.info["cmdline"] or ())
    ]


def a_local_ray_starts_on_loopback():
    def on_sigterm(*_):
        pass

    signal.signal(signal.SIGTERM, on_sigterm)
    options = {"counted": True, "workers": 1, "persistent_workers": True}
    expected = list(steps(make_loader("process", **options)))
    loader = make_loader("ray", pin_memory=True, **options)
    start, pinner = loader.state_dict(), mock.Mock(**{"received.side_effect": lambda row, _: row})
    with mock.patch("shardpipes.workers.pinning.Pinner.of", return_value=pinner):
        assert_same(list(steps(loader)), expected)
    assert pinner.received.call_count == len(expected)
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is on_sigterm
    listening = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
    assert set() < listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not any("dashboard/dashboard.py" in command for command in commands)

    loader.load_state_dict(start)
    with asking_for(f"hang-{expected[1][0][0][0]}"):
        next(batches := iter(loader))
        ray.shutdown()
    with pytest.raises(RuntimeError, match="Ray was shut down"):
        next(batches)
    assert not ray.is_initialized()


def a_lost_node_is_replaced(cluster):
    options = {"counted": False, "persistent_workers": True, "lanes": 4}
    reference = make_loader("process", **options)
    first, second = list(steps(reference)), list(steps(reference))
    loader = make_loader("ray", **options)
    assert_same(list(steps(loader)), first)

    running = steps(loader)
    delivered = list(islice(running, 5))
    [node] = cluster.worker_nodes
    cluster.remove_node(node, allow_graceful=False)
    add_node(cluster)
    assert_same(delivered + list(running), second)
    assert loader.stats() | {"wait_seconds": 0} == reference.stats() | {"wait_seconds": 0}

    assert len(actors()) == 2
    del loader, running
    gc.collect()
    wait_until(lambda: not actors() and ray.available_resources().get("CPU") == 2)


def a_lost_actor_is_replaced_and_errors_are_clear(cluster):
    options = {"counted": True, "workers": 1, "persistent_workers": True}
    os.environ.update(RANK="1", WORLD_SIZE="2", SECRET_KEY="1")
    expected = list(steps(make_loader("process", **options)))
    loader = make_loader("ray", **options)
    start, sample = loader.state_dict(), expected[6][0][0][0]
    with asking_for(f"die-once-{sample}"):
        assert_same(list(steps(loader)), expected)
        assert not Path(f"die-once-{sample}").exists()

    def fails(request, error, text):
        loader.load_state_dict(start)
        with asking_for(f"{request}-{sample}"), pytest.raises(error, match=text):
            list(loader)

    fails("open", FileNotFoundError, r"(?s)a Ray actor on .*in misbehave.*files .* its own node")
    fails("secret", KeyError, r"(?s)SECRET_KEY.*environment variables of its own node")
    with mock.patch("shardpipes.workers.stalls.SECONDS_TO_WARNING", 1):
        fails("hang", sp.ShardpipesWarning, r"worker 0 on .*misbehave.*\.jsonl")
    with mock.patch.object(ray_actors, "_MOST_LOSSES", 2):
        fails("die", RuntimeError, "lost 2 times in a row, the last time at step 6")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]


def too_few_cpus_are_an_error(cluster):
    taken = ray.util.placement_group([{"CPU": 2}])
    assert taken.wait(60)
    wait_until(lambda: not ray.available_resources().get("CPU"))
    with pytest.raises(RuntimeError, match=r"timed out.*waits for a CPU.*2 CPUs, of which 0"):
        list(make_loader("ray", counted=True, timeout=0.1))
    sp.configure(retry_seconds=0)
    with (
        mock.patch.object(ray_actors, "_LEAST_SECONDS_TO_START", 0),
        pytest.raises(RuntimeError, match=r"did not start.*0 are free.*this loader needs 2"),
    ):
        list(make_loader("ray", counted=True))
    sp.configure(retry_seconds=300)
    ray.util.remove_placement_group(taken)


def add_node(cluster, cpus=2, **options):
    cluster.add_node(node_ip_address="127.0.0.1", num_cpus=cpus, **node_options(), **options)


def main():
    warnings.simplefilter("error", sp.ShardpipesWarning)
    (FOLDER / "data").mkdir()
    for file in range(8):
        (FOLDER / f"data/{file}.jsonl").write_text("\n".join(map(str, range(file, 160, 8))))
    torch.manual_seed(0)
    sp.configure(memory_limit=12345678)

    def check(function, *arguments):
        if function.__name__ in sys.argv[2:] or not sys.argv[2:]:
            os.chdir(FOLDER)
            function(*arguments)
            print(function.__name__, "passed", flush=True)

    check(a_local_ray_starts_on_loopback)
    os.chdir(Path.home())  # The nodes don't start in the loader's working directory.
    cluster = ray.cluster_utils.Cluster()
    quick = {"initial_delay_ms": 0, "period_ms": 300, "failure_threshold": 3}
    # As on a GPU machine, the loader's node offers no CPU. The first loader connects to it.
    add_node(cluster, 0, _system_config={f"health_check_{k}": v for k, v in quick.items()})
    add_node(cluster)
    check(a_lost_node_is_replaced, cluster)
    check(a_lost_actor_is_replaced_and_errors_are_clear, cluster)
    check(too_few_cpus_are_an_error, cluster)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main()
