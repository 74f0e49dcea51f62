"""What a state holds, and which states are refused."""

import json
import random
import re
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import shardpipes as sp
from example_pipes import JOINS, STAGES, corpus, numbers, prebuilt
from file_helpers import shards
from helpers import run_ranks


def loader_of(pipe, batch_size=4):
    return sp.DataLoader(pipe, batch_size, collate_fn=list)


def state_of(pipe, batch_size=4):
    loader = loader_of(pipe, batch_size)
    list(islice(loader, 2))
    return json.loads(json.dumps(loader.state_dict()))


@dataclass
class Row:
    number: int


class Untouchable:
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        raise AssertionError("looked at")


DATA = {
    "floats": lambda order: [n / 2 for n in order],
    "dicts": lambda order: [{"id": n, "tags": {"a", "b"}} for n in order],
    "tuples": lambda order: tuple((np.full(3, n), "x") for n in order),
    "bytes": lambda order: [b"%d" % n for n in order],
    "dataclasses": lambda order: list(map(Row, order)),
    "array": np.array,
    "dates": lambda order: np.array(order).astype("datetime64[s]"),
    "markup": lambda order: [f"<p>{n}</p>" for n in order],
    "strings in an array": lambda order: np.array(order).astype(str),
    "images": lambda order: torch.tensor(order).reshape(-1, 1, 1) * torch.eye(8).flip(0),
    "bfloat16": lambda order: torch.tensor(order, dtype=torch.bfloat16, requires_grad=True),
    "TensorDataset": lambda order: TensorDataset(torch.zeros(2000), torch.tensor(order)),
    "Subset": lambda order: Subset(range(2000), order),
    "ConcatDataset": lambda order: ConcatDataset([range(5), np.array(order)]),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_state_of_reordered_data_is_refused(kind):
    order = list(range(2000))
    state = state_of(sp.source(DATA[kind](order)).shuffle())
    loader_of(sp.source(DATA[kind](order)).shuffle()).load_state_dict(state)
    random.Random(0).shuffle(order)
    with pytest.raises(sp.StateError, match="data is"):
        loader_of(sp.source(DATA[kind](order)).shuffle()).load_state_dict(state)


def test_the_sample_of_content_is_a_format():
    data = [{"a": (1, 2.5, b"x"), "b": np.arange(6).reshape(2, 3), "c": "/data/d.png"}, None]
    assert (
        state_of(sp.from_arrays(data, torch.eye(2)))["data"]
        == "2 rows of 2 arrays holding #8fc442a436b5796c"
    )


def test_the_same_data_fits_after_a_move_or_a_change_in_place():
    def rows(folder):
        return [{"path": f"{folder}/{n}.png", "n": n} for n in range(20)]

    def changed(data):
        return sp.source(data).map(lambda row: row.update(n=-1))

    state = state_of(changed(data := rows("my data")))
    loader_of(changed(rows("/there"))).load_state_dict(state)
    loader = loader_of(changed(data := rows("my data")))
    list(loader)
    data.reverse()
    with pytest.raises(sp.StateError, match="data is"):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.arange(40.0).reshape(20, 2), lambda row: row.clamp_(1, 5)),
        (lambda: Subset([{"n": n} for n in range(20)], range(20)), lambda row: row.update(n=0)),
    ],
)
def test_a_map_that_works_in_place_leaves_the_state_fit_for_fresh_data(make, change):
    loader = loader_of(sp.source(make()).map(change))
    loader.load_state_dict(state_of(sp.source(make()).map(change)))
    assert len(list(loader)) == 3


def test_no_users_getitem_is_called_for_a_state():
    class Rows(list):
        __getitem__ = Untouchable.__getitem__

    for data in (Untouchable(), Rows(range(9)), Subset(Untouchable(), [1, 2])):
        loader = loader_of(sp.source(data))
        loader.load_state_dict(loader.state_dict())
        assert loader.epoch == 0


@pytest.mark.parametrize("data", [range(9), lambda: range(9), TensorDataset(torch.arange(9))])
def test_a_stated_fingerprint_tells_data_apart(data):
    state = state_of(sp.source(data, fingerprint="v1"))
    loader_of(sp.source(data, fingerprint="v1")).load_state_dict(state)
    with pytest.raises(sp.StateError, match=r"'v2'.* here.*'v1'"):
        loader_of(sp.source(data, fingerprint="v2")).load_state_dict(state)


