"""Chains of thousands of concats."""

import pickle
from functools import reduce
from itertools import islice

import pytest

import shardpipes as sp
from example_pipes import draw
from file_helpers import shards
from helpers import flat, opened, simulate
from shardpipes.core.ranks import World


def pieces(count, stream):
    spans = [range(2 * n, 2 * n + 2) for n in range(count)]
    return [sp.source((lambda span=span: span) if stream else span) for span in spans]


@pytest.mark.exhaustive
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("join", [sp.Pipe.concat, lambda done, new: new.concat(done)])
def test_two_thousand_chained_concats(join, stream):
    pipe = reduce(join, pieces(2000, stream)).shuffle().sharding_filter()
    loader, resumed = sp.DataLoader(pipe, 100), sp.DataLoader(pickle.loads(pickle.dumps(pipe)), 100)
    seen = list(islice(loader, 25))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(flat(seen + list(resumed))) == list(range(4000))
    assert "concat" in pipe.explain()


@pytest.mark.exhaustive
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


@pytest.mark.parametrize("ranks", [2, 4])
def test_files_and_then_endless_batches_give_whole_batches_on_every_rank(ranks):
    first = sp.source(range(100, 108), part_sizes=[2] * 4).batch(2)
    pipe = first.concat(sp.source(range(12)).cycle().batch(4)).sharding_filter()
    batches = [batch for rank in range(ranks) for batch in islice(opened(pipe, rank, ranks), 8)]
    assert sorted(flat([one for one in batches if len(one) == 2])) == list(range(100, 108))
    assert [len(one) for one in batches].count(4) == 8 * ranks - 4


def test_a_tiny_file_does_not_make_an_endless_input_read_far_ahead(tmp_path):
    tiny = shards(tmp_path, [2, 3], "txt", "counted").shuffle(block_size=20)
    plan = tiny.concat(sp.source(range(9)).cycle())._runtime.plan
    assert plan.root.view(plan.run(World.current())).pacing.lookahead <= 5
