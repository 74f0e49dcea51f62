"""The shuffles and stages that every source is combined with."""

from dataclasses import fields
from functools import partial

from release_sources import LONG_SOURCES, SOURCES, number

import shardpipes as sp

SHUFFLES = {
    "none": None,
    "auto": {},
    "naive": {"algo": "naive", "seed": 1},
    "buffer": {"buffer_size": 7, "seed": 2},
    "py1s": {"algo": "py1s", "seed": 3},
    "py2s": {"algo": "py2s", "seed": 4},
    "py1b": {"block_size": 8, "seed": 5},
    "py1br": {"algo": "py1br", "block_size": 8, "seed": 6},
    "py1e": {"algo": "py1e", "block_size": 8, "seed": 7},
    "fixed lanes": {"block_size": 6, "lanes": 4, "seed": 8},
}


class Inapplicable(ValueError):
    """The source has no place for this shuffle or stage."""


class Chain:
    """One source, shuffle and shard, for a stage to put itself among."""

    def __init__(self, source, shuffle, seat):
        self._source = (SOURCES | LONG_SOURCES)[source]
        self._shuffle, self._seat = SHUFFLES[shuffle], seat
        self._place = {"rank": seat.rank, "world_size": seat.ranks}

    def source(self):
        if self._source.prebuilt:
            raise Inapplicable("nothing can go before a data set's shard")
        return self._source.open(self._seat)

    def records(self):
        return self._source.expand(self.source())

    def other_records(self, offset=1000):
        return self.records().map(lambda item: number(item) + offset)

    def shuffle(self, pipe):
        return pipe if self._shuffle is None else pipe.shuffle(**self._shuffle)

    def shard(self, pipe, **options):
        return pipe.sharding_filter(**self._place, **options)

    def finish(self, pipe, **options):
        return self.shard(self.shuffle(pipe), **options)

    def sharded(self, **options):
        if not self._source.prebuilt:
            return self._source.expand(self.finish(self.source(), **options))
        if self._shuffle:
            raise Inapplicable("a data set takes no algorithm")
        shuffled = self._shuffle is not None
        return self._source.open(self._seat, shuffle=shuffled, seed=9, **self._place, **options)

    def other_sharded(self):
        return self.sharded().map(lambda item: number(item) + 1000)


class RunningTotal(sp.ResumableStage):
    def process(self, items, state):
        for item in items:
            state["total"] = state.get("total", 0) + number(item)
            yield state["total"]


def kept(item):
    return number(item) % 5 != 2


def copies(item):
    return [10 * number(item) + copy for copy in range(number(item) % 4)]


def tokens(item):
    return [number(item)] * (1 + number(item) % 7)


def with_a_draw(item, rng):
    # NumPy keeps a bit generator's stream stable, but not those of `Generator`'s methods.
    return item, rng.bit_generator.random_raw()


def _all_but_the_first_reversed(items):
    return items[:0:-1]


def _with_the_one_before(items):
    before = None
    for item in items:
        yield before, item
        before = item


def _failing_on_some(item):
    if not kept(item):
        raise ValueError("a bad sample")
    return item


def _bucketed(pipe):
    return pipe.bucketbatch(2, batch_num=4, sort_key=partial(sorted, key=number))


def _mixed(chain, stop):
    return sp.mix([chain.sharded(), chain.other_sharded()], [3, 1], stop=stop)


def _nested_concat(chain):
    return chain.records().concat(chain.other_records()).concat(chain.other_records(2000))


def _with_document_ids(packs):
    """Turn the rows of `pack(positions=True)` into the recorded `(tokens, document numbers)`.

    A further stage would not match the recorded states, so this extends the stage itself. The
    numbers come from the row's positions, and from the document at which the stage's state is.
    """
    stage = packs._graph

    class WithDocumentIds(type(stage)):
        def open_cursor(self, run, state):
            cursor = super().open_cursor(run, state)

            def numbered(row):
                after, begun = cursor.state(), (row["position_ids"] == 0).cumsum()
                last = after["document"] if after["used"] else after["document"] - 1
                return row["input_ids"].tolist(), (last + begun - begun[-1]).tolist()

            return cursor.through(partial(map, numbered))

    arguments = {field.name: getattr(stage, field.name) for field in fields(stage) if field.init}
    return sp.Pipe(WithDocumentIds(**arguments))


