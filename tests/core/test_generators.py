"""Saving, seeding and restoring the global generators, and finding the code that uses them."""

import json
import random
import re
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from random import shuffle

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from shardpipes.core.draw_search import Finding, search
from shardpipes.core.generators import Seeded

WORDS = re.compile(r"\w+")


def draws():
    # One normal number leaves its twin behind in `random` and in NumPy, outside the usual state.
    return random.gauss(0, 1), np.random.standard_normal(), torch.randn(()).item()


def seed_all(bits):
    random.seed(5)
    np.random.set_bit_generator(bits(5))
    torch.default_generator.manual_seed(5)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_a_seeded_sequence_and_the_outer_one_do_not_disturb_each_other(bits):
    original = np.random.get_bit_generator()
    try:
        seed_all(bits)
        outer, inner = [draws() for _ in range(3)], Seeded(1).call(lambda: [draws(), draws()])
        seed_all(bits)
        seeded = Seeded(1)
        mixed = [draws(), seeded.call(draws), draws(), seeded.call(draws), draws()]
        assert (mixed[::2], mixed[1::2]) == (outer, inner)
        assert seeded.drew
        seeded.call(int)
        assert not seeded.drew
    finally:
        np.random.set_bit_generator(original)


def imports_late(item):
    from numpy.random import rand

    return rand()


class Noisy(Dataset):
    def __init__(self, transform):
        self.rows, self.transform = torch.randn(3), transform

    def __getitem__(self, index):
        return self.changed(self.rows[index])

    def changed(self, row):
        return self.transform(row)


def jitter(x):
    return x + random.random()


@dataclass(slots=True)
class Slotted:
    transform: object

    def __call__(self, x):
        return self.transform(x)


class Steps(list):
    def __call__(self, x):
        return [step(x) for step in self]


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x + random.random(),
        lambda x: shuffle(x),
        lambda x: [np.random.rand() for _ in x],
        lambda x: torch.randn_like(x),
        lambda x: x.normal_(),
        lambda x, draw=random.choice: draw(x),
        lambda x: imports_late(x),
        partial(map, lambda x: torch.nn.functional.dropout(x)),
        Noisy(torch.rand_like),
        Subset(Noisy(lambda x: x * random.random()), [0]),
        Slotted(jitter),
        Steps([jitter]),
        partial(lambda steps, x: steps["a"](x), OrderedDict(a=jitter)),
        partial(lambda steps, x: steps[0](x), deque([jitter])),
        partial(lambda steps, x: steps[0](x), namedtuple("Pair", "train test")(jitter, abs)),
        partial(lambda odds, x: [step(x) for step in odds], {jitter: 0.5}),
        partial(lambda noise, x: x + next(noise), (random.random() for _ in range(9))),
    ],
)
def test_code_that_draws_is_found(code):
    assert Finding.DRAWS in search([code])


@pytest.mark.parametrize(
    "code",
    [
        abs,
        json.loads,
        default_collate,
        partial(lambda ids, x: ids[x], {str(n): n for n in range(99)}),
        lambda row: WORDS.findall(row["text"].lower()),
        lambda x: torch.from_numpy(np.asarray(x, np.float32)).to(torch.int64),
        Noisy(torch.abs),
    ],
)
def test_plain_code_is_known_not_to_draw(code):
    assert not search([code])


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.augmented(),
        lambda x: random.Random(0).shuffle(x),
        lambda x: np.random.default_rng(0).permutation(x),
        lambda x, name: getattr(x, name)(),
        methodcaller("augmented"),
        Steps([abs] * 40 + [jitter]),
        torch.nn.Dropout(),
        TensorDataset(torch.zeros(1)),
    ],
)
def test_other_code_is_left_to_be_tried(code):
    assert search([code]) is Finding.UNKNOWN
