"""Kills, reruns, ranks, and other jobs in the same folder."""

import errno
import multiprocessing
import os
import platform
import runpy
import shutil
import signal
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from writing_helpers import SUFFIXES, contents, drafts, numbers, reader, row, rows

import shardpipes as sp
from helpers import run_forked_torchrun, run_ranks
from shardpipes.writing import stage

ROOT = Path(__file__).parents[2]
FORK = multiprocessing.get_context("fork")
SAMPLES = 240


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    """A kill loses nothing that the kernel holds, and these tests store thousands of files."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def job(folder, suffix=".jsonl", workers=0, make=row, **ranks):
    pipe = sp.source(range(SAMPLES)).shuffle().map(make)
    pipe = pipe.sharding_filter(**ranks) if ranks else pipe
    most = 60_000 if suffix == ".tar" else 4000
    return sp.write(pipe, f"{folder}/{{:03}}{suffix}", max_bytes=most, num_workers=workers)


def killed(body):
    """Whether `body`, in a process of its own, was killed before its end."""
    process = FORK.Process(target=body)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def kill_at_rename(number, *, after):
    """Every change that a reader or a rerun can see is a rename."""
    calls = count()

    def patched(rename):
        def renaming(*paths):
            due = os.getpid() == main and next(calls) == number
            if not due or after:
                rename(*paths)
            if due:
                os.kill(main, signal.SIGKILL)

        return renaming

    main = os.getpid()
    os.rename, os.replace = patched(os.rename), patched(os.replace)


def failing_at(*bad):
    """A failure from outside, which a finished job does not take for an edit of the function."""
    failures = list(bad)

    def make(n):
        if n in failures:
            raise OSError("the model fell over")
        return row(n)

    return make


def stamps(folder):
    return {name: Path(folder, name).stat().st_mtime_ns for name in contents(folder)}


@pytest.mark.parametrize(
    ("suffix", "workers", "stride"),
    [(".jsonl.gz", 0, 1), (".jsonl.zst", 2, 3), (".tar", 2, 7), (".jsonl", 0, 5)],
)
def test_a_kill_at_any_rename_ends_in_the_same_bytes(tmp_path, suffix, workers, stride):
    job(tmp_path / "unbroken", suffix, workers)
    whole = contents(tmp_path / "unbroken")
    assert sorted(numbers(tmp_path / "unbroken", suffix)) == list(range(SAMPLES))
    assert list(whole) == [f"{n:03}{suffix}" for n in range(len(whole))]
    for point in count(0, stride):
        folder = tmp_path / str(point)

        def body(point=point, folder=folder):
            kill_at_rename(point, after=False)
            job(folder, suffix, workers)

        if not killed(body):
            break
        assert contents(folder).items() <= whole.items()
        before = stamps(folder)
        job(folder, suffix, workers)
        assert contents(folder) == whole
        assert before.items() <= stamps(folder).items()
        assert len(reader(folder, suffix)) == SAMPLES
    assert point > 2 * len(whole)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_kills_in_mid_shard_on_changing_workers(tmp_path, suffix):
    def body(workers, shards):
        main = os.getpid()

        def make(n):
            time.sleep(0.001)
            if len(list(tmp_path.glob("[!.]*"))) >= shards and n % 5 == 0 and os.getppid() != 1:
                os.kill(main, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            return row(n)

        job(tmp_path, suffix, workers, make)

    assert killed(lambda: body(2, 1))
    assert killed(lambda: body(0, len(contents(tmp_path)) + 1))
    with pytest.raises(sp.DataError, match="has not finished"):
        reader(tmp_path, suffix)
    begun = numbers(tmp_path / "*", suffix)
    assert 0 < len(set(begun)) == len(begun) < SAMPLES
    job(tmp_path, suffix, 3)
    assert sorted(numbers(tmp_path, suffix)) == list(range(SAMPLES))
    assert drafts(tmp_path) == []


def test_a_worker_that_outlives_its_job_does_no_harm(tmp_path):
    (go_on, release), (hear, tell) = FORK.Pipe(False), FORK.Pipe(False)

    def body():
        calls = count()

        def make(n):
            if next(calls) == 100:
                while not contents(tmp_path):
                    time.sleep(0.01)
                tell.send(os.getpid())
                os.kill(os.getppid(), signal.SIGKILL)
                go_on.poll(60)
            return row(n)

        job(tmp_path, workers=1, make=make)

    process = FORK.Process(target=body)
    process.start()
    orphan = psutil.Process(hear.recv())
    while process.is_alive():
        time.sleep(0.01)
    job(tmp_path, workers=1)
    whole = contents(tmp_path)
    release.send(None)
    while orphan.is_running() and Path(f"/proc/{orphan.pid}/fd/0").exists():
        time.sleep(0.01)
    assert contents(tmp_path) == whole
    assert sorted(numbers(tmp_path, ".jsonl")) == list(range(SAMPLES))


def test_a_killed_worker_is_an_error_that_says_what_to_do(tmp_path):
    def make(n):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 7 else row(n)

    with pytest.raises(RuntimeError, match=r"killed by signal.*Run sp\.write again"):
        job(tmp_path, workers=2, make=make)
    assert drafts(tmp_path) == []
    job(tmp_path, workers=2)
    assert sorted(numbers(tmp_path, ".jsonl")) == list(range(SAMPLES))


@pytest.mark.parametrize(("suffix", "then"), [(".parquet", 2), (".jsonl.gz", 3), (".tar", 1)])
def test_real_ranks_are_killed_and_go_on_in_any_number(tmp_path, suffix, then):
    def body(rank):
        kill_at_rename(3 + rank, after=False)
        job(tmp_path, suffix, 2)

    run_ranks(2, body, exit_code=-signal.SIGKILL)
    before = stamps(tmp_path)
    paths = run_ranks(then, lambda rank: job(tmp_path, suffix, 1))
    assert sorted(Path(path).name for own in paths for path in own) == list(contents(tmp_path))
    assert before
    assert before.items() <= stamps(tmp_path).items()
    assert sorted(numbers(tmp_path, suffix)) == list(range(SAMPLES))
    assert len(reader(tmp_path, suffix)) == SAMPLES


class Stateful:
    """It keeps its place in itself."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 90:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


