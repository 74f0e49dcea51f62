"""Resumes that the table lacks: other layouts, other moments, and other holders of a state."""

from dataclasses import replace
from functools import partial

from release_replay import Case
from release_sources import Numbers
from release_table import Row
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp

_COUNTED = [
    ("range", "auto", "none"),
    ("range", "buffer", "random_map"),
    ("part_sizes", "py1b", "none"),
    ("part_sizes", "py1e", "local_shuffle"),
    ("part_sizes", "fixed lanes", "enumerate"),
    ("indexed lines", "none", "remainder pad"),
    ("indexed tar", "py2s", "remainder drop"),
    ("counted lines", "auto", "cycle"),
    ("counted lines", "py1br", "mix until all"),
    ("parquet", "py1s", "concat"),
    ("parquet", "none", "none"),
]
_UNCOUNTED = [
    ("generator", "buffer", "pack"),
    ("stateful stream", "none", "ResumableStage"),
    ("uncounted lines", "py1b", "filter"),
    ("uncounted lines", "py1e", "mix until all"),
    ("FileLister webdataset", "auto", "local_shuffle"),
]
_SOME = _COUNTED[::4] + _UNCOUNTED


class NodeAsLoader:
    def __init__(self, node):
        self._node, self._loaded = node, None
        self.state_dict, self.set_epoch = node.state_dict, node.set_epoch

    def load_state_dict(self, state):
        self._loaded = state

    def __iter__(self):
        state, self._loaded = self._loaded, None
        self._node.reset(state)
        return iter(self._node)


def _named(purpose, row):
    return f"{purpose}: {row.name}"


def _elastic(pipes, saving, resuming, batch_size):
    for names in pipes:
        row, other = Row(*names, *saving), Row(*names, *resuming)
        resumed_by = Case(partial(other.loader, batch_size=batch_size), other.ranks)
        purpose = f"onto {other.ranks}x{other.workers} in batches of {batch_size}"
        yield _named(purpose, row), Case(row.loader, row.ranks, 1, 2, resumed_by=resumed_by)


def _at_the_ends():
    for names in _SOME:
        row, other = Row(*names), Row(*names, ranks=3)
        yield _named("before the first batch", row), Case(row.loader, epoch=1, saved_at=0)
        yield _named("on the last batch", row), Case(row.loader, saved_at=1.0)
        after = Case(row.loader, saved_at=0, after_the_loop=True)
        yield _named("after the loop", row), after
        yield _named("after the loop, onto 3x0", row), replace(after, resumed_by=other.case())


def _from_another_ranks_state():
    for names in _UNCOUNTED:
        row = Row(*names, ranks=2)
        yield _named("from rank 0's state", row), replace(row.case(), resumed_by=row.case())


def _for_torchdata():
    for names in _COUNTED + _UNCOUNTED:
        for row in (Row(*names), Row(*names, ranks=2)):
            yield _named("as_dataset", row), replace(row.case(), make=partial(_dataset, row))
            yield _named("as_node", row), replace(row.case(), make=partial(_node, row))


def _dataset(row, seat):
    return row.pipe(seat).as_dataset()


def _node(row, seat):
    return NodeAsLoader(row.pipe(seat).as_node())


def _stateful_loader(row, seat):
    return StatefulDataLoader(
        _dataset(row, seat), 4, collate_fn=list, num_workers=row.workers, persistent_workers=True
    )


def _collated():
    """These gather whole columns, and make no rows."""
    for source in ("array", "named arrays", "unnamed arrays", "parquet", "Digits"):
        row = Row(source, "auto", "none", ranks=2)
        make = partial(lambda row, seat: sp.DataLoader(row.pipe(seat), 7, drop_last=True), row)
        yield _named("default collate, drop_last", row), Case(make, row.ranks)


def _described_at_length(seat):
    """The state shortens a `data` or `pipe` text of over 300 characters with a hash."""
    inputs = [sp.source(range(size)).shuffle(seed=size).header(size - 1) for size in range(5, 20)]
    return sp.mix(inputs, range(1, 16), stop="all").sharding_filter(rank=0, world_size=1)


SCENARIOS = {
    **dict(_elastic(_COUNTED, (2, 0), (3, 0), 5)),
    **dict(_elastic(_COUNTED, (3, 0), (1, 0), 4)),
    **dict(_at_the_ends()),
    **dict(_from_another_ranks_state()),
    **dict(_for_torchdata()),
    **dict(_collated()),
    "long description, counted": Case(lambda seat: sp.DataLoader(_described_at_length(seat), 8)),
    "long description, uncounted": Case(
        lambda seat: sp.DataLoader(_described_at_length(seat).filter(bool), 8)
    ),
    "a data set that is no pipe": Case(lambda seat: sp.DataLoader(Numbers(), 4, shuffle=True)),
    "a shuffle from the loader": Case(
        lambda seat: sp.DataLoader(sp.read_lines(seat.folder / "txt_gz"), 4, shuffle=True)
    ),
    "no batch size": Case(
        lambda seat: sp.DataLoader(sp.source(range(30)).shuffle().batch(4).collate(), None)
    ),
}

SCENARIOS_WITH_WORKERS = {
    **dict(_elastic(_COUNTED[2:4], (1, 2), (2, 0), 3)),
    **dict(_elastic(_COUNTED[7:9], (2, 0), (1, 2), 5)),
    **{
        _named("StatefulDataLoader", row): Case(partial(_stateful_loader, row), saved_at=3)
        for row in (Row(*_COUNTED[2], workers=2), Row(*_UNCOUNTED[2], workers=2))
    },
}
