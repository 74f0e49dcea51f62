"""`pack(too_long=)`, and its counts in `stats()`."""

from collections import Counter
from itertools import islice

import pytest

import shardpipes as sp
from helpers import run_ranks

SIZES = [number * 7 % 13 for number in range(1, 700)]
LONG = [size for size in SIZES if size > 9]
CUT = {
    "truncate": {"documents": len(LONG), "tokens": sum(LONG) - 9 * len(LONG)},
    "drop": {"documents": len(LONG), "tokens": sum(LONG)},
}


def documents(count=None):
    return sp.source([[number] * size for number, size in enumerate(SIZES[:count], 1)]).shuffle()


def packed(too_long, count=None, **ranks):
    return documents(count).sharding_filter(**ranks).pack(9, split=False, too_long=too_long)


def total(loaders_stats):
    return sum((Counter(stats["too_long"]) for stats in loaders_stats), Counter())


@pytest.mark.parametrize("too_long", CUT)
@pytest.mark.parametrize("workers", [0, 2])
def test_long_documents_are_cut_and_counted(too_long, workers):
    loader = sp.DataLoader(packed(too_long), 4, num_workers=workers)
    assert loader.stats()["too_long"] == {"documents": 0, "tokens": 0}
    tokens = Counter(token for batch in loader for token in batch.flatten().tolist() if token)
    kept = 9 if too_long == "truncate" else 0
    assert tokens == +Counter({n: kept if size > 9 else size for n, size in enumerate(SIZES, 1)})
    assert loader.stats()["too_long"] == CUT[too_long]
    assert sp.audit(packed(too_long, 60), world_size=2, num_workers=2).ok


def test_all_fields_keep_their_first_tokens():
    pipe = sp.source([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])
    [row] = pipe.pack(2, split=False, positions=True, too_long="truncate")
    assert {name: values.tolist() for name, values in row.items()} == {
        "input_ids": [1, 2],
        "labels": [-100, 2],
        "position_ids": [0, 1],
    }


@pytest.mark.parametrize("too_long", CUT)
def test_a_resume_is_exact_and_counts_no_document_again(too_long):
    sp.testing.assert_resumable(lambda: packed(too_long, 30))
    first, second = (sp.DataLoader(packed(too_long), 4) for _ in range(2))
    list(islice(first, 40))
    second.load_state_dict(first.state_dict())
    list(second)
    assert total([first.stats(), second.stats()]) == CUT[too_long]
    with pytest.raises(sp.StateError, match="too_long"):
        sp.DataLoader(packed("error"), 4).load_state_dict(first.state_dict())


def test_the_counts_of_ranks_add_up():
    def stats(rank):
        before_shard = documents().pack(9, split=False, too_long="truncate").sharding_filter()
        loaders = [sp.DataLoader(pipe, 4) for pipe in (packed("truncate"), before_shard)]
        loaders.append(sp.DataLoader(packed("truncate"), 4, lanes=3))
        ending_long = sp.source([[1] * 4] * 256 + [[2] * 9] * 3).sharding_filter()
        loaders.append(sp.DataLoader(ending_long.pack(4, split=False, too_long="drop"), 4))
        return [(list(loader), loader.stats())[1] for loader in loaders]

    totals = list(map(total, zip(*run_ranks(2, stats), strict=True)))
    assert totals == [CUT["truncate"]] * 3 + [{"documents": 3, "tokens": 27}]


@pytest.mark.parametrize("workers", [0, 2])
def test_documents_that_are_dropped_after_a_lanes_last_row_are_counted(workers, tmp_path):
    def dropping(items):
        return sp.source(items).sharding_filter().pack(4, split=False, too_long="drop")

    # In the first, a lane's whole share is too long. In the second, each lane's last pool is.
    for items in ([[2] * 9, [1] * 4] * 3, [[1] * 4] * 256 + [[2] * 9] * 3):
        first, second = (
            sp.DataLoader(dropping(items), 1, num_workers=workers, lanes=2) for _ in range(2)
        )
        list(islice(first, 2))
        second.load_state_dict(first.state_dict())
        assert 2 + len(list(second)) == len(items) - 3
        assert total([first.stats(), second.stats()]) == {"documents": 3, "tokens": 27}
    sp.write(dropping(items), tmp_path / "{}.bin", dtype="uint8", num_workers=workers)
    assert len(sp.read_tokens(tmp_path, 4)) == 256


def test_dropping_everything_raises():
    with pytest.raises(sp.DataError, match="leaves nothing"):
        list(sp.source([[1, 2, 3]] * 5).pack(2, split=False, too_long="drop"))


def test_bad_arguments_are_refused():
    with pytest.raises(sp.DataError, match="too_long='truncate'"):
        list(packed("error"))
    with pytest.raises(ValueError, match="needs split=False"):
        documents().pack(9, too_long="drop")
    with pytest.raises(ValueError, match="too_long must be one of"):
        packed("cut")