def from_files(folder):
    sp.write(sp.source(range(90)), f"{folder}/in/{{}}.jsonl.gz", max_bytes=130)
    return f"{folder}/in"


def uncounted_files(folder):
    shutil.rmtree(Path(from_files(folder), ".shardpipes-written"))
    return f"{folder}/in"


SOURCES = {
    "indexed": lambda folder: sp.source(range(90)),
    "stream": lambda folder: sp.source(lambda: range(90)),
    "stateful": lambda folder: sp.source(Stateful()),
    "counted files": lambda folder: sp.read_jsonl(f"{folder}/in"),
    "uncounted files": lambda folder: sp.read_jsonl(f"{folder}/in"),
}
CHAINS = {
    "map": lambda pipe, make: pipe.map(make),
    "filter": lambda pipe, make: pipe.map(make).filter(bool),
    "map_batches": lambda pipe, make: pipe.map_batches(lambda ns: list(map(make, ns)), 7),
    "arrow": lambda pipe, make: pipe.map(make).batch(25).map(pa.RecordBatch.from_pylist),
    "columns": lambda pipe, make: pipe.map(make).batch(25).columns(),
    "prefetch": lambda pipe, make: pipe.map(make).local_shuffle(5).prefetch(3),
}


@settings(max_examples=40)
@given(
    st.sampled_from(list(SOURCES)),
    st.sampled_from(list(CHAINS)),
    st.sampled_from([".jsonl.gz", ".parquet"]),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 89), st.integers(1, 3)), min_size=1, max_size=3),
)
def test_any_pipe_goes_on_after_errors_on_any_ranks(source, chain, suffix, shuffles, attempts):
    with tempfile.TemporaryDirectory() as folder:
        if "files" in source:
            (uncounted_files if source == "uncounted files" else from_files)(folder)
        for bad, ranks in [*attempts, (None, 2)]:
            for rank in range(ranks):
                pipe = SOURCES[source](folder)
                pipe = pipe.shuffle() if shuffles else pipe
                pipe = pipe.sharding_filter(rank=rank, world_size=ranks)
                try:
                    pipe = CHAINS[chain](pipe, failing_at(bad))
                    sp.write(pipe, f"{folder}/out/{{}}{suffix}", max_bytes=2000)
                except OSError as error:
                    if "fell over" not in str(error):
                        raise
        assert sorted(numbers(f"{folder}/out", suffix)) == list(range(90))


