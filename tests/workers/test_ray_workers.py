"""`worker_type="ray"`: on a real cluster, and its parts that need none."""

import multiprocessing
import os
import pickle
import random
import sys
import threading
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardpipes as sp
from helpers import run_on_ray, run_ranks
from shardpipes.storage.cache import cache_root
from shardpipes.torch_compat.torch_internals import as_worker
from shardpipes.workers.transport.open_lanes import OpenLanes
from shardpipes.workers.transport.ray_cluster import Cluster
from shardpipes.workers.transport.ray_pickling import PickledWork, ReplyPacker, load_work
from shardpipes.workers.transport.ray_server import Surroundings


@pytest.mark.frameworks
def test_on_a_local_ray_and_on_a_cluster_of_two_nodes(tmp_path):
    printed = run_on_ray("--no-ray", Path(__file__).parents[1] / "scripts/ray_workers.py", tmp_path)
    assert printed.count(" passed\n") == 4


class OftenLost:
    """A stand-in worker, which a new copy replaces after every `period` replies."""

    period, most_depth = 0, 16

    def __init__(self, server, setup, context):
        self.pickled, self.setup, self.requests = pickle.dumps(server), setup, deque()
        self.lanes = OpenLanes(counted=server.runtime.plan.counted)
        self.answered = 0

    def send(self, pass_number, request):
        self.requests.append((pass_number, request))

    def receive(self, timeout):
        pass_number, request = self.requests.popleft()
        with as_worker(self.setup.worker, self.setup.workers, None):
            if not self.answered or (self.period and self.answered % self.period == 0):
                self.server = pickle.loads(self.pickled)
                self.lanes.note_new_worker()
            reply = self.server.serve(self.lanes.completed(pass_number, request), pass_number)
        self.answered += 1
        self.lanes.record(pass_number, request, reply)
        return reply

    def dismiss(self):
        pass

    abort = close = wait = release = withdraw = dismiss


def drawn(number):
    return number + random.random()


PIPES = {
    "counted": lambda pipe: pipe.map(drawn),
    "filtered": lambda pipe: pipe.filter(lambda number: number % 7).map(drawn),
    "buffered": lambda pipe: pipe.filter(lambda number: number % 3).local_shuffle(5),
    "packed": lambda pipe: pipe.map(lambda n: np.full(n % 11 + 1, n)).pack(8, pad=0),
    "cut": lambda pipe: pipe.map(lambda n: np.full(n % 11 + 1, n)).pack(
        8, pad=0, split=False, too_long="drop"
    ),
}


def two_epochs(pipe, lanes, period):
    with (
        mock.patch("shardpipes.workers.pool.WorkerProcess", OftenLost),
        mock.patch.object(OftenLost, "period", period),
    ):
        loader = sp.DataLoader(
            pipe, 3, num_workers=2, lanes=lanes, persistent_workers=True, collate_fn=repr
        )
        steps = [(batch, loader.state_dict()) for _ in range(2) for batch in loader]
        return steps, loader.stats()["too_long"]


@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize("name", PIPES)
def test_a_new_worker_continues_where_a_lost_one_stopped(name, lanes, tmp_path):
    for file in range(8):
        (tmp_path / f"{file}.jsonl").write_text("\n".join(map(str, range(file, 100, 8))))
    pipe = PIPES[name](sp.read_jsonl(tmp_path / "*.jsonl").shuffle(seed=1).sharding_filter())
    expected = two_epochs(pipe, lanes, 0)
    assert two_epochs(pipe, lanes, 1) == expected
    assert two_epochs(pipe, lanes, 4) == expected


@pytest.mark.parametrize("name", ["counted", "filtered"])
def test_ranks_end_an_epoch_alike_with_lost_workers(name):
    """The last batches of an uncounted pipe travel uncollated, to be cut anew."""
    pipe = PIPES[name](sp.source(range(61)).sharding_filter())
    for expected, delivered in run_ranks(
        2, lambda rank: [two_epochs(pipe, None, period) for period in (0, 1)]
    ):
        assert delivered == expected


def test_functions_of_the_global_generators_draw_from_those_of_the_worker():
    functions = [random.random, random.choice, np.random.rand]
    loaded, _ = load_work(PickledWork(functions).data)
    assert [function.__self__ for function in loaded] == [each.__self__ for each in functions]


