"""The counts beside the shards, and the stored formats."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
from writing_helpers import numbers, reader, row, rows

import shardpipes as sp
from shardpipes.cli import main
from shardpipes.sources.files import opening

FIXTURE = Path(__file__).parents[1] / "fixtures/written_format_1"


def count_file(folder):
    [path] = Path(folder).glob(".shardpipes-written/*/counts.json")
    return path


def assert_uncounted(pipe):
    with pytest.raises(TypeError, match="no len"):
        len(pipe)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst", ".tar"])
def test_the_counts_are_those_that_the_command_finds(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    sp.write(rows(100), tmp_path / f"out/{{}}{suffix}", max_bytes=9000 if "tar" in suffix else 3000)
    assert len(reader(tmp_path / "out", suffix)) == 100
    assert sorted(one["cls"] for one in reader(tmp_path / "out", suffix).shuffle()) == [*range(100)]
    assert main(["count", str(tmp_path / "out"), "-o", str(tmp_path / "counts.json")]) == 0
    left = json.loads(count_file(tmp_path / "out").read_text())
    for entry in left["files"].values():
        del entry["modified"], entry["ending"]
    assert left == json.loads((tmp_path / "counts.json").read_text())


def test_any_choice_of_shards_is_counted_also_in_a_copy(tmp_path):
    first = sp.write(rows(100), tmp_path / "a/train-{}.jsonl.gz", max_bytes=3000)
    sp.write(rows(7), tmp_path / "a/test-{}.jsonl.zst")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert len(sp.read_jsonl(tmp_path / "*/*.jsonl.*")) == 214
    assert len(sp.read_jsonl(tmp_path / "b/train-*")) == 100
    assert len(sp.read_jsonl(first[1])) == len(gzip.decompress(Path(first[1]).read_bytes()).split())
    assert len(sp.read_jsonl(first, counts=next(tmp_path.glob("a/.*/train*/counts.json")))) == 100
    assert_uncounted(sp.read_lines(first))


def test_a_file_that_was_added_is_read_and_leaves_the_pipe_uncounted(tmp_path):
    sp.write(rows(3), tmp_path / "{}.jsonl.gz")
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress(json.dumps(row(3)).encode()))
    assert_uncounted(sp.read_jsonl(tmp_path))
    assert numbers(tmp_path, ".jsonl.gz") == [0, 1, 2, 3]


@pytest.mark.parametrize("same_size", [True, False])
def test_a_shard_that_was_replaced_is_read_as_it_is(tmp_path, same_size):
    path = Path(*sp.write(rows(50), tmp_path / "{}.jsonl.gz"))
    size = path.stat().st_size if same_size else 0
    path.write_bytes(gzip.compress(b"1\n2\n").ljust(size, b"\0"))
    os.utime(path, (0, 0))
    pipe = sp.read_jsonl(tmp_path if same_size else path)
    assert list(pipe) == [1, 2]
    assert_uncounted(pipe)


def test_a_change_that_keeps_the_size_and_the_time_is_an_error_when_read(tmp_path):
    path = Path(*sp.write(rows(50), tmp_path / "{}.jsonl.gz"))
    status = path.stat()
    path.write_bytes(gzip.compress(b"1\n2\n").ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(sp.DataError, match=r"has 2 records, but the count file in .* says 50"):
        list(sp.read_jsonl(tmp_path))


@pytest.mark.parametrize("text", ["", '{"format": 2}'])
def test_counts_that_cant_be_read_cost_a_glob_only_the_length(tmp_path, text):
    sp.write(rows(3), tmp_path / "{}.jsonl.gz")
    count_file(tmp_path).write_text(text)
    assert numbers(tmp_path / "*", ".jsonl.gz") == [0, 1, 2]
    with pytest.raises(sp.DataError, match=r"can't be checked.*counts\.json.*use the glob"):
        sp.read_jsonl(tmp_path)


def fixture_job(folder, suffix, rank, make=row):
    """The fixture has both ranks of .jsonl.gz, and .parquet up to an error at sample 50."""
    pipe = sp.source(range(60)).sharding_filter(rank=rank, world_size=2).map(make)
    pattern = f"{folder}/{suffix[1:6]}-{{:02}}{suffix}"
    return sp.write(pipe, pattern, max_bytes=1000 if "gz" in suffix else 2200)


def test_format_1_is_read_and_finished(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy", copy_function=shutil.copy)
    assert len(sp.read_jsonl(folder / "*.gz")) == 60
    with pytest.raises(sp.DataError, match="has not finished"):
        sp.read_parquet(folder)
    assert 0 < len(sp.read_parquet(folder / "*.parquet")) < 30
    for suffix in (".jsonl.gz", ".parquet"):
        paths = fixture_job(folder, suffix, 0) + fixture_job(folder, suffix, 1)
        assert numbers(paths, suffix) == [*range(0, 60, 2), *range(1, 60, 2)]
    for shard in FIXTURE.glob("[!.]*"):
        assert (folder / shard.name).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("name", ["job.json", "rank-0.json"])
@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"format": 2}', "upgrade")])
def test_a_record_that_cant_be_read_stops_the_job(tmp_path, name, text, cause):
    sp.write(rows(3), tmp_path / "{}.jsonl")
    count_file(tmp_path).with_name(name).write_text(text)
    with pytest.raises(sp.DataError, match=f"{name}.*{cause}"):
        sp.write(rows(3), tmp_path / "{}.jsonl")
