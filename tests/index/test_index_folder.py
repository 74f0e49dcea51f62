"""`shardpipes index` and `index=`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest

import shardpipes as sp
from file_helpers import READERS, count, id_of, index, write_shards
from helpers import flat, run, simulate, torchrun_command
from servers import http_server
from shardpipes.cli import main
from shardpipes.formats.files import RecordFiles
from shardpipes.index import packs
from shardpipes.sources.files import opening
from shardpipes.testing import assert_resumable

KINDS = [kind for kind in READERS if kind != "parquet"]
SIZES = [40, 0, 3, 61, 1, 12]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)


@pytest.fixture
def a_pack_for_each_file(monkeypatch):
    monkeypatch.setattr(packs, "_MAX_FILES", 1)


def ids(pipe):
    return list(pipe.map(id_of))


@pytest.mark.usefixtures("large", "a_pack_for_each_file")
@pytest.mark.parametrize("kind", KINDS)
def test_large_files_are_counted_and_read_at_random_with_no_scan(tmp_path, monkeypatch, kind):
    folder = index(write_shards(tmp_path / "data", SIZES, kind), tmp_path / "index")
    monkeypatch.delattr(RecordFiles, "scan")
    source = READERS[kind](tmp_path / "data", index=folder).map(id_of)
    assert (len(source), list(source)) == (117, list(range(117)))
    assert "shuffle algorithm: runs" in source.shuffle().explain()
    assert "shuffle algorithm: runs" in source.shuffle(block_size=9).explain()
    assert list(source.shuffle(algo="naive")) == list(sp.source(range(117)).shuffle())
    for options in ({}, {"block_size": 9}, {"algo": "py1b"}):
        by_rank = simulate(source.shuffle(**options).sharding_filter().batch(4), 3, 2)
        assert (sorted(flat(by_rank)), len(set(map(len, by_rank)))) == (list(range(117)), 1)
    assert_resumable(lambda: source.shuffle(block_size=30).sharding_filter().batch(16))


@pytest.mark.parametrize("remote_index", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_remote_files_are_indexed_and_read_by_ranges(tmp_path, kind, remote_index):
    write_shards(tmp_path / "data", SIZES, kind)
    with http_server(tmp_path) as served:
        urls = f"{served.url}/data/shard-{{000..005}}.{kind}"
        folder = index(urls, tmp_path / "index")
        source = READERS[kind](urls, index=f"{served.url}/index/?a=b" if remote_index else folder)
        assert ids(source) == list(range(117))
        loader = sp.DataLoader(source.map(id_of).shuffle().sharding_filter(), 8, num_workers=2)
        assert sorted(flat(list(loader))) == list(range(117))


def test_small_local_files_keep_their_order_and_states_with_an_index(tmp_path):
    data = write_shards(tmp_path / "data", SIZES)
    plain = sp.DataLoader(sp.read_jsonl(data).shuffle().map(id_of), 9)
    next(batches := iter(plain))
    with http_server(index(data, tmp_path / "index")) as served:
        for location in (tmp_path / "index", served.url):
            indexed = sp.DataLoader(sp.read_jsonl(data, index=location).shuffle().map(id_of), 9)
            indexed.load_state_dict(plain.state_dict())
            assert flat(next(iter(indexed))) == flat(next(batches))


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.usefixtures("large")
def test_the_index_moves_with_the_data_and_may_lie_among_it(tmp_path, context):
    index(write_shards(tmp_path / "a", SIZES, "txt"), tmp_path / "a")
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "a")
    assert ids(sp.read_lines(moved / "shard-002.txt", index=moved)) == [40, 41, 42]
    pipe = sp.read_lines(moved, index=moved).map(int).shuffle()
    loader = sp.DataLoader(pipe, 9, num_workers=1, multiprocessing_context=context)
    assert sorted(flat(list(loader))) == list(range(117))


@pytest.mark.parametrize("shuffle", [{"algo": "naive"}, {"algo": "runs"}])
def test_a_stale_index_is_an_error(tmp_path, shuffle):
    data = write_shards(tmp_path / "data", [50, 50], "txt")
    folder, file = index(data, tmp_path / "index"), data / "shard-001.txt"
    file.write_bytes(file.read_bytes().replace(b"70\n71\n", b"7\n071\n"))
    with pytest.raises(sp.DataError, match=r"shard-001\.txt has changed since the index"):
        list(sp.read_lines(data, index=folder).shuffle(**shuffle))
    file.write_text("1\n")
    with pytest.raises(sp.DataError, match=r"shard-001\.txt has changed.*shardpipes index"):
        sp.read_lines(data, index=folder)
    file.rename(data / "new.txt")
    with pytest.raises(sp.DataError, match=r"lacks .*new\.txt"):
        sp.read_lines(data, index=folder)


@pytest.mark.parametrize("algo", ["naive", "runs"])
@pytest.mark.parametrize(("samples", "added"), [(2, "2.id"), (2, "1.txt"), (0, "0.id")])
def test_a_member_that_was_added_in_a_tars_padding_is_seen(tmp_path, algo, samples, added):
    def append(name):
        with tarfile.open(file, "a") as archive:
            archive.addfile(tarfile.TarInfo(name))
        os.utime(file, (1, 1))

    data = write_shards(tmp_path / "data", [samples], "tar")
    folder, file = index(data, tmp_path / "index"), data / "shard-000.tar"
    size = file.stat().st_size
    append(".hidden")
    assert sorted(ids(sp.read_tar(data, index=folder).shuffle(algo=algo))) == list(range(samples))
    append(added)
    assert file.stat().st_size == size
    with pytest.raises(sp.DataError, match="has changed since the index"):
        list(sp.read_tar(data, index=folder).shuffle(algo=algo))


def test_a_rerun_scans_only_new_and_changed_files(tmp_path, capsys):
    data = tmp_path / "data"
    data.mkdir()
    index(write_shards(data / "a", [5, 5, 5], "txt"), tmp_path / "index")
    write_shards(data / "b", [2], "txt")
    (data / "a/shard-001.txt").write_text("77\n")
    for scanned in (2, 0):
        index(data, tmp_path / "index")
        assert f"13 records in 4 files, of which {scanned} were" in capsys.readouterr().out
    wanted = [*range(5), 77, *range(10, 15), 0, 1]
    assert ids(sp.read_lines(data, index=tmp_path / "index")) == wanted


_SLOW = """
import sys, time
from shardpipes.cli import main
from shardpipes.formats import RecordFormat, register
from shardpipes.index import packs
packs._MAX_FILES = 1
class Slow(RecordFormat):
    name = "slow"
    def record_size(self, data):
        time.sleep(999 * (data[0] == 3 and len(sys.argv) > 3))
        return 1
    def decode(self, record): ...
