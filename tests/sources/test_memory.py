"""Sources in memory cost no more than they must."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

import shardpipes as sp
from helpers import flat


class Batched:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.calls.append(index)
        return index

    def __getitems__(self, indices):
        self.calls.append(indices)
        return indices


def test_a_data_set_that_can_is_asked_for_whole_batches():
    data = Batched()
    batches = list(sp.DataLoader(data, 8, shuffle=True, collate_fn=list))
    assert data.calls == batches
    assert sorted(flat(batches)) == list(range(100))
    data.calls.clear()
    assert list(sp.source(data)) == list(range(100))
    assert len(data.calls) == 2


@pytest.mark.parametrize(
    "collated",
    [lambda at: [at, ("a",) * len(at)], lambda at: [at], lambda at: {"x": at}, lambda at: at],
)
def test_a_collated_batch_is_not_taken_for_rows(collated):
    class Collating(Batched):
        def __getitems__(self, indices):
            return collated(torch.tensor(indices))

    assert flat(list(sp.source(Collating()).sharding_filter().batch(2))) == list(range(100))


def test_an_inherited_getitems_does_not_bypass_getitem():
    class Negated(Batched):
        def __getitem__(self, index):
            return -index

    assert list(sp.source(Negated()).header(3)) == [0, -1, -2]
    assert list(sp.source(Subset(Negated(), [5, 3]))) == [-5, -3]
    assert list(sp.source(StackDataset(Negated(), range(100))).header(2)) == [(0, 0), (-1, 1)]
    data = Batched()
    assert list(sp.source(Subset(data, [5, 3]))) == [5, 3]
    assert data.calls == [[5, 3]]


def test_a_spawned_worker_maps_a_memmap_again(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40).reshape(10, 4))
    whole = np.load(tmp_path / "a.npy", mmap_mode="r+")
    private = np.load(tmp_path / "a.npy", mmap_mode="c")
    private[:] = -1
    views = (whole[::2], whole[:4:-1, 1:3], np.asarray(whole)[5:].T[0], private[:5])
    pipe = sp.from_arrays(*views).map(lambda rows: [(row.tolist(), views[0][0, 0]) for row in rows])
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader, copy = DataLoader(pipe, None, collate_fn=list, **options), pickle.dumps(pipe)
    before = list(pipe)
    assert list(loader) == before
    whole += 100  # a private copy would not see this
    assert list(loader) == list(pipe) != before
    assert list(pickle.loads(copy)) == before


def test_a_spawned_worker_leaves_the_file_alone_and_reads_no_replacement(tmp_path):
    for name, value in (("a", 1), ("b", 1), ("new", 9)):
        np.save(tmp_path / f"{name}.npy", np.full((4, 2), value))
    kept, replaced = (np.load(tmp_path / f"{name}.npy", mmap_mode="r+") for name in "ab")
    (tmp_path / "new.npy").replace(tmp_path / "b.npy")
    pipe = sp.from_arrays(kept, replaced).map(
        lambda rows: [int(np.add(row, 1, out=row)[0]) for row in rows]
    )
    loader = DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")
    assert list(loader) == [[2, 2]] * 4
    assert np.load(tmp_path / "a.npy").max() == 1


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_data_that_cannot_be_sampled_still_loads():
    class Own(TensorDataset):
        def __init__(self):
            pass

        __len__, __getitem__ = range(3).__len__, range(3).__getitem__

    quantized = torch.quantize_per_tensor(torch.ones(3, 2), 0.1, 0, torch.quint8)
    for data in (Own(), quantized, list(quantized)):
        assert len(list(sp.DataLoader(data, None, collate_fn=id))) == 3


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("width", [2, 1 << 14])
@pytest.mark.parametrize("stored", [np.array, np.asfortranarray, unaligned, torch.from_numpy])
def test_batches_of_arrays_in_any_layout_hold_their_rows(stored, width):
    array = np.arange(10.0 * width).reshape(10, width)
    batches = list(sp.from_arrays(stored(array), torch.arange(10)).shuffle().batch(4).collate())
    assert sorted(torch.cat([numbers for _, numbers in batches]).tolist()) == list(range(10))
    assert all(np.array_equal(rows.numpy(), array[numbers.tolist()]) for rows, numbers in batches)


def test_each_batch_of_a_trained_tensor_gives_gradients_to_its_own_rows():
    weights = torch.ones(4, requires_grad=True)
    first, _ = sp.source(weights).batch(2).collate()
    first.sum().backward()
    assert weights.grad.tolist() == [1, 1, 0, 0]
