"""The chains that errors suggest are code that works, once `...` is filled in."""

import json

import pytest

import shardpipes as sp

ROWS = [{"id": number, "episode": number // 4} for number in range(40)]
FILLED = {
    "sp.source(...)": "sp.source(ROWS)",
    "sp.read_jsonl(...)": "sp.read_jsonl(folder)",
    "sample(...)": "sample([1] * 30, 9)",
    "map(...)": "map(episode, on_error='skip')",
    "windows(...)": "windows({'id': [0, 1]}, within='episode')",
    ", ...)": ", [1, 1])",
}


def episode(row):
    return row["episode"]


def assert_suggests(wrong, right, folder=None):
    names = {"sp": sp, "ROWS": ROWS, "episode": episode, "folder": folder}
    with pytest.raises(sp.PipeOrderError) as caught:
        list(eval(wrong, names))
    [code] = (line.strip() for line in str(caught.value).splitlines() if line.startswith("    "))
    for gap, filled in FILLED.items():
        code = code.replace(gap, filled)
    assert list(eval(code, names)) == list(eval(right, names)) != []


def test_a_sample_after_the_shard():
    rows, sample = "sp.source(ROWS).random_split([3, 1], seed=5)[0]", ".sample([1] * 30, 9)"
    later = ".sharding_filter().map(episode, on_error='skip')"
    assert_suggests(rows + later + sample, rows + sample + later)
