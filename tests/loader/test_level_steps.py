"""sp.DataLoader gives real ranks equal steps with every sample once, and needs no options."""

import threading
from collections import Counter
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import get_worker_info

import shardpipes as sp
from file_helpers import write_shards
from helpers import flat, run_ranks


def in_lockstep(loader, group=None):
    """The batches of a loop with a collective in each step, which hangs if the ranks are uneven."""
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1), group=group)
        batches.append(flat(batch))
    return batches


def assert_level(by_rank, expected):
    assert len({len(batches) for batches in by_rank}) == 1
    assert all(chain(*by_rank))
    assert sorted(flat(list(by_rank))) == sorted(expected)


def numbers(size=200, **sharding):
    return (
        sp.source(range(size), part_sizes=[size // 4] * 4)
        .shuffle(algo="py1s")
        .sharding_filter(**sharding)
    )


def lopsided(size=200, **sharding):
    return numbers(size, **sharding).filter(lambda x: x < size // 4 or x % 7 == 0)


def fails_on_some(x):
    return x // (x % 9 > 0 or x > 60)


def pipes(folder):
    """Each pipe with its loader's batch size."""
    files = sp.read_jsonl(folder).shuffle().sharding_filter().map(lambda row: row["id"])
    mixed = sp.mix({"a": sp.source(range(90)), "b": sp.source(range(90, 99))}, {"a": 9, "b": 1})
    return {
        "filter": (lopsided(), 4),
        "pairs": (lopsided(), 2),
        "one rank has all": (numbers().filter(lambda x: x < 23), 2),
        "a sample for each rank": (numbers().filter(lambda x: x < 3), 8),
        "nothing": (numbers().filter(lambda x: False), 8),
        "flatmap": (numbers().flatmap(lambda x: [x] * (x // 60)), 5),
        "skips": (numbers().map(fails_on_some, on_error="skip"), 4),
        "compressed": (files, 3),
        "mix": (mixed.shuffle(buffer_size=9).sharding_filter().filter(lambda x: x % 3), 4),
        "stream": (sp.source(lambda: range(101)).sharding_filter().filter(lambda x: x % 3), 4),
        "batch": (lopsided().batch(6).collate().prefetch(2), None),
        "buckets": (lopsided().bucketbatch(4, batch_num=3, sort_key=sorted), None),
        "tokens": (lopsided().max_token_bucketize(9, len_fn=lambda x: 1 + x % 3), None),
    }


@pytest.mark.filterwarnings("ignore:shardpipes. (skipped|this worker skipped)")
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {}),
        (3, {}),
        (3, {"num_workers": 2}),
        (2, {"num_workers": 3, "worker_type": "thread"}),
        (3, {"lanes": 4}),
        (3, {"lanes": 1}),
    ],
)
def test_every_kind_of_pipe_is_levelled(ranks, options, tmp_path):
    write_shards(tmp_path, [70, 5, 21], "jsonl", ".gz")

    def body(rank):
        epochs = {}
        for name, (pipe, size) in pipes(tmp_path).items():
            loader = sp.DataLoader(pipe, size, **options)
            epochs[name] = in_lockstep(loader), loader.stats()["repeated"]
        return epochs

    results = run_ranks(ranks, body)
    for name, (pipe, size) in pipes(tmp_path).items():
        by_rank, repeated = zip(*(epochs[name] for epochs in results), strict=True)
        assert not any(repeated), name
        assert_level(by_rank, flat(list(pipe)))
        assert all(len(batch) <= (size or 9) for batch in chain(*by_rank))


def test_packs_keep_every_token_in_each_epoch():
    def body(rank):
        pipe = lopsided().map(lambda x: torch.full((1 + x % 5,), x + 1)).pack(7, pad=0)
        loader = sp.DataLoader(pipe, 3, num_workers=2, persistent_workers=True)
        return [in_lockstep(loader) for _ in range(2)]

    expected = Counter({x + 1: 1 + x % 5 for x in lopsided()})
    for by_rank in zip(*run_ranks(3, body), strict=True):
        assert len(set(map(len, by_rank))) == 1
        assert Counter(filter(None, flat(list(by_rank)))) == expected


def test_table_rows_are_levelled_without_changing_their_form(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    for number, rows in enumerate((range(50), range(50, 57))):
        parquet.write_table(pyarrow.table({"id": list(rows)}), tmp_path / f"{number}.parquet")

    def body(rank):
        table = sp.read_parquet(tmp_path, filters=[("id", ">", 3)]).sharding_filter()
        loaders = sp.DataLoader(table, 4), sp.DataLoader(table.batch(4).columns(), None)
        return [[batch["id"].tolist() for batch in loader] for loader in loaders]

    for by_rank in zip(*run_ranks(3, body), strict=True):
        assert_level(by_rank, range(4, 57))


@pytest.mark.parametrize(("size", "count"), [(1, 7), (None, 7), (4, 2)])
def test_the_remainder_decides_where_no_cut_can_level(size, count):
    def body(rank):
        results = []
        for shuffle, remainder in [(True, "auto"), (False, "auto"), (True, "keep")]:
            pipe = numbers(remainder=remainder).filter(lambda x: x < count)
            loader = sp.DataLoader(pipe, size, shuffle=shuffle)
            results.append((list(map(flat, loader)), loader.stats()["repeated"]))
        loader = sp.fullsync(
            sp.DataLoader(numbers().filter(lambda x: x < count), size, shuffle=False)
        )
        return [*results, (in_lockstep(loader), loader.stats()["repeated"])]

    for pads, results in zip(
        [True, False, False, True], zip(*run_ranks(3, body), strict=True), strict=True
    ):
        by_rank, repeated = zip(*results, strict=True)
        samples, steps = flat(list(by_rank)), list(map(len, by_rank))
        assert set(samples) == set(range(count))
        assert len(samples) - count == sum(repeated) == (-count % 3 if pads else 0)
        assert max(steps) - min(steps) == (0 if pads else 1)


def test_drop_last_leaves_only_full_steps():
    by_rank = run_ranks(3, lambda _: in_lockstep(sp.DataLoader(lopsided(), 4, drop_last=True)))
    samples = flat(by_rank)
    assert {len(batch) for batch in chain(*by_rank)} == {4}
    assert 0 <= len(list(lopsided())) - len(set(samples)) < 3 * 3 + 2 * 4 + 1
    assert len(set(samples)) == len(samples)


def test_the_last_batches_are_collated_by_a_worker():
    def collate(samples):
        assert get_worker_info() is not None
        return [sample.pop("x") for sample in samples]

    def body(rank):
        rows = lopsided().map(lambda x: {"x": x})
        return in_lockstep(sp.DataLoader(rows, 4, num_workers=1, collate_fn=collate))

    assert_level(run_ranks(2, body), lopsided())


def test_samples_that_cannot_be_pickled_are_collated_where_they_are():
    def body(rank):
        rows = lopsided().map(lambda x: (x, threading.Lock()))
        loader = sp.DataLoader(rows, 4, collate_fn=lambda rows: [x for x, _ in rows])
        return in_lockstep(loader)

    by_rank = run_ranks(2, body)
    assert len(by_rank[0]) == len(by_rank[1])
    assert set(flat(by_rank)) == set(lopsided())


def test_a_batch_beyond_the_stores_limit_is_handed_over_and_a_row_travels_alone():
    table = torch.arange(12 * 1_300_000, dtype=torch.int32).view(12, -1)

    def body(rank):
        rows = sp.source(range(24)).sharding_filter().filter(lambda x: x % 2)
        batches = list(sp.DataLoader(rows.map(lambda x: table[x // 2]), 2, collate_fn=list))
        assert all(row.equal(table[row[0] // len(row)]) for row in chain(*batches))
        if rank == 0:
            assert all(row.untyped_storage().nbytes() == row.nbytes for row in chain(*batches))
        return [[int(row[0]) // len(row) for row in batch] for batch in batches]

    assert_level(run_ranks(2, body), range(12))


@pytest.mark.parametrize("by_mesh", [True, False])
def test_tensor_parallel_peers_get_the_same_levelled_batches(by_mesh):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        sharding = {"group": mesh["data"]} if by_mesh else {"rank": rank // 2, "world_size": 2}
        loader = sp.DataLoader(lopsided(**sharding), 4)
        return in_lockstep(loader)

    by_rank = run_ranks(4, body)
    assert (by_rank[0], by_rank[2]) == (by_rank[1], by_rank[3])
    assert_level(by_rank[::2], lopsided())


def test_a_group_is_levelled_though_its_size_does_not_divide_the_worlds():
    def body(rank):
        group = dist.new_group([1, 2])
        return in_lockstep(sp.DataLoader(lopsided(group=group), 4), group) if rank else None

    assert_level(run_ranks(3, body)[1:], lopsided())


def test_ranks_with_an_epoch_each_are_levelled():
    def body(rank):
        pipe = numbers(distribution="random_seed_offset").header(60).filter(lambda x: x % 3)
        return list(pipe), in_lockstep(sp.DataLoader(pipe, 4))

    own, by_rank = zip(*run_ranks(3, body), strict=True)
    assert_level(by_rank, flat(list(own)))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_with_gradient_accumulation(kind):
    def body(rank):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        batches = []
        for step, batch in enumerate(sp.DataLoader(lopsided(), 3, num_workers=1), 1):
            if kind == "ddp":
                model.require_backward_grad_sync = step % 3 == 0
            else:
                model.set_requires_gradient_sync(step % 3 == 0)
            model(batch.float()[:, None]).sum().backward()
            batches.append(flat(batch))
        return batches

    assert_level(run_ranks(2, body), lopsided())
