"""Pipes whose states are stored in tests/fixtures/state_format_{2,3}.json.

Each takes a function that shards a pipe for a rank.
"""

import shardpipes as sp

SCHEDULE = [(0, {"a": 5, "b": 1}), (150, {"a": 1, "b": 3})]


def cycled_mix(shard):
    """Its order depends on what the mix gave in earlier laps."""
    inputs = {"a": sp.source(range(23)).filter(bool), "b": sp.source(range(100, 131))}
    return shard(sp.mix(inputs, {"a": 2, "b": 3}, stop="all")).local_shuffle(10).cycle(3)


def scheduled_mix(shard, schedule=SCHEDULE, **options):
    """What each input has given when the weights change decides where it ends."""
    inputs = {"a": sp.source(range(500)), "b": sp.source(range(1000, 1400))}
    return shard(sp.mix(inputs, schedule, **options))


def buckets(shard, size=203, batch_size=4, drop_last=False):
    samples = shard(sp.source(range(size)).shuffle(seed=1))
    return samples.bucketbatch(batch_size, drop_last, batch_num=3, sort_key=sorted)


def loaders(pipe, ranks=1, state=None, **options):
    """A loader for each rank, which gives the pipe's items as they are."""
    made = []
    for rank in range(ranks):
        sharded = pipe(lambda pipe, rank=rank: pipe.sharding_filter(rank=rank, world_size=ranks))
        made.append(sp.DataLoader(sharded, None, collate_fn=lambda item: item, **options))
        if state is not None:
            made[-1].load_state_dict(state)
    return made
