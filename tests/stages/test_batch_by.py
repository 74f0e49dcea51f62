"""`batch_by`: the quality of its batches, its errors, and its states."""

import json
import pickle
from itertools import chain, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from helpers import flat, run_ranks, simulate
from shardpipes.formats.arrow_block import Table
from shardpipes.order import by_length
from shardpipes.sources.files import forward, parquet
from shardpipes.testing import assert_resumable

SECONDS = np.random.default_rng(0).lognormal(1.7, 0.6, 20_000).clip(0.3, 35)
TOKENS = [1 + number * number % 37 for number in range(300)]
STORED = Path(__file__).parents[1] / "fixtures/state_batch_by.json"


def batches_of(lengths, budget, max_size=None, *, shuffle=True, **shard):
    numbers = sp.source(range(len(lengths))).shuffle().set_shuffle(shuffle)
    return numbers.sharding_filter(**shard).batch_by(lengths, budget, max_size)


def steps_of(pipe, ranks, epoch=0):
    return list(zip(*simulate(pipe, ranks, epoch=epoch), strict=True))


def imbalance(steps, seconds=SECONDS):
    """For each step, its longest item over the mean of each rank's longest."""
    longest = np.array([[seconds[batch].max() for batch in step] for step in steps])
    return longest.max(axis=1) / longest.mean(axis=1)


def loaders(make, ranks, state=None, **options):
    """A loader for each rank. `make` takes the arguments of `sharding_filter`."""
    made = [sp.DataLoader(make(rank=r, world_size=ranks), None, **options) for r in range(ranks)]
    for loader in made if state else ():
        loader.load_state_dict(state)
    return made


def run(team, steps=None):
    """Each rank's next batches, and the state of rank 0 after them."""
    batches = [list(islice(loader, steps)) for loader in team]
    return batches, json.loads(json.dumps(team[0].state_dict()))


def tokens(**shard):
    return batches_of(TOKENS, 120, **shard)


@pytest.mark.parametrize("ranks", [1, 4, 16])
@pytest.mark.parametrize("budget", [100, 300])
def test_batches_are_full_with_little_padding_and_ranks_get_like_lengths(ranks, budget):
    steps = steps_of(batches_of(SECONDS, budget), ranks)
    lengths = [SECONDS[batch] for batch in chain(*steps)]
    padded = np.array([batch.size * batch.max() for batch in lengths])
    real = np.array([batch.sum() for batch in lengths])
    assert padded.max() <= budget
    assert (real / padded).mean() >= 0.95
    assert padded.mean() >= 0.9 * budget
    assert imbalance(steps).max() <= 1.1


@pytest.mark.parametrize(("size", "ranks"), [(3000, 16), (1000, 4), (20_000, 64)])
@pytest.mark.parametrize("crop", [15, 35])
def test_every_step_of_a_short_epoch_is_balanced_if_the_lengths_allow_it(size, ranks, crop):
    seconds = SECONDS[:size].clip(max=crop)
    steps = steps_of(batches_of(seconds, 200), ranks)
    *others, worst = np.sort(imbalance(steps, seconds))
    longest = np.sort(seconds)[-ranks:]
    assert max(others) <= 1.1
    assert worst <= max(1.1, 1.02 * longest.max() / longest.mean())
    assert sorted(flat(list(chain(*steps)))) == list(range(size))


def test_lengths_that_allow_no_balance_are_dealt_as_evenly_as_they_can_be():
    lengths = [10, 4, 4, *[1] * 30]
    step = steps_of(batches_of(lengths, 10, shuffle=False), 3)[0]
    assert [[lengths[sample] for sample in batch] for batch in step] == [[10], [4, 1], [4, 1]]


def test_each_epoch_has_as_many_batches_with_other_members():
    pipe = batches_of(SECONDS, 200)
    epochs = [list(chain(*steps_of(pipe, 4, epoch))) for epoch in range(2)]
    assert len(epochs[0]) == len(epochs[1])
    batch_of = {sample: number for number, batch in enumerate(epochs[1]) for sample in batch}
    together = [batch_of[batch[0]] == batch_of[batch[1]] for batch in epochs[0]]
    assert np.mean(together) < 0.12


