"""One use of every stage and every join, for the tests that go through them all."""

import shardpipes as sp
from shardpipes.datapipes.iter import IterableWrapper as dialect
from shardpipes.datapipes.iter import IterDataPipe
from tokenizer_helpers import characters


def numbers(size, stream=False):
    return sp.source((lambda: range(size)) if stream else range(size))


def prebuilt(size, stream=False):
    return numbers(size, stream).shuffle(seed=0).sharding_filter()


def draw(item, rng):
    return item, int(rng.integers(1 << 60))


def pairs(items):
    for item in items:
        yield item, next(items, None)


class Windows(sp.ResumableStage):
    def process(self, items, state):
        for item in items:
            state["last"] = [*state.get("last", [])[-2:], item]
            yield tuple(state["last"])


class Pairs(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return pairs(iter(self.source))


STAGES = {
    "skip": lambda pipe: pipe.skip(5, varying=True).batch(2),
    "round_robin_demux": lambda pipe: dialect(pipe).round_robin_demux(3)[1].batch(2),
    "own DataPipe": lambda pipe: Pairs(pipe).random_map(draw),
    "repeat": lambda pipe: dialect(pipe).repeat(2).random_map(draw),
    "in_batch_shuffle": lambda pipe: dialect(pipe).batch(4).in_batch_shuffle(),
    "shuffled_flatmap": lambda pipe: dialect(pipe).shuffled_flatmap(
        lambda x: range(x % 4), buffer_size=3
    ),
    "zip_with_iter": lambda pipe: dialect(pipe).zip_with_iter(range(200), int),
    "threads": lambda pipe: pipe.map(str, num_threads=3).batch(3),
    "random_map": lambda pipe: pipe.random_map(draw).local_shuffle(4).random_map(draw),
    "flatmap": lambda pipe: pipe.flatmap(lambda x: [x] * (x % 3)).random_map(draw),
    "flatmap, shuffle": lambda pipe: pipe.flatmap(lambda x: [x, -x]).shuffle(buffer_size=5),
    "map_batches": lambda pipe: pipe.map_batches(lambda batch: batch[::-1], 5),
    "unbatch": lambda pipe: pipe.batch(4).unbatch(),
    "enumerate": lambda pipe: pipe.enumerate(3).batch(2).enumerate(),
    "header": lambda pipe: pipe.header(11).batch(2),
    "cycle": lambda pipe: pipe.cycle(3).random_map(draw).batch(5),
    "endless": lambda pipe: pipe.batch(4).cycle(),
    "prefetch": lambda pipe: pipe.prefetch(4).random_map(draw).batch(2).prefetch(2),
    "cache": lambda pipe: pipe.map(str).in_memory_cache().cycle(2),
    "rows2columnar": lambda pipe: pipe.enumerate().batch(4).rows2columnar(["i", "x"]),
    "groupby": lambda pipe: pipe.groupby(lambda x: x % 2, group_size=2, buffer_size=4),
    "bucketbatch": lambda pipe: pipe.bucketbatch(2, batch_num=3, sort_key=sorted),
    "max_token_bucketize": lambda pipe: pipe.max_token_bucketize(60, int, buffer_size=7),
    "shuffled buckets": lambda pipe: pipe.max_token_bucketize(
        60.5, float, 0, None, 7, shuffle=True
    ),
    "pack": lambda pipe: pipe.map(lambda x: [x] * (x % 7)).pack(5),
    "pack, overlap": lambda pipe: pipe.map(lambda x: [x] * (x % 4)).pack(5, pad=0, overlap=3),
    "best fit": lambda pipe: pipe.map(lambda x: {"ids": [x] * (x % 7)}).pack(9, split=False),
    "tokenize": lambda pipe: pipe.map(str).tokenize(characters()).random_map(draw).batch(3),
    "apply": lambda pipe: pipe.apply(pairs).random_map(draw),
    "resumable": lambda pipe: pipe.apply(Windows()),
    "random_split": lambda pipe: pipe.random_split([2, 1], 0)[0],
    "demux": lambda pipe: pipe.demux(2, lambda x: x % 2)[1],
    "zip_with_map": lambda pipe: pipe.zip_with_map(range(99, 0, -1), int),
}


def corpus(number, size, stream=False, **sharding):
    items = range(number * 10**6, number * 10**6 + size)
    return (
        sp.source((lambda: items) if stream else items).shuffle(seed=0).sharding_filter(**sharding)
    )


JOINS = {
    "concat": lambda a, b: a.concat(b),
    "zip": lambda a, b: a.zip(b),
    "mux": lambda a, b: a.mux(b),
    "mux_longest": lambda a, b: dialect(a).mux_longest(b),
    "zip_longest": lambda a, b: dialect(a).zip_longest(b),
    **{
        stop: lambda a, b, stop=stop: sp.mix([a, b], [3, 1], stop=stop)
        for stop in ("first", "all", "never")
    },
}
