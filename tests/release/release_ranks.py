"""Checkpoints of two real ranks: `torch.distributed.checkpoint` folders, and gathered states."""

import os
from itertools import islice

import torch.distributed.checkpoint as dcp
from release_replay import summary
from release_stages import tokens

import shardpipes as sp
from helpers import run_ranks

RANKS = 2
PIPES = {
    "counted": lambda folder: (
        sp.read_lines(folder / "txt_gz", counts=folder / "txt_gz.counts.json")
        .shuffle(block_size=8, seed=1)
        .sharding_filter()
    ),
    "uncounted": lambda folder: (
        sp.read_lines(folder / "txt_gz")
        .shuffle(block_size=8, seed=1)
        .sharding_filter()
        .map(tokens)
        .pack(5)
    ),
}


def make_loader(name, folder):
    return sp.DataLoader(PIPES[name](folder), 3, collate_fn=list, num_workers=2)


def begin(loader):
    """Take the batches that come before the checkpoint, and return the iterator of the rest."""
    batches = iter(loader)
    list(islice(batches, 3))
    return batches


def finish(batches, loader):
    return {"rest": summary([list(batches)]), "next": summary([list(loader)])}


def record_on_ranks(name, folder, fixtures):
    def body(rank):
        loader = make_loader(name, folder)
        batches = begin(loader)
        os.chdir(fixtures)  # a checkpoint stores the path that it was given
        dcp.save({"loader": loader}, checkpoint_id=f"dcp_{name}")
        return loader.state_dict(gather=True), finish(batches, loader)

    states, outputs = zip(*run_ranks(RANKS, body), strict=True)
    return {"gathered": states[0], "outputs": outputs}