def test_no_sample_is_favoured_for_a_step_or_a_rank():
    pipe, epochs = batches_of(TOKENS, 120), 200
    places, ranks = np.zeros((2, epochs, len(TOKENS)))
    for epoch in range(epochs):
        for number, step in enumerate(steps := steps_of(pipe, 4, epoch)):
            for rank, batch in enumerate(step):
                places[epoch, batch], ranks[epoch, batch] = number, rank
    assert np.abs(places.mean(axis=0) / (len(steps) - 1) - 0.5).max() < 0.1
    assert np.abs(ranks.mean(axis=0) - 1.5).max() < 0.35
    for end in (0, len(steps) - 1):
        assert (places == end).mean(axis=0).max() < 2.2 / len(steps)


def test_without_a_shuffle_the_longest_come_first_in_every_epoch():
    pipe = batches_of(TOKENS, 120, shuffle=False)
    assert list(pipe) == list(pipe)
    assert TOKENS[pipe[0][0]] > 35
    assert {TOKENS[sample] for sample in pipe[-1]} == {1}
    shuffled = list(sp.DataLoader(pipe, None, shuffle=True))
    assert shuffled == list(sp.DataLoader(tokens(), None)) != list(pipe)
    assert list(sp.DataLoader(tokens(), None, shuffle=False)) == list(pipe)


def test_the_seed_of_the_shuffle_decides_the_order():
    def order(seed):
        return list(sp.source(range(300)).shuffle(seed=seed).batch_by(TOKENS, 120))

    assert order(1) == order(1) != order(2)


@settings(max_examples=60)
@given(
    lengths=st.lists(st.sampled_from([0, 0.1, 0.3, 1, 2.5, 3]) | st.floats(0, 3), max_size=60),
    budget=st.sampled_from([3, 3.3, 10, 1e6]),
    max_size=st.sampled_from([None, 1, 4]),
    layouts=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=4),
    lanes=st.sampled_from([None, None, 1, 4]),
    shuffle=st.booleans(),
)
def test_each_sample_comes_once_across_resizes(lengths, budget, max_size, layouts, lanes, shuffle):
    def make(**shard):
        return batches_of(lengths, budget, max_size, shuffle=shuffle, remainder="keep", **shard)

    seen, state = [], None
    for number, (ranks, steps) in enumerate(layouts, 1):
        rest, _ = run(loaders(make, ranks, state, lanes=lanes))
        if state is None:
            assert list(map(len, loaders(make, ranks, lanes=lanes))) == list(map(len, rest))
        if lanes is None and len(set(map(len, rest))) > 1:
            assert all(len(batch) == 1 for batch in chain(*rest))
        if number == len(layouts) or steps >= len(rest[-1]):
            seen += chain(*rest)
            break
        batches, state = run(loaders(make, ranks, state, lanes=lanes), steps)
        seen += chain(*batches)
    assert sorted(chain(*seen)) == list(range(len(lengths)))
    for batch in seen:
        assert len(batch) * max(lengths[sample] for sample in batch) <= budget
        assert len(batch) <= (max_size or len(lengths))


@pytest.mark.parametrize("laps", [1, 2, None])
def test_ranks_get_like_lengths_after_resizes(laps):
    size = 6000

    def make(**shard):
        batches = batches_of(SECONDS[:size], 100, remainder="keep", **shard)
        return batches if laps == 1 else batches.cycle(laps)

    first, state = run(loaders(make, 2), 20)
    second, state = run(loaders(make, 5, state), 10)
    third, _ = run(loaders(make, 3, state), None if laps else 300)
    steps = list(zip(*third, strict=False))
    assert imbalance(steps).mean() < 1.03
    assert laps != 1 or imbalance(steps).max() <= 1.1
    seen = flat([first, second, *(map(list, steps) if laps is None else third)])
    assert np.bincount(seen[: size * 2] if laps is None else seen).tolist() == [laps or 2] * size
    later = 50 if laps == 1 else 150  # in a cycle, a step of the second lap
    _, state = run(loaders(make, 3, state), later)
    assert run(loaders(make, 3, state), 9)[0] == [own[later : later + 9] for own in third]


