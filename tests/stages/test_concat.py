"""Chains of thousands of concats."""

import pickle
from functools import reduce
from itertools import islice

import pytest

import shardpipes as sp
from example_pipes import draw
from file_helpers import shards
from helpers import flat, simulate


def pieces(count, stream):
    spans = [range(2 * n, 2 * n + 2) for n in range(count)]
    return [sp.source((lambda span=span: span) if stream else span) for span in spans]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("join", [sp.Pipe.concat, lambda done, new: new.concat(done)])
def test_two_thousand_chained_concats(join, stream):
    pipe = reduce(join, pieces(2000, stream)).shuffle().sharding_filter()
    loader, resumed = sp.DataLoader(pipe, 100), sp.DataLoader(pickle.loads(pickle.dumps(pipe)), 100)
    seen = list(islice(loader, 25))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(flat(seen + list(resumed))) == list(range(4000))
    assert "concat" in pipe.explain()


def test_a_long_chain_of_files_is_split_audited_and_cut_into_subsets(tmp_path):
    one = shards(tmp_path, [1, 1], "txt", "uncounted")
    pipe = reduce(sp.Pipe.concat, [one] * 500).sharding_filter()
    assert list(map(len, simulate(pipe, 2))) == [500, 500]
    chain = reduce(sp.Pipe.concat, pieces(500, False)).shuffle().sharding_filter()
    assert sp.audit(chain, world_size=2, num_workers=0, epochs=1).ok
    assert sorted(flat(list(map(list, chain.random_split([1, 1], 0))))) == list(range(1000))


@pytest.mark.parametrize("stream", [False, True])
def test_every_input_of_a_chain_draws_its_own_numbers(stream):
    a, b, c, d = pieces(1, stream) * 4
    drawn = list(a.concat(b.concat(c), d).concat(a).random_map(draw))
    assert len(set(drawn)) == len(drawn) == 10
