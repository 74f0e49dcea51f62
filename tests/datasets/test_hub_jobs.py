"""Many ranks on one data set of a loopback Hub: its quotas, one commit for all, and resuming."""

import gzip
import io
import json
import os
import pickle
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

import shardpipes as sp
from helpers import forked_torchrun, run_ranks
from hub_server import hub_server, next_run, offline
from shardpipes.runtime import job
from shardpipes.storage.cache import cache_root

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state_hub.json"
PIPES = {
    "load": lambda: sp.datasets.load("me/data", split="train"),
    "reader": lambda: sp.read_jsonl("hf://datasets/me/data/data").shuffle().sharding_filter(),
}


@pytest.fixture
def hub():
    with hub_server() as hub:
        yield hub


def shards(count, rows, first=0):
    """The files of a data set whose ids count up from `first`."""
    return {
        f"data/train-{file:05d}-of-{count:05d}.jsonl": "".join(
            f'{{"id": {first + file * rows + row}}}\n' for row in range(rows)
        )
        for file in range(count)
    }


def change(hub):
    """Make a commit with other files, and other ids."""
    return hub.commit("me/data", shards(5, 7, 1000), replace=True)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def loader_of(pipe, **options):
    return sp.DataLoader(pipe, batch_size=4, shuffle=True, **options)


def own_machine():
    """Give this process caches that no other has."""
    from huggingface_hub import constants

    os.environ["SHARDPIPES_CACHE"] = tempfile.mkdtemp(dir=cache_root())
    constants.HF_HUB_CACHE = str(cache_root() / "huggingface")


def saved_midway(pipe):
    """Return a state from after two batches, and the ids that were left."""
    batches = iter(loader := loader_of(pipe))
    next(batches), next(batches)
    return json.loads(json.dumps(loader.state_dict())), ids(batches)


@pytest.mark.exhaustive
def test_2000_files_and_16_consumers_take_at_most_20_api_calls(hub):
    files = shards(2000, 1).items()
    hub.commit("me/data", {f"{path}.gz": gzip.compress(text.encode()) for path, text in files})

    def body(rank):
        own_machine()
        pipe = sp.datasets.load("me/data", split="train")
        return ids(sp.DataLoader(pipe, batch_size=125, num_workers=4))

    read = run_ranks(4, body, timeout=300)
    assert sorted(number for own in read for number in own) == list(range(2000))
    assert hub.count("api") <= 20
    assert hub.count("resolve") <= 2050
    assert not hub.count(status=429)


def test_machines_share_the_link_of_each_parquet_file(hub, tmp_path):
    for rows in (10, 29_990, 60_000):  # The footer of the first is read with all of it.
        table = pa.table({"id": range(rows)})
        pq.write_table(table, tmp_path / f"{rows}.parquet", row_group_size=5000)
    hub.commit("me/data", tmp_path)

    def body(rank):
        own_machine()
        pipe = sp.read_parquet("hf://datasets/me/data").sharding_filter()
        return len(ids(sp.DataLoader(pipe, batch_size=5000, num_workers=1)))

    assert sum(run_ranks(2, body)) == 90_000
    assert (hub.count("api"), hub.count("resolve")) == (2, 3)
    assert hub.count("cdn") > 6


def test_files_that_every_machine_copies_are_resolved_once(hub):
    hub.lfs_from = 11  # The files from id 10 on go to the CDN.
    hub.commit("me/data", shards(24, 1))

    def body(rank):
        own_machine()
        return ids(loader_of(PIPES["load"]()))

    assert sorted(number for own in run_ranks(3, body) for number in own) == list(range(24))
    resolves = Counter(call.path for call in hub.calls if call.kind == "resolve")
    # `load` also looks into the first file.
    assert [resolves[path] for path in sorted(resolves) if "/train-" in path][1:] == [1] * 23


@pytest.mark.parametrize("make", PIPES.values(), ids=PIPES)
def test_all_ranks_get_one_commit_while_the_repository_changes(hub, make):
    hub.commit("me/data", shards(6, 4))
    hub.after = lambda call: call.path.endswith("/revision/main") and change(hub)

    def body(rank):
        own_machine()
        return ids(loader_of(make()))

    assert sorted(number for own in run_ranks(3, body) for number in own) == list(range(24))
    assert sum(call.path.endswith("/revision/main") for call in hub.calls) == 1


