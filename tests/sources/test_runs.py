"""`shuffle(algo="runs")`."""

import gzip
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import index, write_shards
from helpers import consumer, flat, opened, simulate
from servers import http_server
from shardpipes.formats.csv import Csv
from shardpipes.order.runs import Runs
from shardpipes.sources.files import seeking
from shardpipes.storage.store import Store


@given(st.integers(0, 9), st.integers(0, 6000), st.integers(1, 9000))
def test_it_is_a_permutation(key, total, block):
    assert sorted(Runs(key, total, block)(np.arange(total))) == list(range(total))


def test_a_vast_order_is_made_of_runs_from_everywhere_and_new_in_each_epoch():
    pipe = sp.source(range(10**12)).shuffle(algo="runs", block_size=25_600).sharding_filter()
    first, second = (
        np.sort(list(islice(opened(pipe, 0, 1, epoch=epoch), 25_600))) for epoch in (0, 1)
    )
    assert (np.diff(first) > 1).sum() <= 257
    assert len(set(first * 100 // 10**12)) == 100
    assert not set(first) & set(second)


def labels_in_a_batch(batches):
    return np.mean([len({row["label"] for row in batch}) for batch in batches if len(batch) == 256])


def test_sorted_remote_files_mix_well_for_about_their_own_bytes(tmp_path):
    (data := tmp_path / "data").mkdir()
    for label in range(100):
        rows = ({"id": label * 400 + n, "label": label, "text": "x" * 2000} for n in range(400))
        (data / f"{label:03}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    index(data, tmp_path / "index")
    with http_server(tmp_path) as served:
        source = sp.read_jsonl(served.url + "/data/{000..099}.jsonl", index=served.url + "/index")
        by_rank = simulate(source.shuffle().sharding_filter().batch(256), 2)
        assert served.sent <= 1.1 * sum(path.stat().st_size for path in data.iterdir())
        assert served.count("GET") < 2000
    assert sorted(row["id"] for row in flat(by_rank)) == list(range(40_000))
    assert len(by_rank[0]) == len(by_rank[1])
    assert min(map(labels_in_a_batch, by_rank)) >= 0.85 * 92


@pytest.mark.parametrize("block_size", [None, 2000])
@pytest.mark.parametrize("ranks", [1, 8, 48])
def test_any_layout_mixes_well(ranks, block_size):
    source = sp.source(range(100_000)).map(lambda n: {"label": n // 1000})
    pipe = source.shuffle(algo="runs", block_size=block_size).sharding_filter().batch(256)
    assert labels_in_a_batch(consumer(pipe, ranks - 1, ranks)) >= 0.85 * 92


def test_it_resumes_on_another_layout(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(3000)))

    def loaders(ranks):
        pipe = sp.read_lines(tmp_path).map(int).shuffle(algo="runs", block_size=600)
        return [
            sp.DataLoader(pipe.sharding_filter(rank=r, world_size=ranks), 50) for r in range(ranks)
        ]

    before, after = loaders(2), loaders(3)
    seen = [list(islice(loader, 11)) for loader in before]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    rest = list(map(list, after))
    assert (sorted(flat(seen + rest)), len(set(map(len, rest)))) == (list(range(3000)), 1)


def test_records_far_above_the_mean_size_are_fetched_a_few_at_a_time(tmp_path, monkeypatch):
    lines = ["a"] * 20_000 + [f"{n:<20000}" for n in range(50)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    sizes, fetch = [], Store.fetch
    monkeypatch.setattr(Store, "fetch", lambda *a: sizes.append(a[3] - a[2]) or fetch(*a))
    monkeypatch.setattr(seeking, "_BYTES_AT_ONCE", 50_000)
    assert sorted(sp.read_lines(tmp_path).shuffle(algo="runs")) == sorted(lines)
    assert max(sizes) <= 70_001


@pytest.mark.parametrize("released", [False, True])
def test_the_header_of_a_remote_csv_file_is_fetched_once(tmp_path, monkeypatch, released):
    monkeypatch.setattr(seeking, "_MOST_RANGE_BYTES", 2000)
    with monkeypatch.context() as patch:
        if released:
            patch.setattr(Csv, "scan_version", 1)
        folder = index(write_shards(tmp_path / "data", [2000], "csv"), tmp_path / "index")
    with http_server(tmp_path / "data", latency=0.02) as served:
        pipe = sp.read_csv(f"{served.url}/shard-000.csv", index=folder, cache_limit=0)
        assert len(list(pipe.shuffle())) == 2000
        assert served.sent <= 2 * (tmp_path / "data/shard-000.csv").stat().st_size


@pytest.mark.exhaustive
def test_parquet_takes_row_groups_from_all_files(tmp_path):
    for label in range(20):
        noise = [np.random.default_rng([label, n]).bytes(4000) for n in range(400)]
        table = pa.table({"label": [label] * 400, "noise": noise})
        pq.write_table(
            table, tmp_path / f"{label:02}.parquet", row_group_size=10, write_statistics=False
        )
    with http_server(tmp_path) as served:
        source = sp.read_parquet(served.url + "/{00..19}.parquet")
        batches = consumer(source.shuffle(algo="runs").sharding_filter().batch(256), 0, 10)
        assert served.sent <= 0.15 * sum(path.stat().st_size for path in tmp_path.iterdir())
    assert labels_in_a_batch(batches) > 17


def test_files_without_counts_name_the_index(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n"))
    with pytest.raises(ValueError, match="shardpipes index"):
        sp.read_lines(tmp_path).shuffle(algo="runs")
