"""A state is refused by a pipe with another value of an argument that decides the order."""

import pytest

import shardpipes as sp


def numbers():
    return sp.source(range(40))


def pairs():
    return numbers().map(lambda n: ([n], [n, n]))


def grouped(**options):
    return numbers().groupby(lambda n: n % 7, buffer_size=10, group_size=4, **options)


# By name: a function that builds a pipe, the value that is saved with, and another value.
CASES = {
    "guaranteed_group_size": (
        lambda size: grouped(guaranteed_group_size=size, drop_remaining=True),
        1,
        2,
    ),
    "drop_remaining": (
        lambda drop: grouped(guaranteed_group_size=1, drop_remaining=drop),
        False,
        True,
    ),
    "sort_key": (lambda key: numbers().bucketbatch(4, sort_key=key), None, sorted),
    "unbatch_level": (lambda level: numbers().batch(2).batch(2).unbatch(level), 1, 2),
    "flatmap input_col": (lambda column: pairs().flatmap(list, input_col=column), 0, 1),
    "filter input_col": (lambda column: pairs().filter(len, input_col=column), 0, 1),
    "demux branch": (lambda branch: numbers().demux(2, lambda n: n % 2)[branch], 0, 1),
    "presharded": (lambda how: sp.source(lambda: range(9), presharded=how), "none", "workers"),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_same_value_loads(name):
    build, saved, other = CASES[name]

    def loader(value):
        return sp.DataLoader(build(value), None, collate_fn=repr)

    batches = iter(first := loader(saved))
    next(batches)
    state = first.state_dict()
    with pytest.raises(sp.StateError, match=name.split()[-1]):
        loader(other).load_state_dict(state)
    (same := loader(saved)).load_state_dict(state)
    assert list(same) == list(batches)
