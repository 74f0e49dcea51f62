"""`num_workers="auto"`."""

import os
import pickle
from itertools import islice

import pytest
import torch.distributed as dist

import shardpipes as sp
from helpers import flat, run_ranks
from shardpipes.loader import worker_count
from shardpipes.workers import cores

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(own, launcher=None, groups="", files=(), **variables):
        affinities = {0: own, os.getppid(): launcher or own}
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinities[pid])))
        for name, text in {"own": groups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


V2 = {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "550000 100000\n"}
V1 = {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("facts", "workers"),
    [
        ({"own": 1}, 1),
        ({"own": 8}, 7),
        ({"own": 128}, 16),
        ({"own": 64, "LOCAL_WORLD_SIZE": "8"}, 7),
        ({"own": 8, "launcher": 64, "LOCAL_WORLD_SIZE": "8"}, 7),
        ({"own": 16, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 3),
        ({"own": 16, "RANK": "0", "WORLD_SIZE": "2"}, 7),
        ({"own": 64, "groups": "0::/a/b\n", "files": V2}, 5),
        ({"own": 64, "groups": "0::/a/b\n", "files": V2, "LOCAL_WORLD_SIZE": "2"}, 2),
        ({"own": 64, "groups": "2:cpu,cpuacct:/docker/1\n", "files": V1}, 3),
        ({"own": 9, "groups": "2:cpu:/\n", "files": V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}}, 8),
    ],
)
def test_the_number_follows_the_ranks_share_of_the_cores(machine, facts, workers):
    machine(**facts)
    assert sp.DataLoader(range(9), num_workers="auto").num_workers == workers


def test_it_is_an_ordinary_number_afterwards(machine):
    machine(3)
    pipe = sp.source(range(20)).shuffle().sharding_filter().filter(bool)
    loader = sp.DataLoader(pipe, 2, num_workers="auto", persistent_workers=True)
    assert flat(list(loader)) == flat(list(sp.DataLoader(pipe, 2, num_workers=2)))
    assert pickle.loads(pickle.dumps(loader)).num_workers == sp.prepare(loader).num_workers == 2
    assert sp.DataLoader(pipe, num_workers="auto", lanes=1).num_workers == 1
    loader.num_workers = 1
    assert sorted(flat(list(loader))) == list(range(1, 20))
    loader.num_workers = "auto"
    assert loader.num_workers == 2
    with pytest.raises(TypeError, match='an integer or "auto"'):
        sp.DataLoader(pipe, num_workers="all")


def files(folder):
    for number in range(6):
        lines = (f"{10 * number + line}\n" for line in range(10))
        (folder / f"{number}.jsonl").write_text("".join(lines))
    return sp.read_jsonl(f"{folder}/*.jsonl").shuffle().sharding_filter().filter(lambda _: True)


@pytest.mark.parametrize(
    ("is_counted", "lanes", "agree"), [(True, None, False), (False, None, True), (False, 4, False)]
)
def test_ranks_on_unlike_machines_lose_nothing(tmp_path, is_counted, lanes, agree):
    pipe = sp.source(range(60)).shuffle().sharding_filter() if is_counted else files(tmp_path)

    def body(rank):
        worker_count.cores_of_rank = lambda: 2 + rank
        loader = sp.DataLoader(pipe, 3, num_workers="auto", lanes=lanes)
        seen = list(islice(loader, 3))
        dist.broadcast_object_list(states := [loader.state_dict()])
        resumed = sp.DataLoader(pipe, 3, num_workers="auto", lanes=lanes)
        resumed.load_state_dict(states[0])
        return loader.num_workers, flat(seen + list(resumed))

    counts, seen = zip(*run_ranks(2, body), strict=True)
    assert (counts[0] == counts[1]) == agree
    assert sorted(seen[0] + seen[1]) == list(range(60))


@pytest.mark.parametrize("peeks", [False, True])
def test_a_loader_from_before_the_process_group_counts_again(tmp_path, machine, peeks):
    machine(2)
    loader = sp.DataLoader(files(tmp_path), 3, num_workers="auto")
    if peeks:
        next(iter(loader))

    def body(rank):
        worker_count.cores_of_rank = lambda: 3 + rank
        return flat(list(loader)), loader.num_workers

    seen, counts = zip(*run_ranks(2, body), strict=True)
    assert counts[0] == counts[1] > 1
    assert sorted(seen[0] + seen[1]) == list(range(60))


def test_ranks_that_cannot_meet_take_a_fixed_number(tmp_path, machine):
    machine(32, RANK="1", WORLD_SIZE="2")
    assert sp.DataLoader(files(tmp_path), num_workers="auto").num_workers == 4