def test_lanes_give_the_same_batches_on_any_ranks():
    [alone], _ = run(loaders(tokens, 1, lanes=4))
    for ranks in (2, 3, 4):
        steps = list(zip(*run(loaders(tokens, ranks, lanes=4))[0], strict=True))
        assert list(chain(*steps))[:40] == alone[:40]
        assert sorted(flat(list(chain(*steps)))) == list(range(300))


def test_a_rank_decodes_only_its_own_samples_also_after_a_resume():
    decoded = []

    def make(**shard):
        numbers = sp.source(range(300)).shuffle().sharding_filter(**shard)
        return numbers.map(lambda number: decoded.append(number) or number).batch_by(TOKENS, 120)

    _, state = run(loaders(make, 2), 5)
    decoded.clear()
    assert flat(list(loaders(make, 7, state)[3])) == decoded


def test_real_ranks_with_workers_agree_with_every_loader():
    def body(rank):
        pipe = tokens().collate()
        ours = sp.DataLoader(pipe, None, num_workers=2)
        theirs = torch.utils.data.DataLoader(pipe, None, num_workers=2)
        pipe.set_epoch(0)
        return [(len(one), [batch.tolist() for batch in one]) for one in (theirs, ours)]

    for results, wanted in zip(run_ranks(2, body), simulate(tokens(), 2), strict=True):
        assert results == [(len(wanted), wanted)] * 2


def test_seeking_and_pickling():
    assert_resumable(lambda: batches_of(TOKENS[:40], 120))
    batches, loader = list(tokens()), sp.DataLoader(tokens(), None)
    assert loader.batch_at(17) == batches[17]
    loader.skip(30)
    assert list(loader) == batches[30:]
    assert len(measured := tokens()) == len(batches)
    assert list(pickle.loads(pickle.dumps(measured))) == batches


def test_a_stored_state_and_its_batches_stay_as_they_are():
    stored = json.loads(STORED.read_text())
    first, state = run(loaders(tokens, 4), 3)
    second, state = run(loaders(tokens, 3, state), 4)
    assert [first, second] == stored["before"]
    for saved in (state, stored["state"]):
        assert run(loaders(tokens, 5, saved))[0] == stored["rest"]
    large = batches_of(np.arange(200_000) % 3 + 31, 200, rank=1, world_size=2)
    assert [large[0], large[-1]] == stored["large"]


def test_a_state_is_refused_if_the_lengths_or_the_budget_have_changed():
    _, state = run(loaders(tokens, 1), 2)
    sp.DataLoader(batches_of(np.array(TOKENS, float), 120.0), None).load_state_dict(state)
    for other, name in [
        (batches_of([*TOKENS[:-1], 3], 120), "lengths #"),
        (batches_of(TOKENS, 121), "budget=121"),
        (batches_of(TOKENS, 120, 9), "max_size=9"),
        (batches_of(TOKENS, 120, shuffle=False), "shuffle=True"),
    ]:
        with pytest.raises(sp.StateError, match=name):
            sp.DataLoader(other, None).load_state_dict(state)


@pytest.mark.parametrize(
    ("length", "message"),
    [(10.5, "more than batch_by's budget=10"), (-1, "negative"), (float("nan"), "not finite")],
)
def test_a_bad_length_names_its_sample(length, message):
    with pytest.raises(sp.DataError, match=f"for index 2 .*{message}"):
        len(batches_of([1, 10, length, 4], 10))


def test_a_wrong_number_of_lengths_raises():
    with pytest.raises(sp.DataError, match=r"has 2 values, but .* 3 samples"):
        list(sp.source(range(3)).batch_by([1, 2], 9))
    with pytest.raises(sp.DataError, match=r"has 3 values, but .* \[3, 1\] samples"):
        list(sp.source(range(3)).concat(sp.source([3])).batch_by([1, 2, 3], 9))


@pytest.mark.parametrize("lengths", ["tokens", TOKENS, torch.tensor(TOKENS)], ids=type)
def test_subsets_and_concat_keep_each_sample_with_its_length(lengths):
    rows = [{"id": number, "tokens": length} for number, length in enumerate(TOKENS)]
    train, _ = sp.source(rows[:200]).random_split([3, 1], seed=0)
    samples = train.shuffle().concat(sp.source(rows[200:]).skip(7).map(dict))
    batches = list(samples.sharding_filter().batch_by(lengths, 120))
    assert sorted(row["id"] for row in chain(*batches)) == sorted(row["id"] for row in samples)
    assert all(len(batch) * max(row["tokens"] for row in batch) <= 120 for batch in batches)


