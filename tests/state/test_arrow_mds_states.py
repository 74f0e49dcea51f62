"""What users store of `read_arrow` and `read_mds`: states, and the index of Arrow files."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

import shardpipes as sp
from mds_samples import FOLDER

FIXTURES = Path(__file__).parents[1] / "fixtures"
STATES, ARROW = FIXTURES / "state_arrow_mds.json", FIXTURES / "arrow_format_1"
PIPES = {
    "arrow": lambda: sp.read_arrow(ARROW).shuffle(block_size=5000),
    "indexed arrow": lambda: sp.read_arrow(ARROW, index=ARROW).shuffle(block_size=5000),
    "mds": lambda: sp.read_mds(FOLDER, columns=["int"]).shuffle(block_size=4),
    "plain mds": lambda: sp.read_mds(FOLDER / "plain", columns=["int"]).shuffle(),
}


def loader_of(name, **options):
    size = 1000 if "arrow" in name else 1
    return sp.DataLoader(PIPES[name]().sharding_filter(), size, **options)


def summaries(batches):
    return [[*batch["int"][:3].tolist(), int(batch["int"].sum())] for batch in batches]


@pytest.mark.parametrize("name", PIPES)
def test_a_stored_state_resumes_in_its_order(name):
    stored, loader = json.loads(STATES.read_text())[name.removeprefix("indexed ")], loader_of(name)
    loader.load_state_dict(stored["state"])
    assert summaries(loader) == stored["rest"]


@pytest.mark.parametrize("name", ["arrow", "mds"])
def test_workers_finish_a_stored_epoch(name):
    stored, loader = json.loads(STATES.read_text())[name], loader_of(name, num_workers=2)
    loader.load_state_dict(stored["state"])
    assert sum(one[-1] for one in summaries(loader)) == sum(one[-1] for one in stored["rest"])


def record():
    """Write the fixtures. They must never change."""
    from shardpipes.cli import main

    ARROW.mkdir()
    for number, new in enumerate((pa.ipc.new_stream, pa.ipc.new_file)):
        values = pa.array([100 * number + n // 128 for n in range(9000)], pa.uint8())
        table = pa.table({"int": values.dictionary_encode() if number else values})
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with new(ARROW / f"{number}.arrow", table.schema, options=options) as writer:
            writer.write_table(table, 1500)
    main(["index", str(ARROW), "-o", str(ARROW)])
    stored = {}
    for name in ("arrow", "mds", "plain mds"):
        next(batches := iter(loader := loader_of(name)))
        stored[name] = {"state": loader.state_dict(), "rest": summaries(batches)}
    STATES.write_text(json.dumps(stored) + "\n")
