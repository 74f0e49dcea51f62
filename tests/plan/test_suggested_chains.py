"""The chains that errors suggest are code that works, once each `...` is filled in."""

import json

import pytest

import shardpipes as sp

ROWS = [{"id": number, "episode": number // 4} for number in range(40)]
WINDOWS = ".windows({'id': [0, 1]}, within='episode')"
FILLED = {
    "sp.source(...)": "sp.source(ROWS)",
    "sp.read_jsonl(...)": "sp.read_jsonl(folder)",
    "sample(...)": "sample([1] * 30, 9)",
    "map(...)": "map(episode, on_error='skip')",
    ".windows(...)": WINDOWS,
    ", ...)": ", [1, 1])",
}


def episode(row):
    return row["episode"]


def suggestions(wrong, **names):
    """Return the values of the lines of code in the error that `wrong` raises."""
    names |= {"sp": sp, "ROWS": ROWS, "episode": episode}
    with pytest.raises(sp.PipeOrderError) as caught:
        eval(wrong, names)
    text = str(caught.value)
    for gap, filled in FILLED.items():
        text = text.replace(gap, filled)
    return [eval(line, names) for line in text.splitlines() if line.startswith("    ")]


def items(code, **names):
    return list(eval(code, globals() | names))


@pytest.mark.parametrize(
    "rows",
    [
        "sp.source(ROWS).random_split([3, 1], seed=5)[1]",
        "sp.source(ROWS).random_split([1, 1], seed=5, key=episode)[1].map(dict).filter(episode)",
        "sp.read_jsonl(folder).random_split([3, 1], seed=5, key='record')[0].take(9).cycle(2)",
        "sp.source(ROWS).concat(sp.source(ROWS)).map(episode, on_error='skip')",
        "sp.mix([sp.source(ROWS), sp.read_jsonl(folder)], [1, 1])",
        "sp.mix({'a': sp.source(ROWS), 'b': sp.read_jsonl(folder)}, [1, 1])",
    ],
)
def test_a_shuffle_after_the_shard(rows, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    [pipe] = suggestions(f"{rows}.sharding_filter().batch(2).shuffle(seed=3)", folder=tmp_path)
    right = f"{rows}.shuffle(seed=3).sharding_filter().batch(2)"
    assert list(pipe) == items(right, folder=tmp_path) != []


def test_a_sample_after_the_shard():
    rows, sample = "sp.source(ROWS).random_split([3, 1], seed=5)[0]", ".sample([1] * 30, 9)"
    [pipe] = suggestions(f"{rows}.sharding_filter(){sample}")
    assert list(pipe) == items(f"{rows}{sample}.sharding_filter()") != []


def test_windows_after_rows_were_left_out():
    rows = sp.source(ROWS)
    [pipe] = suggestions(f"rows.filter(episode){WINDOWS}", rows=rows)
    assert len(list(pipe)) == 36
    split = "rows.random_split([3, 1], seed=0)[0]"
    [subsets] = suggestions(split + WINDOWS, rows=rows)
    assert list(map(len, subsets)) == [36, 4]
    halves = suggestions(f"{split}.windows({{'id': [0, 1]}})", rows=rows, n=30)
    assert list(map(len, halves)) == [30, 10]
    with pytest.raises(sp.PipeOrderError, match="Call skip first, then windows, and then filter"):
        rows.filter(episode).skip(3).windows({"id": [0, 1]})
