"""h5py and Zarr arrays in `sp.from_arrays` and `sp.source`."""

import hashlib
import io
import json
import pickle
import shutil
import tracemalloc
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zarr

import shardpipes as sp
from helpers import consumer, flat, run_ranks
from shardpipes.sources.arrays import source
from shardpipes.sources.arrays.array import StoredArray
from shardpipes.sources.files import forward, requests

STATES = json.loads((Path(__file__).parents[1] / "fixtures/state_arrays.json").read_text())
ROWS = 600
MiB = 1 << 20


def hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return h5py.File(path)["x"]


def zipped(path, values):
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=values, chunks=(10,))
    return zarr.open_array(zarr.storage.ZipStore(path, mode="r"), mode="r")


STORES = {
    "contiguous": hdf5,
    "gzip": lambda path, values: hdf5(path, values, chunks=(10,), compression="gzip"),
    "zarr 2": lambda path, values: zarr.create_array(
        path, data=values, chunks=(50,), zarr_format=2
    ),
    "sharded": lambda path, values: zarr.create_array(
        path, data=values, chunks=(25,), shards=(100,)
    ),
    "zip": zipped,
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Parts of at least 10 rows, in blocks of 8 parts, so that `ROWS` rows are several blocks."""
    monkeypatch.setattr(source, "_PART_ROWS", 10)
    monkeypatch.setattr(source, "_PARTS_IN_A_BLOCK", 8)
    monkeypatch.setattr(forward, "DEFAULT_BLOCK_SIZE", 1)


@pytest.fixture
def ids(tmp_path):
    return STORES["gzip"](tmp_path / "ids.h5", np.arange(ROWS))


@pytest.fixture
def reads(monkeypatch):
    """The number of rows in each read from a file."""
    sizes, decoded = [], StoredArray._decoded

    def counted(self, start, stop):
        sizes.append(stop - start)
        return decoded(self, start, stop)

    monkeypatch.setattr(StoredArray, "_decoded", counted)
    return sizes


def shuffled(array):
    return sp.source(array).shuffle().sharding_filter()


def plain(value):
    if isinstance(value, dict):
        return {name: plain(field) for name, field in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("store", STORES)
def test_forked_workers_give_each_row_once_and_keep_the_order_unless_shuffled(tmp_path, store):
    array = STORES[store](tmp_path / "a", np.arange(ROWS))
    assert flat(list(sp.DataLoader(sp.source(array), 7, num_workers=2))) == list(range(ROWS))
    rows = flat(list(sp.DataLoader(shuffled(array), 7, num_workers=2)))
    assert sorted(rows) == list(range(ROWS)) != rows


def test_a_spawned_worker_opens_every_kind_of_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = [make(name, np.arange(ROWS)) for name, make in STORES.items()]
    shutil.copy("gzip", "linked.h5")
    with h5py.File("open.h5", "w") as file:
        names = file.create_dataset("names", (ROWS,), h5py.string_dtype(), chunks=(10,))
        file["link"] = h5py.ExternalLink("linked.h5", "/x")
        pipe = sp.from_arrays(*arrays, file["link"], names.asstr())
        names[:] = list(map(str, range(ROWS)))
        [batch] = sp.DataLoader(pipe, ROWS, num_workers=1, multiprocessing_context="spawn")
    assert plain(batch) == [list(range(ROWS))] * 6 + [list(map(str, range(ROWS)))]


@pytest.mark.usefixtures("small_blocks")
def test_threads_and_the_loader_of_torch_give_the_batches_of_processes(ids):
    def batches(kind, **options):
        pipe = sp.source(ids).shuffle(seed=1).sharding_filter()
        return plain(list(kind(pipe, 20, num_workers=2, **options)))

    wanted = batches(sp.DataLoader)
    assert batches(sp.DataLoader, worker_type="thread") == wanted
    assert batches(torch.utils.data.DataLoader) == wanted


@pytest.mark.usefixtures("small_blocks")
def test_a_state_of_real_ranks_resumes_on_one(ids):
    def body(rank):
        loader = sp.DataLoader(shuffled(ids), 10)
        batches = iter(loader)
        return flat(list(islice(batches, 7))), loader.state_dict()

    (first, state), (second, _) = run_ranks(2, body)
    loader = sp.DataLoader(shuffled(ids), 16)
    loader.load_state_dict(state)
    assert sorted(first + second + flat(list(loader))) == list(range(ROWS))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("memory_limit", [0, MiB])
def test_rows_and_batches_equal_those_of_the_arrays_in_memory(tmp_path, memory_limit):
    numbers = np.arange(60)
    table = np.array([(n, [n, -n]) for n in numbers], [("n", ">i2"), ("pair", "f4", 2)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", data=np.arange(720.0).reshape(60, 3, 4), chunks=(7, 2, 2))
        file.create_dataset("big", data=numbers.astype(">u2"), chunks=(25,))
        file.update(flag=numbers % 2 == 0, table=table, fixed=numbers.astype("S2"))
        file["text"] = np.array(["é" * n for n in numbers], h5py.string_dtype())
        ragged = file.create_dataset("ragged", (60,), h5py.vlen_dtype("i4"))
        for number in numbers:
            ragged[number] = range(number)
    arrays = dict(file := h5py.File(tmp_path / "a.h5"))
    arrays |= {"str": file["text"].asstr(), "n": file["table"].fields("n")}
    arrays["zarr"] = zarr.create_array({}, shape=(60,), dtype=str, chunks=(40,))
    arrays["zarr"][:] = numbers.astype(str)
    others = {"id": numbers, "tensor": torch.arange(60), "list": list(map(str, numbers))}
    sp.configure(memory_limit=memory_limit)

    def read(arrays):
        pipe = sp.from_arrays(**arrays, **others).shuffle(block_size=25)
        return sorted(plain(list(pipe)), key=lambda row: row["id"])

    in_memory = {name: array[:] for name, array in arrays.items()}
    assert read(arrays) == read(in_memory)
    del arrays["ragged"], in_memory["ragged"]
    batches = [list(sp.DataLoader(sp.from_arrays(**one), 9)) for one in (arrays, in_memory)]
    assert plain(batches[0]) == plain(batches[1])
    assert batches[0][0]["table"]["pair"].tolist() == table["pair"][:9].tolist()
    assert batches[0][0]["image"].dtype == torch.float64


@pytest.mark.usefixtures("small_blocks")
def test_consumers_read_each_chunk_about_once_between_them(ids, tmp_path, reads):
    labels = hdf5(tmp_path / "y.h5", np.arange(ROWS, dtype="i2"), chunks=(ROWS,))
    pipe = sp.from_arrays(ids, labels).shuffle().sharding_filter()
    assert sum(len(consumer(pipe, rank, 3)) for rank in range(3)) == ROWS
    assert sorted(reads) == [10] * 60 + [ROWS] * 3
    assert "algorithm: py1b" in pipe.explain()
    assert "Own share only: yes" in pipe.explain()
    assert "without a shuffle, each worker reads most chunks" in sp.source(ids).explain()
    assert sp.audit(pipe.batch(8).collate(), world_size=2, num_workers=2).ok


def test_an_array_of_one_block_is_shuffled_as_in_memory_and_read_once(ids, reads):
    assert list(shuffled(ids)) == list(shuffled(np.arange(ROWS)))
    assert sum(reads) == ROWS


def test_large_rows_are_shuffled_and_read_one_by_one(tmp_path, reads):
    images = hdf5(tmp_path / "a.h5", np.arange(20, dtype="u1").repeat(1 << 16).reshape(20, -1))
    pipe = sp.from_arrays(image=images, id=np.arange(20)).windows({"id": [0, 1]}).shuffle()
    assert [row["image"][0] for row in pipe] == list(shuffled(range(20)))
    assert reads == [1] * 20


def test_batches_of_sorted_classes_are_well_mixed(tmp_path):
    labels = hdf5(tmp_path / "a.h5", np.arange(2_000_000, dtype="i4") // 200_000, chunks=(16384,))
    in_memory = sp.source(np.arange(2_000_000, dtype="i4") // 200_000 + 10)
    [batch] = islice(sp.DataLoader(shuffled(labels), 256), 1)
    assert len(set(batch.tolist())) >= 9
    [batch] = islice(sp.DataLoader(sp.source(labels).concat(in_memory).shuffle(), 256), 1)
    assert len(set(batch.tolist())) >= 12


@pytest.mark.usefixtures("small_blocks")
def test_shuffles_before_a_zip_line_up_and_one_after_it_mixes(ids):
    numbers = sp.source(range(ROWS))
    pairs = list(sp.source(ids).shuffle(seed=1).zip(numbers.shuffle(seed=1)))
    assert sorted(pairs) == [(n, n) for n in range(ROWS)] != pairs
    first_block = [n for n, _ in islice(numbers.zip(sp.source(ids)).shuffle(), 75)]
    assert max(first_block) - min(first_block) > ROWS // 2


SIDE_BY_SIDE = {
    "bare": lambda pipe: pipe.batch(5),
    "as a data set": lambda pipe: pipe.as_dataset(),
    "ours": lambda pipe: sp.DataLoader(pipe, 5),
    "torch's, with a worker": lambda pipe: torch.utils.data.DataLoader(pipe, 5, num_workers=1),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("loader", SIDE_BY_SIDE.values(), ids=SIDE_BY_SIDE)
def test_pipes_that_only_seem_to_be_in_step_are_refused(ids, loader):
    features, labels = (sp.source(data).shuffle(seed=1) for data in (ids, range(ROWS)))
    for first, second in ((features, labels), (labels, features)):
        next(batches := iter(loader(first)))
        with pytest.raises(sp.PipeOrderError, match="side by side"):
            next(iter(sp.DataLoader(second, 5)))
        del batches


@pytest.mark.usefixtures("small_blocks")
def test_pipes_may_be_read_side_by_side_if_their_orders_agree_or_never_did(ids):
    def pairs(other, first=None, second=None):
        pipes = sp.source(ids).shuffle(**first or {}), sp.source(other).shuffle(**second or {})
        return sum(one == two for one, two in zip(*pipes, strict=False))

    naive = {"algo": "naive"}
    assert pairs(range(ROWS), naive, naive) == pairs(ids) == ROWS
    assert pairs(range(ROWS), {"seed": 1}, {"seed": 2}) < 20
    assert pairs(range(ROWS - 1)) < 20
    with pytest.raises(sp.PipeOrderError, match="side by side"):
        pairs(range(ROWS), {"block_size": 50}, {"block_size": 50})
    for data in (ids, range(ROWS)):
        next(iter(loader := sp.DataLoader(shuffled(data), 50)))
        assert len(list(loader)) == 12
    finished = iter(sp.DataLoader(shuffled(ids), 50))
    assert sorted(flat(list(finished))) == sorted(shuffled(range(ROWS)))


@pytest.mark.usefixtures("small_blocks")
def test_windows_batch_by_and_splits_give_what_they_do_in_memory(tmp_path):
    numbers = np.arange(200)
    columns = {"id": numbers, "episode": numbers // 23, "length": numbers % 7 + 1}
    stored = {name: STORES["gzip"](tmp_path / name, array) for name, array in columns.items()}

    def results(rows):
        windows = rows.windows({"length": [-1, 0, 12]}, within="episode")
        return [
            sorted(plain(list(windows.shuffle())), key=lambda row: row["id"]),
            plain(list(windows.batch(16).collate())),
            plain(list(rows.shuffle().batch_by("length", 30).collate())),
            sorted(row["id"] for row in rows.random_split([3, 1], seed=0)[0].shuffle()),
        ]

    assert results(sp.from_arrays(**stored)) == results(sp.from_arrays(**columns))


def test_a_field_of_a_compound_array_gives_lengths(tmp_path):
    table = hdf5(tmp_path / "a.h5", np.array([(5,), (1,), (1,)], [("length", "i4")]))
    batches = sp.source(table).batch_by("length", 5).collate()
    assert sorted(batch["length"].tolist() for batch in batches) == [[1, 1], [5]]


def test_a_block_beyond_the_memory_limit_waits_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_SLAB_BYTES", MiB)
    monkeypatch.setattr(forward, "_UNCOUNTED_BYTES", MiB)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (12_000, 4096), "u1", chunks=(64, 4096), fillvalue=1)
        loader = sp.DataLoader(sp.source(array).shuffle(block_size=12_000), 100)
        sp.configure(memory_limit=4 * MiB)
        tracemalloc.start()
        try:
            assert sum(int(batch.numpy().sum()) for batch in loader) == 12_000 * 4096
            assert tracemalloc.get_traced_memory()[1] < 28 * MiB  # of 47
        finally:
            tracemalloc.stop()


def test_windows_of_a_block_beyond_the_memory_limit_are_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_SLAB_BYTES", MiB)
    monkeypatch.setattr(forward, "_UNCOUNTED_BYTES", MiB)
    numbers = np.arange(6000)
    array = hdf5(tmp_path / "a.h5", numbers.repeat(512).reshape(-1, 512), chunks=(64, 512))
    pipe = sp.from_arrays(x=array, id=numbers).windows({"x": [0, 1]}).shuffle(block_size=6000)
    sp.configure(memory_limit=2 * MiB)
    tracemalloc.start()
    try:
        ends = [(b["id"], b["x"][:, 1, -1].clone()) for b in sp.DataLoader(pipe, 50)]
        assert tracemalloc.get_traced_memory()[1] < 32 * MiB  # 23 of them are never written
    finally:
        tracemalloc.stop()
    firsts, seconds = map(torch.cat, zip(*ends, strict=True))
    assert sorted(firsts.tolist()) == numbers.tolist()
    assert seconds.tolist() == (firsts + 1).clamp(max=5999).tolist()


@pytest.mark.parametrize("store", ["gzip", "sharded"])
def test_a_state_knows_an_array_by_its_content_and_chunks(tmp_path, store):
    def loader(name, values, make=STORES[store], **options):
        return sp.DataLoader(sp.source(make(tmp_path / name, values), **options).shuffle(), 50)

    numbers = np.arange(ROWS)
    batches = iter(first := loader("first", numbers))
    next(batches)
    state = first.state_dict()
    (copy := loader("copy", numbers.astype(">i8"))).load_state_dict(state)
    assert flat(list(copy)) == flat(list(batches))
    with pytest.raises(sp.StateError, match="other content"):
        loader("other", numbers[::-1]).load_state_dict(state)
    with pytest.raises(sp.StateError, match="in chunks of 1024 rows"):
        loader("rechunked", numbers, hdf5).load_state_dict(state)
    named = [loader(f"v{n}", numbers + n, fingerprint="v1").state_dict() for n in range(2)]
    assert named[0] == named[1]


def test_a_writing_job_notices_other_content(tmp_path):
    def write():
        rows = sp.from_arrays(n=array).shuffle().map(lambda row: {"n": int(row["n"])})
        sp.write(rows, str(tmp_path / "out/{}.jsonl"))

    array = zarr.create_array({}, data=np.arange(9))
    write()
    assert sorted(row["n"] for row in sp.read_jsonl(tmp_path / "out")) == list(range(9))
    array[0] = 7
    with pytest.raises(sp.DataError, match="the output of another job"):
        write()


def test_a_writing_job_knows_an_h5py_array_unless_it_is_from_before_format_3(tmp_path):
    def write():
        return sp.write(sp.source(array).map(int), str(tmp_path / "out/{}.jsonl"))

    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=np.arange(ROWS))
        paths = write()
        assert write() == paths
        array[ROWS // 2 :] = 0
        with pytest.raises(sp.DataError, match="another job: array data"):
            write()
        [path] = (tmp_path / "out").rglob("job.json")
        job = json.loads(path.read_text())
        del job["order_format"], job["identity"]["array data"]
        path.write_text(json.dumps(job))
        assert write() == paths


@pytest.mark.parametrize("name", STATES)
def test_stored_states_resume_in_their_order(tmp_path, name):
    case = STATES[name]
    values = np.arange(case["rows"], dtype="i4")
    array = hdf5(tmp_path / "a.h5", values, chunks=(case["chunk"],))
    loader = sp.DataLoader(eval(case["pipe"], {"sp": sp, "array": array}), **case["loader"])
    loader.load_state_dict(case["state"])
    rest = flat(list(islice(loader, case["batches"])))
    assert hashlib.sha256(json.dumps(rest).encode()).hexdigest()[:16] == case["rest"]


def test_the_file_may_be_closed_once_the_pipe_is_made(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=np.arange(9))
        pipe, replaced = sp.source(array), sp.source(array)
        sp.DataLoader(replaced).state_dict()
    with pytest.raises(ValueError, match="file is closed"):
        sp.source(array)
    assert list(pipe) == list(range(9))
    path.unlink()
    hdf5(path, np.arange(9) + 1)
    with pytest.raises(sp.DataError, match=r"'/x' of .*a\.h5 has changed"):
        list(replaced)


def test_forked_workers_see_what_was_written_and_leave_the_file_whole(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (50,), "i4", chunks=(5,), compression="gzip")
        loader = torch.utils.data.DataLoader(sp.source(array), 50, num_workers=1)
        for value in (1, 2):
            array[:] = value
            assert flat(list(loader)) == [value] * 50
    assert h5py.File(tmp_path / "a.h5")["x"][:].tolist() == [2] * 50


def test_a_file_object_is_refused_where_it_cannot_be_read_safely(ids):
    in_memory = sp.source(h5py.File(io.BytesIO(Path(ids.file.filename).read_bytes()))["x"])
    assert list(in_memory) == list(range(ROWS))
    with pytest.raises(sp.DataError, match="has no path"):
        pickle.dumps(in_memory)
    with open(ids.file.filename, "rb") as stream, h5py.File(stream) as file:
        loader = sp.DataLoader(sp.source(file["x"]), 50, num_workers=2)
        with pytest.raises(sp.DataError, match="whose position the workers would share"):
            list(loader)


def test_a_zarr_array_that_is_gone_raises_and_gives_no_fill_values(tmp_path):
    pipe = sp.source(STORES["sharded"](tmp_path / "a", np.arange(ROWS)))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(sp.DataError, match="moved or deleted"):
        list(pipe)
    STORES["zarr 2"](tmp_path / "b", np.arange(ROWS))
    zarr.create_array(tmp_path / "a", data=np.arange(ROWS), chunks=(300,))
    with pytest.raises(sp.DataError, match="has changed"):
        list(pipe)


def test_a_copy_does_not_empty_a_zip_store_that_was_written(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        pipe = sp.source(zarr.create_array(store, data=np.arange(9)))
    assert list(pickle.loads(pickle.dumps(pipe))) == list(range(9))


def test_arrays_with_no_rows(tmp_path):
    assert list(shuffled(hdf5(tmp_path / "empty.h5", np.zeros((0, 3))))) == []
    with pytest.raises(TypeError, match="is a single value"):
        sp.from_arrays(x=hdf5(tmp_path / "scalar.h5", 5))