def test_pipes_from_before_the_process_group_agree_in_the_loader(hub):
    pipes, expected = [], [list(range(24)), list(range(1000, 1036))]
    for first, count in ((0, 6), (1000, 9)):
        hub.commit("me/data", shards(count, 4, first), replace=True)
        next_run()
        pipes.append(loader_of(PIPES["load"]()))
    read = run_ranks(2, lambda rank: ids(pipes[rank]))
    assert sorted(read[0] + read[1]) in expected


def test_under_torchrun_ranks_agree_without_a_process_group(hub, tmp_path):
    hub.commit("me/data", shards(6, 4))
    hub.after = lambda call: call.path.endswith("/revision/main") and change(hub)
    (script := tmp_path / "train.py").write_text(
        "import os, pathlib, sys, shardpipes as sp\n"
        "own = pathlib.Path(sys.argv[1], os.environ['RANK'])\n"
        "os.environ['SHARDPIPES_CACHE'] = f'{own}.cache'\n"
        "rows = sp.datasets.load('me/data', split='train')\n"
        "own.write_text(str([row['id'] for row in rows]))\n"
    )
    with forked_torchrun(2, script, tmp_path) as launcher:
        launcher.join(120)
    read = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    assert sorted(read[0] + read[1]) == list(range(24))
    assert sum(call.path.endswith("/revision/main") for call in hub.calls) == 1


def test_one_rank_may_load_alone_and_each_gets_its_own_error(hub):
    hub.commit("me/data", shards(2, 2))

    def body(rank):
        own_machine()
        with pytest.raises(sp.DataError, match="me/absent"):
            sp.datasets.load("me/absent")
        return rank and len(list(sp.datasets.load("me/data", rank=0, world_size=1)["train"]))

    assert run_ranks(2, body) == [0, 4]


def test_a_silent_claim_is_taken_over_and_a_large_value_arrives_whole(monkeypatch):
    monkeypatch.setattr(job, "_SILENT_SECONDS", 0.1)
    monkeypatch.setattr(job, "_PIECE_BYTES", 100)
    store, value = dist.HashStore(), os.urandom(1000)
    monkeypatch.setattr(job.job, "_store", lambda: store)
    assert not job._SharedValue(store, "shardpipes/key").wait()  # This rank claims it, and dies.
    assert job.job.once("key", lambda: value) == job.job.once("key", bytes) == value


@pytest.mark.parametrize("make", PIPES.values(), ids=PIPES)
def test_a_resume_reads_the_commit_of_its_state(hub, make):
    hub.commit("me/data", shards(6, 4))
    state, rest = saved_midway(make().map(dict))
    change(hub)
    shutil.rmtree(cache_root())
    next_run()
    pipe = pickle.loads(pickle.dumps(make().map(dict)))
    loader = loader_of(pipe)
    assert min(ids(loader)) == 1000
    loader.load_state_dict(state)
    assert ids(loader) == rest
    assert sorted(ids(loader)) == sorted(row["id"] for row in loader.dataset) == list(range(24))
    # The next state has the old commit too, and other pipes keep the job's.
    (again := loader_of(pipe)).load_state_dict(loader.state_dict())
    assert sorted(ids(again)) == list(range(24))
    assert min(row["id"] for row in make()) == 1000