def test_a_rerun_makes_little_again_and_a_finished_job_is_left_alone(tmp_path, capsys):
    made = []

    def make(n):
        made.append(n)
        return row(n)

    with pytest.raises(OSError, match="fell over"):
        sp.write(sp.source(range(900)).map(failing_at(800)), tmp_path / "{}.jsonl", max_bytes=4000)
    for most in (300, 8):
        paths = sp.write(sp.source(range(900)).map(make), tmp_path / "{}.jsonl", max_bytes=4000)
        assert len(made) <= most
        assert numbers(paths, ".jsonl") == list(range(900))
        made.clear()
    assert capsys.readouterr().err.count("written before") >= 1


OTHER_JOBS = {
    "data is": (rows(99), {}),
    "pipe is": (rows(100).shuffle(), {}),
    "max_bytes is": (rows(100), {"max_bytes": 999}),
    "other samples": (sp.source(range(100)).map(lambda n: row(n + 1)), {}),
}


@pytest.mark.parametrize("cause", OTHER_JOBS)
@pytest.mark.parametrize("finished", [True, False])
def test_another_jobs_output_is_refused_until_it_is_deleted(tmp_path, cause, finished):
    pattern, (other, options) = tmp_path / "{}.jsonl", OTHER_JOBS[cause]
    if finished:
        sp.write(rows(100), pattern, max_bytes=2000)
    else:
        with pytest.raises(OSError, match="fell over"):
            sp.write(sp.source(range(100)).map(failing_at(70)), pattern, max_bytes=2000)
    before, options = contents(tmp_path), {"max_bytes": 2000} | options
    with pytest.raises(sp.DataError, match=f"another job: .*{cause}"):
        sp.write(other, pattern, **options)
    assert contents(tmp_path) == before
    for name in before:
        (tmp_path / name).unlink()
    other.set_epoch(0)  # as each pass that the tests make moves it on
    assert list(sp.read_jsonl(sp.write(other, pattern, **options))) == list(other)


SCRIPT = """
import functools, types
LIMIT, ARGS, calls = 50, types.SimpleNamespace(scale=1, log="a"), 0
@functools.cache
def helper(n):
    return n if n < 60 else round(n, ndigits=0)
class Shift:
    def __init__(self, by):
        self.by, self.calls = by, 0
    def __call__(self, n):
        self.calls += 1
        return n + self.by * (n > 70)
def capped(most):
    return lambda n: min(n, most)
def make(n, start=80, *, odd):
    global calls
    calls += 1  # a comment
    value = n if n < LIMIT or n in {"a", "b", 90} else helper(n) * ARGS.scale
    return value + odd * (n > start)
pipe = sp.source(range(100)).map(functools.partial(make, odd=3)).map(Shift(2)).map(capped(99))
"""


def edited(old="", new=""):
    assert old in SCRIPT
    exec(SCRIPT.replace(old, new), variables := {"sp": sp, "__name__": "script"})
    return variables["pipe"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("value + odd", "value - odd"),
        ("= 50", "= 51"),
        ("scale=1", "scale=2"),
        ("n < 60", "n < 61"),
        ("ndigits=", "digits="),
        ("90}", "91}"),
        ("start=80", "start=81"),
        ("odd=3", "odd=4"),
        ("Shift(2)", "Shift(3)"),
        ("n > 70", "n > 71"),
        ("capped(99)", "capped(98)"),
    ],
)
def test_a_finished_job_refuses_an_edit_that_its_first_samples_dont_show(tmp_path, old, new):
    paths, before = sp.write(edited(), tmp_path / "{}.jsonl"), contents(tmp_path)
    for _ in range(2):
        with pytest.raises(sp.DataError, match=r"finished with other functions.*allow_changes"):
            sp.write(edited(old, new), tmp_path / "{}.jsonl")
    assert sp.write(edited(old, new), tmp_path / "{}.jsonl", allow_changes=True) == paths
    assert sp.write(edited(old, new), tmp_path / "{}.jsonl") == paths
    assert contents(tmp_path) == before


def test_a_finished_job_accepts_what_cant_change_its_samples(tmp_path):
    paths = sp.write(pipe := edited(), tmp_path / "{}.jsonl")
    others = ("# a comment", "\n"), ("value", "result"), ('log="a"', 'log="b"')
    for again in (pipe, *(edited(*edit) for edit in others)):
        assert sp.write(again, tmp_path / "{}.jsonl") == paths


