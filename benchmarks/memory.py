"""Data in memory."""

import random
import tracemalloc
from pathlib import Path

import grain
import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

import shardpipes as sp
from benchmarks.harness import BATCH, batches, one_core, race, rates, table, total


def add_one(number: int) -> int:
    return number + 1


def keep(number: int) -> bool:
    return number % 10 != 0


def integers(size: int = 200_000) -> None:
    data = range(size)
    ours = sp.source(data).shuffle().sharding_filter().map(add_one).filter(keep).batch(BATCH)
    torch_pipe = IterableWrapper(data, deepcopy=False).shuffle().sharding_filter()
    torch_pipe = torch_pipe.map(add_one).filter(keep).batch(BATCH)
    grain_pipe = grain.MapDataset.range(size).shuffle(0).map(add_one).filter(keep)
    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)

    def baseline() -> int:
        return total(batches(filter(keep, map(add_one, np.random.permutation(size).tolist()))))

    def with_nodes() -> int:
        sampler = nodes.SamplerWrapper(torch.utils.data.RandomSampler(data))
        # It has no filter, and leaving out its Batcher and Loader only makes it faster.
        return total(batches(filter(keep, nodes.Mapper(sampler, add_one))))

    def with_webdataset() -> int:
        shuffle = webdataset.shuffle(1000, rng=random.Random(0))
        stages = shuffle, webdataset.map(add_one), webdataset.select(keep)
        return total(batches(webdataset.DataPipeline(lambda: iter(data), *stages)))

    contenders = {
        "the baseline": baseline,
        "shardpipes": lambda: total(ours),
        "torchdata.nodes": with_nodes,
        "WebDataset": with_webdataset,
        "torch DataPipes": lambda: total(torch_pipe),
        "Grain": lambda: total(batches(grain_pipe.to_iter_dataset(no_threads))),
    }
    rates(
        "200,000 ints: shuffle, shard, map, filter, batch",
        race(contenders, size * 9 // 10, 5),
        size,
    )


def arrays(size: int = 60_000) -> None:
    images, labels = torch.randint(256, (size, 784), dtype=torch.uint8), torch.randint(10, (size,))
    ours = sp.from_arrays(images, labels).shuffle().batch(BATCH).collate()
    stock = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)

    def baseline() -> int:
        chosen = torch.randperm(size).split(BATCH)
        return total(
            ((images.index_select(0, at), labels.index_select(0, at)) for at in chosen), rows
        )

    def rows(batch: list[torch.Tensor]) -> int:
        return batch[0].shape[0]

    contenders = {
        "the baseline": baseline,
        "shardpipes": lambda: total(ours, rows),
        "DataLoader(TensorDataset)": lambda: total(stock, rows),
    }
    rates("60,000 x 784 uint8 with labels: shuffle, batch, collate", race(contenders, size), size)


def vast() -> None:
    def first_batch() -> int:
        pipe = sp.source(range(10**12)).shuffle().sharding_filter(rank=7, world_size=4096)
        return len(next(iter(pipe.batch(BATCH))))

    [seconds] = race({"shardpipes": first_batch}, BATCH).values()
    tracemalloc.start()
    first_batch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    row = ["shardpipes", f"{seconds * 1e3:.1f} ms", f"{peak / 1e6:.1f} MB"]
    table("range(10**12), shuffled, one rank of 4,096", ["", "first batch", "peak memory"], [row])


def run(folder: Path) -> None:
    with one_core():
        integers()
        arrays()
        vast()
