"""`sp.write` over mixes."""

import json
import shutil
from pathlib import Path

import pytest

import shardpipes as sp

FIXTURE = Path(__file__).parents[1] / "fixtures/written_with_format_2_orders"
SCHEDULE = [(0, {"a": 3, "b": 1, "c": 3}), (31, {"a": 5, "b": 1, "c": 1})]


def mixed(weights=SCHEDULE, **options):
    inputs = {name: sp.source(range(100 * n, 100 * n + 60)) for n, name in enumerate("abc")}
    return sp.mix(inputs, weights, **options)


def write(pipe, folder, fail_after=None):
    """Write the numbers, or only so many of them before an error. Returns what the shards hold."""
    calls = iter(range(fail_after or 10**6))
    rows = pipe.map(lambda number: {"id": number} if next(calls, None) is not None else 1 / 0)
    return list(
        sp.read_jsonl(sp.write(rows, folder / "{}.jsonl", max_bytes=200)).map(lambda row: row["id"])
    )


@pytest.mark.parametrize(
    "pipe",
    [
        mixed(),
        mixed({"a": 1, "b": 2, "c": 1}).filter(bool),
        mixed(size=lambda number: 1 + number % 3).local_shuffle(10).cycle(2),
    ],
)
def test_an_interrupted_job_gives_what_an_unbroken_one_does(pipe, tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(pipe, tmp_path / "broken", fail_after=45)
    assert write(pipe, tmp_path / "broken") == write(pipe, tmp_path / "whole") != []


@pytest.mark.parametrize(
    "pipe", [mixed(), mixed().filter(bool), mixed().filter(bool).cycle(2), mixed(size=bool)]
)
def test_a_job_holds_the_samples_of_the_pipe(pipe, tmp_path):
    assert write(pipe, tmp_path) == list(pipe)


def test_a_job_that_began_with_the_orders_of_format_2_keeps_them(tmp_path):
    shutil.copytree(FIXTURE / "job", tmp_path / "job")
    pipe, expected = (
        mixed().concat(sp.source([999])),
        json.loads((FIXTURE / "ids.json").read_text()),
    )
    assert write(pipe, tmp_path / "job") == expected != list(pipe)