def test_functions_that_read_their_rank_are_no_edit(tmp_path, monkeypatch):
    def run(rank, ranks):
        def make(n):
            return row(n + rank * 0)

        job(tmp_path, make=make, rank=rank, world_size=ranks)

    for version in ("3.11.1", "3.11.2"):
        monkeypatch.setattr(platform, "python_version", lambda version=version: version)
        for rank, ranks in (0, 2), (1, 2), (0, 1), (1, 2):
            run(rank, ranks)
        with pytest.raises(sp.DataError, match="other functions"):
            job(tmp_path, rank=0, world_size=2)
    assert sorted(numbers(tmp_path, ".jsonl")) == list(range(SAMPLES))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_edit_may_mend_the_crash_of_one_rank(tmp_path, order):
    job(tmp_path, rank=0, world_size=2)
    with pytest.raises(ZeroDivisionError):
        job(tmp_path, make=lambda n: 1 / 0, rank=1, world_size=2)
    for rank in order:
        job(tmp_path, make=failing_at(None), rank=rank, world_size=2)
    assert sorted(numbers(tmp_path, ".jsonl")) == list(range(SAMPLES))


@pytest.mark.parametrize(
    ("suffix", "workers", "victim"),
    [(".jsonl.gz", 0, ".draft"), (".parquet", 1, ".draft"), (".tar", 0, ".part")],
)
def test_a_full_disk_is_named_and_the_job_goes_on(tmp_path, monkeypatch, suffix, workers, victim):
    def opened(path, mode="r", *arguments, original=Path.open, **options):
        if path.suffix == victim and (workers or contents(tmp_path)):
            return original(Path("/dev/full"), "wb")
        return original(path, mode, *arguments, **options)

    def full(n):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space") as caught:
        job(tmp_path, suffix, make=full)
    assert str(tmp_path) not in str(caught.value)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opened)
        with pytest.raises(
            OSError, match=rf"can't write in {tmp_path} \(No space.*sp\.write again"
        ):
            job(tmp_path, suffix, workers)
    job(tmp_path, suffix)
    assert sorted(numbers(tmp_path, suffix)) == list(range(SAMPLES))


def test_random_samples_go_on_and_changed_ones_only_when_allowed(tmp_path):
    def write(name, extra, bad=None, **options):
        pipe = sp.source(range(100)).map(lambda n: failing_at(bad)(n) | {"extra": extra()})
        return sp.write(pipe, tmp_path / f"{name}{{}}.jsonl", max_bytes=2000, **options)

    for name, extra in (("random", np.random.default_rng(0).random), ("dated", lambda: "Monday")):
        with pytest.raises(OSError, match="fell over"):
            write(name, extra, 70)
    assert numbers(write("random", np.random.default_rng(1).random), ".jsonl") == list(range(100))
    with pytest.raises(sp.DataError, match="allow_changes=True"):
        write("dated", lambda: "Tuesday")
    paths = write("dated", lambda: "Tuesday", allow_changes=True)
    assert numbers(paths, ".jsonl") == list(range(100))


def test_a_stream_in_a_new_order_each_time_does_not_go_on(tmp_path):
    def write(name, bad=None):
        pipe = sp.source(lambda: random.permutation(100).tolist()).enumerate()
        pipe = pipe.map(lambda pair: failing_at(bad)(pair[0]) and row(pair[1]))
        return sp.write(pipe, tmp_path / f"{name}{{}}.jsonl", max_bytes=2000)

    random = np.random.default_rng(0)
    assert write("finished") == write("finished")
    with pytest.raises(OSError, match="fell over"):
        write("broken", 70)
    before = contents(tmp_path)
    with pytest.raises(sp.DataError, match="other samples each time it runs"):
        write("broken")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("word " * 100, "word " * 200),
        ("cats/1.jpg", "dogs/1.jpg"),
        (torch.zeros(99), torch.eye(99)[1]),
        ([[[[[1]]]]], [[[[[2]]]]]),
    ],
    ids=["end of a text", "folder", "one element", "deep"],
)
def test_any_change_to_the_first_samples_is_noticed(tmp_path, old, new):
    sp.write(rows(1).map(lambda row: {"x": old}), tmp_path / "{}.jsonl")
    with pytest.raises(sp.DataError, match="makes other samples"):
        sp.write(rows(1).map(lambda row: {"x": new}), tmp_path / "{}.jsonl")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("before", "now"), [({45}, set()), (set(), {45})])
