"""`shardpipes peek`."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from file_helpers import READERS, count, index, write_shards
from servers import http_server
from shardpipes.cli import main
from token_helpers import write_megatron, write_raw


@pytest.fixture
def peek(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["peek", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return run


def assert_promises_of(pipe, text):
    lines = pipe.shuffle().sharding_filter().batch(32).explain().splitlines()
    assert [line.strip() for line in text.splitlines()[-8:]] == lines[-8:]


@pytest.mark.parametrize(
    ("kind", "compression", "field", "amount"),
    [
        ("txt", "", "(whole): str", "62 records"),
        ("jsonl", "", "id: int", "62 records"),
        ("csv", ".gz", "t: str", "`shardpipes count`"),
        ("tar", "", "cls: bytes", "62 records"),
        ("parquet", "", "id: int64", "62 rows"),
    ],
)
def test_each_format_locally_and_remotely(kind, compression, field, amount, tmp_path, peek):
    folder = write_shards(tmp_path / "data", [2, 0, 60], kind, compression)
    text, pipe = peek(folder, "-n", 3), READERS[kind](folder)
    records = "first records:\n" + "".join(f"  {one!r}\n" for one in list(pipe)[:3]) + "\n"
    assert [
        part for part in (records, f"  {field}\n", f"3 files; {amount}") if part not in text
    ] == []
    assert_promises_of(pipe, text)
    with http_server(folder) as server:
        url = server.url.replace("//", "//me:hidden@") + f"/shard-{{000..002}}.{kind}{compression}"
        text = peek(url, "-n", 3)
        assert (records in text, "hidden" in text) == (True, False)
        assert_promises_of(READERS[kind](url), text)


def test_counts_and_an_index_change_the_promises(tmp_path, peek):
    folder = write_shards(tmp_path / "data", [40, 40])
    made = {"counts": count(folder, tmp_path / "c.json"), "index": index(folder, tmp_path / "i")}
    with http_server(folder) as server:
        url = server.url + "/shard-{000..001}.jsonl"
        for option, path in made.items():
            text = peek(url, f"--{option}", path)
            assert "; 80 records" in text
            assert_promises_of(sp.read_jsonl(url, **{option: path}), text)


def test_tokens(tmp_path, peek):
    write_megatron(tmp_path / "a", [list(range(40))])
    text = peek(tmp_path)
    assert f"40 tokens\n\nfirst records:\n  {list(range(16))}\n  {list(range(16, 32))}\n\n" in text
    assert "input_ids: uint16\n  position_ids" in text
    assert_promises_of(sp.read_tokens(tmp_path, 16), text)
    write_raw(tmp_path / "raw", [[7, 8, 9]])
    assert "dtype" in peek(tmp_path / "raw.bin", status=2)
    with http_server(tmp_path) as server:
        assert "  [7, 8, 9]\n" in peek(server.url + "/raw.bin", "--dtype", "uint16")


def test_file_arguments_and_fields_that_vary(tmp_path, peek):
    (tmp_path / "a.json").write_text('{"data": [{"z": 1, "a": "x"}, {"z": null}]}')
    text = peek(tmp_path, "--format", "json", "--field", "data")
    assert "fields:\n  z: int | None\n  a: str, in some records\n" in text
    assert "-n must be" in peek(tmp_path, "-n", 0, status=2)


def test_partitions_and_the_files_beside_the_data(tmp_path, peek):
    table = pa.table({"id": range(70), "part": range(70)})
    pq.write_to_dataset(table, tmp_path, partition_cols=["part"])
    (tmp_path / "README.md").write_text("about")
    (tmp_path / "info.json").write_text("{}")
    text = peek(tmp_path)
    assert "70 files; about 70 rows" in text
    assert "  {'id': 0, 'part': 0}\n" in text
    assert "note: " not in text


@pytest.mark.parametrize(("other", "kind"), [("b.npy", "tokens"), ("b.parquet", "parquet")])
def test_a_folder_of_several_formats_asks_which(other, kind, tmp_path, peek):
    (tmp_path / "a.jsonl").write_text('{"id": 7}\n')
    (tmp_path / other).touch()
    assert f"look like ['jsonl', '{kind}']; say which" in peek(tmp_path, status=2)
    assert "  {'id': 7}\n" in peek(tmp_path, "--format", "jsonl")


def test_of_large_files_only_the_top_is_read(tmp_path, peek):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write((b'"' + b"x" * 997 + b'"\n') * 3000)
        file.truncate(3 * 10**9)  # sparse, and no JSON from here on
    assert "3.00GB in 1 file; about 3,000,000 records" in peek(tmp_path / "a.jsonl")
    assert list(Path(os.environ["SHARDPIPES_CACHE"]).iterdir()) == []
    table = pa.table({"x": np.arange(2_000_000)})
    pq.write_table(table, tmp_path / "a.parquet", 2_000_000, use_dictionary=False, compression=None)
    with http_server(tmp_path) as server:
        assert "2,000,000 rows" in peek(server.url + "/a.parquet")
        assert server.sent < (tmp_path / "a.parquet").stat().st_size / 3
        assert "about 3,000,000 records" in peek(server.url + "/a.jsonl")
        assert server.sent < 100 << 20  # the sockets' buffers take some


def test_no_control_character_reaches_the_terminal(tmp_path, peek):
    noise = "\x1b]0;title\x07\x9b2J\r\u202e"
    (tmp_path / f"{noise}.jsonl").write_text(json.dumps({noise: [noise * 10_000]}))
    pq.write_table(pa.table({noise: [{noise: noise}]}), tmp_path / "a.parquet")
    texts = [peek(tmp_path / f"{noise}.jsonl"), peek(tmp_path / "a.parquet")]
    (tmp_path / f"{noise}.jsonl").write_text("{")
    for text in (*texts, peek(tmp_path / f"{noise}.jsonl", status=2)):
        assert r"\x1b]0;title\x07\x9b2J\r\u202e" in text
        assert (text.replace("\n", "").isprintable(), len(text) < 2000) == (True, True)