def test_a_sample_outside_the_subset_may_be_over_the_budget():
    assert list(sp.source(list("abc")).skip(1).batch_by([99, 2, 1], 4)) == [["b", "c"]]


COUNTS = [number % 4 for number in range(200)]
CLIPS = [(record, k) for record, count in enumerate(COUNTS) for k in range(count)]
CLIP_TOKENS = dict(zip(CLIPS, TOKENS, strict=True))


def clips(records=None):
    return (sp.source(range(200)) if records is None else records).expand(COUNTS, clip)


def clip(record, k):
    return record, k


@pytest.mark.parametrize(
    "samples",
    [
        lambda: clips().shuffle(),
        lambda: clips(sp.source(range(200)).shuffle()).map(tuple),
        lambda: clips(sp.source(range(200)).skip(50)).take(100).shuffle(),
        lambda: clips().shuffle().random_split([3, 1], seed=0)[0],
    ],
)
def test_clips_are_batched_by_their_own_lengths(samples):
    def make(**shard):
        return samples().sharding_filter(**shard).batch_by(TOKENS, 120)

    first, state = run(loaders(make, 2), 3)
    batches = [*chain(*first), *chain(*run(loaders(make, 3, state, num_workers=2))[0])]
    assert sorted(map(tuple, chain(*batches))) == sorted(samples())
    padded = [len(batch) * max(CLIP_TOKENS[tuple(one)] for one in batch) for batch in batches]
    assert max(padded) <= 120
    report = sp.audit(make(), world_size=3, num_workers=2)
    assert (report.lost, report.duplicated, report.epochs_differ) == (0, 0, True)


def test_a_rank_makes_only_its_own_clips():
    made = []
    records = sp.source(range(200)).shuffle().sharding_filter(rank=1, world_size=3)
    pipe = records.expand(COUNTS, lambda *one: made.append(one) or one).batch_by(TOKENS, 120)
    assert list(chain(*pipe)) == made
    assert "Own share only: yes" in pipe.explain()


def test_clips_and_whole_records_share_batches_after_concat():
    pipe = clips().concat(sp.source(["long", "short"])).batch_by([*TOKENS, 100, 1], 120)
    assert pipe[0] == ["long"]
    assert pipe[-1][-1] == "short"


def test_lengths_that_do_not_describe_the_clips_raise():
    with pytest.raises(sp.PipeOrderError, match="a number for each item of expand"):
        clips().batch_by("seconds", 120)
    with pytest.raises(sp.DataError, match=r"200 values, .* add up to 300, so .* k=1 of index 134"):
        len(clips().batch_by(TOKENS[:200], 120))
    with pytest.raises(sp.DataError, match=r"121.* k=1 of index 2 .*budget=120.*leave them"):
        len(clips().batch_by([1, 1, 121, *TOKENS[3:]], 120))
    with pytest.raises(sp.PipeOrderError, match=r"flatmap makes .* write .max_token_bucketize"):
        clips().flatmap(list).batch_by(TOKENS, 120)


