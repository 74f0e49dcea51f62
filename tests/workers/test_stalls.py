"""A sample that hangs or raises is named, with its stage."""

import gzip
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import Dataset, Subset

import shardpipes as sp
from shardpipes.workers import stalls

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}]
released = threading.Event()


@pytest.fixture(autouse=True)
def release_stuck_threads():
    released.clear()
    yield
    released.set()


def number_of(item):
    return item["id"] if isinstance(item, dict) else item


def fails(item):
    if number_of(item) == 13:
        raise KeyError("bad")
    return item


def hangs(item):
    if item == 13:
        released.wait(30)
    return item


class Rows(Dataset):
    def __init__(self, change=int):
        self.change = change

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.change(index)


def note_of(items):
    with pytest.raises(KeyError) as caught:
        list(items)
    [note] = caught.value.__notes__
    return note


def numbers():
    yield from range(10, 30)


@pytest.mark.parametrize(
    ("pipe", "place"),
    [
        (sp.source(range(10, 30)).shuffle(), "index 3 of source(range)"),
        (sp.source(list(range(20))).shuffle().filter(bool), "index 13 of source(list)"),
        (sp.source(Rows()).shuffle().flatmap(lambda x: [0, x]), "index 13 of source(Rows)"),
        (sp.source(Subset(Rows(), range(5, 20))).shuffle(), "index 8 of source(Subset)"),
        (sp.source(range(9)).concat(sp.source([9, 13])).shuffle(), "index 1 of source(list)"),
        (sp.source(numbers), "item 3 of source(numbers)"),
    ],
)
def test_the_note_on_an_error_names_the_samples_place(pipe, place):
    loader = sp.DataLoader(pipe.sharding_filter().map(fails), 4)
    assert note_of(loader).endswith(f"stage map(fails), at {place}")
    assert note_of(pipe.filter(fails)).endswith(f"stage filter(fails), at {place}")


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_the_note_names_the_file_and_the_record(tmp_path, suffix):
    for name, ids in {"a": range(8), "b": range(8, 20)}.items():
        path, text = tmp_path / f"{name}.{suffix}", "".join(f'{{"id": {n}}}\n' for n in ids)
        if suffix == "parquet":
            pq.write_table(pa.table({"id": list(ids)}), path, row_group_size=3)
        else:
            path.write_bytes(gzip.compress(text.encode()) if "gz" in suffix else text.encode())
    read, unit = (sp.read_parquet, "row") if suffix == "parquet" else (sp.read_jsonl, "record")
    pipe = read(tmp_path).shuffle().sharding_filter().map(fails).batch(3)
    assert note_of(pipe).endswith(f"at {unit} 5 of {tmp_path}/b.{suffix}")


def test_after_a_buffer_the_note_shows_the_item_and_claims_no_place_for_it():
    pipe = sp.source(numbers).shuffle(buffer_size=5).flatmap(lambda x: [fails(x)])
    assert re.search(r"at the item 13, after reading item \d+ of source", note_of(pipe))


@pytest.mark.parametrize("options", WORKERS)
def test_a_timeout_names_the_stage_and_the_sample_and_loses_nothing(options):
    pipe = sp.source(range(20)).sharding_filter().map(hangs, on_error="skip")
    loader, seen = sp.DataLoader(pipe, 2, timeout=1, collate_fn=list, **options), []
    doing = r"timed out after 1 seconds: .* stage map\(hangs\), at index 13 of source\(range\)"
    with pytest.raises(RuntimeError, match=doing):
        seen.extend(chain.from_iterable(loader))
    released.set()
    loader.load_state_dict(loader.state_dict())
    assert sorted(sum(loader, seen)) == list(range(20))


@pytest.mark.parametrize(
    ("data", "doing"),
    [
        (Rows(hangs), r"source\(Rows\), at index 13,"),
        (lambda: map(hangs, range(20)), r"source\(<lambda>\), after item 12 "),
    ],
)
def test_a_timeout_names_the_place_in_a_source_that_hangs(data, doing):
    with pytest.raises(RuntimeError, match=doing):
        list(sp.DataLoader(sp.source(data), 2, timeout=0.2))


def test_a_worker_that_holds_the_gil_is_asked_by_a_signal():
    pipe = sp.source(["a" * 99]).map(lambda text: re.match("(a+)+b", text))
    with pytest.raises(RuntimeError, match=r"stage map\(<lambda>\), at index 0"):
        list(sp.DataLoader(pipe, timeout=0.2, num_workers=1))


def test_a_timeout_ends_a_loop_in_a_thread_that_is_not_the_main_one():
    def spins(item):
        while not released.wait(0.01):
            pass

    loader = sp.DataLoader(sp.source(range(4)).map(spins), timeout=0.2)
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match=r"map\(spins\)"):
        pool.submit(list, loader).result(30)


def test_the_time_between_two_batches_does_not_count():
    loader = sp.DataLoader(range(2), timeout=0.3)
    assert len([time.sleep(0.4) for _ in loader]) == 2


@pytest.mark.parametrize("options", WORKERS)
def test_a_long_wait_warns_and_goes_on(options, monkeypatch):
    def slow(item):
        return item if item != 3 else time.sleep(1) or item

    monkeypatch.setattr(stalls, "SECONDS_TO_WARNING", 0.5)
    loader = sp.DataLoader(sp.source(range(6)).map(slow), None, **options)
    with pytest.warns(sp.ShardpipesWarning, match=r"not come for 0.5 .* map\(slow\), at index 3"):
        assert list(loader) == list(range(6))
