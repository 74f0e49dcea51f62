"""Every promise that explain() makes is true. `fuzz_run.py` does the same with fresh seeds."""

from functools import cache

import pytest
from fuzz_data import scratch_folder
from fuzz_generate import generate
from fuzz_recipes import AT_STEP_0
from fuzz_run import tally, try_seed
from fuzz_table import CYCLES, HOLDERS, ROWS

case_of = cache(generate)


def assert_promises_hold(seeds, floors, processes, ranks=False):
    """Run seeds until each check has applied as often as its floor says.

    No case may fail, and few may be refused. A new row in the table changes the pipe of every seed,
    so the number of seeds that is needed varies.
    """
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
            too_rare = {name: counts[name] for name in floors if counts[name] < floors[name]}
            if not too_rare:
                break
    if failures:
        reports = [verdict.details for verdict in verdicts if verdict.failure]
        pytest.fail("\n".join(reports), pytrace=False)
    assert counts["refused"] <= max(len(verdicts) // 20, 3)
    assert not too_rare


def test_promises_hold_on_a_few_random_pipes():
    assert_promises_hold(range(40), {"exact_resume": 8}, processes=False)


@pytest.mark.exhaustive
def test_promises_hold_on_random_pipes():
    floors = {
        "exactly_once": 45,
        "exact_len": 55,
        "fresh_order": 3,
        "no_rank_waits": 35,
        "own_share_only": 45,
        "exact_resume": 110,
        "elastic_resume": 85,
        "same_global_batches": 7,
        "sides_agree": 110,
        "cache_is_transparent": 10,
        "lanes_hold": 22,
        "seeks_agree": 30,
        "indices_agree": 14,
        "threads_agree": 17,
        "lost_workers_agree": 12,
        "schedule_restarts": 3,
    }
    assert_promises_hold(range(40, 400), floors, processes=False)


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
        (holds_items_of_a_cycled_mix, 7),
        (cycles_a_counted_schedule, 3),
        (changes_workers_before_a_rank_begins, 3),
        (moves_counted_buckets_to_other_ranks, 2),
    ],
)
def test_promises_hold_on_rare_shapes(has_shape, cases):
    """A few hundred seeds have too few of these shapes, so later seeds are searched for more."""
    fitting = (seed for seed in range(400, 10_000) if has_shape(case_of(seed)))
    assert_promises_hold(fitting, {"elastic_resume": cases}, processes=False)


def test_promises_hold_with_worker_processes():
    floors = {"exactly_once": 4, "exact_resume": 7, "elastic_resume": 4, "lanes_hold": 2}
    assert_promises_hold(range(80), floors, processes=True)


@pytest.mark.exhaustive
def test_every_row_is_drawn():
    missing = set(ROWS)
    for seed in range(3000):
        missing -= {part.name for part in case_of(seed).recipe.walk()}
        if not missing:
            return
    pytest.fail(f"no random pipe has {sorted(missing)}")