register(Slow())
main(["index", sys.argv[1], "-o", sys.argv[2], "--format", "slow", "--jobs", "1"])
"""


def test_a_killed_build_is_not_used_leaves_no_process_and_goes_on(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(5):
        (data / f"{number}.bin").write_bytes(bytes([number] * 2))
    command = [sys.executable, "-c", _SLOW, data, folder := tmp_path / "index"]
    building = psutil.Popen([*command, "stall"], stdout=subprocess.DEVNULL)
    while len(list(folder.glob("*.idx"))) < 3:
        assert building.poll() is None
        time.sleep(0.02)
    [job] = building.children()
    building.kill()
    building.wait()
    with pytest.raises(sp.DataError, match=r"can't be opened.*finishes it"):
        sp.read_lines(data, index=folder)
    assert "10 records in 5 files, of which 2 were scanned" in run(command)
    assert not job.is_running() or job.status() == psutil.STATUS_ZOMBIE


def test_ranks_share_the_work(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(4):
        (data / f"{number}.txt").write_text(f"{number:<1023}\n" * 1024)
    printed = run(torchrun_command(2, "-m", "shardpipes", "index", data, "-o", tmp_path / "index"))
    assert printed.count("scanned 2 files") + printed.count("2 were scanned") == 2
    assert ids(sp.read_lines(data, index=tmp_path / "index")) == sorted([*range(4)] * 1024)


@pytest.mark.usefixtures("large")
def test_compressed_and_recoded_files_are_counted_and_read_forward(tmp_path):
    data = write_shards(tmp_path / "data", [9, 9], "txt", ".gz")
    (data / "z.txt").write_text("".join(f"{n}\n" for n in range(18, 40)))
    (wide := tmp_path / "wide.txt").write_text("".join(f"{n}\n" for n in range(40)), "utf-16")
    for source in (
        sp.read_lines(data, index=index(data, tmp_path / "a")),
        sp.read_lines(
            wide, encoding="utf-16", index=index(wide, tmp_path / "b", "--encoding=utf-16")
        ),
    ):
        assert "shuffle algorithm: py1b" in source.shuffle().explain()
        assert sorted(flat(simulate(source.map(int).sharding_filter(), 4))) == list(range(40))


@pytest.mark.usefixtures("large")
def test_data_that_is_only_too_large_gets_one_warning_with_a_command_that_works(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("my data.csv").write_text("title\n1;2\n3;4\n")
    options = {"header": False, "skip_lines": 1, "delimiter": ";"}
    with pytest.warns(sp.ShardpipesWarning, match=r"no len\(\), and only neighbouring") as caught:
        assert len(list(sp.read_csv("my data.csv", **options).shuffle())) == 2
    [command] = [str(one.message).split("`")[1] for one in caught]
    assert main(shlex.split(command)[1:]) == 0
    assert len(sp.read_csv("my data.csv", index="INDEX", **options)) == 2


def test_a_wrong_or_damaged_index_is_named(tmp_path, capsys):
    data = write_shards(tmp_path / "data", [9], "csv")
    folder = index(data, tmp_path / "index")
    with pytest.raises(sp.DataError, match="same options"):
        sp.read_csv(data, header=False, index=folder)
    with pytest.raises(sp.DataError, match="max_record_bytes=7"):
        list(sp.read_csv(data, max_record_bytes=7, index=folder))
    with pytest.raises(ValueError, match="without counts="):
        sp.read_csv(data, index=folder, counts=count(data, tmp_path / "counts.json"))
    assert main(["index", str(data), "-o", "http://127.0.0.1:1/index"]) == 2
    assert "HTTP is read-only" in capsys.readouterr().err
    [pack] = filter(lambda path: packs.PACK_NAME.fullmatch(path.name), folder.iterdir())
    for content in (bytes(pack.stat().st_size), pack.read_bytes()[:-1], b""):
        pack.write_bytes(content)
        with pytest.raises(sp.DataError, match="missing or damaged"):
            list(sp.read_csv(data, index=folder))
    assert ids(sp.read_csv(data, index=index(data, folder))) == list(range(9))
    manifest = folder / "shardpipes-index.idx"
    for content, cause in (
        (json.dumps({"format": 2}), "upgrade"),
        ("{", "is damaged"),
        (json.dumps(json.loads(manifest.read_text()) | {"packs": []}), "is damaged"),
    ):
        manifest.write_text(content)
        with pytest.raises(sp.DataError, match=cause):
            sp.read_csv(data, index=folder)


def test_the_commands_take_no_index_for_data(tmp_path, capsys):
    data = write_shards(tmp_path / "data", [9])
    index(data, data)
    assert len(sp.read_jsonl(data, counts=count(data, tmp_path / "counts.json"))) == 9
    assert main(["index", f"{data}/*.idx", "-o", str(data)]) == 2
    assert "no data" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["jsonl", "tar", "txt"])
def test_the_commands_take_the_files_of_a_folder_that_the_reader_takes(tmp_path, kind):
    data = write_shards(tmp_path / "data", [9], kind)
    (data / "README.md").write_text("# Data\n")
    assert main(["index", str(data), "-o", str(folder := tmp_path / "index")]) == 0
    assert main(["count", str(data), "-o", str(counts := tmp_path / "counts.json")]) == 0
    assert len(READERS[kind](data, index=folder)) == 9
    assert len(READERS[kind](data, counts=counts)) == 9


@pytest.mark.usefixtures("large")
def test_the_command_for_a_format_of_ones_own_is_said_to_need_registering(tmp_path):
    class Bytes(sp.formats.RecordFormat):
        name, record_size, decode = "bytes", staticmethod(len), bytes

    with pytest.warns(sp.ShardpipesWarning, match=r"--format=bytes.*sp\.formats\.register"):
        sp.read_files(write_shards(tmp_path, [1], "txt"), Bytes())


def test_a_name_need_not_be_utf_8(tmp_path):
    (data := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (data / os.fsdecode(b"\xe9.txt")).write_text("1\n2\n")
    assert ids(sp.read_lines(data)) == ids(sp.read_lines(data, index=index(data, tmp_path / "i")))


@pytest.mark.usefixtures("large")
def test_an_index_of_format_1_still_opens_and_gives_its_order(tmp_path):
    saved = Path(__file__).parents[1] / "fixtures/index_format_1"
    source = sp.read_csv(write_shards(tmp_path, [700, 0, 500], "csv"), index=saved)
    loader = sp.DataLoader(source.shuffle(seed=3, block_size=600).sharding_filter().map(id_of), 8)
    recorded = json.loads((saved / "resumed.json").read_text())
    loader.load_state_dict(recorded["state"])
    assert flat(list(loader)) == recorded["rest"]


def test_files_that_agree_in_name_size_and_time_are_told_apart(tmp_path):
    data, folder = tmp_path / "data", tmp_path / "index"
    for name, text in (("train", "11\n22\n"), ("val", "3\n4\n5\n")):
        (data / name).mkdir(parents=True)
        (data / name / "0.txt").write_text(text)
        os.utime(data / name / "0.txt", (1, 1))
    index(data / "train", folder)
    with pytest.raises(sp.DataError, match="has changed"):
        list(sp.read_lines(data / "val", index=folder))
    assert ids(sp.read_lines(data / "*", index=index(data, folder))) == [11, 22, 3, 4, 5]
    (data / "train/0.txt").write_text("6\n")
    assert ids(sp.read_lines(data / "train", index=index(data / "train", folder))) == [6]


def test_a_file_with_no_version_is_always_scanned_again(tmp_path):
    with http_server(tmp_path) as served:
        served.edit = lambda method, headers: headers.pop("ETag") and None
        for text in ("11\n22\n", "3\n4\n5\n", "1\n222\n"):
            (tmp_path / "a.txt").write_text(text)
            folder = index(url := f"{served.url}/a.txt", tmp_path / "index")
            assert list(sp.read_lines(url, index=folder)) == text.split()