# A DataPipe's `zip` and `max_token_bucketize` save other states than those of a plain pipe, which
# were recorded. So these call the methods of `sp.Pipe`.
STAGES = {
    "none": lambda c: c.sharded(),
    "filter": lambda c: c.sharded().filter(kept),
    "filter first": lambda c: c.finish(c.records().filter(kept)),
    "map skipping": lambda c: c.sharded().map(_failing_on_some, on_error="skip"),
    "flatmap": lambda c: c.sharded().flatmap(copies),
    "flatmap first": lambda c: c.finish(c.records().flatmap(copies)),
    "shuffle after flatmap": lambda c: c.sharded().flatmap(copies).shuffle(buffer_size=5),
    "map_batches": lambda c: c.sharded().map_batches(_all_but_the_first_reversed, 6),
    "batch": lambda c: c.sharded().batch(2),
    "batch first": lambda c: c.finish(c.records().batch(2)),
    "unbatch": lambda c: c.sharded().batch(5).unbatch(),
    "pack": lambda c: _with_document_ids(c.sharded().map(tokens).pack(5, positions=True)),
    "pack first": lambda c: c.finish(c.records().map(tokens).pack(5, drop_last=True)),
    "local_shuffle": lambda c: c.sharded().local_shuffle(5),
    "enumerate": lambda c: c.sharded().enumerate(3),
    "header": lambda c: c.sharded().header(29),
    "cycle": lambda c: c.sharded().cycle(2).random_map(with_a_draw),
    "cycle first": lambda c: c.finish(c.records().cycle(2)),
    "endless cycle": lambda c: c.sharded().cycle(),
    "prefetch": lambda c: c.sharded().filter(kept).prefetch(3),
    "threaded map": lambda c: c.sharded().map(number, num_threads=2),
    "in_memory_cache": lambda c: c.sharded().map(number).in_memory_cache(),
    "in_memory_cache first": lambda c: c.finish(c.records().map(number).in_memory_cache()),
    "groupby": lambda c: c.sharded().groupby(
        lambda item: number(item) % 4, buffer_size=6, group_size=3, guaranteed_group_size=1
    ),
    "bucketbatch": lambda c: _bucketed(c.sharded()),
    "max_token_bucketize": lambda c: sp.Pipe.max_token_bucketize(
        c.sharded().map(tokens), 9, buffer_size=8
    ),
    "apply generator": lambda c: c.sharded().apply(_with_the_one_before),
    "ResumableStage": lambda c: c.sharded().apply(RunningTotal()),
    "random_map": lambda c: c.sharded().random_map(with_a_draw),
    "random_map after reshaping": lambda c: (
        c.sharded()
        .flatmap(copies)
        .random_map(with_a_draw)
        .map(lambda pair: [pair[0], pair[1] % 1000])
        .pack(3)
        .apply(RunningTotal())
        .random_map(with_a_draw)
    ),
    # By index where the source is counted, and otherwise by hash.
    "random_split": lambda c: c.finish(
        c.records().random_split([0.7, 0.3], seed=5, key="place")[0]
    ),
    "random_split by hash": lambda c: (
        c.sharded().filter(kept).apply(iter).random_split([1, 3], 5, key="place")[1]
    ),
    "concat": lambda c: c.sharded().concat(c.other_sharded()),
    "nested concat, random_map": lambda c: c.finish(_nested_concat(c)).random_map(with_a_draw),
    "zip": lambda c: c.finish(sp.Pipe.zip(c.records(), c.other_records())),
    "mux": lambda c: c.sharded().mux(c.other_sharded()),
    "mix until first": lambda c: _mixed(c, "first"),
    "mix until all": lambda c: _mixed(c, "all").random_map(with_a_draw),
    "endless mix": lambda c: _mixed(c, "never"),
    "mix first": lambda c: c.finish(sp.mix([c.records(), c.other_records()], [1, 2.5], seed=3)),
    "remainder pad": lambda c: c.sharded(remainder="pad"),
    "remainder drop": lambda c: c.sharded(remainder="drop"),
    "drop_last": lambda c: c.sharded().batch(3, drop_last=True),
    "by file": lambda c: c.sharded(by="file"),
    "by sample": lambda c: c.sharded(by="sample"),
    "random_seed_offset": lambda c: c.sharded(distribution="random_seed_offset"),
}

ENDLESS_STAGES = ("endless cycle", "endless mix")
