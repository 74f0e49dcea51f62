"""The loaders whose states the second release saved, and the loaders that resume from them.

A pipe is a function of a `Place`. Most are saved on two ranks, and resumed on those and on three.
"""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from release_2_files import READERS, cached_files
from release_files import PART_SIZES, SIZE
from release_replay import Case
from release_resumes import SAME_LAYOUT
from release_scenarios import NodeAsLoader
from release_sources import SOURCES, Numbers, number
from release_stages import ENDLESS_STAGES, SHUFFLES, STAGES, Chain, copies, kept, with_a_draw
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from shardpipes.datapipes import iter as dp
from shardpipes.datapipes.map import SequenceWrapper

# All ranks together take this many batches of an endless pipe after a resume, on any layout.
_ENDLESS_BATCHES = 24


class Place(NamedTuple):
    """A data folder and a rank, with the sources and the shard that most pipes begin with."""

    folder: Path
    rank: int
    ranks: int

    def shard(self, pipe, **options):
        return pipe.sharding_filter(rank=self.rank, world_size=self.ranks, **options)

    def mixed_up(self, pipe, **options):
        return self.shard(pipe.shuffle(seed=1, **options))

    def memory(self):
        return sp.source(range(SIZE))

    def plain(self):
        return sp.read_lines(self.folder / "txt").map(int)

    def gzipped(self):
        return sp.read_lines(self.folder / "txt_gz").map(int)

    def counted(self):
        counts = self.folder / "txt_gz.counts.json"
        return sp.read_lines(self.folder / "txt_gz", counts=counts).map(int)

    def parquet(self):
        return sp.read_parquet(self.folder / "parquet").map(number)

    def stream(self):
        return sp.source(lambda: range(SIZE))

    def shuffled(self, source):
        sizes = {"stream": {"buffer_size": 7}, "memory": {}, "plain": {}}
        return getattr(self, source)().shuffle(seed=1, **sizes.get(source, {"block_size": 8}))

    def sharded(self, source):
        return self.shard(self.shuffled(source))


def loader(pipe, seat, batch_size=3, workers=0, **options):
    options = {"collate_fn": list if batch_size else None} | options
    options |= {"num_workers": workers, "persistent_workers": workers > 0}
    return sp.DataLoader(pipe(Place(*seat)), batch_size, **options)


def case(pipe, *, ranks=2, others=(3,), endless=False, saved_at=None, epoch=1, **options):
    """A run that is resumed on its own layout, and on each of some `others` numbers of ranks."""
    make = partial(loader, pipe, **options)
    steps = (5 if endless else 0.45) if saved_at is None else saved_at

    def on(count, loads):
        limit = steps + _ENDLESS_BATCHES // count if endless else None
        return Case(make, count, loads=loads, limit=limit)

    resumes = {SAME_LAYOUT: on(ranks, "own")}
    resumes |= {f"{count} ranks": on(count, "all") for count in others}
    return replace(on(ranks, "own"), epoch=epoch, saved_at=steps, resumes=resumes)


def document(one, input=0):
    """No two documents share a token, and a token's thousands tell its input."""
    return [1000 * input + 10 * number(one) + token for token in range(1 + number(one) % 7)]


def _row_of_the_first_release(source, shuffle, stage, **options):
    def pipe(place):
        return STAGES[stage](Chain(source, shuffle, place))

    epoch = zlib.crc32(f"{source}{shuffle}{stage}".encode()) % 3
    return case(pipe, endless=stage in ENDLESS_STAGES, epoch=epoch, **options)


# The release resumes these stages on their own ranks only, or gives other items on others.
_TIED_STAGES = (
    "random_seed_offset",
    "bucketbatch",
    "batch",
    "drop_last",
    "remainder pad",
    "remainder drop",
)
# Packs and the splits of files have cases of their own below. The release refuses the others.
_LEFT_OUT = {
    "range": ("pack", "by file"),
    "uncounted lines": (
        *("pack", "random_split", "random_split by hash"),
        *("batch first", "zip", "remainder pad", "remainder drop"),
    ),
}


