"""The model says what the docs promise that a pipe yields in an epoch, over all its consumers.

Where the docs leave a choice to the seed or the layout, the model keeps bounds and makes no guess.
It uses nothing of the library. Each rule here takes the models of a stage's inputs, and returns the
model of its output.
"""

from dataclasses import dataclass, replace
from itertools import chain, compress, cycle, islice
from math import inf, lcm
from typing import Any, NamedTuple

from fuzz_samples import count_at, paired, weight_at

# With this many samples, two shuffles agree by chance less than once in 10**9.
ENOUGH_TO_STIR = 36
TABLES = ("parquet", "filtered_parquet", "arrow")
_PASS_ROWS_ON = {
    *("shard", "sample", "filter", "header", "prefetch", "random_split", "rejoined_split"),
    *("cycle", "cycle_for_ever", "cycle_until", "concat", "mux", "mix", "mix_for_ever"),
    *("named_mix", "named_mix_for_ever", "skip"),
}
# These sources, and stages after them, can be split with key="record".
_NAME_THEIR_RECORDS = {
    *("lines", "csv", "tar", "json", "own_format", "counted_gz", "in_runs", "parquet"),
    *("arrow", "mds", "mds_gz"),
    *("gz", "tar_gz", "json_gz", "own_format_gz", "skipping_reader"),
}
_KEEP_RECORDS = {"shard", "map", "random_map", "filter", "skipping_map", "concat", "cycle"}


class Unfit(Exception):
    """The docs refuse this recipe, it would never yield, or the model can't judge it."""


def need(condition):
    """Rule the recipe out unless the condition holds."""
    if not condition:
        raise Unfit


class Span(NamedTuple):
    """The lower and upper bound of a count."""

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
    """What is known about the output of a recipe on one layout."""

    ranks: int
    consumers: int
    loader_shuffle: bool | None
    lanes: int  # These split the files as consumers do, also if one process reads them all.
    recipe: Any = None

    keys: tuple = ()  # These keys may come. For an endless pipe they are one lap.
    sure: tuple = ()  # These keys must come.
    repeats: bool = False  # Keys may come more often than they are listed.
    ordered: bool = True  # Exactly `keys` come, in this global order.
    laps_dealt: bool = False  # The layout may reorder each lap, though a zip does not see that.
    # The items are what the pipe yields, and the samples what those hold. They differ in batches.
    samples: Span = Span(0, 0)  # noqa: RUF009
    items: Span = Span(0, 0)  # noqa: RUF009
    depth: int = 0  # The samples lie inside this many levels of lists.
    reads: float = 0  # At most this many samples need to be taken from the sources.

    counted: bool = True  # The pipe is surely counted. If this is false, it still may be.
    files: bool = False  # Some source reads files.
    parts: bool = False  # Every source has parts.
    blocks: bool = False  # A block shuffle would reach uncounted files from here.
    presharded: str = "none"
    sharding: dict | None = None  # These are the arguments of the shard, if there is one.
    split: bool = False  # The consumers hold different items.
    in_turn: bool = False  # Each consumer holds every n-th item of one stream.
    may_starve: bool = False  # The pipe is endless, and some consumer's share may be empty.
    shortest_lap: float = inf  # No endless cycle over counted data has a shorter lap.
    lap_if_counted: float = 0  # A mix that stays counted has at least this many items.

    shuffled: bool = False
    stirred: bool = False  # The pipe is shuffled so well that two epochs can't be alike.
    varies: bool = False  # The items or their order may differ between epochs.
    regrouped: bool = False  # Some item depends on its neighbours.
    batch_notes: bool = False  # Some note depends on how the batches were cut.
    plain: bool = True  # torch's default collate accepts the items.

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def endless(self):
        return self.items.most == inf

    @property
    def complete(self):
        """Whether every listed key comes, and no more often than it is listed."""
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
        """Whether a stage here counts positions over all consumers, not within each share."""
        return (self.counted or not self.split) and self.remainder == "keep"

    def first_keys(self, count):
        return tuple(islice(cycle(self.keys) if self.endless else self.keys, count))


def exactly(model, keys):
    size = Span(len(keys), len(keys))
    return model.but(keys=keys, sure=keys, samples=size, items=size, repeats=False, ordered=True)


def some_of(model, items):
    """The pipe yields so many of its items, but the model does not know which."""
    samples = Span(items.least, model.samples.most if items.most else 0) if model.depth else items
    return model.but(sure=(), ordered=False, stirred=False, items=items, samples=samples)


def uncounted(model):
    need(not model.sharding or model.sharding["remainder"] == "keep")
    return model.but(counted=False, in_turn=False)


