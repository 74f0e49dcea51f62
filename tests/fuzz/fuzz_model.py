"""The oracle: what the docs say that a pipe yields in one epoch, over all of its consumers.

Where the docs leave a choice to the seed or the layout, the model keeps bounds and makes no guess.
It uses nothing of the library.
"""

from dataclasses import dataclass, replace
from itertools import chain, compress, cycle, islice
from math import inf, lcm
from typing import Any, NamedTuple

from fuzz_samples import paired, weight_at

# With this many samples, two shuffles agree by chance less than once in 10**9.
ENOUGH_TO_STIR = 36
TABLES = ("parquet", "filtered_parquet")
_PASS_ROWS_ON = {
    *("shard", "sample", "filter", "header", "prefetch", "random_split", "rejoined_split"),
    *("cycle", "cycle_for_ever", "cycle_until", "concat", "mux", "mix", "mix_for_ever"),
    *("named_mix", "named_mix_for_ever", "skip"),
}


class Unfit(Exception):
    """The docs refuse this recipe, it would never yield, or the model can't judge it."""


def need(condition):
    if not condition:
        raise Unfit


class Span(NamedTuple):
    least: float
    most: float

    def times(self, factor):
        return Span(*(end * factor if end and factor else 0 for end in self))


def total(spans):
    return Span(*map(sum, zip(*spans, strict=True)))


def shortest(spans):
    return Span(*map(min, zip(*spans, strict=True)))


@dataclass(frozen=True)
class Model:
    ranks: int
    consumers: int
    loader_shuffle: bool | None
    recipe: Any = None

    keys: tuple = ()  # all that may come; one lap of an endless pipe
    sure: tuple = ()  # those that must come
    repeats: bool = False  # keys may come more often than they are listed
    ordered: bool = True  # exactly `keys` come, in this global order
    laps_dealt: bool = False  # but the layout may reorder each lap, for all except a zip
    samples: Span = Span(0, 0)  # noqa: RUF009
    items: Span = Span(0, 0)  # noqa: RUF009
    depth: int = 0  # levels of lists around the samples
    reads: float = 0  # the most samples that need to be taken from the sources

    counted: bool = True  # surely so
    files: bool = False  # some source reads files
    parts: bool = False  # every source has parts
    blocks: bool = False  # uncounted files that a block shuffle can reach
    presharded: str = "none"
    sharding: dict | None = None
    split: bool = False  # consumers hold different items
    in_turn: bool = False  # and those are every n-th item of one stream
    may_starve: bool = False  # an endless pipe in which some share may be empty
    shortest_lap: float = inf  # of the endless cycles over what may be counted
    lap_if_counted: float = 0  # A mix that is not made by each consumer has this many or more.

    shuffled: bool = False
    stirred: bool = False  # so well that two epochs can't be alike
    varies: bool = False
    regrouped: bool = False  # some item depends on its neighbours
    batch_notes: bool = False  # some note depends on how the batches were cut
    plain: bool = True  # torch's default collate takes the items

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def endless(self):
        return self.items.most == inf

    @property
    def complete(self):
        return len(self.sure) == len(self.keys) and not self.repeats

    @property
    def remainder(self):
        return self.sharding["remainder"] if self.sharding and self.ranks > 1 else "keep"

    @property
    def ranks_share(self):
        """Whether the ranks divide one epoch, rather than each run through its own."""
        return bool(self.sharding) and self.sharding["distribution"] != "random_seed_offset"

    @property
    def global_positions(self):
        return (self.counted or not self.split) and self.remainder == "keep"

    def first_keys(self, count):
        return tuple(islice(cycle(self.keys) if self.endless else self.keys, count))


def exactly(m, keys):
    size = Span(len(keys), len(keys))
    return m.but(keys=keys, sure=keys, samples=size, items=size, repeats=False, ordered=True)


def some_of(m, items):
    samples = Span(items.least, m.samples.most if items.most else 0) if m.depth else items
    return m.but(sure=(), ordered=False, stirred=False, items=items, samples=samples)


def uncounted(m):
    need(not m.sharding or m.sharding["remainder"] == "keep")
    return m.but(counted=False, in_turn=False)


def source(m, first, sizes, **traits):
    m = exactly(m, tuple(range(first, first + sum(sizes)))).but(reads=sum(sizes), **traits)
    split = m.presharded != "none" and m.consumers > 1
    return m.but(split=split, ordered=not split)


def unchanged(m, **_):
    return m


def mapped(m, fn):
    return m.but(keys=tuple(map(fn, m.keys)), sure=tuple(map(fn, m.sure)))


def annotated(m):
    return m.but(plain=False, batch_notes=m.batch_notes or m.depth > 0)


