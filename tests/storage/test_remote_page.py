"""The script of docs/remote.md, and the S3 steps of docs/tuning/indexes.md, run as printed."""

import gzip
import re
import shlex
from pathlib import Path

import pytest

import shardpipes as sp
from servers import s3_server
from shardpipes.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def first_block(page):
    return re.findall(r"^```py\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)[0]


@pytest.fixture(scope="module", autouse=True)
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    (folder / "train").mkdir()
    for file in range(4):
        lines = "".join(f"{10 * file + line}\n" for line in range(10)).encode()
        (folder / f"train/{file}.jsonl").write_bytes(lines)
        (folder / f"train/{file}.jsonl.gz").write_bytes(gzip.compress(lines))
    with s3_server(folder):
        yield


def test_the_script_reads_each_sample_once():
    batches = []
    exec(first_block("remote.md"), {"__name__": "__main__", "print": batches.append})
    assert sorted(sample for batch in batches for sample in batch.tolist()) == list(range(40))


def test_the_index_and_the_counts_give_a_length(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (DOCS / "tuning/indexes.md").read_text(), {"sp": sp}
    for command in re.findall(r"^\$ shardpipes (.*)$", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    exec(first_block("tuning/indexes.md"), names)
    assert len(names["pipe"]) == 40
    assert len(sp.read_jsonl("s3://bucket/train/*.jsonl.gz", counts="counts.json")) == 40