def test_a_stated_fingerprint_stands_in_for_the_content():
    loader = loader_of(sp.source(torch.rand(12), fingerprint="noise"))
    loader.load_state_dict(state_of(sp.source(torch.rand(12), fingerprint="noise")))
    assert len(list(loader)) == 1
    with pytest.raises(TypeError, match="fingerprint must be a str"):
        sp.source([1], fingerprint=1)
    with pytest.raises(ValueError, match="give it to the pipe's source"):
        sp.source(numbers(1), fingerprint="v1")


def test_ranks_with_data_of_their_own_take_rank_0s_state():
    def body(rank):
        data = torch.full([16], rank)
        own = sp.source(data).sharding_filter(rank=0, world_size=1)
        return state_of(own)

    first, second = run_ranks(2, body)
    assert first == second


def edits(state):
    """The state with each of its numbers changed in turn."""
    for name, value in state.items():
        if isinstance(value, int):
            yield state | {name: value + 1}
        elif value.startswith("{"):
            for digit in re.finditer(r"\d", value):
                other = str((int(digit[0]) + 1) % 10)
                yield state | {name: value[: digit.start()] + other + value[digit.end() :]}


@pytest.mark.parametrize("stream", [False, True])
def test_an_edited_state_is_refused(stream):
    pipe = STAGES["pack"](prebuilt(40, True)) if stream else prebuilt(40)
    dataset = pipe.as_dataset()
    next(iter(dataset))
    for state, target in ((state_of(pipe), loader_of(pipe)), (dataset.state_dict(), dataset)):
        edited = list(edits(state))
        assert len(edited) > 5
        for one in edited:
            with pytest.raises(sp.StateError):
                target.load_state_dict(one)


def test_one_ranks_place_does_not_pass_for_anothers():
    def pipe(rank):
        return numbers(40, True).sharding_filter(rank=rank, world_size=2)

    state = state_of(pipe(0))
    with pytest.raises(sp.StateError, match="checksum"):
        loader_of(pipe(1)).load_state_dict(state | {"rank_1": state["rank_0"]})


def unnamed(value):
    """The lists in a state, other than those of inputs."""
    if isinstance(value, dict):
        lists = ("inputs", "spent")
        inner = [one for name, v in value.items() for one in (v if name in lists else [v])]
        return [one for field in inner for one in unnamed(field)]
    return [value] if isinstance(value, list) else []


def test_every_field_of_a_state_has_a_name(tmp_path):
    pipes = [
        *(stage(prebuilt(60, True)) for stage in STAGES.values()),
        *(join(corpus(0, 20, True), corpus(1, 20, True)) for join in JOINS.values()),
        shards(tmp_path, [9, 9], "txt", "uncounted").shuffle(),
    ]
    for pipe in pipes:
        fields = json.loads(state_of(pipe, 2)["rank_0"])
        assert {"epoch", "steps", "turn", "lanes", "checksum"} < set(fields)
        assert unnamed(fields) == []


@pytest.mark.parametrize("inputs", [3, 200])
def test_a_long_pipes_state_names_the_difference(inputs):
    pipe = sp.mix([corpus(n, 9, True).map(abs) for n in range(inputs)], [1] * inputs, stop="all")
    with pytest.raises(sp.StateError, match=r"batch_size=8\).* here, but .*batch_size=4\)"):
        loader_of(pipe, 8).load_state_dict(state_of(pipe, 4))


def test_a_cut_description_of_format_1_says_where_to_look():
    pipe = sp.mix([corpus(n, 9, True) for n in range(9)], [1] * 9)
    state = state_of(pipe)
    state |= {"format": 1, "pipe": state["pipe"][:280] + "... 0123456789abcdef"}
    with pytest.raises(sp.StateError, match=r"too long to be kept.*batch size"):
        loader_of(pipe).load_state_dict(state)


def test_an_array_counts_as_it_was_first_read_and_not_first_measured():
    data = np.arange(100)
    loader = loader_of(sp.source(data))
    assert len(loader) == 25
    data[:] = data[::-1].copy()
    next(iter(loader))
    with pytest.raises(sp.StateError, match="another order"):
        loader_of(sp.source(np.arange(100))).load_state_dict(loader.state_dict())
