"""The index that plain local files get by themselves."""

import os
import shutil
import time
from itertools import islice
from pathlib import Path

import pytest

import shardpipes as sp
from file_helpers import write_shards
from helpers import run_ranks
from shardpipes.formats.files import RecordFiles
from shardpipes.index import packs


@pytest.fixture
def scanned(monkeypatch):
    names, scan = [], RecordFiles.scan
    monkeypatch.setattr(
        RecordFiles, "scan", lambda self, at: names.append(self.files[at].name) or scan(self, at)
    )
    return names


def cached(pattern="*.idx"):
    return list(Path(os.environ["SHARDPIPES_CACHE"]).rglob(pattern))


def test_processes_share_the_work(tmp_path, scanned, monkeypatch):
    folder, write = write_shards(tmp_path, [5] * 8, "txt"), packs.write_pack
    monkeypatch.setattr(packs, "_MAX_FILES", 1)
    monkeypatch.setattr(packs, "write_pack", lambda *a, **k: time.sleep(0.1) or write(*a, **k))
    first, second = run_ranks(2, lambda rank: (len(sp.read_lines(folder)), scanned))
    assert first[0] == second[0] == 40
    assert sorted(first[1] + second[1]) == sorted(os.listdir(folder))
    assert first[1]
    assert second[1]


def test_only_a_new_or_changed_file_is_scanned_and_old_packs_go(tmp_path, scanned):
    assert len(sp.read_lines(write_shards(tmp_path, [5, 5], "txt"))) == 10
    for lines in range(1, 5):
        scanned.clear()
        (tmp_path / "new.txt").write_text("x\n" * lines)
        assert (len(sp.read_lines(tmp_path)), scanned, len(cached())) == (
            10 + lines,
            ["new.txt"],
            2,
        )


def test_another_machines_packs_stay_until_they_are_long_unused(tmp_path, monkeypatch):
    def index_on(machine, lines):
        monkeypatch.setattr("socket.gethostname", lambda: machine)
        (tmp_path / "a.txt").write_text("x\n" * lines)
        assert len(sp.read_lines(tmp_path)) == lines
        return len(cached())

    assert (index_on("one", 1), index_on("two", 2), index_on("two", 3)) == (1, 2, 2)
    for path in cached():
        os.utime(path, (0, 0))
    assert index_on("two", 4) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kept", [0, 16, -1])
def test_a_cut_cache_is_rebuilt(tmp_path, kept, encoding):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(99)), encoding)
    wanted = list(sp.read_lines(tmp_path, encoding=encoding))
    for path in cached() + cached("*.utf8"):
        path.write_bytes(path.read_bytes()[:kept])
    assert list(sp.read_lines(tmp_path, encoding=encoding)) == wanted == list(map(str, range(99)))


def test_a_zeroed_pack_is_reported_once(tmp_path):
    len(sp.read_lines(write_shards(tmp_path, [9], "txt")))
    [pack] = cached()
    pack.write_bytes(bytes(9 * 16) + pack.read_bytes()[9 * 16 :])
    with pytest.raises(sp.DataError, match="damaged, and is deleted"):
        list(sp.read_lines(tmp_path))
    assert list(sp.read_lines(tmp_path)) == list("012345678")


def test_the_cache_may_be_deleted_under_a_pass_and_under_a_build(tmp_path, monkeypatch):
    def clear():
        shutil.rmtree(os.environ["SHARDPIPES_CACHE"])

    clearings, scan = [clear], RecordFiles.scan
    monkeypatch.setattr(
        RecordFiles, "scan", lambda *given: (clearings and clearings.pop()()) or scan(*given)
    )
    items = iter(sp.read_lines(write_shards(tmp_path, [20_000], "txt")))
    assert (next(items), clearings) == ("0", [])
    clear()
    assert list(items) == list(map(str, range(1, 20_000)))


@pytest.mark.parametrize("algo", ["naive", "runs"])
def test_a_recoded_copy_that_went_with_the_cache_is_made_again(tmp_path, algo):
    lines = [letter * 5000 for letter in "abc"]
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-16")
    pipe = sp.read_lines(tmp_path, encoding="utf-16").shuffle(algo=algo)
    assert sorted(pipe) == lines
    shutil.rmtree(os.environ["SHARDPIPES_CACHE"])
    assert sorted(pipe) == lines


def test_all_laps_share_their_maps(tmp_path):
    items = iter(sp.read_lines(write_shards(tmp_path, [2] * 5, "txt")).shuffle().cycle(6))
    assert len(list(islice(items, 55))) == 55
    assert Path("/proc/self/maps").read_text().count(str(tmp_path / "shard-")) == 5


def test_a_pack_that_cannot_be_mapped_is_an_error(tmp_path, monkeypatch):
    def no_room(path):
        raise RuntimeError("unable to mmap")

    monkeypatch.setattr(packs, "mapped", no_room)
    with pytest.raises(RuntimeError, match="mmap"):
        len(sp.read_lines(write_shards(tmp_path, [2], "txt")))


def test_another_process_may_evict_a_folder_at_the_same_time(tmp_path, monkeypatch):
    (old := Path(os.environ["SHARDPIPES_CACHE"], "index", "old")).mkdir(parents=True)
    scandir = os.scandir

    def too_late(path):
        if str(path) == str(old) and old.exists():
            old.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", too_late)
    assert len(sp.read_lines(write_shards(tmp_path, [5], "txt"))) == 5
    assert not old.exists()


def test_a_full_disk_names_the_cache(tmp_path, monkeypatch):
    data = write_shards(tmp_path / "data", [9], "txt")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: open("/dev/full", mode))  # noqa: SIM115
        with pytest.raises(OSError, match=r"can't write in /.*No space.*SHARDPIPES_CACHE"):
            len(sp.read_lines(data))
    assert len(sp.read_lines(data)) == 9
