"""The orders of a counted mix, against plain references that list them from the start."""

from collections import Counter
from fractions import Fraction
from itertools import count

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardpipes.order.keys import derive, span
from shardpipes.order.mix_format2 import ShortRounds
from shardpipes.order.mix_tree import MixTree
from shardpipes.order.mixing import Interleaving
from shardpipes.order.permutation import shuffled
from shardpipes.order.steps import ENDLESS

WORD = 1 << 64
KEYS = st.integers(0, WORD - 1)
WEIGHTS = st.sampled_from([1, 2, 3, 0.1, 0.37, 50, 1e-3])
INPUTS = st.lists(
    st.tuples(st.integers(0, 9) | st.integers(0, 900), WEIGHTS), min_size=1, max_size=7
)


def draw(key, counter):
    bits = (counter * 0x9E3779B97F4A7C15 + key) % WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % WORD
    return bits ^ bits >> 31


def tree(key, counts, node=1):
    """The source of each position under a node."""
    leaves = 1 << (len(counts) - 1).bit_length()
    if node >= leaves:
        return [node - leaves] * counts[node - leaves] if node - leaves < len(counts) else []
    few, many = sorted((tree(key, counts, 2 * node + side) for side in (0, 1)), key=len)
    if not few:
        return many
    size, salt = len(few) + len(many), draw(key, node)
    rate, last = min(2 * len(few) * WORD // size, WORD - 1), (size - 1) // 2
    points = (number * WORD + draw(key, salt + number) for number in range(len(few)))
    in_pair = Counter(min(point // rate, last) for point in points)
    order, few, many = [], iter(few), iter(many)
    for pair in range(last + 1):
        takers = [few] * in_pair[pair] + [many] * (min(size - 2 * pair, 2) - in_pair[pair])
        order += map(next, takers if draw(key, salt + ~pair) & 1 else takers[::-1])
    return order


def limited(lengths, shares, until_first):
    reach = min(length / share for length, share in zip(lengths, shares, strict=True))
    return [int(reach * share) for share in shares] if until_first else lengths


def format_3(key, lengths, shares, until_first):
    lengths = limited(lengths, shares, until_first)
    ends = sorted({length / share for length, share in zip(lengths, shares, strict=True)})
    order = []
    for number, end in enumerate(ends[-1:] if until_first else ends):
        quotas = [
            min(int(end * share), lengths[source]) - order.count(source)
            for source, share in enumerate(shares)
        ]
        order += tree(derive(key, number), quotas)
    return order


def format_2(key, lengths, shares, until_first):
    left = list(limited(lengths, shares, until_first))
    rates = [share * 1024 / sum(shares) for share in shares]
    if until_first:
        rates = [Fraction(length, sum(left) // 1024 + 1) for length in left]
    order = []
    for number in count():
        if not any(left):
            return order
        quotas = [int((number + 1) * rate) - int(number * rate) for rate in rates]
        sources = np.repeat(range(len(rates)), quotas)[shuffled(derive(key, number), sum(quotas))]
        for source in sources.tolist():
            if left[source]:
                order.append(source)
                left[source] -= 1


@pytest.mark.parametrize(("kind", "reference"), [(Interleaving, format_3), (ShortRounds, format_2)])
@settings(max_examples=40)
@given(key=KEYS, inputs=INPUTS, until_first=st.booleans())
@example(key=1, inputs=[(501, 1), (501, 1)], until_first=True)
@example(key=2, inputs=[(2000, 2), (1001, 1), (7, 1), (0, 3)], until_first=False)
def test_any_position_is_that_of_the_listed_order(kind, reference, key, inputs, until_first):
    lengths, weights = map(list, zip(*inputs, strict=True))
    if kind is ShortRounds:  # It goes through the rounds of inputs that have ended too.
        weights = [min(max(weight, 0.37), 3) for weight in weights]
    expected = reference(key, lengths, [Fraction(str(w)) for w in weights], until_first)
    given_by = np.cumsum(np.eye(len(lengths), dtype=int)[[0, *expected]], axis=0)
    given_by[:, 0] -= 1
    order = kind(key, lengths, weights, until_first=until_first)
    assert order.length == len(expected)
    positions = shuffled(key, order.length)
    sources, inner = order(positions)
    assert sources.tolist() == [expected[position] for position in positions]
    assert (inner == given_by[positions, sources]).all()
    assert (order.taken(span(0, order.length + 1)) == given_by).all()


@given(KEYS, st.lists(WEIGHTS, min_size=2, max_size=9), st.integers(0, 61))
def test_an_endless_mix_keeps_its_weights_and_skips_no_sample_however_far(key, weights, bits):
    order = Interleaving(key, [ENDLESS] * len(weights), weights, until_first=False)
    positions = span(0, 300) + (1 << bits)
    (sources, inner), taken = order(positions), order.taken(positions)
    assert (inner == taken[span(0, 300), sources]).all()
    assert (np.diff(taken, axis=0) == np.eye(len(weights))[sources[:-1]]).all()
    due = positions[:, None] * (np.array(weights) / sum(weights))
    assert np.allclose(taken, due, rtol=1e-12, atol=6)


@pytest.mark.parametrize("weights", [(1, 1), (2, 3), (1, 63), (1, 2, 5), (4, 1, 1, 1, 1)])
@pytest.mark.parametrize("ranks", [2, 5, 64])
def test_each_rank_gets_the_weights(weights, ranks):
    steps, shares = 2000, np.array(weights) / sum(weights)
    sources = MixTree(0, [weight << 20 for weight in weights])(span(0, steps * ranks))[0]
    for own in sources.reshape(steps, ranks).T:
        error = np.bincount(own, minlength=len(weights)) - steps * shares
        assert (abs(error) < 5 * np.sqrt(steps * shares * (1 - shares))).all()
