"""`pipe[i]`. The random-pipe test compares it with `list(pipe)` on many more pipes."""

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, StackDataset, Subset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from file_helpers import shards

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. the ranks are uneven")


def assert_indexes_as_listed(pipe):
    for _ in range(2):
        forward = [pipe[at] for at in range(len(pipe))]
        backward = [pipe[at] for at in range(-len(pipe), 0)]
        assert forward == backward == list(pipe)  # only this moves the epoch
    for beyond in (len(pipe), -len(pipe) - 1, 1 << 70):
        with pytest.raises(IndexError, match=f"{beyond} is out of range .* {len(pipe)} items"):
            pipe[beyond]


@pytest.mark.parametrize("remainder", ["keep", "pad", "drop"])
@pytest.mark.parametrize("size", [0, 2, 10])
def test_each_rank_gets_its_own_item_of_the_coming_epoch(size, remainder):
    for rank in range(3):
        pipe = sp.source(range(size)).shuffle()
        pipe = pipe.sharding_filter(rank=rank, world_size=3, remainder=remainder)
        assert_indexes_as_listed(pipe.random_map(lambda x, rng: x + rng.random()))
        assert_indexes_as_listed(pipe.batch(2).prefetch())


@pytest.mark.parametrize(
    ("kind", "mode"), [("jsonl", "indexed"), ("csv", "counted"), ("parquet", "counted")]
)
def test_files(kind, mode, tmp_path):
    pipe = shards(tmp_path, [7, 0, 6], kind, mode).shuffle().sharding_filter(rank=1, world_size=2)
    assert_indexes_as_listed(pipe)


def test_only_that_item_is_read():
    read, mapped = [], []

    class Data:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return index

    pipe = sp.source(Data()).shuffle().map(lambda x: mapped.append(x) or x, num_threads=2)
    assert [pipe.prefetch()[np.int64(-5)]] == read == mapped


def test_an_endless_pipe_has_no_last_item():
    pipe = sp.source(range(3)).cycle()
    assert pipe[10**12] == 1
    with pytest.raises(IndexError, match="never ends"):
        pipe[-1]


def test_what_cannot_be_indexed_says_what_to_use():
    pipe = sp.source(range(4))
    with pytest.raises(TypeError, match=r"because filter .*skip.*take"):
        pipe.filter(bool)[0]
    with pytest.raises(TypeError, match=r"sliced.*skip.*take"):
        pipe[1:3]
    for index in ("text", 1.0, [0, 1]):
        with pytest.raises(TypeError, match="one integer"):
            pipe[index]


def test_torchs_subsets_of_a_shuffled_pipe_do_not_leak_in_a_later_epoch():
    plain = sp.source(range(20))
    shuffled = plain.shuffle()
    list(shuffled)
    subsets = [random_split(pipe, [15, 5])[1] for pipe in (plain, shuffled)]
    members = [list(subset) for subset in subsets]
    list(plain), list(shuffled)
    assert list(subsets[0]) == members[0]
    with pytest.raises(sp.PipeOrderError, match=r"pipe.random_split"):
        subsets[1][0]


def test_torchs_other_data_sets_are_not_taken_for_subsets():
    pipe = sp.source(range(20)).shuffle()
    stack = StackDataset(pipe)
    assert len(ChainDataset([pipe])) == 20
    for _ in range(2):
        assert [stack[index][0] for index in range(20)] == list(pipe)
    subset = Subset(stack, [0])
    assert subset[0] == (pipe[0],)
    list(pipe)
    with pytest.raises(sp.PipeOrderError, match=r"pipe.random_split"):
        subset[0]


def test_a_sharded_pipe_is_not_split_again_through_its_indices():
    share = sp.source(range(8)).sharding_filter(rank=0, world_size=2)
    with pytest.raises(sp.PipeOrderError, match="second time"):
        list(sp.DataLoader(Subset(share, range(4))))


@pytest.mark.parametrize(
    "load",
    [
        lambda pipe: DataLoader(pipe, 2, shuffle=True),
        lambda pipe: StatefulDataLoader(pipe, 2),
        lambda pipe: sp.prepare(DataLoader(pipe, 2)),
        lambda pipe: sp.DataLoader(pipe, 2),
        lambda pipe: sp.source(pipe).batch(2).collate(),
        lambda pipe: sp.datapipes.iter.IterableWrapper(pipe).batch(2).collate(),
    ],
)
def test_no_loader_takes_a_pipe_for_a_map_style_data_set(load, monkeypatch):
    monkeypatch.setattr(sp.Pipe, "__getitem__", lambda *_: pytest.fail("it was indexed"))
    batches = list(load(sp.source(range(6)).sharding_filter()))
    assert sorted(torch.cat(batches).tolist()) == list(range(6))
