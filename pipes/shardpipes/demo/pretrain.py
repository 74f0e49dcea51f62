"""One rank of a run that trains on the corpus, saves at every step, and resumes if it can.

Under torchrun, its arguments are the run's folder and, optionally, the step in which it is killed.
"""

import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardpipes.demo.corpus import is_good, tokenize
from shardpipes.demo.model import TokenPredictor
from shardpipes.loader.data_loader import DataLoader
from shardpipes.readers import read_jsonl

ROW_LENGTH, BATCH_SIZE, WORKERS, PAD = 64, 8, 2, 0


def pretrain(folder: Path, fatal_step: int | None = None) -> None:
    """Train to the end of the epoch, or until this rank is killed in `fatal_step`."""
    documents = read_jsonl(f"{folder}/*.jsonl.gz").shuffle().sharding_filter().filter(is_good)
    rows = documents.map(tokenize).pack(ROW_LENGTH, pad=PAD)
    loader = DataLoader(rows, batch_size=BATCH_SIZE, num_workers=WORKERS)
    torch.manual_seed(0)
    model = DistributedDataParallel(TokenPredictor())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    path, steps_before = folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
        steps_before = checkpoint["step"]
    dist.barrier()  # No rank may save before all have looked for the checkpoint.

    with _log_path(folder, steps_before, dist.get_rank()).open("w") as log:
        for step, batch in enumerate(loader, steps_before + 1):
            print(json.dumps(batch[batch != PAD].tolist()), file=log, flush=True)
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            if step == fatal_step:
                _kill_this_rank()
            if dist.get_rank() == 0:
                state = {"step": step, "model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(state, unfinished := path.with_suffix(".tmp"))
                unfinished.replace(path)


def _kill_this_rank() -> None:
    """Send SIGKILL to this rank and its workers, at the same time as the other ranks do."""
    try:
        dist.barrier()
    finally:  # The barrier fails if a faster rank is dead already.
        for worker in multiprocessing.active_children():
            worker.kill()
        os.kill(os.getpid(), signal.SIGKILL)


def _log_path(folder: Path, steps_before: int, rank: int) -> Path:
    return folder / f"after-step-{steps_before}-rank-{rank}.log"


def saved_step(folder: Path) -> int:
    """The step of the run's latest checkpoint."""
    return int(torch.load(folder / "checkpoint.pt")["step"])


class Trained(NamedTuple):
    """What the ranks of one launch have trained on."""

    steps: list[int]  # by rank
    tokens: Counter[int]

    @classmethod
    def read(
        cls, folder: Path, ranks: int, steps_before: int, keep: int | None = None
    ) -> "Trained":
        """Read the logs of the launch after `steps_before`. Only `keep` steps' tokens count."""
        paths = (_log_path(folder, steps_before, rank) for rank in range(ranks))
        logs = [path.read_text().splitlines() for path in paths]
        tokens = Counter(token for log in logs for line in log[:keep] for token in json.loads(line))
        return cls(list(map(len, logs)), tokens)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    pretrain(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    dist.barrier()
    dist.destroy_process_group()
