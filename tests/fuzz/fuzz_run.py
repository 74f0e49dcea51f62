"""Check explain()'s promises on random pipes. A run's cases have the seeds from `--seed` on."""

import argparse
import multiprocessing
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, islice

import torch
from fuzz_checks import CHECKS
from fuzz_data import scratch_folder
from fuzz_generate import generate
from fuzz_judge import judge
from fuzz_shrink import shrink
from fuzz_table import ROWS
from tqdm import tqdm


def try_seed(seed, processes=False, shrinking=True):
    """Return the verdict on a seed's case. If it failed, `details` holds the whole report."""
    case = generate(seed, processes)
    verdict = found = judge(case)
    if verdict.failure:
        if shrinking:
            case, found = shrink(case, verdict)
        replay = f"--seed {seed} --cases 1" + " --processes" * processes
        verdict.details = f"FAILED {found.failure} ({replay})\n{case}\n{found.details}\n"
    return verdict


def tally(verdicts):
    counts = Counter(name for verdict in verdicts for name in verdict.checked)
    counts["refused"] = sum(verdict.refusal is not None for verdict in verdicts)
    counts["failed"] = sum(verdict.failure is not None for verdict in verdicts)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**12), help="default: fresh"
    )
    parser.add_argument("--row", choices=ROWS, metavar="NAME", help="only pipes that have this row")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--processes", action="store_true", help="fork real loader workers (slow)")
    parser.add_argument("--no-shrink", action="store_true", help="report failures as they are")
    options = parser.parse_args()
    print(f"--seed {options.seed} --cases {options.cases}", flush=True)

    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    attempt = partial(try_seed, processes=options.processes, shrinking=not options.no_shrink)
    candidates = count(options.seed)
    if options.row:
        candidates = (
            seed for seed in candidates if generate(seed, options.processes).recipe.has(options.row)
        )
    seeds, verdicts, start = list(islice(candidates, options.cases)), [], time.monotonic()
    with scratch_folder(), ExitStack() as stack:
        spread = map
        if options.jobs > 1:
            pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            spread = partial(pool.map, chunksize=10)
        for verdict in tqdm(spread(attempt, seeds), total=len(seeds), unit="case", disable=None):
            verdicts.append(verdict)
            if verdict.failure:
                tqdm.write(verdict.details)

    counts = tally(verdicts)
    print(f"{len(seeds)} cases in {time.monotonic() - start:.0f} s")
    for name in (*(check.__name__ for check in CHECKS), "refused", "failed"):
        print(f"{counts[name]:8} {name}")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