def _first_release():
    """Each source, shuffle and stage of the first release, as a state of the second."""
    for source in SOURCES:
        if "FileLister" not in source and source != "IterableWrapper":
            options = {"others": ()} if source == "presharded all" else {}
            options |= {"batch_size": 40} if source == "Digits" else {}
            yield f"source: {source}", _row_of_the_first_release(source, "auto", "none", **options)
    for shuffle in SHUFFLES:
        for source in ("long counted lines", "long uncounted lines"):
            if "uncounted" not in source or shuffle not in ("naive", "fixed lanes"):
                row = _row_of_the_first_release(source, shuffle, "none", batch_size=150)
                yield f"shuffle: {shuffle}, {source}", row
    for stage in STAGES:
        for source, shuffle in (("range", "auto"), ("uncounted lines", "py1b")):
            if stage not in _LEFT_OUT[source]:
                others = () if stage in _TIED_STAGES else (3,)
                row = _row_of_the_first_release(source, shuffle, stage, others=others)
                yield f"stage: {stage}, {source}", row


def _read(name, place, *, remote=False, **stored):
    stored = {option: place.folder / path.format(name) for option, path in stored.items()}
    return READERS[name][0](
        f"far://{place.folder}/{name}" if remote else place.folder / name, **stored
    )


def _readers():
    ways = {
        "as it is": {},
        "index": {"index": "indexes/{}"},
        "remote, index": {"remote": True, "index": "indexes/{}"},
        "remote, counts": {"remote": True, "counts": "counts/{}.json"},
    }
    for name in READERS:
        for way, options in ways.items():
            read = partial(_read, name, **options)
            yield (
                f"reader: {name}, {way}",
                case(
                    lambda p, read=read: p.mixed_up(read(p)),
                    batch_size=150 if name == "long" else 5,
                ),
            )
    remote = partial(_read, "long", remote=True, index="indexes/{}")
    for name, options in {
        "small blocks": {"block_size": 200},
        "fixed lanes": {"block_size": 200, "lanes": 4},
    }.items():
        yield (
            f"reader: runs, {name}",
            case(lambda p, o=options: p.mixed_up(remote(p), algo="runs", **o), batch_size=150),
        )

    def sales(place, **options):
        return sp.read_parquet(place.folder / "sales", **options)

    def tokens(place, name, **options):
        return sp.read_tokens(place.folder / name, 6, **options)

    def written(place, ending):
        return place.folder / f"written/{ending}-counted-finished-1x0"

    readers = {
        "remote, uncounted": partial(_read, "jsonl", remote=True),
        "bz2, xz and zst": lambda p: sp.read_jsonl(p.folder / "codecs"),
        "partitions": sales,
        "no partitions": partial(sales, partitioning=None),
        "some columns": partial(sales, columns=["id", "year"]),
        "row filter": partial(sales, filters=[("price", ">=", 2)]),
        "partition filter": partial(sales, filters=[[("year", "=", 2024)], [("id", "<", 4)]]),
        "raw tokens": partial(tokens, name="raw_tokens", dtype="uint16"),
        "npy tokens": partial(tokens, name="npy_tokens", overlap=2),
        "llm.c tokens": partial(tokens, name="llmc_tokens", overlap=1),
        "Megatron tokens": partial(tokens, name="megatron_tokens", positions=True),
        "written tokens": lambda p: tokens(p, written(p, "bin"), overlap=1, positions=True),
        "written jsonl.gz": lambda p: sp.read_jsonl(written(p, "jsonl.gz")),
        "written jsonl.zst": lambda p: sp.read_jsonl(written(p, "jsonl.zst")),
        "written parquet": lambda p: sp.read_parquet(written(p, "parquet")),
        "written tar": lambda p: sp.read_tar(written(p, "tar")).decode(),
        "fingerprint": lambda p: sp.source(Numbers(), fingerprint="v1"),
        "fingerprint of a stream": lambda p: sp.source(lambda: range(SIZE), fingerprint="v1"),
        "rows": lambda p: sp.source([{"id": one, "text": f"{one}"} for one in range(200)]),
        "paths": lambda p: sp.source([p.folder / f"{one}.jpg" for one in range(SIZE)]).map(_stem),
        "Subset of a ConcatDataset": lambda p: sp.source(_subset()),
    }
    for name, read in readers.items():
        yield f"reader: {name}", case(lambda p, read=read: p.mixed_up(read(p)))


def _stem(path):
    return path.stem


def _subset():
    data = torch.utils.data
    halves = [data.TensorDataset(torch.arange(start, start + 40)) for start in (0, 40)]
    return data.Subset(data.ConcatDataset(halves), range(5, 70))