def test_a_pipe_that_keeps_other_samples_does_not_go_on(
    tmp_path, monkeypatch, suffix, batched, before, now
):
    """As when a download fails in only one of the runs."""

    def write(skipped, bad=None):
        pipe = sp.source(range(200)).filter(lambda n: n not in skipped).map(failing_at(bad))
        pipe = pipe.batch(40).columns() if batched else pipe
        return sp.write(pipe, tmp_path / f"{{}}{suffix}", max_bytes=4000)

    monkeypatch.setattr(stage, "_SAVE_INTERVAL_FACTOR", 1e12)  # save only at the first item
    with pytest.raises(OSError, match="fell over"):
        write(before, 130)
    begun = contents(tmp_path)
    with pytest.raises(sp.DataError, match="keeps other samples than before"):
        write(now)
    assert contents(tmp_path) == begun
    assert numbers(write(before), suffix) == [n for n in range(200) if n not in before]


def test_a_job_that_wrote_nothing_binds_no_one(tmp_path):
    assert sp.write(rows(9).filter(lambda row: False), tmp_path / "{}.parquet") == []
    assert numbers(sp.write(rows(9).filter(bool), tmp_path / "{}.parquet"), ".parquet") == [
        *range(9)
    ]


def test_a_rank_with_no_samples_counts_as_finished(tmp_path):
    for rank in (2, 1, 0):
        sp.write(rows(2).sharding_filter(rank=rank, world_size=3), tmp_path / "{}.jsonl.gz")
    assert len(sp.read_jsonl(tmp_path)) == 2


def test_files_that_the_job_did_not_write_are_never_touched(tmp_path):
    (tmp_path / "7.jsonl").write_text("1\n")
    with pytest.raises(sp.DataError, match=r"did not write 7\.jsonl"):
        job(tmp_path)
    assert os.listdir(tmp_path) == ["7.jsonl"]
    (tmp_path / "7.jsonl").unlink()

    def intruding(n):
        (tmp_path / "001.jsonl").write_text("1\n")
        return row(n)

    for make in (intruding, row):
        with pytest.raises(sp.DataError, match=r"did not write 001\.jsonl"):
            job(tmp_path, make=make)
        assert (tmp_path / "001.jsonl").read_text() == "1\n"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("1\n")])
def test_a_shard_that_is_gone_or_changed_is_named(tmp_path, damage):
    damage(Path(job(tmp_path)[1]))
    with pytest.raises(sp.DataError, match=r"001\.jsonl, which is now missing or changed"):
        job(tmp_path)


def test_two_processes_never_write_one_share(tmp_path):
    def second():
        with pytest.raises(sp.DataError, match="another process is writing"):
            job(tmp_path)

    def make(n):
        assert n or not killed(second)
        return row(n)

    job(tmp_path, make=make)
    assert sorted(numbers(tmp_path, ".jsonl")) == list(range(SAMPLES))


def test_ranks_from_the_environment_split_unless_the_pipe_is_unsharded(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    whole = sp.write(rows(6).unsharded(), tmp_path / "a{}.jsonl")
    paths = sp.write(rows(6), tmp_path / "b{}.jsonl")
    monkeypatch.undo()
    assert numbers(whole, ".jsonl") == [*range(6)]
    with pytest.raises(sp.DataError, match=r"has not finished .*b\{\}\.jsonl"):
        sp.read_jsonl(tmp_path)
    assert numbers(paths, ".jsonl") == [1, 3, 5]
    assert len(sp.read_jsonl(tmp_path / "a*")) == 6


@pytest.mark.parametrize(
    ("pipe", "cause"),
    [
        (rows(5).cycle(), "never ends"),
        (rows(5).sharding_filter(rank=0, world_size=2, remainder="pad"), "repeat or lose"),
        (rows(5).sharding_filter(rank=0, world_size=2, distribution="random_seed_offset"), "all"),
    ],
)
def test_a_pipe_that_would_repeat_samples_is_refused(tmp_path, pipe, cause):
    with pytest.raises(ValueError, match=cause):
        sp.write(pipe, tmp_path / "{}.jsonl")


def test_the_batch_inference_example(tmp_path):
    script = str(ROOT / "docs/examples/batch_inference.py")
    run_forked_torchrun(2, script, tmp_path)
    example = runpy.run_path(script)
    outputs = sorted(sp.read_parquet(tmp_path), key=lambda row: row["index"])
    assert [row["index"] for row in outputs] == list(range(example["SAMPLES"]))
    expected = example["make_model"]()(example["make_inputs"]())
    assert torch.allclose(torch.tensor([row["embedding"] for row in outputs]), expected, atol=1e-5)
    assert {int(name[-13:-8]) % 2 for name in contents(tmp_path)} == {0, 1}