@pytest.mark.parametrize("size", [0, 4, 4096, 1 << 17])
def test_a_batch_from_read_only_memory_is_whole_and_writable(size):
    numbers = torch.arange(size * 2.0).view(2, size)
    frozen = np.broadcast_to(np.arange(size), (2, size))
    batch = [numbers, numbers.T, numbers[:, ::2], numbers.bfloat16(), numbers.numpy().T, frozen]
    packed = ReplyPacker({}).packed(batch)
    stored = [np.frombuffer(array.tobytes(), np.uint8) for array in packed.arrays]
    received = packed._replace(arrays=stored).unpacked()
    for one, other in zip(received, batch, strict=True):
        assert (type(one), one.dtype) == (type(other), other.dtype)
        assert one.tolist() == other.tolist()
        one += 1
    assert [array.tobytes() for array in stored] == [array.tobytes() for array in packed.arrays]
    assert packed.size >= numbers.nbytes


def test_a_memory_map_is_sent_by_its_path(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(1 << 16))
    data = PickledWork(np.load(tmp_path / "rows.npy", mmap_mode="r")).data
    assert len(data) < 4096
    assert load_work(data)[0][-1] == (1 << 16) - 1


@pytest.mark.parametrize("make", [threading.Lock, lambda: multiprocessing.Value("i")])
def test_what_cannot_leave_the_machine_is_refused_before_ray_starts(make):
    held = make()
    loader = sp.DataLoader(
        sp.source(range(4)).map(lambda n: held), num_workers=1, worker_type="ray"
    )
    with (
        mock.patch.object(Cluster, "__init__", side_effect=AssertionError),
        pytest.raises(TypeError, match=r"must pickle the pipe.*make it in worker_init_fn"),
    ):
        list(loader)


def test_a_change_of_a_tensor_in_shared_memory_is_refused():
    shared, private = torch.zeros(3).share_memory_(), torch.zeros(1)
    work = PickledWork([shared, private])
    private += 1
    work.check_unchanged()
    shared[0] = 1
    with pytest.raises(RuntimeError, match=r"shape \(3,\) in shared memory"):
        work.check_unchanged()


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"shardpipes\[ray\]"):
        list(sp.DataLoader(range(4), num_workers=1, worker_type="ray"))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name",
    [
        "services.get_ray_address_from_environment",
        "services.start_api_server",
        "ray_constants.ENABLE_RAY_CLUSTER",
        "accelerators.get_all_accelerator_resource_names",
    ],
)
def test_a_ray_that_lacks_a_private_name_is_not_started(name, monkeypatch):
    monkeypatch.setattr("ray.init", mock.Mock(side_effect=AssertionError))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delattr(f"ray._private.{name}")
    variables = dict(os.environ)
    with pytest.raises(RuntimeError, match=rf"{name}, which Ray \S+ does not have. Call ray.init"):
        list(sp.DataLoader(range(4), num_workers=1, worker_type="ray"))
    assert os.environ == variables


def test_an_actor_takes_the_rank_and_keeps_its_own_cache_and_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the secret")
    sent = run_ranks(2, lambda rank: Surroundings.current())[1]
    assert b"the secret" not in pickle.dumps(sent)

    def on_another_node(_):
        dist.destroy_process_group()
        os.environ["SHARDPIPES_CACHE"] = str(tmp_path)
        sent._replace(machine="other", directory=str(tmp_path / "absent")).adopt()
        return dist.get_rank(), dist.get_world_size(), cache_root()

    assert run_ranks(1, on_another_node) == [(1, 2, tmp_path)]
    with pytest.raises(RuntimeError, match=r"the loader has 0\.0\.0; install the same version"):
        sent._replace(version="0.0.0").adopt()


def test_auto_workers_are_refused():
    with pytest.raises(ValueError, match="Give the number of CPUs"):
        sp.DataLoader(range(4), num_workers="auto", worker_type="ray")
    loader = sp.DataLoader(range(4), num_workers=3, worker_type="ray")
    with pytest.raises(ValueError, match="Give the number of CPUs"):
        loader.num_workers = "auto"
    assert loader.num_workers == 3