def _columns():
    sources = {
        "parquet": lambda p: sp.read_parquet(p.folder / "sales", filters=[("price", "!=", 3)]),
        "arrays": lambda p: sp.from_arrays(id=np.arange(SIZE), y=np.ones(SIZE)),
        "rows": lambda p: sp.read_jsonl(p.folder / "jsonl_gz"),
    }
    ids = {
        "torch": lambda batch: batch["id"].tolist(),
        "arrow": lambda batch: batch["id"].to_pylist(),
    }

    def pipe(source, form, place):
        return place.mixed_up(sources[source](place)).batch(4).columns(form).map(ids[form])

    for source in sources:
        for form in ids:
            yield f"columns: {source}, {form}", case(partial(pipe, source, form), batch_size=None)


def _with_labels(tokens):
    return {"input_ids": tokens, "labels": [-100, *tokens[1:]]}


def _packs():
    kinds = {
        "plain": {},
        "drop_last": {"drop_last": True},
        "pad": {"pad": -1},
        "positions": {"positions": True, "pad": 0},
        "overlap 1": {"overlap": 1},
        "overlap 3": {"overlap": 3, "drop_last": True},
        "whole documents": {"split": False},
        "whole documents, positions": {"split": False, "positions": True},
    }

    def pipe(source, options, place):
        documents = place.sharded(source).map(document)
        return (documents.map(_with_labels) if "positions" in options else documents).pack(
            8, **options
        )

    for kind, options in kinds.items():
        for source, lanes in (("memory", None), ("gzipped", None), ("gzipped", 4)):
            row = case(partial(pipe, source, options), batch_size=2, lanes=lanes)
            yield f"pack: {kind}, {source}, lanes={lanes}", row

    def long(place):
        lines = sp.read_lines(place.folder / "long_gz/1.txt.gz").map(document)
        return place.shard(lines).pack(8, split=False)

    yield "pack: whole documents, a later pool", case(long, batch_size=20, saved_at=0.8)
    yield "pack: whole documents, a pool's end", case(long, batch_size=20, saved_at=2)


def _holding():
    stages = {
        "bucketbatch, several buckets": lambda pipe: pipe.bucketbatch(
            2, batch_num=3, bucket_num=2, sort_key=partial(sorted, key=len)
        ),
        "bucketbatch, drop_last": lambda pipe: pipe.bucketbatch(4, True, batch_num=2),
        "max_token_bucketize, shuffled": lambda pipe: pipe.max_token_bucketize(
            9, buffer_size=8, shuffle=True
        ),
        "max_token_bucketize, bounded": lambda pipe: pipe.max_token_bucketize(
            9, min_len=2, max_len=6, buffer_size=8
        ),
        "groupby": lambda pipe: pipe.groupby(len, buffer_size=5),
        "groupby, keep_key": lambda pipe: pipe.groupby(len, keep_key=True, group_size=2),
        "groupby, drop_remaining": lambda pipe: pipe.groupby(
            len, buffer_size=9, group_size=3, guaranteed_group_size=2, drop_remaining=True
        ),
        "unbatch": lambda pipe: pipe.unbatch(),
        "unbatch, two levels": lambda pipe: pipe.batch(3).unbatch(2),
        "unbatch, all levels": lambda pipe: pipe.batch(2).batch(2).unbatch(-1),
    }

    def pipe(source, stage, place):
        return stage(place.sharded(source).map(document))

    for name, stage in stages.items():
        for source, lanes in (("memory", None), ("gzipped", 3)):
            others = () if name.startswith("bucketbatch") and source == "memory" else (3,)
            row = case(partial(pipe, source, stage), batch_size=2, lanes=lanes, others=others)
            yield f"holding: {name}, {source}", row


def _split_by_place(pipe):
    """All the cases that split by a sample's position, and not by a key, call this."""
    return pipe.random_split([0.7, 0.3], seed=5, key="place")


def _skip_after_a_shuffle(pipe):
    return pipe.skip(11, varying=True)


