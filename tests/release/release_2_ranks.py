"""The checkpoints that two real ranks of the second release saved together."""

import os
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from release_2_cases import MAIN_PIPES, Place, loader
from release_resumes import delivered, samples

import shardpipes as sp
from helpers import run_ranks

RANKS = 2


class _InTheGroup(Place):
    def shard(self, pipe, **options):
        return pipe.sharding_filter(**options)


def _loader(pipe, folder, **options):
    seat = (folder, dist.get_rank(), dist.get_world_size())
    return loader(lambda place: pipe(_InTheGroup(*place)), seat, **options)


def _prepared(folder):
    stock = torch.utils.data.DataLoader(sp.read_lines(folder / "txt"), 3, collate_fn=list)
    return sp.prepare(stock, shuffle=True, seed=2)


def _uneven(place):
    """One of two ranks has 3 batches and the other 9, so handing some over leaves none behind."""
    return place.shard(sp.source(range(54))).filter(lambda one: one % 2 or one < 18)


def _sharing(folder, **options):
    return sp.fullsync(_loader(_uneven, folder, **options), share=True)


# For each name, this has what makes the loader, and the steps after which it is saved.
LOADERS = {
    **{
        name: (partial(_loader, pipe, **options), 3) for name, (pipe, options) in MAIN_PIPES.items()
    },
    "prepare": (_prepared, 3),
    "share, before any is handed over": (_sharing, 2),
    "share, while handing over": (_sharing, 4),
    "share, lanes": (partial(_sharing, lanes=2), 5),
}
# These are saved by torch.distributed.checkpoint too.
FOLDERS = ("counted", "uncounted", "lanes")


def resume_all(ranks, folder, fixtures, states):
    """What each resume delivers on so many real ranks. One group runs them all, to save time."""

    def rest(name, load):
        made = LOADERS[name][0](folder)
        load(made)
        return list(made)

    def body(rank):
        outputs = {}
        for name, saved in states.items():
            given = {"gathered": saved["gathered"], "the list of all": saved["own"]}
            if ranks == RANKS:
                given |= {"own": saved["own"][rank], "rank 0's alone": saved["own"][0]}
                # Lightning and Accelerate store the gathered state, or this if rank 1 was late.
                if "rank_0" in saved["gathered"]:
                    given["without rank 1"] = saved["gathered"] | {"rank_1": ""}
            checkpoint = fixtures / f"dcp_{name}"
            if name in FOLDERS:
                given["gathered_state"] = sp.gathered_state(checkpoint)
            for how, state in given.items():
                outputs[name, how] = rest(name, lambda one, s=state: one.load_state_dict(s))
            # Without lanes, the release loads an uncounted pipe directly on its own ranks only.
            if name in FOLDERS and (ranks == RANKS or name != "uncounted"):
                outputs[name, "dcp.load"] = rest(
                    name, lambda one, c=checkpoint: dcp.load({"loader": one}, checkpoint_id=c)
                )
        return outputs

    of_ranks = run_ranks(ranks, body)
    return {key: [outputs[key] for outputs in of_ranks] for key in of_ranks[0]}


def record(folder, fixtures):
    def save(rank):
        os.chdir(fixtures)  # a checkpoint stores the path that it was given
        saved = {}
        for name, (make, steps) in LOADERS.items():
            batches = iter(made := make(folder))
            list(islice(batches, steps))
            if name in FOLDERS:
                dcp.save({"loader": made}, checkpoint_id=f"dcp_{name}")
            saved[name] = made.state_dict(), made.state_dict(gather=True), list(batches)
        return saved

    of_ranks, records, unbroken = run_ranks(RANKS, save), {}, {}
    for name in LOADERS:
        own, gathered, unbroken[name] = zip(*(saved[name] for saved in of_ranks), strict=True)
        records[name] = {"own": own, "gathered": gathered[0], "rest": {}}
    for ranks in (RANKS, RANKS + 1):
        for (name, how), rest in resume_all(
            ranks, folder, fixtures, resumable(records, ranks)
        ).items():
            assert samples(rest) == samples(unbroken[name]), (name, how, ranks)
            assert ranks != RANKS or rest == list(unbroken[name]), (name, how)
            outcome = records[name]["rest"].setdefault(str(ranks), delivered(rest))
            assert outcome == delivered(rest), (name, how, ranks)
    return records


def resumable(records, ranks):
    """Sharing leaves out a last step that is not full, so it resumes on its own ranks only."""
    return {name: one for name, one in records.items() if ranks == RANKS or "share" not in name}