def expanded(m, fn):
    need(not m.depth)
    sizes = [len(fn(key)) for key in m.keys] or [0]
    # A consumer whose items are all dropped would search an endless pipe for ever.
    need(min(sizes) or not m.endless)
    keys, sure = (tuple(chain.from_iterable(map(fn, some))) for some in (m.keys, m.sure))
    least = max(len(sure), m.items.times(min(sizes)).least)
    size = Span(least, min(m.items.times(max(sizes)).most, inf if m.repeats else len(keys)))
    stirred = m.stirred and min(sizes) > 0
    return uncounted(m).but(keys=keys, sure=sure, items=size, samples=size, stirred=stirred)


def filtered(m, fn):
    return any_subset(uncounted(m)) if m.depth else expanded(m, lambda key: [key] * bool(fn(key)))


def any_subset(m):
    need(not m.endless)
    return some_of(m, Span(0, m.items.most))


def _splittable(m):
    need(not (m.regrouped or m.endless))
    # Sizes are exact only where a sample's index is the same in every epoch.
    return m if m.counted and not m.recipe.inputs else uncounted(m).but(blocks=False)


def one_subset(m, **_):
    return any_subset(_splittable(m))


def all_subsets(m, weights, **_):
    return _splittable(m).but(ordered=False, stirred=False, reads=m.reads * len(weights))


def grouped(m, items=None):
    """Lists of any size, unless their number is given."""
    any_number = Span(inf if m.items.least == inf else min(m.items.least, 1), m.items.most)
    need(m.depth < 2)
    return m.but(
        depth=m.depth + 1,
        items=items or any_number,
        regrouped=True,
        in_turn=False,
        blocks=False,
        plain=False,
    )


