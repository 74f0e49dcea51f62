"""Check explain()'s promises on random pipes. A run's cases have the seeds from `--seed` on."""

import argparse
import multiprocessing
import os
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, islice

import torch
from fuzz_data import scratch_folder
from fuzz_generate import generate
from fuzz_groups import kept_groups
from fuzz_judge import CHECKS, judge
from fuzz_ranks import RANK_CHECKS, generate_for_ranks
from fuzz_shrink import shrink
from fuzz_table import ROWS
from tqdm import tqdm


def try_seed(seed, processes=False, shrinking=True, ranks=False):
    """Return the verdict on a seed's case. If it failed, `details` holds the whole report."""
    generator, checks = _kind(ranks)
    case = generator(seed, processes)
    verdict = found = judge(case, checks)
    if verdict.failure:
        if shrinking:
            case, found = shrink(case, verdict, checks)
        replay = f"--seed {seed} --cases 1" + " --processes" * processes + " --ranks" * ranks
        verdict.details = f"FAILED {found.failure} ({replay})\n{case}\n{found.details}\n"
    return verdict


def _kind(ranks):
    """The generator and the checks for real `ranks`, or for simulated ones."""
    return (generate_for_ranks, RANK_CHECKS) if ranks else (generate, CHECKS)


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
    parser.add_argument("--ranks", action="store_true", help="run real ranks in a process group")
    parser.add_argument("--no-shrink", action="store_true", help="report failures as they are")
    options = parser.parse_args()
    if options.ranks and options.jobs > 1:
        parser.error("--ranks starts processes of its own, so leave --jobs out")
    print(f"--seed {options.seed} --cases {options.cases}", flush=True)

    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    generator, checks = _kind(options.ranks)
    attempt = partial(
        try_seed, processes=options.processes, shrinking=not options.no_shrink, ranks=options.ranks
    )
    candidates = count(options.seed)
    if options.row:
        candidates = (
            seed
            for seed in candidates
            if generator(seed, options.processes).recipe.has(options.row)
        )
    seeds, verdicts, start = list(islice(candidates, options.cases)), [], time.monotonic()
    with scratch_folder(), kept_groups(), ExitStack() as stack:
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
    for name in (*(check.__name__ for check in checks), "refused", "failed"):
        print(f"{counts[name]:8} {name}")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