def test_many_row_groups_are_scanned_once_and_only_own_rows_are_made(tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "_MOST_OPEN_PARTS", 2)
    monkeypatch.setattr(forward, "BLOCK_BYTES", 1 << 15)  # as if the rows were large
    monkeypatch.setattr(parquet.parquet, "_BLOCK_BYTES", 400)
    table = pa.table({"id": range(2000), "n": SECONDS[:2000]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    rows = sp.read_parquet(tmp_path).shuffle().sharding_filter(rank=1, world_size=4)
    pipe, parts = rows.batch_by("n", 100), parquet._RowGroupParts
    wanted = list(batches_of(SECONDS[:2000], 100, rank=1, world_size=4))
    assert len(pipe) == len(wanted)
    with (
        mock.patch.object(parts, "blocks", autospec=True, side_effect=parts.blocks) as scanned,
        mock.patch.object(Table, "rows", autospec=True, side_effect=Table.rows) as made,
    ):
        assert [[row["id"] for row in batch] for batch in pipe] == wanted
    assert scanned.call_count <= 20 + 2
    assert sum(len(call.args[0]) for call in made.call_args_list) == len(flat(wanted))


def test_parquet_stays_in_columns_and_is_read_once(tmp_path):
    rows = [{"id": number, "n": size, "ids": [1] * size} for number, size in enumerate(TOKENS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=20)
    pipe = sp.read_parquet(tmp_path / "a.parquet").shuffle().sharding_filter().batch_by("n", 120)
    columns = pipe.columns(pad=0)
    assert "no rows are made" in columns.explain()
    assert "Own share only: no, batch_by" in columns.explain()
    assert [batch["id"].tolist() for batch in columns] == list(tokens())
    assert max(batch["ids"].numel() for batch in columns) <= 120
    assert sp.audit(columns, world_size=1, num_workers=0).read_amplification == {(0, 0): 1}
    sp.write(columns, tmp_path / "out/{}.jsonl")
    assert sorted(sp.read_jsonl(tmp_path / "out"), key=lambda row: row["id"])[5]["n"] == TOKENS[5]


@pytest.mark.parametrize("is_cycled", [False, True])
def test_two_passes_over_parquet_scan_it_twice_and_plan_few_laps(is_cycled, tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "_BYTES_OF_ENDED_PARTS", 0)  # as if the row groups were large
    table = pa.table({"n": np.tile(SECONDS, 10)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20_000)
    rows = sp.read_parquet(tmp_path).shuffle().sharding_filter(rank=1, world_size=8)
    small, large = rows.batch_by("n", 100), rows.batch_by("n", 1000)
    pipe = small.cycle() if is_cycled else small.concat(large)
    steps, parts = len(small) + len(large), parquet._RowGroupParts
    with (
        mock.patch.object(by_length, "in_steps", side_effect=by_length.in_steps) as planned,
        mock.patch.object(parts, "blocks", autospec=True, side_effect=parts.blocks) as scanned,
    ):
        assert len(list(islice(pipe, steps))) == steps
    assert scanned.call_count == 2 * 10
    assert planned.call_count <= 5


def test_a_loader_refuses_to_wrap_each_batch_in_another():
    for pipe in (tokens(), tokens().collate(), tokens().cycle().take(9)):
        with pytest.raises(sp.PipeOrderError, match="Give the loader batch_size=None"):
            sp.DataLoader(pipe, collate_fn=sp.pad_collate)
    assert len(list(sp.DataLoader(tokens().unbatch()))) == 300
    assert next(iter(sp.DataLoader(tokens(), 2, collate_fn=list))) == list(tokens())[:2]


@pytest.mark.parametrize("lanes", [None, 4])
def test_audit_and_explain(lanes):
    report = sp.audit(tokens(), world_size=3, num_workers=2, lanes=lanes)
    assert (report.lost, report.duplicated, report.epochs_differ) == (0, 0, True)
    assert len(set(report.steps_per_rank)) == 1
    assert set(report.read_amplification.values()) == {1}
    text = tokens(rank=0, world_size=3).explain()
    for promise in ("Exactly once", "each epoch", "No rank waits", "Own share only"):
        assert f"{promise}: yes\n" in text
    assert "batch_by makes its steps for the number of ranks; it holds under" in text
    assert "too few samples" in batches_of([1, 1], 9, rank=0, world_size=3).explain()


@pytest.mark.parametrize(
    ("chain_on", "remedy"),
    [
        (lambda pipe, by: by(pipe.filter(bool)), "filter makes .* write .max_token_bucketize"),
        (lambda pipe, by: by(pipe.cycle()), r"Write \.batch_by\(\.\.\.\)\.cycle\(\)"),
        (lambda pipe, by: by(sp.mix([pipe, pipe], [1, 1])), "per='step'"),
        (lambda pipe, by: by(pipe.sample([1] * 4, 4)), "Use max_token_bucketize"),
        (lambda pipe, by: by(pipe.shuffle().take(2)), "before the shuffle"),
        (lambda pipe, by: by(pipe.batch(2)), "Put this step before it"),
        (lambda pipe, by: by(pipe).shuffle(), r"\.shuffle\(\) belongs before it"),
        (lambda pipe, by: by(pipe).sharding_filter(), r"\.sharding_filter\(\) belongs before it"),
        (lambda pipe, by: by(pipe.sharding_filter(by="file")), "omit by="),
    ],
)
def test_what_cannot_work_shows_what_to_write(chain_on, remedy):
    with pytest.raises(ValueError, match=remedy):
        chain_on(sp.source(range(4), part_sizes=[2, 2]), lambda pipe: pipe.batch_by([1] * 4, 2))


@pytest.mark.parametrize(
    "select",
    [
        lambda rows: rows.filter(lambda row: row["n"] < 7),
        lambda rows: rows.random_split([1, 1], seed=0, key=lambda row: row["n"])[0],
    ],
)
def test_the_code_in_the_error_batches_the_selected_rows_of_all_ranks(select):
    rows = sp.source([{"n": n} for n in range(1, 21)])
    names = {"sp": sp, "rows": select(rows.sharding_filter(rank=1, world_size=2))}
    with pytest.raises(sp.PipeOrderError, match="fit in memory") as raised:
        names["rows"].batch_by("n", 20)
    exec(";".join(str(raised.value).splitlines()[1:]).strip().replace("...", "'n', 20"), names)
    assert sorted(chain(*names["pipe"]), key=lambda row: row["n"]) == list(select(rows))


@pytest.mark.parametrize("local", [False, True])
def test_the_code_in_the_error_keeps_shuffled_rows_in_the_order_of_their_lengths(tmp_path, local):
    (path := tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(1, 21)))
    rows = sp.read_jsonl(path)
    rows = rows.sharding_filter().local_shuffle(8) if local else rows.shuffle().sharding_filter()
    names = {"sp": sp, "rows": rows.filter(bool)}
    with pytest.raises(sp.PipeOrderError, match="fit in memory") as raised:
        names["rows"].batch_by(range(1, 21), 20)
    exec(str(raised.value).splitlines()[1].strip(), names)
    assert [row["n"] for row in names["rows"]] == list(range(1, 21))


def test_the_error_suggests_no_list_that_would_keep_one_epochs_draws():
    rows = sp.source(range(1, 9))
    for drawn in rows.sample([1] * 8, 8), sp.mix([rows, rows], [1, 2]), rows.shuffle().take(4):
        with pytest.raises(sp.PipeOrderError, match=r"len_fn\)\.$"):
            drawn.filter(bool).batch_by([1] * 8, 2)


def test_the_error_suggests_a_list_of_rows_but_not_of_decoded_or_endless_samples(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"n": 1}\n')
    with pytest.raises(sp.PipeOrderError, match=r"on_error='skip' makes .* fit in memory"):
        sp.read_jsonl(path, on_error="skip").shuffle().sharding_filter().batch_by("n", 2)
    rows = sp.source([{"txt": b"a"}])
    with pytest.raises(sp.PipeOrderError, match=r"move it after batch_by\.$"):
        rows.decode(on_error="skip").batch_by([1], 2)
    with pytest.raises(sp.PipeOrderError, match=r"len_fn\)\.$"):
        rows.filter(bool).cycle().batch_by([1], 2)


@pytest.mark.parametrize("stop", ["all", "never"])
def test_a_mix_by_steps_keeps_like_lengths_after_a_resize(stop):
    def make(**shard):
        parts = {"a": range(3000), "b": range(3000, 5000)}
        inputs = {
            name: sp.source(part).shuffle().sharding_filter(**shard).batch_by(SECONDS[part], 100)
            for name, part in parts.items()
        }
        return sp.mix(inputs, {"a": 3, "b": 2}, per="step", stop=stop)

    first, state = run(loaders(make, 2), 20)
    second, _ = run(loaders(make, 3, state), None if stop == "all" else 150)
    steps = list(zip(*second, strict=True))
    assert all(len({sample < 3000 for sample in chain(*step)}) == 1 for step in steps)
    assert imbalance(steps).mean() < 1.05
    if stop == "all":
        assert sorted(flat([first, second])) == list(range(5000))
