"""Batches on their way from real workers."""

import collections
import copyreg
import gc
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import count, islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import shardpipes as sp
from helpers import flat, run
from shardpipes.core.buffers import LARGE
from shardpipes.workers.transport.processes import WorkerProcess
from shardpipes.workers.transport.threads import WorkerThread

Point = collections.namedtuple("Point", "x y")
KINDS = ["process", "thread"]
kinds = pytest.mark.parametrize("worker_type", KINDS)


def same(batch):
    return batch


def through_workers(data, **options):
    return sp.DataLoader(
        data, **{"batch_size": None, "collate_fn": same, "num_workers": 2} | options
    )


def odd_batch(size):
    numbers = torch.arange(size * 24).view(size, 2, 3, 4)
    return {
        "types": [numbers.to(kind) for kind in (torch.bfloat16, torch.bool, torch.float8_e5m2)],
        "strided": (numbers[:, 1], numbers.permute(0, 2, 3, 1), numbers[:1].expand(5, 2, 3, 4)),
        "conjugate": (numbers * 1j).conj(),
        "empty": [torch.empty(0, 3), np.empty((2, 0)), torch.tensor(7)],
        "numpy": Point(numbers.numpy().T, np.frombuffer(bytes(size * 8))),
        "more": [numbers.numpy()[::2], np.array(["a", None]), np.arange(size).astype("M8[s]")],
        "text": collections.UserDict(words=[f"word {n}" for n in range(size)]),
        "special": [torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True)],
    }


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (wanted.dtype, wanted.shape, wanted.layout)
        assert (got.requires_grad, got.to_dense().tolist()) == (
            wanted.requires_grad,
            wanted.to_dense().tolist(),
        )
    elif isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape, got.flags.writeable) == (wanted.dtype, wanted.shape, True)
        assert (got == wanted).all()
    elif isinstance(wanted, collections.abc.Mapping):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    else:
        assert got == wanted


