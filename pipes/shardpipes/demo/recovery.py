"""The demo's second half: kill a run, resume it on other ranks, and count its tokens."""

import importlib
import multiprocessing
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from shardpipes.demo.corpus import FILES, write_corpus
from shardpipes.demo.launch import rank_environment
from shardpipes.demo.pretrain import BATCH_SIZE, ROW_LENGTH, WORKERS, Trained, pretrain, saved_step

RANKS_BEFORE, RANKS_AFTER = 3, 2


def kill_and_resume() -> bool:
    """Run and report. Returns whether the ranks made equal steps, with every token once."""
    with tempfile.TemporaryDirectory(prefix="shardpipes-demo-") as name:
        folder = Path(name)
        expected = Counter(write_corpus(folder))
        print(f"\n{FILES} gzip files, shuffled, filtered and packed: {expected.total():,} tokens")
        fatal_step = random.choice(fatal_steps(expected.total(), RANKS_BEFORE))
        if not _run_ranks(RANKS_BEFORE, folder, fatal_step):
            return False
        step = saved_step(folder)
        before = Trained.read(folder, RANKS_BEFORE, 0, keep=step)
        print(
            f"{RANKS_BEFORE} ranks x {WORKERS} workers: killed with SIGKILL, steps per rank "
            f"{before.steps}; rank 0 had saved step {step}, after {before.tokens.total():,} tokens"
        )
        if not _run_ranks(RANKS_AFTER, folder):
            return False
        after = Trained.read(folder, RANKS_AFTER, step)
    print(
        f"{RANKS_AFTER} ranks x {WORKERS} workers: resumed from rank 0's file, steps per rank "
        f"{after.steps}, {after.tokens.total():,} tokens"
    )
    trained = before.tokens + after.tokens
    lost, duplicated = (expected - trained).total(), (trained - expected).total()
    print(f"trained on {trained.total():,} tokens: lost {lost}, duplicated {duplicated}")
    return not lost and not duplicated and len(set(after.steps)) == 1


def fatal_steps(tokens: int, ranks: int) -> range:
    """The steps that follow a checkpoint, and that an epoch of so many tokens surely has."""
    return range(2, -(-tokens // (ranks * BATCH_SIZE * ROW_LENGTH)) + 1)


def _run_ranks(ranks: int, folder: Path, fatal_step: int | None = None) -> bool:
    """Run `pretrain` on so many ranks, and return whether they all ended as they should.

    They are forked where that is the default, which saves the seconds of importing torch in each.
    """
    importlib.import_module("torch._dynamo")  # Each rank's optimizer would import this.
    processes = [
        multiprocessing.Process(target=_rank_main, args=(rank, ranks, folder, fatal_step))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    statuses = [process.exitcode for process in processes]
    if not (is_expected := set(statuses) == {-signal.SIGKILL if fatal_step else 0}):
        print(f"the ranks failed, with the exit statuses {statuses}")
    return is_expected


def _rank_main(rank: int, ranks: int, folder: Path, fatal_step: int | None) -> None:
    os.environ.update(rank_environment())
    torch.set_num_threads(1)
    store = (folder / f"store-of-{ranks}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    pretrain(folder, fatal_step)
    dist.barrier()
    dist.destroy_process_group()
