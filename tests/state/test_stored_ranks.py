"""Stored states of format 3 that rank 0 of 3 real ranks saved, in the last steps of an epoch.

Each record has the state, and the batches that 3 ranks and 2 ranks went on to get from it.
"""

import json
from pathlib import Path

import pytest
import torch.distributed as dist

import shardpipes as sp
from helpers import flat, run_ranks

FIXTURE = Path(__file__).parents[1] / "fixtures/state_ranks.json"


def loader_of(name):
    numbers = sp.source(range(48), part_sizes=[12] * 4).shuffle(algo="py1s").sharding_filter()
    lopsided = numbers.filter(lambda x: x < 12 or x % 5 == 0)
    by_tokens = lopsided.max_token_bucketize(
        6, len_fn=lambda x: 1 + x % 3, buffer_size=4, shuffle=False
    )
    pipe, options = {
        "filter": (lopsided, {"batch_size": 3}),
        "lanes": (lopsided, {"batch_size": 3, "lanes": 4}),
        "tokens": (by_tokens, {"batch_size": None}),
        "counted lanes": (numbers, {"batch_size": 5, "lanes": 4}),
    }[name]
    return sp.DataLoader(pipe, **options)


def rest_of(name, state):
    loader, batches = loader_of(name), []
    loader.load_state_dict(state)
    for batch in loader:
        dist.barrier()
        batches.append(flat(batch))
    return batches


@pytest.mark.parametrize("ranks", [3, 2])
def test_each_state_gives_the_recorded_batches(ranks):
    records = json.loads(FIXTURE.read_text())
    got = run_ranks(ranks, lambda _: [rest_of(each["pipe"], each["state"]) for each in records])
    for record, rest in zip(records, zip(*got, strict=True), strict=True):
        assert list(rest) == record["rest"][str(ranks)], record["pipe"]
