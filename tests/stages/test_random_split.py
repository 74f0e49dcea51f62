"""Subsets by key survive new files and counts."""

import uuid
from operator import itemgetter

import numpy as np
import pytest
import torch

import shardpipes as sp
from example_pipes import numbers
from file_helpers import count, id_of, shards, write_shards
from helpers import flat, simulate
from shardpipes.testing import assert_resumable


def held_out(pipe, key=itemgetter("id")):
    return sorted(map(id_of, pipe.random_split([9, 1], 0, key=key)[1]))


def test_a_key_gives_one_subset_however_the_data_is_stored(tmp_path):
    folder = write_shards(tmp_path / "gz", [500] * 4, "jsonl", ".gz")
    members = held_out(sp.read_jsonl(folder))
    assert 160 < len(members) < 240
    assert held_out(sp.read_jsonl(folder, counts=count(folder, tmp_path / "c.json"))) == members
    assert held_out(sp.read_csv(write_shards(tmp_path / "csv", [7, 1993], "csv"))) == members
    grown = held_out(sp.read_parquet(write_shards(tmp_path / "more", [900] * 3, "parquet")))
    assert [one for one in grown if one < 2000] == members
    for same in (str, float, np.int32, torch.tensor, lambda n: b"%d" % n):
        assert held_out(numbers(2000), same) == members


def test_subsets_by_key_are_a_format():
    assert held_out(numbers(70), int) == [3, 5, 6, 23, 43, 60, 67]
    assert held_out(numbers(40), lambda n: ("é", n / 3, uuid.UUID(int=n))) == [0, 9, 25, 38]


def test_subsets_by_key_keep_groups_together_on_any_layout_and_split_again():
    pipe = numbers(900).shuffle().sharding_filter()
    train, rest = pipe.random_split([1, 1], 0, key=lambda n: n // 3)
    subsets = [train, *rest.random_split([1, 1], 0, key=lambda n: n // 3)]
    members = [sorted(subset) for subset in subsets]
    assert sorted(flat(members)) == list(range(900))
    for subset, own in zip(subsets, members, strict=True):
        assert len(own) == 3 * len({n // 3 for n in own}) > 150
        assert sorted(flat(simulate(subset, 3, 2, epoch=1))) == own
    assert_resumable(lambda: subsets[1].batch(20))


@pytest.mark.parametrize("key", [None, object(), {"a": 1}])
def test_a_key_that_would_differ_between_processes_is_refused(key):
    with pytest.raises(TypeError, match="key must return"):
        held_out(numbers(3), lambda _: key)


def test_the_advice_to_count_warns_of_subsets_by_place(tmp_path):
    files = shards(tmp_path, [9, 9], "txt", "uncounted").sharding_filter(rank=0, world_size=2)
    [subset, _] = files.random_split([1, 1], 0)
    assert "validated on its training data, unless you split by key=" in subset.explain()
    with pytest.raises(TypeError, match=r"shardpipes count.*random_split.*key="):
        len(subset)