def _subsets():
    weights = [one % 4 for one in range(SIZE)]
    subsets = {
        "split by place": lambda p, s: p.mixed_up(_split_by_place(getattr(p, s)())[0]),
        "split by place, held out": lambda p, s: _split_by_place(p.sharded(s))[1],
        "split by key": lambda p, s: p.mixed_up(
            getattr(p, s)().random_split([2, 1], seed=5, key=lambda one: one // 2)[0]
        ),
        "take": lambda p, s: p.sharded(s).take(41),
        "skip": lambda p, s: p.mixed_up(getattr(p, s)().skip(11)),
        "skip and take": lambda p, s: p.shard(getattr(p, s)()).skip(7, varying=True).take(40),
        "skip after a shuffle": lambda p, s: _skip_after_a_shuffle(p.sharded(s)),
        "sample": lambda p, s: p.shard(getattr(p, s)().sample(weights, 50)),
        "sample, shuffled": lambda p, s: p.mixed_up(getattr(p, s)().sample(weights, 90)),
    }
    for name, subset in subsets.items():
        for source in ("memory", "plain", "parquet", "gzipped"):
            if not (name.startswith("sample") and source == "gzipped"):
                yield f"subset: {name}, {source}", case(lambda p, f=subset, s=source: f(p, s))
    yield "subset: demux", case(lambda p: p.sharded("memory").demux(2, lambda one: one % 2)[1])
    yield "subset: fork", case(lambda p: p.sharded("gzipped").fork(2)[1])


def _laps():
    for source in ("memory", "plain", "counted", "parquet", "gzipped", "stream"):
        endless = partial(lambda s, p: p.sharded(s).cycle(), source)
        thrice = partial(lambda s, p: p.sharded(s).cycle(3).local_shuffle(4), source)
        yield f"laps: third of many, {source}", case(endless, endless=True, saved_at=25)
        yield f"laps: second of three, {source}", case(thrice, batch_size=5)
        if source in ("gzipped", "stream"):
            row = case(endless, endless=True, saved_at=25, lanes=4)
            yield f"laps: third of many, {source}, lanes=4", row


_WEIGHTS = {"web": 3, "code": 1, "books": 2}
_SCHEDULE = [(0, {"web": 2, "code": 1}), (20, _WEIGHTS), (70, {"web": 1, "code": 3, "books": 1})]
_AFTER_THE_MIX = {
    "nothing": lambda pipe: pipe,
    "local_shuffle": lambda pipe: pipe.local_shuffle(5),
    "pack": lambda pipe: pipe.pack(8),
    "whole documents": lambda pipe: pipe.pack(8, split=False),
    "buckets": lambda pipe: pipe.max_token_bucketize(9, buffer_size=6),
}


def mix(source, weights=_WEIGHTS, after="nothing", names=tuple(_WEIGHTS), **options):
    def pipe(place):
        inputs = {
            name: place.shuffled(source).map(partial(document, input=input))
            for input, name in enumerate([*_WEIGHTS, "new"])
            if name in names
        }
        return _AFTER_THE_MIX[after](place.shard(sp.mix(inputs, weights, **options)))

    return pipe


def _mixes():
    kinds = {"named": {}, "sized": {"size": len}, "scheduled": {"weights": _SCHEDULE}}
    kinds["sized and scheduled"] = kinds["sized"] | kinds["scheduled"]
    for kind, options in kinds.items():
        for source in ("memory", "gzipped"):
            for stop in ("first", "all", "never"):
                pipe = mix(source, stop=stop, **options)
                row = case(pipe, endless=stop == "never", batch_size=5)
                yield f"mix: {kind}, {source}, {stop}", row
    for source in ("memory", "parquet", "gzipped"):
        row = case(mix(source, stop="never"), endless=True, saved_at=16, batch_size=10)
        yield f"mix: a later lap, {source}", row
    for after in list(_AFTER_THE_MIX)[1:]:
        row = case(mix("memory", after=after, stop="all"), batch_size=5)
        yield f"mix: named, then {after}", row
        pipe = mix("gzipped", _SCHEDULE, after, size=len, stop="never")
        row = case(pipe, endless=True, saved_at=14, batch_size=10, lanes=4)
        yield f"mix: sized and scheduled, lanes=4, then {after}", row


def _changes():
    changes = {
        "weights": {"weights": {"web": 1, "code": 4, "books": 1}},
        "an added input": {"weights": _WEIGHTS | {"new": 2}, "names": (*_WEIGHTS, "new")},
        "a removed input": {"weights": {"web": 3, "books": 2}, "names": ("web", "books")},
    }
    runs = {
        "counted": ({"source": "memory", "stop": "all"}, {}),
        "counted, endless": ({"source": "memory", "stop": "never"}, {"endless": True}),
        "packed": ({"source": "gzipped", "stop": "all", "after": "pack"}, {}),
        "sized, endless": (
            {"source": "gzipped", "stop": "never", "size": len},
            {"endless": True, "lanes": 4},
        ),
    }
    for run, (mixing, options) in runs.items():
        options = options | {"saved_at": 3, "batch_size": 2 if "endless" in run else 5}
        before, resumes = case(mix(**mixing), **options), {}
        for change, changed in changes.items():
            after = case(mix(**mixing, **changed), **options)
            yield (
                f"changes: after {change}, {run}",
                replace(after, earlier=before, loads="all", allow_changes=True),
            )
            for layout, resuming in after.resumes.items():
                resumes[f"{change}, {layout}"] = replace(resuming, allow_changes=True)
        yield f"changes: before any, {run}", replace(before, resumes=resumes)


MAIN_PIPES = {
    "counted": (lambda p: p.sharded("counted"), {}),
    "uncounted": (lambda p: p.sharded("gzipped").filter(kept), {}),
    "lanes": (lambda p: p.sharded("gzipped").flatmap(copies), {"lanes": 4}),
    "counted mix": (mix("memory", stop="all"), {}),
    "sized mix": (mix("gzipped", size=len, stop="all"), {"lanes": 3}),
}


def _moments():
    for name, (pipe, options) in MAIN_PIPES.items():
        usual = partial(case, pipe, **options)
        yield f"moment: before the first batch, {name}", usual(saved_at=0)
        yield f"moment: on the last batch, {name}", usual(ranks=1, saved_at=1.0)
        yield f"moment: after the loop, {name}", replace(usual(saved_at=0), after_the_loop=True)
        first = usual(saved_at=2)
        second = replace(usual(ranks=3, others=(1, 2), saved_at=1), earlier=first, loads="all")
        third = replace(usual(ranks=1, saved_at=2), earlier=second, loads="all")
        yield f"moment: after a resize, {name}", second
        yield f"moment: after two resizes, {name}", third
        yield f"moment: resized with no step since, {name}", replace(second, saved_at=0)
        resumes = {
            "the list of all": replace(first.resumes[SAME_LAYOUT], loads="all"),
            "rank 0's alone": replace(first.resumes[SAME_LAYOUT], loads="first"),
        }
        if name.startswith("counted"):
            other = usual(batch_size=7).resumes["3 ranks"]
            resumes["rank 0's, other ranks and batches"] = replace(other, loads="first")
        else:
            uneven = replace(usual(saved_at=1, others=(1, 3)), lead=2)
            yield f"moment: ranks at different steps, {name}", uneven
            yield f"moment: resized from different steps, {name}", replace(second, earlier=uneven)
            yield f"moment: one rank has ended, {name}", usual(saved_at=1.0, others=(1, 3))
        yield f"moment: other holders, {name}", replace(first, resumes=resumes)
    pipe = MAIN_PIPES["uncounted"][0]
    for lanes in (1, 2, 5, 9):
        yield f"lanes: {lanes} over six files", case(pipe, lanes=lanes, others=(1, 3))
    yield "lanes: a stream", case(lambda p: p.sharded("stream"), lanes=4)
    yield "lanes: memory", case(lambda p: p.sharded("memory").filter(kept), lanes=4)
    without, added = case(pipe, saved_at=2), case(pipe, saved_at=2, lanes=4)
    yield "lanes: added to a saved run", replace(added, earlier=without)


def _holders():
    def alone(make, ranks=2):
        return Case(make, ranks, 1, resumes={SAME_LAYOUT: Case(make, ranks)})

    def prepared(pipe, seat):
        stock = torch.utils.data.DataLoader(pipe(Place(*seat)), 3, collate_fn=list)
        return sp.prepare(stock, shuffle=True, seed=2)

    for name, (pipe, _) in MAIN_PIPES.items():
        yield f"holder: as_dataset, {name}", alone(lambda s, p=pipe: p(Place(*s)).as_dataset())
        yield (
            f"holder: as_node, {name}",
            alone(lambda s, p=pipe: NodeAsLoader(p(Place(*s)).as_node())),
        )
    for name, pipe in (("memory", Place.memory), ("gzipped", Place.gzipped)):
        yield f"holder: prepare, {name}", alone(partial(prepared, pipe), 1)
    yield "holder: no pipe", alone(lambda _: sp.DataLoader(Numbers(), 4, shuffle=True), 1)
    yield "holder: unsharded", case(lambda p: p.shuffled("memory").unsharded(), others=())


class _Pairs(dp.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for one in self.source:
            yield from (one, -one)


def _contents(pair):
    return pair[1].read()


def _datapipes():
    def numbers(place):
        return place.shard(dp.IterableWrapper(list(range(SIZE))).shuffle())

    def listed(place, name):
        return place.shard(dp.FileLister(str(place.folder / name)).shuffle())

    def keyed(place):
        return numbers(place).map(lambda one: (one, one % 5, [one, -one]))

    def weighted(place):
        inputs = {numbers(place): 2, numbers(place).map(lambda one: one + 100): 1}
        return dp.SampleMultiplexer(inputs, seed=3)

    pipes = {
        "shuffle": numbers,
        "set_seed": lambda p: p.shard(dp.IterableWrapper(range(SIZE)).shuffle().set_seed(7)),
        "classes": lambda p: dp.Filter(dp.Mapper(numbers(p), abs), kept),
        "batch, unbatch": lambda p: numbers(p).batch(4).in_batch_shuffle().unbatch(),
        "groupby": lambda p: numbers(p).groupby(lambda one: one % 4, buffer_size=12, group_size=3),
        "buckets": lambda p: numbers(p).filter(kept).bucketbatch(2, batch_num=3),
        "tokens": lambda p: numbers(p).map(document).max_token_bucketize(9, buffer_size=8),
        "shuffled_flatmap": lambda p: numbers(p).shuffled_flatmap(copies, buffer_size=3),
        "random_split": lambda p: p.shard(
            dp.IterableWrapper(range(SIZE)).random_split({"a": 2, "b": 1}, 3, target="a")
        ),
        "repeat, cycle": lambda p: numbers(p).repeat(2).cycle(2),
        "slice, flatten, drop": lambda p: keyed(p).drop(1).flatten().slice(0, 2),
        "unzip": lambda p: keyed(p).unzip(3)[2],
        "add_index": lambda p: numbers(p).map(lambda one: {"id": one}).add_index(),
        "threadpool_map": lambda p: numbers(p).threadpool_map(abs),
        "SampleMultiplexer": weighted,
        "zip_with_map": lambda p: numbers(p).zip_with_map(SequenceWrapper(range(9, 99)), abs),
        "a map-style pipe": lambda p: p.shard(SequenceWrapper(range(SIZE)).map(abs).shuffle()),
        "a class of one's own": lambda p: _Pairs(numbers(p)),
        "csv dicts": lambda p: listed(p, "csv").open_files().parse_csv_as_dict(),
        "decompress": lambda p: (
            listed(p, "txt_gz").open_files("b").decompress().readlines(return_path=False)
        ),
        "on_disk_cache": lambda p: (
            cached_files(p.folder, lambda _: "made anew").open_files().map(_contents)
        ),
    }
    for name, pipe in pipes.items():
        options = {"ranks": 1, "others": (), "batch_size": 1} if name == "on_disk_cache" else {}
        yield f"dialect: {name}", case(pipe, **options)


def _with_workers():
    def stateful(pipe, seat):
        dataset = pipe(Place(*seat)).as_dataset()
        return StatefulDataLoader(
            dataset, 3, collate_fn=list, num_workers=2, persistent_workers=True
        )

    def parts(place):
        source = sp.source(range(SIZE), part_sizes=PART_SIZES)
        return place.mixed_up(source, block_size=8).random_map(with_a_draw)

    pipes = MAIN_PIPES | {
        "parts": (parts, {}),
        "endless and packed": (mix("gzipped", after="pack", stop="never"), {"endless": True}),
    }
    for name, (pipe, options) in pipes.items():
        ranks = 2 if name == "uncounted" else 1
        saved = case(pipe, ranks=ranks, workers=2, others=(), saved_at=3, **options)
        other = case(pipe, saved_at=3, **options).resumes["3 ranks"]
        yield f"workers: {name}", replace(saved, resumes=saved.resumes | {"3 ranks": other})
    for name in ("counted", "uncounted"):
        pipe = MAIN_PIPES[name][0]
        resumes = {"2 workers": Case(partial(loader, pipe, workers=2), loads="all")}
        yield f"workers: added, {name}", replace(case(pipe), resumes=resumes)
        make = partial(stateful, pipe)
        row = Case(make, saved_at=3, resumes={SAME_LAYOUT: Case(make)})
        yield f"workers: StatefulDataLoader, {name}", row


_GROUPS = (
    *(_first_release, _readers, _columns, _packs, _holding, _subsets, _laps),
    *(_mixes, _changes, _moments, _holders, _datapipes),
)
CASES = {name: one for group in _GROUPS for name, one in group()}
CASES_WITH_WORKERS = dict(_with_workers())
