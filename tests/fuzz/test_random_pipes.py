"""Every promise that explain() makes is true. `fuzz_run.py` does the same with fresh seeds."""

import pytest
from fuzz_data import scratch_folder
from fuzz_generate import generate
from fuzz_run import tally, try_seed
from fuzz_table import ROWS

SEEDS = range(40, 320)
SEEDS_WITH_PROCESSES = range(32)


def assert_promises_hold(seeds, floors, processes):
    with scratch_folder():
        verdicts = [try_seed(seed, processes) for seed in seeds]
    counts = tally(verdicts)
    if counts["failed"]:
        pytest.fail(
            "\n".join(verdict.details for verdict in verdicts if verdict.failure), pytrace=False
        )
    assert counts["refused"] <= max(len(seeds) // 20, 3)
    too_rare = {name: counts[name] for name, floor in floors.items() if counts[name] < floor}
    assert not too_rare


def test_promises_hold_on_a_few_random_pipes():
    assert_promises_hold(range(1000, 1040), {"exact_resume": 25, "lanes_hold": 3}, processes=False)


@pytest.mark.exhaustive
def test_promises_hold_on_random_pipes():
    floors = {
        "exactly_once": 75,
        "exact_len": 90,
        "fresh_order": 10,
        "no_rank_waits": 55,
        "own_share_only": 80,
        "exact_resume": 170,
        "elastic_resume": 100,
        "same_global_batches": 12,
        "sides_agree": 170,
        "cache_is_transparent": 20,
        "lanes_hold": 40,
        "seeks_agree": 50,
        "indices_agree": 15,
        "threads_agree": 25,
        "schedule_restarts": 3,
    }
    assert_promises_hold(SEEDS, floors, processes=False)


def test_promises_hold_with_worker_processes():
    floors = {"exactly_once": 4, "exact_resume": 7, "elastic_resume": 4, "lanes_hold": 2}
    assert_promises_hold(SEEDS_WITH_PROCESSES, floors, processes=True)


def test_every_row_is_drawn():
    missing = set(ROWS)
    for seed in range(3000):
        missing -= {part.name for part in generate(seed).recipe.walk()}
        if not missing:
            return
    pytest.fail(f"no random pipe has {sorted(missing)}")
