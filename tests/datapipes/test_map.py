"""Map-style DataPipes."""

import pytest
from torch.utils.data import DataLoader

import shardpipes as sp
from helpers import flat, simulate
from shardpipes.datapipes import functional_datapipe
from shardpipes.datapipes import map as forms
from shardpipes.datapipes.iter import IterableWrapper, MapToIterConverter
from shardpipes.datapipes.map import MapDataPipe, SequenceWrapper

LETTERS = SequenceWrapper("abcde")


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (LETTERS.map(str.upper), list("ABCDE")),
        (LETTERS.batch(2), [["a", "b"], ["c", "d"], ["e"]]),
        (LETTERS.batch(2, drop_last=True, wrapper_class="".join), ["ab", "cd"]),
        (LETTERS.concat(SequenceWrapper(""), SequenceWrapper("x")), list("abcdex")),
        (LETTERS.zip(SequenceWrapper(range(2))), [("a", 0), ("b", 1)]),
        (LETTERS.in_memory_cache(), list("abcde")),
        (forms.UnZipper(SequenceWrapper(["ab", "cd"]), 2, columns_to_skip=[0])[0], ["b", "d"]),
    ],
)
def test_items_and_lengths(pipe, expected):
    assert (list(pipe), len(pipe), pipe[-1]) == (expected, len(expected), expected[-1])
    with pytest.raises(IndexError):
        pipe[len(expected)]


def test_the_wrapper_copies_and_the_cache_remembers():
    rows, calls = [[0]], []
    SequenceWrapper(rows)[0].pop()
    cached = SequenceWrapper(rows, deepcopy=False).map(calls.append).in_memory_cache()
    assert (cached[0], cached[0], calls) == (None, None, [[0]])


def test_to_an_iterable_pipe():
    table = SequenceWrapper({"a": 1, "b": 2, "c": 3})
    assert list(MapToIterConverter(table, indices="ca")) == [3, 1]
    shuffled = forms.Shuffler(SequenceWrapper(range(20)))
    assert len(shuffled) == 20
    assert (
        list(shuffled)
        != sorted(flat(simulate(shuffled.sharding_filter(), 2, 2)))
        == list(range(20))
    )
    assert sorted(table.shuffle(indices=["a", "b"])) == [1, 2]


def test_a_table_is_whole_in_every_worker():
    pairs = IterableWrapper(range(8)).shuffle().sharding_filter()
    table = pairs.to_map_datapipe(key_value_fn=lambda n: (n, -n))
    looked_up = pairs.zip_with_map(table, int, lambda item, value: value)
    assert sorted(DataLoader(looked_up, None, num_workers=2)) == list(range(-7, 1))
    assert flat(list(sp.DataLoader(table, 3))) == list(range(0, -8, -1))
    with pytest.raises(IndexError, match="no key 'x'"):
        table["x"]
    with pytest.warns(sp.ShardpipesWarning, match=r"only the last value of \['a'\]"):
        assert IterableWrapper(["a1", "a2"]).to_map_datapipe()["a"] == "2"


def test_a_users_subclass_becomes_a_chain_method():
    @functional_datapipe("reversed")
    class Reversed(MapDataPipe):
        def __init__(self, source):
            self.source = source

        def __getitem__(self, index):
            return self.source[-1 - index]

        def __len__(self):
            return len(self.source)

    assert "".join(LETTERS.reversed().to_iter_datapipe()) == "edcba"
