"""Orders that come with no state: of a pipe alone, of torch's loader, and of `sp.prepare`."""

from functools import partial

import torch
from release_files import SIZE
from release_replay import summary
from release_sources import Numbers, Seat
from release_table import Row
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

import shardpipes as sp
from helpers import run_ranks

_PIPES = [
    ("range", "auto", "none"),
    ("range", "naive", "random_map"),
    ("range", "none", "random_map"),
    ("part_sizes", "py1b", "local_shuffle"),
    ("generator", "auto", "bucketbatch"),
    ("indexed lines", "auto", "mix until first"),
    ("counted lines", "auto", "cycle"),
    ("uncounted lines", "auto", "mix until all"),
    ("parquet", "auto", "batch"),
    ("FileLister lines", "auto", "shuffle after flatmap"),
    ("ImageFolder", "auto", "none"),
]


def _two_epochs(loader):
    return [list(loader), list(loader)]


def _direct(row, folder):
    return _two_epochs(row.pipe(Seat(folder, row.ranks - 1, row.ranks)))


def _stock(row, folder, *, epoch=None, **options):
    pipe = row.pipe(Seat(folder, row.ranks - 1, row.ranks))
    if epoch is not None:
        pipe.set_epoch(epoch)
    return _two_epochs(DataLoader(pipe, 4, collate_fn=list, num_workers=row.workers, **options))


def _prepared(make_loader, folder, **options):
    return _two_epochs(sp.prepare(make_loader(folder), **options))


def _sampler():
    return SubsetRandomSampler(range(0, SIZE, 2))


_PREPARED = {
    "in order": partial(_prepared, lambda _: DataLoader(Numbers(), 4)),
    "shuffled": partial(_prepared, lambda _: DataLoader(Numbers(), 4, shuffle=True)),
    "seeded": partial(_prepared, lambda _: DataLoader(Numbers(), 4), shuffle=True, seed=5),
    "padded": partial(_prepared, lambda _: DataLoader(Numbers(), 4, True), remainder="pad"),
    "dropped": partial(_prepared, lambda _: DataLoader(Numbers(), 4, True), remainder="drop"),
    "drop_last": partial(_prepared, lambda _: DataLoader(Numbers(), 4, True, drop_last=True)),
    "unsharded": partial(_prepared, lambda _: DataLoader(Numbers(), 4, True), shard=False),
    "a sampler": partial(_prepared, lambda _: DataLoader(Numbers(), 4, sampler=_sampler())),
    "a batch sampler": partial(
        _prepared,
        lambda _: DataLoader(Numbers(), batch_sampler=list(BatchSampler(range(SIZE), 5, False))),
    ),
    "a pipe": partial(
        _prepared, lambda _: DataLoader(sp.source(range(SIZE)), 4), shuffle=True, seed=2
    ),
    "a pipe of files": partial(
        _prepared, lambda folder: DataLoader(sp.read_lines(folder / "txt_gz"), 4, shuffle=True)
    ),
}


def _on_two_ranks(folder):
    def body(rank):
        torch.manual_seed(rank)  # rank 0's seed must decide
        stock = DataLoader(sp.source(range(SIZE)).shuffle().sharding_filter(), 4)
        orders = [_two_epochs(stock), *(order(folder) for order in _PREPARED.values())]
        return list(map(summary, orders))

    return run_ranks(2, body)


def _orders():
    for names in _PIPES:
        alone, last_rank = Row(*names), Row(*names, ranks=2)
        yield f"direct: {last_rank.name}", partial(_direct, last_rank)
        yield f"manual_seed: {alone.name}", partial(_stock, alone)
        yield f"manual_seed: {last_rank.name}", partial(_stock, last_rank)
        yield f"set_epoch: {last_rank.name}", partial(_stock, last_rank, epoch=3)
    for source in ("range", "uncounted lines", "generator", "ImageFolder"):
        row = Row(source, "none", "none")
        yield f"shuffle=True: {row.name}", partial(_stock, row, shuffle=True)
    for name, order in _PREPARED.items():
        yield f"prepare: {name}", order


def _orders_with_processes():
    for names in (_PIPES[0], _PIPES[3], _PIPES[7]):
        row = Row(*names, workers=2)
        yield f"manual_seed: {row.name}", partial(_stock, row)
        yield f"set_epoch: {row.name}", partial(_stock, row, epoch=3, persistent_workers=True)
    yield "manual_seed and prepare on two ranks", _on_two_ranks


ORDERS = dict(_orders())
ORDERS_WITH_PROCESSES = dict(_orders_with_processes())


def summarise_orders(orders, folder):
    summaries = {}
    with torch.random.fork_rng(devices=[]):
        for name, order in orders.items():
            torch.manual_seed(11)
            summaries[name] = summary(order(folder))
    return summaries
