"""Going back to a state's commit, where the two commits need different stages for their rows."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from hub_server import hub_server, next_run

CARD = """---
dataset_info:
  features:
  - {name: id, dtype: %s}
---
"""


def by_record(pipe):
    return pipe.random_split([3, 1], seed=0, key="record")[0]


def by_place(pipe):
    return pipe.random_split([3, 1], seed=0, key="place")[0]


CHAINS = {
    "record": by_record,
    "record twice, and place": lambda pipe: by_place(by_record(by_record(pipe.map(dict)))),
    "sample": lambda pipe: pipe.sample(range(1, 31), 12),
}


@pytest.fixture
def hub():
    with hub_server() as hub:
        yield hub


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize(
    ("old", "new"), [("float32", "float32"), ("float32", "int64"), ("int64", "float32")]
)
def test_a_stage_that_goes_before_the_cast_of_a_card_keeps_its_place(hub, chain, old, new):
    def loader_at(ids, dtype):
        pq.write_table(pa.table({"id": ids}), file := io.BytesIO())
        hub.commit("me/cast", {"train.parquet": file.getvalue(), "README.md": CARD % dtype})
        next_run()
        pipe = chain(sp.datasets.load("me/cast", split="train", shuffle=True))
        return sp.DataLoader(pipe, batch_size=3, collate_fn=repr)

    next(batches := iter(loader := loader_at(range(30), old)))
    state, rest = loader.state_dict(), list(batches)
    assert (".0}" in rest[0]) == (old == "float32")
    resumed = loader_at(range(100, 130), new)
    resumed.load_state_dict(state)
    assert list(resumed) == rest
    assert list(resumed) == list(loader)