def batched(m, size, drop_last):
    least, most = m.items
    if drop_last and not m.endless:
        short = m.consumers * size - 1 if m.consumers > 1 else least % size
        least = max(least - short, 0)
        m = some_of(m, Span(least, most - most % size))
    fewest = inf if least == inf else -(-least // size)
    highest = inf if m.endless else min(most, (most - 1) // size + m.consumers)
    return grouped(m, Span(fewest, max(highest, 0)))


def holds_table_rows(m):
    """Whether the items are still the rows of Parquet files, and all have the same columns."""
    names = {one.name for one in m.recipe.walk()}
    others = {name for name in names - _PASS_ROWS_ON if not name.endswith("shuffle")}
    return len(others) == 1 and others <= set(TABLES)


def in_columns(m, size, drop_last, **_):
    need(holds_table_rows(m))
    return batched(m, size, drop_last)


def sorted_into_lists(m, **_):
    need(not m.depth)
    return uncounted(grouped(m)).but(ordered=False, stirred=False)


def bucketed(m, size, drop_last, **_):
    need(not m.depth)
    counted = m.counted and bool(m.sharding)
    m = batched(m, size, drop_last)
    return m.but(ordered=False, stirred=False, varies=True, counted=counted)


def unbatched(m):
    need(m.depth)
    items = m.samples if m.depth == 1 else Span(m.items.least, m.samples.most)
    return uncounted(m).but(depth=m.depth - 1, items=items)


def own_stage(m, **changes):
    return uncounted(m).but(regrouped=True, blocks=False, **changes)


def numbers(m, start):
    need(not (m.endless or m.depth) and m.remainder == "keep")
    m = m.but(regrouped=True, stirred=False, blocks=False)
    if m.global_positions and m.items.least == m.items.most:
        return exactly(m, tuple(range(start, start + m.items.most)))
    keys = tuple(range(start, start + m.items.most * m.consumers))
    return some_of(m, m.items).but(keys=keys, repeats=False)


def header(m, limit):
    m = m.but(blocks=False, shortest_lap=inf if m.counted else m.shortest_lap)
    if not (m.global_positions or m.in_turn):
        return some_of(m, Span(0, min(m.items.most, limit)))
    if m.items.most <= limit:
        return m
    if m.ordered and not (m.depth or m.laps_dealt):
        return exactly(m, m.first_keys(limit)).but(stirred=False)
    return some_of(m, shortest([m.items, Span(limit, limit)]))


def skipped(m, count):
    return _strided(m, count, 1)


def every_nth(m, step):
    return _strided(m, 1, step)


def _strided(m, start, step):
    need(not m.endless and m.remainder == "keep")
    if m.global_positions and m.ordered and not (m.depth or m.laps_dealt):
        m = exactly(m, m.keys[start::step]).but(stirred=False)
    elif m.global_positions:
        m = some_of(m, Span(*(len(range(start, end, step)) for end in m.items)))
    else:
        m = some_of(m, Span(0, m.items.most))
    return m.but(blocks=False, in_turn=False)


def cycled(m, count=None):
    need(not m.endless)
    laps = inf if count is None else count
    maybe_counted = m.counted or m.recipe.has("random_split", "rejoined_split", "bucketbatch")
    if count is None and maybe_counted and m.items.most:
        lap = max(m.items.least, min(m.lap_if_counted, m.items.most))
        m = m.but(shortest_lap=min(m.shortest_lap, lap))
    own_laps = m.consumers > 1 and not m.counted and (m.split or m.files)
    m = m.but(
        items=m.items.times(laps),
        samples=m.samples.times(laps),
        reads=m.reads and laps and m.reads * laps,
        laps_dealt=m.consumers > 1 and (m.files or m.recipe.has("parts")),
        in_turn=False,
        blocks=False,
    )
    if count is not None:
        return m.but(keys=m.keys * count, sure=m.sure * count, stirred=m.stirred and count > 0)
    starves = own_laps or not m.items.least
    return m.but(sure=(), repeats=True, may_starve=starves, counted=m.counted and m.endless)


def cached(m):
    need(not (m.regrouped and m.varies))
    return m


def _reordered(m, window):
    if m.loader_shuffle is False:
        return m
    enough = min(m.items.least, len(set(m.keys))) >= max(ENOUGH_TO_STIR, 6 * m.consumers)
    stirred = m.stirred or (enough and window > 4 and not m.endless)
    return m.but(ordered=False, shuffled=True, varies=True, stirred=stirred, in_turn=False)


def shuffled(m, algo="auto", lanes=None, buffer_size=None, block_size=None, **_):
    if m.sharding:  # only the idiom of files that expand into records
        need(m.shuffled and m.recipe.name in ("flatmap", "pack") and algo == "auto" and not lanes)
    if algo in ("naive", "runs") or lanes:
        need(m.counted and not m.endless)
    elif algo != "auto":
        need((m.counted or m.blocks) and not m.endless)
    need(buffer_size or not m.endless)  # the default buffer takes too long to fill
    return _reordered(m, buffer_size or block_size or inf).but(blocks=False)


def locally_shuffled(m, buffer_size):
    return _reordered(m, buffer_size).but(split=m.consumers > 1)


def _in_source_order(recipe, last=True):
    """Whether sample can move to where the data has one order. Only `last` stages may draw."""
    name = recipe.name
    if name.endswith(("shuffle", "map")) and name != "flatmap":
        steady = name not in ("random_map", "local_shuffle")
        return (last or steady) and _in_source_order(recipe.inputs[0], last)
    passes = name in ("concat", "prefetch", "in_memory_cache")
    return all(passes and _in_source_order(one, last and name != "concat") for one in recipe.inputs)


def sampled(m, count):
    need(m.counted and m.keys and not m.depth and _in_source_order(m.recipe))
    keys = tuple(key for place, key in enumerate(m.keys) if weight_at(place))
    m = some_of(m, Span(count, count)).but(keys=keys, repeats=True, varies=True, shuffled=True)
    return m.but(reads=count, stirred=min(count, len(keys)) >= 20, blocks=False)


def switched_on(m):
    """What the loader's shuffle=True adds before a shard, or at the end of a pipe with none."""
    if not m.loader_shuffle:
        return m
    need(m.shuffled or not m.recipe.has("cycle_for_ever", "mix_for_ever", "named_mix_for_ever"))
    return m.but(ordered=False) if m.shuffled or m.regrouped else _reordered(m, inf)


def sharded(m, **sharding):
    need(not m.sharding and not m.recipe.has("local_shuffle"))
    need(sharding["by"] != "file" or (m.parts and not m.recipe.has("naive_shuffle")))
    need(sharding["remainder"] == "keep" or m.counted or not m.files)
    in_turn = not (m.split or m.files or m.parts)
    m = switched_on(m).but(sharding=sharding, split=m.consumers > 1, blocks=False)
    need(m.presharded != "all" or (m.ranks_share and sharding["remainder"] == "keep"))
    if m.remainder != "keep":
        return m.but(ordered=False, stirred=m.stirred and m.remainder == "pad")
    return m.but(in_turn=in_turn)


def unsharded(m):
    need(m.presharded != "all")
    counted = m.counted and not m.recipe.has("bucketbatch")
    return m.but(sharding=None, ordered=False, stirred=False, counted=counted)


def _joined(inputs):
    first = inputs[0]
    need(all((m.depth, m.sharding) == (first.depth, first.sharding) for m in inputs))
    need(first.sharding or all(m.presharded == first.presharded for m in inputs))
    of_any = "repeats laps_dealt files split may_starve shuffled varies regrouped batch_notes"
    return first.but(
        **{name: any(getattr(m, name) for m in inputs) for name in of_any.split()},
        **{name: all(getattr(m, name) for m in inputs) for name in ("counted", "parts", "ordered")},
        **{name: sum((getattr(m, name) for m in inputs), ()) for name in ("keys", "sure")},
        **{name: total(getattr(m, name) for m in inputs) for name in ("items", "samples")},
        reads=sum(m.reads for m in inputs),
        shortest_lap=min(m.shortest_lap for m in inputs),
        presharded=min(m.presharded for m in inputs),  # "all" if any is
        stirred=any(m.stirred for m in inputs) and not any(m.endless for m in inputs),
        in_turn=False,
        blocks=False,
        plain=False,
    )


def concatenated(*inputs):
    m = _joined(inputs)
    return some_of(m, m.items) if m.endless else m


def _side_by_side(inputs):
    """The rows of ordered inputs; one period of them if all are endless."""
    rows = min(m.items.most for m in inputs)
    if rows == inf:
        rows = lcm(*(len(m.keys) for m in inputs))
    return zip(*(m.first_keys(rows) for m in inputs), strict=True)


def _in_order(m, keys, items):
    if items.most < inf:
        return exactly(m, keys).but(stirred=False)
    return m.but(keys=keys, items=items, samples=items, sure=())


def muxed(*inputs):
    m, items = _joined(inputs), shortest(one.items for one in inputs).times(len(inputs))
    m = m.but(regrouped=m.regrouped or not m.counted)
    if not m.global_positions:
        return some_of(m, Span(inf if items.least == inf else 0, items.most))
    if m.ordered and not (m.depth or m.laps_dealt):
        return _in_order(m, tuple(chain.from_iterable(_side_by_side(inputs))), items)
    return m.but(ordered=False) if items.least == m.items.most else some_of(m, items)


def all_in_turn(*inputs):
    m = _joined(inputs).but(ordered=False)
    return some_of(m, m.items) if m.endless else m


def zipped(*inputs):
    m, first = _joined(inputs), inputs[0]
    need(not m.depth and (m.counted or not (m.sharding and m.files)))
    # Each consumer goes on to its next lap or input by itself, which warns.
    merges = (
        one for m in inputs for one in m.recipe.walk() if one.name.startswith(("cycle", "concat"))
    )
    need(m.counted or not any(one.has("shard") for one in merges))
    if m.ordered:
        keys = tuple(paired(*row) for row in _side_by_side(inputs))
        return _in_order(m, keys, shortest(one.items for one in inputs))
    # In an order that the model does not know, only twins have partners that it can name.
    need(all(one.recipe.is_twin_of(first.recipe) for one in inputs))
    twins = mapped(first, lambda key: paired(*[key] * len(inputs)))
    amounts = ("keys", "sure", "items", "samples", "stirred")
    return m.but(**{name: getattr(twins, name) for name in amounts})


def mixed(*inputs, stop, **_):
    if stop == "never":
        inputs = [cycled(one) for one in inputs]
    m = _joined(inputs).but(ordered=False, varies=True)
    if m.endless and m.files:  # each consumer mixes its own share
        m = m.but(counted=False, may_starve=m.may_starve or m.consumers > 1)
    if stop != "first":
        return some_of(m, m.items) if m.endless else m
    need(not m.endless or all(one.items.least == inf for one in inputs))
    least = min(one.items.least for one in inputs)
    exact_end = m.counted or m.consumers == 1 or least == inf
    return some_of(m, Span(least if exact_end else 0, m.items.most))


def mixed_by_name(*inputs, phases, size, stop):
    m = mixed(*inputs, stop=stop)
    need(stop != "first" or not m.endless or all(one.endless for one in inputs) or stop == "never")
    # Each consumer may mix its own share, if only because a later stage is uncounted.
    m = m.but(may_starve=m.may_starve or (m.endless and m.consumers > 1))
    if stop == "first" and not m.endless:
        least = m.items.least
        m = some_of(m, Span(least if m.consumers == 1 else 0, m.items.most))
        m = m.but(lap_if_counted=least)
    last_weights = phases[-1][1][: len(inputs)]
    if stop != "never" and not all(last_weights):
        # An input that ends without a weight keeps whatever it has not given by then.
        need(not m.endless)
        least = sum(model.items.least for model in compress(inputs, last_weights))
        m = some_of(m, Span(least if stop == "all" else m.items.least, m.items.most))
    return m.but(counted=m.counted and not size and not (m.files and len(phases) > 1))