CHAINS = {
    "cache": lambda pipe: pipe.map(dict).in_memory_cache().shuffle().batch(3),
    "expand": lambda pipe: pipe.expand("size", lambda row, k: row).shuffle().batch(3),
    "batch_by": lambda pipe: pipe.shuffle().batch_by("size", 6),
    "windows": lambda pipe: pipe.windows({"id": [0, 1]}, within="size").shuffle().batch(3),
    "split": lambda pipe: pipe.random_split([0.8, 0.2], seed=1, key="place")[0].batch(3),
    "filter": lambda pipe: pipe.shuffle().filter(lambda row: row["size"] > 1).batch(3),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_stages_forget_what_they_have_read_of_the_later_commit(hub, chain):
    def loader_at(rows):
        table = pa.table({"id": rows, "size": [1 + number // 7 % 3 for number in rows]})
        pq.write_table(table, file := io.BytesIO())
        hub.commit("me/data", {"a.parquet": file.getvalue()})
        next_run()
        pipe = chain(sp.read_parquet("hf://datasets/me/data"))
        return sp.DataLoader(pipe, batch_size=None, collate_fn=repr)

    next(batches := iter(loader := loader_at(range(30))))
    state, rest = loader.state_dict(), list(batches)
    resumed = loader_at(range(100, 140))
    assert list(resumed) != rest
    resumed.load_state_dict(state)
    assert list(resumed) == rest
    assert list(resumed) == list(loader)


def test_a_resume_on_other_ranks_with_persistent_workers(hub):
    hub.commit("me/data", shards(6, 4))
    state, rest = saved_midway(PIPES["load"]())
    change(hub)
    next_run()

    def body(rank):
        own_machine()
        loader = loader_of(PIPES["load"](), num_workers=1, persistent_workers=True)
        assert min(ids(loader)) >= 1000
        loader.load_state_dict(state)
        return ids(loader)

    assert sorted(number for own in run_ranks(2, body) for number in own) == sorted(rest)


def test_ranks_at_different_commits_are_an_error(hub):
    hub.commit("me/data", shards(4, 8, 100))
    state = loader_of(PIPES["load"]()).state_dict()
    hub.commit("me/data", shards(4, 8, 200))  # The files have the same names and sizes.
    next_run()

    def body(rank):
        loader = loader_of(PIPES["load"]())
        loader.load_state_dict(state if rank else loader.state_dict())
        try:
            return ids(loader)
        except sp.StateError as error:
            return str(error)

    assert "the commit on the Hub is" in str(run_ranks(2, body))


def test_as_dataset_resumes_at_its_commit(hub):
    hub.commit("me/data", shards(2, 3))
    rows = iter(dataset := PIPES["load"]().as_dataset())
    next(rows)
    state, rest = dataset.state_dict(), list(rows)
    change(hub)
    next_run()
    (resumed := PIPES["load"]().as_dataset()).state_dict()
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert list(resumed) == rest


def test_new_workers_keep_the_commit_that_earlier_ones_resumed_at(hub):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(PIPES["load"]().as_dataset(), 2, num_workers=2)

    hub.commit("me/data", shards(2, 6))
    next(batches := iter(loader := make()))
    state, rest = loader.state_dict(), ids(batches)
    change(hub)
    next_run()
    (resumed := make()).load_state_dict(state)
    assert ids(resumed) == rest
    first = ids([next(batches := iter(resumed))])
    state, rest = resumed.state_dict(), ids(batches)
    assert sorted(first + rest) == list(range(12))
    (again := make()).load_state_dict(state)
    assert ids(again) == rest


def test_copies_of_older_commits_are_deleted_unless_a_running_process_has_them(hub):
    def read_in_new_process(number):
        hub.commit("me/data", {f"train-{number}.txt": str(number), "train.txt": "9"}, replace=True)
        run_ranks(1, lambda rank: (next_run(), len(PIPES["load"]())))
        copies = (cache_root() / "datasets").rglob("t*.txt")
        return "".join(sorted(path.read_text() for path in copies))

    hub.commit("me/data", {"train-0.txt": "0", "test.txt": "8"})
    running = sp.datasets.load("me/data", split="train")
    assert len(running) == 1
    run_ranks(1, lambda rank: len(sp.datasets.load("me/data", split="test")))
    assert [read_in_new_process(number) for number in (1, 2, 3)] == ["0189", "01289", "02389"]
    assert list(running) == [{"text": "0"}]


def test_a_mix_goes_back_for_each_of_its_inputs(hub):
    def mixed():
        tagged = sp.read_jsonl(iter(["hf://datasets/me/data@v1/data"])).shuffle().sharding_filter()
        return sp.mix({"main": PIPES["load"](), "v1": tagged}, {"main": 1, "v1": 1})

    hub.commit("me/data", shards(3, 4))
    hub.commit("me/data", shards(3, 4, 500), ref="v1")
    state, rest = saved_midway(mixed())
    change(hub)
    hub.commit("me/data", shards(3, 4, 700), ref="v1")
    next_run()
    (loader := loader_of(mixed())).load_state_dict(state)
    assert ids(loader) == rest


def test_another_revision_is_refused_unless_changes_are_allowed(hub):
    old = hub.commit("me/data", shards(6, 4))
    state, rest = saved_midway(PIPES["load"]())
    list(finished := loader_of(PIPES["load"]()))
    new = change(hub)
    next_run()
    for revision in ("main", new):
        loader = loader_of(sp.datasets.load("me/data", split="train", revision=revision))
        with pytest.raises(sp.StateError, match=f"revision '{revision}'.*write revision='{old}'"):
            loader.load_state_dict(state)
    with pytest.warns(sp.ShardpipesWarning, match="resuming at step 0 of epoch 1"):
        loader.load_state_dict(finished.state_dict(), allow_changes=True)
    assert min(ids(loader)) == 1000
    loader = loader_of(sp.datasets.load("me/data", split="train", revision=old))
    loader.load_state_dict(state)
    assert ids(loader) == rest


def test_a_state_that_fails_to_load_leaves_the_loader_as_it_was(hub):
    old = hub.commit("me/data", shards(6, 4))
    state, _ = saved_midway(PIPES["load"]())
    change(hub)
    next_run()
    loader = loader_of(PIPES["load"]())
    with pytest.raises(sp.StateError, match="does not fit"):
        loader.load_state_dict(state | {"seed": 7})
    with pytest.raises(sp.StateError, match="damaged"):
        loader.load_state_dict(json.loads(json.dumps(state).replace(old, "../x")))
    del hub.repos["me/data"].commits[old]  # as after a squash of its history
    shutil.rmtree(cache_root())
    shutil.rmtree(os.environ["HF_HUB_CACHE"])
    next_run()
    with pytest.raises(sp.StateError, match=f"saved at the commit {old} of me/data, where"):
        loader.load_state_dict(state)
    assert sorted(ids(loader)) == list(range(1000, 1035))


def test_explain_names_the_commit_and_the_audit_passes(hub):
    commit = hub.commit("me/data", shards(6, 4))
    pipe = sp.datasets.load("me/data", split="train", shuffle=True)
    assert f"reads hf://datasets/me/data at {commit}" in pipe.explain()
    assert sp.audit(pipe, world_size=2, num_workers=0).ok


def test_a_stored_state_resumes(hub):
    stored = json.loads(FIXTURE.read_text())
    hub.commit("me/data", shards(6, 4))
    change(hub)
    (loader := loader_of(PIPES["load"]())).load_state_dict(stored["state"])
    assert ids(loader) == stored["rest"]


def test_a_second_run_works_offline_and_a_third_takes_one_call(hub):
    hub.lfs_from = 0
    hub.commit("me/data", shards(6, 4))
    state, rest = saved_midway(PIPES["load"]())
    for is_offline in (True, False):
        next_run()
        hub.reset()
        with offline(is_offline):
            (loader := loader_of(PIPES["load"]())).load_state_dict(state)
            assert ids(loader) == rest
        assert hub.count() == (not is_offline)
    with offline(), pytest.raises(sp.DataError, match="HF_HUB_OFFLINE"):
        sp.datasets.load("me/data", "other")


@pytest.mark.parametrize("kind", ["api", "resolve"])
def test_load_waits_for_a_quota_at_any_of_its_requests(hub, kind, monkeypatch):
    card = "---\nconfigs:\n- config_name: default\n  data_files: data/train-00001*\n---\n"
    hub.commit("me/data", shards(2, 2) | {".huggingface.yaml": card.strip("-\n")})
    hub.window, sleep, limited = 1, threading.Event().wait, 0
    monkeypatch.setattr("time.sleep", lambda seconds: sleep(min(seconds, 0.005)))
    while limited == 0 or hub.count(status=429):
        limited += 1
        hub.reset()
        hub.after = lambda call: hub.quotas.update({kind: 99 * (hub.count(kind) != limited)})  # noqa: B023
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDPIPES_CACHE", str(cache_root() / str(limited)))
            patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_root() / "hf"))
            patch.setattr("shardpipes.storage.rate_limits.note", lambda origin, headers: None)
            assert [row["id"] for row in PIPES["load"]()] == [2, 3]
        hub.quotas[kind] = 99
        next_run()
    assert limited > 3
