"""Every promise that explain() makes is true. `fuzz_run.py` does the same with fresh seeds."""

from functools import cache
from itertools import islice

import pytest
from fuzz_data import scratch_folder
from fuzz_generate import generate
from fuzz_recipes import AT_STEP_0
from fuzz_run import tally, try_seed
from fuzz_table import CYCLES, HOLDERS, ROWS

SEEDS = range(40, 360)
SEEDS_WITH_PROCESSES = range(32)

case_of = cache(generate)


def assert_promises_hold(seeds, floors, processes, ranks=False):
    """No case may fail, few may be refused, and each check must apply as often as its floor."""
    verdicts, failures = [], set()
    with scratch_folder():
        for seed in seeds:
            verdict = try_seed(seed, processes, shrinking=False, ranks=ranks)
            # Shrinking is slow, so only the first failure of each kind is made small.
            if verdict.failure and verdict.failure not in failures:
                failures.add(verdict.failure)
                verdict = try_seed(seed, processes, ranks=ranks)
            verdicts.append(verdict)
    counts = tally(verdicts)
    if failures:
        reports = [verdict.details for verdict in verdicts if verdict.failure]
        pytest.fail("\n".join(reports), pytrace=False)
    assert counts["refused"] <= max(len(seeds) // 20, 3)
    too_rare = {name: counts[name] for name, floor in floors.items() if counts[name] < floor}
    assert not too_rare


@pytest.mark.parametrize(
    ("seeds", "floors"),
    [
        (range(10), {"exact_resume": 6}),
        pytest.param(
            range(1000, 1040), {"exact_resume": 25, "lanes_hold": 3}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_promises_hold_on_a_few_random_pipes(seeds, floors):
    assert_promises_hold(seeds, floors, processes=False)


@pytest.mark.exhaustive
def test_promises_hold_on_random_pipes():
    floors = {
        "exactly_once": 75,
        "exact_len": 90,
        "fresh_order": 6,
        "no_rank_waits": 55,
        "own_share_only": 80,
        "exact_resume": 170,
        "elastic_resume": 135,
        "same_global_batches": 12,
        "sides_agree": 170,
        "cache_is_transparent": 20,
        "lanes_hold": 40,
        "seeks_agree": 50,
        "indices_agree": 25,
        "threads_agree": 30,
        "schedule_restarts": 6,
    }
    assert_promises_hold(SEEDS, floors, processes=False)


def cycled_parts(case):
    """Yield the parts of the recipe that a cycle runs more than once."""
    for part in case.recipe.walk():
        if part.name in CYCLES and part.arguments.get("count", 2) > 1:
            yield from part.inputs[0].walk()


def holds_items_of_a_cycled_mix(case):
    """The pipe is also uncounted, so a resume must make the held items again."""
    holders = (part for part in cycled_parts(case) if part.name in HOLDERS)
    return any(part.has("named_mix") and not part.model(case.blank).counted for part in holders)


def cycles_a_counted_schedule(case):
    """The mix also ends with its first input, so its length depends on how that is used up."""
    return any(
        part.name == "named_mix"
        and len(part.arguments["phases"]) > 1
        and part.arguments["stop"] == "first"
        and part.model(case.blank).counted
        for part in cycled_parts(case)
    )


def changes_workers_before_a_rank_begins(case):
    begun = {point != AT_STEP_0 for point in case.save_points[: case.ranks]}
    same_ranks, other_workers = case.other_ranks == case.ranks, case.other_workers != case.workers
    return len(begun) == 2 and same_ranks and other_workers and not case.model.counted


def moves_counted_buckets_to_other_ranks(case):
    in_buckets = case.recipe.name == "bucketbatch" and not case.batch_size
    return in_buckets and case.model.counted and case.other_ranks != case.ranks


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("has_shape", "cases"),
    [
        (holds_items_of_a_cycled_mix, 15),
        (cycles_a_counted_schedule, 6),
        (changes_workers_before_a_rank_begins, 6),
        (moves_counted_buckets_to_other_ranks, 4),
    ],
)
def test_promises_hold_on_rare_shapes(has_shape, cases):
    """A few hundred seeds have too few of these shapes, so later seeds are searched for more."""
    fitting = (seed for seed in range(SEEDS.stop, 5000) if has_shape(case_of(seed)))
    seeds = list(islice(fitting, cases))
    assert len(seeds) == cases
    assert_promises_hold(seeds, {"elastic_resume": cases // 2}, processes=False)


def test_promises_hold_with_worker_processes():
    floors = {"exactly_once": 4, "exact_resume": 7, "elastic_resume": 4, "lanes_hold": 2}
    assert_promises_hold(SEEDS_WITH_PROCESSES, floors, processes=True)


@pytest.mark.exhaustive
def test_every_row_is_drawn():
    missing = set(ROWS)
    for seed in range(3000):
        missing -= {part.name for part in case_of(seed).recipe.walk()}
        if not missing:
            return
    pytest.fail(f"no random pipe has {sorted(missing)}")