def source(model, first, sizes, **traits):
    model = exactly(model, tuple(range(first, first + sum(sizes)))).but(reads=sum(sizes), **traits)
    split = model.presharded != "none" and model.consumers > 1
    return model.but(split=split, ordered=not split)


def token_windows(model, first, sizes, **traits):
    need(sum(sizes))  # The library refuses files that are too short for one window.
    return source(model, first, sizes, **traits)


def unchanged(model, **_):
    return model


def mapped(model, fn):
    return model.but(keys=tuple(map(fn, model.keys)), sure=tuple(map(fn, model.sure)))


def annotated(model):
    return model.but(plain=False, batch_notes=model.batch_notes or model.depth > 0)


def expanded(model, fn):
    need(not model.depth)
    sizes = [len(fn(key)) for key in model.keys] or [0]
    # A consumer whose items are all dropped would search an endless pipe for ever.
    need(min(sizes) or not model.endless)
    keys, sure = (
        tuple(chain.from_iterable(map(fn, listed))) for listed in (model.keys, model.sure)
    )
    least = max(len(sure), model.items.times(min(sizes)).least)
    size = Span(least, min(model.items.times(max(sizes)).most, inf if model.repeats else len(keys)))
    stirred = model.stirred and min(sizes) > 0
    return uncounted(model).but(keys=keys, sure=sure, items=size, samples=size, stirred=stirred)


def expanded_by_counts(model):
    names = {part.name for part in model.recipe.walk() if part.inputs}
    passing = {"shard", "map", "random_map", "prefetch", "in_memory_cache"}
    need(model.counted and all(name.endswith("shuffle") for name in names - passing))
    need("local_shuffle" not in names and model.remainder == "keep")
    counts = {key: count_at(place) for place, key in enumerate(model.keys)}
    keys = tuple(key * 10 + k for key, count in counts.items() for k in range(count))
    # Each new item reads its record again.
    changes = {"ordered": model.ordered, "reads": len(keys), "stirred": False, "blocks": False}
    return exactly(model, keys).but(**changes)


def filtered(model, fn):
    return (
        any_subset(uncounted(model))
        if model.depth
        else expanded(model, lambda key: [key] * bool(fn(key)))
    )


def without_failures(model, fn):
    kept = filtered(model, fn)
    need(kept.items.least > 0)  # The library raises if every sample fails.
    return kept


def any_subset(model):
    need(not model.endless)
    return some_of(model, Span(0, model.items.most))


def disjoint(model):
    """Rule out windows, which share rows, and so refuse most splits."""
    need(not model.recipe.has("array_windows", "parquet_windows", "line_windows", "lerobot"))
    return model


def own_records(model):
    """Rule out `expand` too, whose items of one record may not differ in their key."""
    need(not model.recipe.has("expand"))
    return disjoint(model)


def _splittable(model, key):
    disjoint(model)
    need(not (model.regrouped or model.endless))
    if model.recipe.has("expand"):  # The split must be able to move to before it.
        later = (part.name for part in model.recipe.walk() if part.has("expand"))
        need(all(name in {"expand", "shard", "map", "filter", "shuffle"} for name in later))
    if key == "record":
        parts = list(model.recipe.walk())
        need(all(part.name in _NAME_THEIR_RECORDS for part in parts if not part.inputs))
        names = {part.name for part in parts if part.inputs}
        need(all(name in _KEEP_RECORDS or name.endswith("shuffle") for name in names))
        return model
    need(key or not (model.files or model.recipe.has("presharded_workers", "presharded_all")))
    # Sizes are exact only where a sample's index is the same in every epoch.
    return (
        model if model.counted and not model.recipe.inputs else uncounted(model).but(blocks=False)
    )


def one_subset(model, key, **_):
    return any_subset(_splittable(model, key))


def all_subsets(model, weights, key):
    model = _splittable(model, key).but(blocks=False)
    return model.but(ordered=False, stirred=False, reads=model.reads * len(weights))


def grouped(model, items=None):
    """The items are put into lists. There may be any number of those, unless `items` is given."""
    any_number = Span(
        inf if model.items.least == inf else min(model.items.least, 1), model.items.most
    )
    need(model.depth < 2)
    return model.but(
        depth=model.depth + 1,
        items=items or any_number,
        regrouped=True,
        in_turn=False,
        blocks=False,
        plain=False,
    )


