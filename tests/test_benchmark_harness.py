"""The benchmarks' timing favours no contender."""

import gc
import runpy
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest

# Importing the package would change this process's environment.
race = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/harness.py"))["race"]


@pytest.fixture(autouse=True)
def _without_collections(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(gc, "freeze", lambda: None)


@pytest.mark.parametrize("rounds", [3, 5, 7, 9])
@pytest.mark.parametrize("names", ["ab", "abc", "abcd"])
def test_each_of_two_contenders_goes_first_in_about_half_the_rounds(names, rounds):
    turns = []
    race({name: partial(turns.append, name) for name in names}, None, rounds, turns.__len__)
    orders = [turns[at : at + len(names)] for at in range(len(names), len(turns), len(names))]
    for one, other in combinations(names, 2):
        firsts = sum(order.index(one) < order.index(other) for order in orders)
        assert firsts in (rounds // 2, rounds // 2 + 1)


def test_a_slow_spell_that_begins_within_a_round_does_not_change_a_ratio():
    taken = []

    def work(seconds):  # The machine slows down in the middle of the second timed round.
        taken.append(seconds * (10 if len(taken) >= 5 else 1))

    seconds = race({"a": partial(work, 1), "b": partial(work, 2)}, None, 3, lambda: sum(taken))
    assert seconds["b"] == 2 * seconds["a"]
