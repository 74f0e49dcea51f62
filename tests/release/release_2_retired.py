"""States that were saved with calls which the library has removed, and the calls that replace them.

Only the recorder runs a removed call. The tests load its states into the replacement.
"""

from copy import deepcopy
from dataclasses import replace
from functools import partial

from release_2_cases import case, document
from release_files import SIZE
from release_stages import kept

import shardpipes as sp
from shardpipes.datapipes import iter as dp


def _listed(module, place, name):
    return place.shard(module.FileLister(str(place.folder / name)).shuffle())


def _second(pair):
    return pair[1]


def _read(pair):
    return pair[1].read()


def _lines(paths):
    return paths.open_files().readlines(return_path=False)


def _paths(place):
    return sorted(map(str, (place.folder / "txt").iterdir()))


# Each takes the module that has `IterableWrapper` and `FileLister`, and a `Place`.
_CHAINS = {
    "a wrapped list": lambda m, p: p.shard(m.IterableWrapper(list(range(SIZE))).shuffle()),
    "a wrapped list, seeded": lambda m, p: p.mixed_up(m.IterableWrapper([*range(SIZE)])),
    "a wrapped list, filtered": lambda m, p: p.shard(m.IterableWrapper([*range(SIZE)])).filter(
        kept
    ),
    "a wrapped stream": lambda m, p: p.shard(
        m.IterableWrapper(lambda: range(SIZE)).shuffle(buffer_size=7)
    ),
    "wrapped paths": lambda m, p: _lines(p.shard(m.IterableWrapper(_paths(p)).shuffle())),
    "readlines": lambda m, p: _lines(_listed(m, p, "txt")),
    "readlines, shuffled": lambda m, p: _lines(_listed(m, p, "txt")).shuffle(buffer_size=5),
    "readlines, then the shard": lambda m, p: p.shard(
        _lines(m.FileLister(str(p.folder), "[135].txt", recursive=True)).header(30)
    ),
    "readlines with paths": lambda m, p: (
        _listed(m, p, "txt").open_files().readlines(skip_lines=1).map(_second)
    ),
    "parse_csv": lambda m, p: _listed(m, p, "csv").open_files().parse_csv(skip_lines=1),
    "parse_json_files": lambda m, p: (
        _listed(m, p, "json").open_files().parse_json_files().flatmap(lambda pair: pair[1]["data"])
    ),
    "load_from_tar": lambda m, p: _listed(m, p, "tar").open_files("b").load_from_tar().map(_read),
    "load_from_zip": lambda m, p: _listed(m, p, "zip").open_files("b").load_from_zip().map(_read),
    "webdataset": lambda m, p: (
        _listed(m, p, "tar")
        .open_files("b")
        .load_from_tar()
        .webdataset()
        .map(lambda sample: sample[".id"].read())
    ),
}


def _tokens_of(rows):
    """The two spellings of `pack` give the same tokens, and tell documents apart in other ways."""
    rows = (row["input_ids"] if isinstance(row, dict) else row[0] for row in rows)
    return [list(map(int, row)) for row in rows]


def _replaced(old, new, **options):
    return replace(case(old, **options), resumes=case(new, **options).resumes)


def _cases():
    for name, chain in _CHAINS.items():
        yield name, _replaced(partial(chain, sp), partial(chain, dp))

    # These two need more than another import. The DataPipes' wrapper copies items in a stage that
    # a state names, and it has that stage for a list, but not for a range.
    yield (
        "open_files on sp.source",
        _replaced(
            lambda p: _lines(p.shard(sp.source(_paths(p)))),
            lambda p: _lines(p.shard(dp.IterableWrapper(_paths(p), deepcopy=False))),
        ),
    )
    yield (
        "a wrapped range",
        _replaced(
            lambda p: p.shard(sp.IterableWrapper(range(SIZE)).shuffle()),
            lambda p: p.shard(dp.IterableWrapper(range(SIZE)).map(deepcopy).shuffle()),
        ),
    )

    def packed(place, **options):
        return place.sharded("gzipped").map(document).pack(8, **options)

    for name, options in {
        "plain": {},
        "overlap": {"overlap": 2, "drop_last": True},
        "whole documents": {"split": False},
    }.items():
        old = partial(packed, boundaries=True, **options)
        new = partial(packed, positions=True, **options)
        yield f"boundaries, {name}", _replaced(old, new, collate_fn=_tokens_of)


RETIRED_CASES = {f"retired: {name}": one for name, one in _cases()}
