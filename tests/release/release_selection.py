"""Which rows of the table the recorder keeps. The full product would take minutes to check.

Each `_needs_*` function names the combinations that a row covers. Rows are chosen until every
combination that the release accepts is covered.
"""

import hashlib
from itertools import product

from release_sources import LONG_SOURCES, SOURCES
from release_stages import ENDLESS_STAGES, SHUFFLES, STAGES
from release_table import Row

_WAYS_TO_READ = (
    *("range", "part_sizes", "generator", "stateful stream", "indexed lines", "counted lines"),
    *("uncounted lines", "parquet", "FileLister lines"),
)
_FULLY_CROSSED = ("part_sizes", "uncounted lines", "generator")
_QUICK_LONG_SOURCES = ("long part_sizes", "long generator", "long uncounted lines")
_STAGES_WITH_ROUNDS = ("none", "local_shuffle", "random_split", "mix until first", *ENDLESS_STAGES)
# These show little on one rank.
_STAGES_OF_THE_SPLIT = ("remainder pad", "remainder drop", "by file", "random_seed_offset")


def select(try_to_record):
    """The records that every run checks, and the further ones that only a full run does."""
    short = _rows(SOURCES, STAGES, [(1, 0), (2, 0), (3, 0)])
    forking = _rows(SOURCES, STAGES, [(1, 2), (2, 2), (1, 3)])
    long = _rows(LONG_SOURCES, _STAGES_WITH_ROUNDS, [(1, 0), (2, 0)])
    quick_long = [row for row in long if row.source in _QUICK_LONG_SOURCES]
    usual = (
        _cover(short, _needs_of_every_run, try_to_record)
        | _cover(quick_long, _needs_at_length, try_to_record)
        | _cover(forking, _needs_with_workers, try_to_record)
    )
    further = _cover(short, _needs_of_a_full_run, try_to_record, usual)
    return usual, further | _cover(long, _needs_at_length, try_to_record, usual)


def _needs_of_every_run(row):
    needs = {(row.source, "shuffle", row.shuffle), (row.shuffle, row.stage)}
    needs |= {(row.source, row.ranks > 1), (row.stage, row.ranks > 1)}
    if row.source in _WAYS_TO_READ:
        needs |= {(row.source, "stage", row.stage), (row.source, row.ranks)}
    if row.source in _FULLY_CROSSED:
        needs |= {(row.source, "shuffle", row.shuffle, row.ranks > 1)}
        needs |= {(row.source, "stage", row.stage, "several")} if row.ranks > 1 else set()
    return needs


def _needs_of_a_full_run(row):
    needs = {(row.source, "stage", row.stage), (row.source, "shuffle", row.shuffle, row.ranks > 1)}
    if row.source in _WAYS_TO_READ:
        needs |= {(row.source, "stage", row.stage, row.ranks > 1), (row.stage, row.ranks)}
        needs.add((row.source, row.shuffle, row.stage))
    return needs


def _needs_at_length(row):
    return {(row.source, "shuffle", row.shuffle), (row.source, "stage", row.stage)}


def _needs_with_workers(row):
    needs = {("source", row.source), ("stage", row.stage), (row.ranks, row.workers)}
    if row.source in _FULLY_CROSSED:
        needs.add((row.source, row.shuffle))
    return needs


def _rows(sources, stages, layouts):
    rows = (Row(*names, *layout) for *names, layout in product(sources, SHUFFLES, stages, layouts))
    return sorted(filter(_is_worth_its_time, rows), key=_turn)


def _is_worth_its_time(row):
    if row.stage in _STAGES_OF_THE_SPLIT:
        return row.ranks > 1
    # A counted cycle plans thousands of samples at once, which is slow if its laps are short.
    words = ("long", "generator", "stateful", "presharded", "uncounted", "skipping", "FileLister")
    return row.stage not in ENDLESS_STAGES or any(word in row.source for word in words)


def _turn(row):
    """At random, but leaning to few ranks, as each costs as much again."""
    return int.from_bytes(hashlib.sha256(row.name.encode()).digest()[:4]) * row.ranks


def _cover(rows, needs_of, try_to_record, recorded_already=()):
    """Greedily, taking first the rows that add most."""
    covered = {need for row in rows if row.name in recorded_already for need in needs_of(row)}
    records, refused = {}, set()
    for least in range(8, 0, -1):
        for row in rows:
            if row in refused or len(needs_of(row) - covered) < least:
                continue
            if recorded := try_to_record(row):
                records[row.name] = recorded
                covered |= needs_of(row)
            else:
                refused.add(row)
    return records
