"""A file that changes under a run is an error, whatever its format and however it is read."""

import os
import pickle

import pytest

import shardpipes as sp
from file_helpers import shards
from helpers import consumer, run_ranks
from shardpipes.formats import lines

WAYS = [("parquet", "counted")] + [
    (kind, mode) for kind in ("jsonl", "tar") for mode in ("indexed", "counted", "uncounted")
]


def rewrite(path):
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.write(content[len(content) // 2 :])
    os.utime(path, (1, 1))


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("change", [rewrite, truncate, os.unlink])
@pytest.mark.parametrize(("kind", "mode"), WAYS)
def test_between_epochs(tmp_path, kind, mode, change):
    pipe = shards(tmp_path, [30, 30], kind, mode).shuffle()
    assert len(list(pipe)) == 60
    change(max((tmp_path / "data").iterdir()))
    with pytest.raises(sp.DataError, match=r"shard-001.*(changed|No such file)"):
        list(pipe)


@pytest.mark.exhaustive
@pytest.mark.parametrize("change", [rewrite, truncate])
@pytest.mark.parametrize("options", [{"algo": "naive"}, {"algo": "runs", "block_size": 2000}])
def test_between_batches_of_mapped_files(tmp_path, monkeypatch, change, options):
    monkeypatch.setattr("shardpipes.sources.files.forward.BLOCK_BYTES", 300_000)
    monkeypatch.setattr("shardpipes.sources.files.seeking._LOCAL_GAP", 0)
    pipe = shards(tmp_path, [12_000], "txt").shuffle(**options).map(int)
    wanted = consumer(pipe)

    def body(rank):
        items = iter(pipe)
        seen = [next(items)]
        change(tmp_path / "data/shard-000.txt")
        with pytest.raises(sp.DataError, match="changed"):
            seen.extend(items)
        return seen

    [seen] = run_ranks(1, body)
    assert seen == wanted[: len(seen)]


def test_in_the_middle_of_a_file_that_is_read_forward(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 4096)
    next(items := iter(shards(tmp_path, [30_000], "txt", "uncounted")))
    rewrite(tmp_path / "data/shard-000.txt.gz")
    with pytest.raises(sp.DataError, match="changed"):
        list(items)


@pytest.mark.parametrize("lines", [20, 31])
def test_before_a_rank_has_first_read_it(tmp_path, lines):
    (path := tmp_path / "a.txt").write_text("x\n" * 30)
    early, late = sp.read_lines(path), sp.read_lines(path)
    assert len(early) == 30
    path.write_text("x\n" * lines)
    with pytest.raises(sp.DataError, match=r"a\.txt.*changed"):
        list(late)


def test_a_pipe_that_is_sent_to_another_machine_reads_the_plain_copy_there(tmp_path):
    (path := tmp_path / "a.txt").write_text("x\n" * 30)
    pipe = sp.read_lines(path)
    assert len(pipe) == 30
    sent = pickle.dumps(pipe)
    os.utime(path, (1, 1))
    assert list(pickle.loads(sent)) == ["x"] * 30