def batched(model, size, drop_last):
    least, most = model.items
    if drop_last and not model.endless:
        short = model.consumers * size - 1 if model.consumers > 1 else least % size
        least = max(least - short, 0)
        model = some_of(model, Span(least, most - most % size))
    fewest = inf if least == inf else -(-least // size)
    highest = inf if model.endless else min(most, (most - 1) // size + model.consumers)
    return grouped(model, Span(fewest, max(highest, 0)))


def holds_table_rows(model):
    """Whether the items are still the rows of Parquet files, and all have the same columns."""
    names = {part.name for part in model.recipe.walk()}
    others = {name for name in names - _PASS_ROWS_ON if not name.endswith("shuffle")}
    return len(others) == 1 and others <= set(TABLES)


def in_columns(model, size, drop_last, **_):
    need(holds_table_rows(model))
    return batched(model, size, drop_last)


def sorted_into_lists(model, **_):
    need(not model.depth)
    return uncounted(grouped(model)).but(ordered=False, stirred=False)


def bucketed(model, size, drop_last, **_):
    need(not model.depth)
    counted = model.counted and bool(model.sharding)
    model = batched(model, size, drop_last)
    return model.but(ordered=False, stirred=False, varies=True, counted=counted)


def _has_fixed_members(recipe, may_shuffle=True):
    """Whether the stages are one-to-one, with any subsets taken before shuffles and concats."""
    name = recipe.name
    if name in ("header", "skip", "random_split"):
        return _has_fixed_members(recipe.inputs[0], False)
    passes = name in ("map", "threaded_map", "random_map", "prefetch", "in_memory_cache")
    passes = passes or name == "expand"
    passes = passes or (may_shuffle and (name in ("shard", "concat") or name.endswith("shuffle")))
    return all(passes and _has_fixed_members(part, may_shuffle) for part in recipe.inputs)


def batched_by(model, **_):
    need(model.counted and model.sharding and model.sharding["by"] != "file")
    need(_has_fixed_members(model.recipe))
    return grouped(model).but(ordered=False, stirred=False)


def unbatched(model):
    need(model.depth)
    items = model.samples if model.depth == 1 else Span(model.items.least, model.samples.most)
    return uncounted(model).but(depth=model.depth - 1, items=items)


def own_stage(model, **changes):
    return uncounted(model).but(regrouped=True, blocks=False, **changes)


def numbers(model, start):
    need(not (model.endless or model.depth) and model.remainder == "keep")
    model = model.but(regrouped=True, stirred=False, blocks=False)
    if model.global_positions and model.items.least == model.items.most:
        return exactly(model, tuple(range(start, start + model.items.most)))
    keys = tuple(range(start, start + model.items.most * model.consumers))
    return some_of(model, model.items).but(keys=keys, repeats=False)


def header(model, limit):
    model = model.but(blocks=False, shortest_lap=inf if model.counted else model.shortest_lap)
    if not (model.global_positions or model.in_turn):
        return some_of(model, Span(0, min(model.items.most, limit)))
    if model.items.most <= limit:
        return model
    if model.ordered and not (model.depth or model.laps_dealt):
        return exactly(model, model.first_keys(limit)).but(stirred=False)
    return some_of(model, shortest([model.items, Span(limit, limit)]))


def skipped(model, count, varying):
    if count and not varying:  # The same items must come first in every epoch and on any layout.
        disjoint(model)
        need(not model.recipe.has("expand"))
        need(not (model.varies or (model.loader_shuffle and model.sharding)))
        need(model.counted or not (model.sharding or model.presharded != "none"))
    return _strided(model, count, 1)


def every_nth(model, step):
    return _strided(model, 1, step)


def _strided(model, start, step):
    need(not model.endless and model.remainder == "keep")
    if model.global_positions and model.ordered and not (model.depth or model.laps_dealt):
        model = exactly(model, model.keys[start::step]).but(stirred=False)
    elif model.global_positions:
        model = some_of(model, Span(*(len(range(start, end, step)) for end in model.items)))
    else:
        model = some_of(model, Span(0, model.items.most))
    return model.but(blocks=False, in_turn=False)


def cycled(model, count=None):
    need(not model.endless)
    laps = inf if count is None else count
    maybe_counted = model.counted or model.recipe.has(
        "random_split", "rejoined_split", "bucketbatch"
    )
    if count is None and maybe_counted and model.items.most:
        lap = max(model.items.least, min(model.lap_if_counted, model.items.most))
        model = model.but(shortest_lap=min(model.shortest_lap, lap))
    own_laps = model.consumers > 1 and not model.counted and (model.split or model.files)
    model = model.but(
        items=model.items.times(laps),
        samples=model.samples.times(laps),
        reads=model.reads and laps and model.reads * laps,
        laps_dealt=max(model.consumers, model.lanes) > 1
        and (model.files or model.recipe.has("parts")),
        in_turn=False,
        blocks=False,
    )
    if count is not None:
        return model.but(
            keys=model.keys * count, sure=model.sure * count, stirred=model.stirred and count > 0
        )
    starves = own_laps or not model.items.least
    return model.but(
        sure=(), repeats=True, may_starve=starves, counted=model.counted and model.endless
    )


def cached(model):
    need(not (model.regrouped and model.varies))
    return model


def _reordered(model, window):
    if model.loader_shuffle is False:
        return model
    enough = min(model.items.least, len(set(model.keys))) >= max(
        ENOUGH_TO_STIR, 6 * model.consumers
    )
    stirred = model.stirred or (enough and window > 4 and not model.endless)
    return model.but(ordered=False, shuffled=True, varies=True, stirred=stirred, in_turn=False)


def shuffled(model, algo="auto", lanes=None, buffer_size=None, block_size=None, **_):
    if model.sharding:  # A shuffle may follow the shard only where files expand into records.
        need(
            model.shuffled
            and model.recipe.name in ("flatmap", "pack")
            and algo == "auto"
            and not lanes
        )
    if algo in ("naive", "runs") or lanes:
        need(model.counted and not model.endless)
    elif algo != "auto":
        need((model.counted or model.blocks) and not model.endless)
    need(buffer_size or not model.endless)  # The default buffer takes too long to fill.
    return _reordered(model, buffer_size or block_size or inf).but(blocks=False)


def locally_shuffled(model, buffer_size):
    return _reordered(model, buffer_size).but(split=model.consumers > 1)


def _in_source_order(recipe, last=True):
    """Whether `sample` can move to where the data has one fixed order.

    Random stages are allowed only while `last` is true, which is until a concat is passed.
    """
    name = recipe.name
    if name.endswith(("shuffle", "map")) and name != "flatmap":
        steady = name not in ("random_map", "local_shuffle")
        return (last or steady) and _in_source_order(recipe.inputs[0], last)
    passes = name in ("concat", "prefetch", "in_memory_cache")
    return all(
        passes and _in_source_order(part, last and name != "concat") for part in recipe.inputs
    )


def sampled(model, count):
    need(model.counted and model.keys and not model.depth and _in_source_order(model.recipe))
    keys = tuple(key for place, key in enumerate(model.keys) if weight_at(place))
    model = some_of(model, Span(count, count)).but(
        keys=keys, repeats=True, varies=True, shuffled=True
    )
    return model.but(reads=count, stirred=min(count, len(keys)) >= 20, blocks=False)


def switched_on(model):
    """The loader's shuffle=True adds a shuffle before the shard, or else at the end."""
    if not model.loader_shuffle:
        return model
    need(
        model.shuffled
        or not model.recipe.has("cycle_for_ever", "mix_for_ever", "named_mix_for_ever")
    )
    return model.but(ordered=False) if model.shuffled or model.regrouped else _reordered(model, inf)


def sharded(model, **sharding):
    need(not model.sharding and not model.recipe.has("local_shuffle"))
    need(sharding["by"] != "file" or (model.parts and not model.recipe.has("naive_shuffle")))
    need(sharding["remainder"] == "keep" or model.counted or not model.files)
    in_turn = not (model.split or model.files or model.parts)
    model = switched_on(model).but(sharding=sharding, split=model.consumers > 1, blocks=False)
    need(model.presharded != "all" or (model.ranks_share and sharding["remainder"] == "keep"))
    if model.remainder != "keep":
        return model.but(ordered=False, stirred=model.stirred and model.remainder == "pad")
    return model.but(in_turn=in_turn)


def unsharded(model):
    need(model.presharded != "all")
    counted = model.counted and not model.recipe.has("bucketbatch")
    return model.but(sharding=None, ordered=False, stirred=False, counted=counted)


def _joined(inputs):
    """Return what holds for any join of these inputs."""

    def of_each(name):
        return [getattr(branch, name) for branch in inputs]

    first = inputs[0]
    need(all((branch.depth, branch.sharding) == (first.depth, first.sharding) for branch in inputs))
    need(first.sharding or len(set(of_each("presharded"))) == 1)
    of_any = "repeats laps_dealt files split may_starve shuffled varies regrouped batch_notes"
    return first.but(
        **{name: any(of_each(name)) for name in of_any.split()},
        **{name: all(of_each(name)) for name in ("counted", "parts", "ordered")},
        **{name: sum(of_each(name), ()) for name in ("keys", "sure")},
        **{name: total(of_each(name)) for name in ("items", "samples")},
        reads=sum(of_each("reads")),
        shortest_lap=min(of_each("shortest_lap")),
        presharded=min(of_each("presharded")),  # This is "all" if that of any input is.
        stirred=any(of_each("stirred")) and not any(of_each("endless")),
        in_turn=False,
        blocks=False,
        plain=False,
    )


def concatenated(*inputs):
    model = _joined(inputs)
    return some_of(model, model.items) if model.endless else model


def _side_by_side(inputs):
    """Pair up the keys of ordered inputs. If all are endless, do so until the rows repeat."""
    rows = min(branch.items.most for branch in inputs)
    if rows == inf:
        rows = lcm(*(len(branch.keys) for branch in inputs))
    columns = [branch.first_keys(rows) for branch in inputs]
    need(len(set(map(len, columns))) == 1)  # An input's count may be only an upper bound.
    return zip(*columns, strict=True)


def _in_order(model, keys, items):
    if items.most < inf:
        return exactly(model, keys).but(stirred=False)
    return model.but(keys=keys, items=items, samples=items, sure=())


def muxed(*inputs):
    model, items = _joined(inputs), shortest(branch.items for branch in inputs).times(len(inputs))
    model = model.but(regrouped=model.regrouped or not model.counted)
    if not model.global_positions:
        return some_of(model, Span(inf if items.least == inf else 0, items.most))
    if model.ordered and not (model.depth or model.laps_dealt):
        return _in_order(model, tuple(chain.from_iterable(_side_by_side(inputs))), items)
    return model.but(ordered=False) if items.least == model.items.most else some_of(model, items)


def all_in_turn(*inputs):
    model = _joined(inputs).but(ordered=False)
    return some_of(model, model.items) if model.endless else model


def zipped(*inputs):
    model, first = _joined(inputs), inputs[0]
    need(not model.depth and (model.counted or not (model.sharding and model.files)))
    # Each consumer would move to its next lap or input by itself, and the library may refuse that.
    merges = (
        part
        for branch in inputs
        for part in branch.recipe.walk()
        if part.name.startswith(("cycle", "concat"))
    )
    need(model.counted or not any(part.has("shard") for part in merges))
    if model.ordered:
        keys = tuple(paired(*row) for row in _side_by_side(inputs))
        return _in_order(model, keys, shortest(branch.items for branch in inputs))
    # If the order is unknown, the model can name the pairs only where the inputs are copies.
    need(all(branch.recipe.is_copy_of(first.recipe) for branch in inputs))
    pairs = mapped(first, lambda key: paired(*[key] * len(inputs)))
    amounts = ("keys", "sure", "items", "samples", "stirred")
    return model.but(**{name: getattr(pairs, name) for name in amounts})


def mixed(*inputs, stop, **_):
    if stop == "never":
        inputs = [cycled(branch) for branch in inputs]
    model = _joined(inputs).but(ordered=False, varies=True)
    if model.endless and model.files:  # Each consumer mixes its own share.
        model = model.but(counted=False, may_starve=model.may_starve or model.consumers > 1)
    if stop != "first":
        return some_of(model, model.items) if model.endless else model
    need(not model.endless or all(branch.items.least == inf for branch in inputs))
    least = min(branch.items.least for branch in inputs)
    exact_end = model.counted or model.consumers == 1 or least == inf
    return some_of(model, Span(least if exact_end else 0, model.items.most))


def mixed_by_name(*inputs, phases, size, stop):
    model = mixed(*inputs, stop=stop)
    need(
        stop != "first"
        or not model.endless
        or all(branch.endless for branch in inputs)
        or stop == "never"
    )
    # Each consumer may mix its own share, if only because a later stage is uncounted.
    model = model.but(may_starve=model.may_starve or (model.endless and model.consumers > 1))
    if stop == "first" and not model.endless:
        least = model.items.least
        model = some_of(model, Span(least if model.consumers == 1 else 0, model.items.most))
        model = model.but(lap_if_counted=least)
    last_weights = phases[-1][1][: len(inputs)]
    if stop == "never" and not all(last_weights):  # It ends if only empty inputs have a weight.
        need(any(branch.items.least for branch in compress(inputs, last_weights)))
    if stop != "never" and not all(last_weights):
        # An input that ends without a weight keeps whatever it has not given by then.
        need(not model.endless)
        least = sum(branch.items.least for branch in compress(inputs, last_weights))
        model = some_of(
            model, Span(least if stop == "all" else model.items.least, model.items.most)
        )
    return model.but(counted=model.counted and not size and not (model.files and len(phases) > 1))