@pytest.mark.parametrize("shared", [True, False])
def test_any_batch_arrives_as_it_was_made(shared, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    if not shared:
        monkeypatch.setattr(os, "posix_fallocate", no_space)
    sizes = [1, 30, 2000, 6000, 2, 7000]
    batches = list(through_workers(sp.source(sizes).map(odd_batch)))
    assert_same(batches, list(map(odd_batch, sizes)))
    assert batches[3]["strided"][1].stride() == odd_batch(6000)["strided"][1].stride()


def image(number):
    return torch.full((LARGE // 8,), number)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", [same, lambda batch: batch[1, :2], lambda batch: batch.numpy()[1]])
def test_what_the_user_keeps_is_never_overwritten(keep, workers):
    loader = sp.DataLoader(sp.source(range(1200)).map(image), 2, num_workers=workers)
    kept = [keep(batch) for step, batch in enumerate(loader) if step % 2]
    del loader
    assert [int(one.max()) for one in kept] == list(range(3, 1200, 4))


def test_what_a_worker_keeps_is_never_overwritten():
    pipe = sp.source(range(40)).map(image).batch(2).collate().in_memory_cache()
    loader = through_workers(pipe, persistent_workers=True)
    for _ in range(3):
        assert [batch[:, 0].tolist() for batch in loader] == [[n, n + 1] for n in range(0, 40, 2)]


def test_a_batch_that_a_forked_child_has_is_never_overwritten():
    batches = iter(sp.DataLoader(sp.source(range(60)).map(image), 2, num_workers=1))
    held = [next(batches)]
    later = iter(through_workers(sp.source(range(9)).map(lambda _: int(held[0].max()))))
    next(later)
    held.clear()
    assert (sum(1 for _ in batches), list(later)) == (29, [1] * 8)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (lambda: sp.source(range(80)).map(image), None),
        (lambda: torch.ones(80, LARGE // 4), None),
        (lambda: np.ones((80, LARGE // 4)), None),
        (lambda: sp.source(range(80)).map(image), lambda rows: default_collate(rows)),
    ],
)
def test_large_batches_use_a_few_buffers_again(data, collate, workers):
    if collate and not workers:
        pytest.skip("torch's own collate is left alone in the main process")
    factor = 2 if workers else None
    loader = sp.DataLoader(
        data(), 2, num_workers=workers, collate_fn=collate, prefetch_factor=factor
    )
    seen = [(batch.data_ptr(), batch.untyped_storage().resizable()) for batch in loader]
    assert len(set(seen)) <= 5
    assert not any(resizable for _, resizable in seen)


def shared_bytes():
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(one.size for one in maps if "shardpipes" in one.path and "memfd" in one.path)


def test_buffers_that_batches_have_outgrown_are_given_up():
    gc.collect()
    before, sizes = shared_bytes(), [LARGE * n for n in range(1, 9)] + [LARGE * 32 - 9000] * 400
    batches = iter(
        through_workers(sp.source(sizes).map(lambda n: np.empty(n, "u1")), num_workers=1)
    )
    assert sum(1 for _ in islice(batches, 400)) == 400
    held = shared_bytes() - before
    assert held % (LARGE * 32) == 0 < held <= 12 * LARGE * 32  # the budget holds 8


def describe(_):
    info = get_worker_info()
    return info.id, info.num_workers, info.seed, os.environ["BEGAN"]


def begin(worker):
    draws = (random.random(), float(torch.rand(())), np.random.rand())
    os.environ["BEGAN"] = f"{worker} {torch.get_num_threads()} {draws}"


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_a_worker_is_set_up_as_torchs_is(context):
    def options():
        return {"worker_init_fn": begin, "generator": torch.Generator().manual_seed(3)}

    theirs = DataLoader(range(6), None, num_workers=2, collate_fn=describe, **options())
    ours = through_workers(
        range(6), collate_fn=describe, multiprocessing_context=context, **options()
    )
    assert list(ours) == list(theirs)


def fail_on_five(number):
    if number == 5:
        raise KeyError("five")
    return number


@kinds
def test_errors_come_in_their_turn_with_their_tracebacks(worker_type):
    loader = through_workers(sp.source(range(9)).map(fail_on_five), worker_type=worker_type)
    batches = iter(loader)
    assert list(islice(batches, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="five") as caught:
        next(batches)
    assert "fail_on_five" in str(caught.value) + str(caught.getrepr())
    with pytest.raises(KeyError, match="five"):
        list(
            through_workers(
                range(3), worker_init_fn=lambda _: fail_on_five(5), worker_type=worker_type
            )
        )


def test_a_batch_that_cannot_be_pickled_raises():
    with pytest.raises(TypeError, match="pickle"):
        list(through_workers(sp.source(range(3)).map(lambda _: threading.Lock())))


@kinds
def test_timeout(worker_type):
    slow = sp.source([0, 0, 2]).map(time.sleep)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        list(through_workers(slow, timeout=0.3, worker_type=worker_type))


@pytest.mark.parametrize("factor", [1, 3])
def test_prefetch_factor(factor):
    made = []
    pipe = sp.source(range(99)).map(made.append)
    batches = iter(through_workers(pipe, prefetch_factor=factor, worker_type="thread"))
    next(batches)
    while len(made) < 2 * factor + 1:
        time.sleep(0.01)
    time.sleep(0.1)
    assert len(made) == 2 * factor + 1


@pytest.mark.parametrize("persistent", [False, True])
def test_after_a_killed_worker_the_loader_raises_once_and_goes_on(persistent):
    pipe = sp.source(range(200)).shuffle().filter(bool).map(lambda n: (n, os.getpid()))
    loader, seen = through_workers(pipe, persistent_workers=persistent), []

    def train():
        for number, worker in loader:
            seen.append(number)
            if len(seen) == 20:
                os.kill(worker, signal.SIGKILL)

    with pytest.raises(RuntimeError, match=r"exited unexpectedly.*Killed.*load_state_dict"):
        train()
    loader.load_state_dict(loader.state_dict())
    train()
    assert sorted(seen) == list(range(1, 200))


_KILLED = """
import os, signal, sys, torch, shardpipes as sp
if __name__ == "__main__":
    data = torch.ones(99, 1 << 16).numpy()
    loaders = [iter(sp.DataLoader(data, 4, num_workers=2, multiprocessing_context=context))
               for context in sys.argv[1:]]
    batches = list(map(next, loaders))
    print(flush=True)
    signal.pause()
"""


def test_a_killed_main_process_leaves_nothing_behind(tmp_path):
    (script := tmp_path / "killed.py").write_text(_KILLED)
    main = psutil.Popen([sys.executable, script, "fork", "spawn", "fork"], stdout=subprocess.PIPE)
    main.stdout.readline()
    children = main.children(recursive=True)
    mapped = [one.path for process in (main, *children) for one in process.memory_maps()]
    main.kill()
    main.wait()
    assert len(children) >= 6
    assert [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()] == []
    deadline = time.monotonic() + 30
    while any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("lanes", [None, 5])
@pytest.mark.parametrize("source", [range(90), lambda: range(90)])
def test_threads_give_the_batches_and_states_of_processes(source, lanes):
    def delivered(worker_type):
        lock = threading.Lock()  # which can't be pickled
        pipe = sp.source(source).shuffle().sharding_filter().map(lambda n: lock and n)
        options = {"num_workers": 3, "persistent_workers": True, "worker_type": worker_type}
        loader = sp.DataLoader(pipe, 4, lanes=lanes, **options)
        return [(flat(one), loader.state_dict()) for n in (5, None) for one in islice(loader, n)]

    threads = threading.active_count()
    assert delivered("thread") == delivered("process")
    gc.collect()
    assert threading.active_count() <= threads


@pytest.mark.parametrize("presharded", [None, "workers", "all"])
def test_threads_refuse_a_stream_that_splits_itself(presharded):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    with pytest.raises(ValueError, match="which threads share"):
        through_workers(sp.source(Stream(), presharded=presharded), worker_type="thread")
    with pytest.raises(ValueError, match="worker_type"):
        through_workers(range(4), worker_type="threads")


def test_the_wait_for_batches_is_counted():
    loader = sp.DataLoader(sp.source([0.05] * 2).map(time.sleep), None)
    uncut = {"documents": 0, "tokens": 0}
    assert loader.stats() == {"sources": {}, "wait_seconds": 0, "repeated": 0, "too_long": uncut}
    start = time.perf_counter()
    for _ in loader:
        time.sleep(0.05)
    assert 0.1 <= loader.stats()["wait_seconds"] <= time.perf_counter() - start - 0.1


@pytest.mark.parametrize("size", [4, 4096, LARGE])
def test_a_numpy_view_outlives_the_move_of_its_tensor(size):
    kept = []
    for batch in through_workers(sp.source(range(30)).map(lambda n: torch.full((2, size), n))):
        kept.append((batch.numpy(), batch.detach_().share_memory_()))
    assert [view.max() for view, _ in kept] == list(range(30))


def test_a_forked_child_has_its_own_copy_of_a_kept_array():
    kept = list(through_workers(sp.source(range(2)).map(lambda _: np.zeros(LARGE))))
    assert len(list(through_workers(sp.source(kept).map(lambda array: array.fill(1))))) == 2
    assert [array.max() for array in kept] == [0, 0]


def test_an_array_that_a_worker_fills_again_is_copied():
    held = []

    def refilled(rows):
        held[:] = held or [default_collate(rows).numpy()]
        held[0][:] = int(rows[0][0])
        return held[0]

    loader = sp.DataLoader(sp.source(range(8)).map(image), 2, num_workers=1, collate_fn=refilled)
    assert [batch.max() for batch in list(loader)] == [0, 2, 4, 6]


def test_a_default_socket_timeout_and_a_long_prefetch_do_no_harm():
    socket.setdefaulttimeout(30)
    try:
        assert len(list(through_workers(sp.source(range(20)).map(image)))) == 20
    finally:
        socket.setdefaulttimeout(None)
    texts = sp.source(range(1500)).map(lambda _: "x" * 10_000)
    assert len(list(through_workers(texts, num_workers=1, prefetch_factor=1000))) == 1500


def test_a_reducer_may_be_registered_in_the_worker():
    def register(_):
        copyreg.pickle(type(threading.Lock()), lambda lock: (str, ("a lock",)))

    locks = sp.source([0]).map(lambda _: threading.Lock())
    assert list(through_workers(locks, worker_init_fn=register)) == ["a lock"]


@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, True)])
def test_a_thread_keeps_its_copy_of_a_stream_as_long_as_a_process_does(workers, persistent):
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([self.passes] * 2)

    def epochs(worker_type):
        options = {"persistent_workers": persistent, "worker_type": worker_type}
        loader = through_workers(sp.source(Counting()), num_workers=workers, **options)
        return list(loader), list(loader)

    assert epochs("thread") == epochs("process")


@pytest.mark.parametrize("width", [1, 40])
def test_small_tensors_that_share_a_buffer_are_aligned_and_kept_apart(width):
    def columns(number):
        return [torch.full((3001,), number, dtype=torch.int8), *torch.full((width, 5001), number)]

    kept = [batch[-1] for batch in through_workers(sp.source(range(100)).map(columns).cycle(4))]
    assert [column.unique().tolist() for column in kept] == [[n % 100] for n in range(400)]
    assert {column.data_ptr() % 64 for column in kept[:100]} == {0}
    assert {column.untyped_storage().nbytes() for column in kept} == {5001 * 8}


@pytest.mark.parametrize("size", [3, LARGE])
def test_threads_collate_rows_of_two_types_as_processes_do(size):
    rows = [torch.ones(size), torch.ones(size, dtype=torch.float64)]
    loaders = (sp.DataLoader(rows, 2, num_workers=1, worker_type=one) for one in KINDS)
    assert_same(*map(list, loaders))


_BUSY_AT_EXIT = """
import torch, shardpipes as sp
pipe = sp.source(range(99)).map(lambda _: torch.ones(700, 700).matrix_power(9))
batches = iter(sp.DataLoader(pipe, num_workers=2, worker_type="thread", prefetch_factor=9))
print(len(next(batches)))
"""


def test_a_program_may_end_while_a_thread_is_inside_torch():
    assert run([sys.executable, "-c", _BUSY_AT_EXIT]) == "1\n"


_SMALL_SHM = """
import shutil, torch, shardpipes as sp
pipe = sp.source(range(8)).map(lambda n: torch.full((5 << 20,), n))
kept = list(sp.DataLoader(pipe, 2, num_workers=2))
print(shutil.disk_usage("/dev/shm").total, kept[0].nbytes, [int(one.max()) for one in kept])
"""


def test_batches_may_be_larger_than_dev_shm():
    mounted = 'mount -t tmpfs -o size=64m none /dev/shm && "$@"'
    docker = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh"]
    if not shutil.which("unshare") or subprocess.run([*docker, "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    printed = run([*docker, sys.executable, "-c", _SMALL_SHM])
    assert printed == f"{64 << 20} {80 << 20} [1, 3, 5, 7]\n"


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "other",
    [
        lambda values: values.as_subclass(Marked),
        lambda values: values.detach().requires_grad_(),
        lambda values: values.untyped_storage(),
    ],
)
def test_a_tensor_may_share_its_storage_with_one_that_goes_torchs_way(other):
    def pair(size):
        return (values := torch.arange(float(size))), other(values)

    for first, _ in through_workers(sp.source([2000, 1 << 23]).map(pair), num_workers=1):
        assert first.equal(torch.arange(float(len(first))))


_STUCK_AT_EXIT = """
import time, shardpipes as sp
from shardpipes.workers import pinning
from shardpipes.workers.transport import processes, threads
processes.SECONDS_TO_EXIT = threads.SECONDS_TO_EXIT = 0.1
pinning.Pinner.of = lambda device: pinning.Pinner(0, False)
pinning.Pinner.enter_thread = lambda self: None
pipe = sp.source([0, 9999]).map(time.sleep)
passes = [iter(sp.DataLoader(pipe, None, num_workers=1, worker_type=kind, pin_memory=True))
          for kind in ("process", "thread")]
print(list(map(next, passes)))
"""


def test_a_program_may_end_while_a_worker_is_stuck():
    assert run([sys.executable, "-c", _STUCK_AT_EXIT], timeout=60) == "[None, None]\n"


@kinds
@pytest.mark.parametrize("sends", [1, 3, 9])
def test_persistent_workers_go_on_exactly_after_an_interrupt(worker_type, sends, monkeypatch):
    kind = {"process": WorkerProcess, "thread": WorkerThread}[worker_type]
    calls, send = count(1), kind.send

    def interrupted(*arguments):
        send(*arguments)
        if next(calls) == sends:
            raise KeyboardInterrupt

    monkeypatch.setattr(kind, "send", interrupted)
    loader, seen = through_workers(range(40), persistent_workers=True, worker_type=worker_type), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    loader.load_state_dict(loader.state_dict())
    assert seen + list(loader) == list(range(40))


class Opened(Dataset):
    handle = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.handle


def open_handle(worker):
    get_worker_info().dataset.handle = worker


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_worker_can_set_up_its_copy_of_the_data_set(context):
    loader = through_workers(Opened(), worker_init_fn=open_handle, multiprocessing_context=context)
    assert list(loader) == [0, 1]
