"""Hugging Face's data sets, built in memory."""

from itertools import islice

import pytest

import shardpipes as sp
from helpers import flat

datasets = pytest.importorskip("datasets")


def table():
    return datasets.Dataset.from_dict({"id": list(range(2000))})


def loader_of(data, workers=0, **options):
    pipe = sp.source(data, **options).map(lambda row: row["id"])
    return sp.DataLoader(pipe, 50, num_workers=workers)


def shuffled():
    return table().to_iterable_dataset(4).shuffle(seed=0, buffer_size=200)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: table().to_iterable_dataset(4),
        lambda: shuffled().map(dict),
        lambda: datasets.concatenate_datasets([shuffled()]),
    ],
)
def test_a_stream_resumes_exactly_and_starts_later_epochs_afresh(make, workers):
    loader, resumed = (loader_of(make(), workers, presharded="workers") for _ in range(2))
    batches = iter(loader)
    seen = flat(list(islice(batches, 9)))
    resumed.load_state_dict(loader.state_dict())
    assert flat(list(resumed)) == (rest := flat(list(batches)))
    assert sorted(seen + rest) == sorted(flat(list(resumed))) == list(range(2000))


def test_only_a_stream_that_may_hold_a_buffer_is_replayed(monkeypatch):
    def saves_own_state(stream):
        loader = loader_of(stream, presharded="workers")
        next(iter(loader))
        return "torch.save" in loader.state_dict()["rank_0"]

    plain = table().to_iterable_dataset()
    assert (saves_own_state(plain), saves_own_state(shuffled())) == (True, False)
    monkeypatch.delattr(datasets.iterable_dataset, "BufferShuffledExamplesIterable")
    assert not saves_own_state(plain)


def test_a_state_of_a_reordered_table_is_refused():
    def refuse(_):
        raise AssertionError("the transform ran")

    state = loader_of(table().shuffle(seed=1)).state_dict()
    for same in (table().shuffle(seed=1).flatten_indices(), table().shuffle(seed=1)):
        loader_of(same.with_transform(refuse)).load_state_dict(state)
    for other in (table(), table().shuffle(seed=2)):
        with pytest.raises(sp.StateError, match="data is"):
            loader_of(other).load_state_dict(state)


def test_a_transform_sees_each_row_alone():
    alone = table().with_transform(lambda rows: {"id": [len(rows["id"])] * len(rows["id"])})
    assert set(flat(list(loader_of(alone)))) == {1}


def test_a_null_changes_the_type_of_no_other_row():
    rows = datasets.Dataset.from_dict({"id": [None, 16777217]}).with_format("torch")
    assert list(sp.source(rows))[1]["id"].item() == 16777217
