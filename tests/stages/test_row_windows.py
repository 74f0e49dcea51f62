"""`.windows()`, against a model that looks up each neighbour in a list."""

import csv
import json
import pickle
import tempfile
from collections import Counter
from itertools import chain, groupby, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from helpers import consumer, run_ranks, simulate
from servers import http_server
from shardpipes.datasets.prebuilt import prebuilt
from shardpipes.formats import parquet
from shardpipes.sources.files import forward
from shardpipes.stages.windows import decoded_rows, fields

AHEAD = {"action": [-1, 0, 2]}
STATES = Path(__file__).parents[1] / "fixtures/state_windows.json"


def frames(lengths):
    """Episodes of these lengths. Their numbers recur, so only a run says what belongs together."""
    episodes = [number % 2 for number, length in enumerate(lengths) for _ in range(length)]
    return [
        {"id": n, "episode": episode, "action": [n + 0.5, -n - 0.5], "task": f"task {n}"}
        for n, episode in enumerate(episodes)
    ]


def numeric(rows):
    return [{name: value for name, value in row.items() if name != "task"} for row in rows]


def model(rows, offsets, within=None):
    windows = []
    for run in [list(run) for _, run in groupby(rows, lambda row: within and row[within])]:
        for place, row in enumerate(run):
            window = dict(row)
            for name, steps in offsets.items():
                wanted = [place + step for step in steps]
                window[name] = [run[min(max(at, 0), len(run) - 1)][name] for at in wanted]
                window[f"{name}_is_pad"] = [not 0 <= at < len(run) for at in wanted]
            windows.append(window)
    return windows


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def unbatched(batches):
    return [
        dict(zip(batch, row, strict=True))
        for batch in plain(list(batches))
        for row in zip(*batch.values(), strict=True)
    ]


def by_id(windows):
    return sorted(plain(list(windows)), key=lambda window: window["id"])


def column(rows, name):
    return [row[name] for row in rows]


def as_arrays(rows, folder=None, convert=np.array):
    numbers = {name: convert(column(rows, name)) for name in ("id", "episode", "action")}
    return sp.from_arrays(**numbers, task=column(rows, "task"))


def as_parquet(rows, folder, file_rows=11, group_rows=4):
    table = pa.Table.from_pylist(rows)
    for start in range(0, len(rows), file_rows):
        path = Path(folder, f"{start:06}.parquet")
        pq.write_table(table.slice(start, file_rows), path, row_group_size=group_rows)
    return sp.read_parquet(f"{folder}/*.parquet")


def as_jsonl(rows, folder):
    for start in range(0, len(rows), 7):
        lines = (json.dumps(row) + "\n" for row in rows[start : start + 7])
        Path(folder, f"{start:06}.jsonl").write_text("".join(lines))
    return sp.read_jsonl(f"{folder}/*.jsonl")


def as_csv(rows, folder):
    with Path(folder, "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    lines = sp.read_csv(f"{folder}/rows.csv")
    return lines.map(lambda row: {name: json.loads(str(text)) for name, text in row.items()})


SOURCES = {
    "arrays": as_arrays,
    "tensors": lambda rows, folder: as_arrays(rows, convert=torch.tensor),
    "parquet": as_parquet,
    "mapped parquet": lambda rows, folder: as_parquet(rows, folder).map(dict),
    "jsonl": as_jsonl,
    "csv": as_csv,
    "dicts": lambda rows, folder: sp.source(rows),
}
STEPS = st.lists(st.integers(-3, 3) | st.integers(-40, 40), min_size=1, max_size=4)


@given(
    kind=st.sampled_from([*SOURCES, "parquet", "parquet"]),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=6),
    offsets=st.dictionaries(st.sampled_from(["action", "task"]), STEPS, min_size=1),
    within=st.sampled_from([None, "episode"]),
    skipped=st.sampled_from([0, 0, 1, 5]),
    layout=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    block_bytes=st.sampled_from([1, 1500, 1 << 20]),
)
def test_windows_equal_the_model(kind, lengths, offsets, within, skipped, layout, block_bytes):
    rows = frames(lengths)
    if kind == "parquet" and "task" not in offsets:  # Only a table of numbers is kept.
        rows = numeric(rows)
    expected = model(rows[skipped:50], offsets, within)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "BLOCK_BYTES", block_bytes)
        pipe = SOURCES[kind](rows, folder).take(50).skip(skipped).windows(offsets, within)
        assert len(pipe) == len(expected)
        assert plain(list(pipe)) == expected
        shuffled = pipe.shuffle().sharding_filter()
        assert by_id(chain(*simulate(shuffled, *layout))) == expected
        for batches in (shuffled.batch(5).collate(), shuffled.batch(5).columns("numpy")):
            assert by_id(unbatched(chain(*simulate(batches, *layout)))) == expected


def test_a_hugging_face_data_set():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(rows := frames([4, 1, 6]))
    for data in (table, table.with_format("torch")):
        pipe = sp.source(data).windows(AHEAD, within="episode").shuffle()
        assert by_id(unbatched(sp.DataLoader(pipe, 4))) == model(rows, AHEAD, "episode")


def test_batches_are_gathered_without_rows_and_keep_their_dtypes(tmp_path, monkeypatch):
    action = np.arange(24, dtype=np.float32).reshape(12, 2)
    columns = {"action": action, "time": action[:, 0], "step": np.arange(12, dtype=np.int16)}
    table = {**columns, "action": pa.array(list(action), pa.list_(pa.float32()))}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=5)
    for source in (sp.from_arrays(**columns), sp.read_parquet(tmp_path / "a.parquet")):
        windows = source.windows(AHEAD)
        batches = windows.concat(windows).shuffle().sharding_filter().batch(7)
        by_rows = list(batches.map(list).collate())
        assert [value.dtype for value in by_rows[0].values()] == [
            *(torch.float32, torch.float32, torch.int16, torch.bool)
        ]
        with monkeypatch.context() as patch:
            patch.delattr(fields.Fields, "rows")
            for pipe in (batches.collate(), batches.columns()):
                assert "no rows are made" in pipe.explain()
                torch.testing.assert_close(list(pipe), by_rows, rtol=0, atol=0)
        assert unbatched(one.to_pydict() for one in batches.columns("arrow")) == unbatched(by_rows)
        kept = windows.filter(lambda window: window["step"] < 2).batch(2).columns()
        assert next(iter(kept))["action"].shape == (2, 3, 2)


@pytest.mark.parametrize("memory_limit", [1, 1 << 30])
def test_nulls_ragged_lists_and_structs(tmp_path, memory_limit):
    rows = [
        {
            "id": n,
            "gaps": None if n % 5 == 3 else n,
            "ragged": [n] * (1 + n // 6),
            "holes": [n, None if n == 7 else 0],
            "pose": {"x": n},
        }
        for n in range(20)
    ]
    offsets = {name: [0, 1] for name in rows[0] if name != "id"}
    sp.configure(memory_limit=memory_limit)
    for source in (as_parquet(rows, tmp_path), sp.source(rows)):
        assert by_id(source.windows(offsets).shuffle()) == model(rows, offsets)
    windows = sp.read_parquet(tmp_path, columns=["gaps", "ragged"]).windows({"gaps": [0, 1]})
    batch = next(iter(windows.batch(7).columns(fill_null=-1, pad=0)))
    assert batch["gaps"].tolist()[2:4] == [[2, -1], [-1, 4]]
    assert batch["ragged"].tolist()[5:] == [[5, 0], [6, 6]]


def test_arrays_that_torch_does_not_take():
    rows = sp.from_arrays(back=np.arange(3, dtype=">i4")[::-1], word=np.array(["a", "b", "c"]))
    [batch] = rows.windows({"back": [0, 1], "word": [0, 1]}).batch(3).collate()
    assert batch["back"].tolist() == [[2, 1], [1, 0], [0, 0]]
    assert batch["word"] == [["a", "b"], ["b", "c"], ["c", "c"]]


def test_changing_a_window_changes_no_other(tmp_path):
    def doubled(window):
        window["state"] *= 2
        window["action"] *= 2
        return window

    rows = [{"id": n, "state": [n, n], "action": n} for n in range(9)]
    pipe = as_parquet(rows, tmp_path).windows(AHEAD).map(doubled)
    twice = [{"id": n, "state": [2 * n] * 2, "action": 2 * n} for n in range(9)]
    assert plain(list(pipe)) == model(twice, AHEAD)


def test_changing_a_ragged_value_changes_no_other_window(tmp_path):
    rows = [{"id": n, "action": [n] * (1 + n % 2), "state": [n] * (1 + n % 2)} for n in range(9)]
    windows = []
    for window in as_parquet(rows, tmp_path).windows(AHEAD):
        windows.append(plain(window))
        for value in (*window["action"], window["state"]):
            value[:] = -1
    assert windows == model(rows, AHEAD)


@pytest.mark.parametrize("kind", ["parquet", "dicts", "lists"])
def test_changing_a_struct_changes_no_other_window_or_step(kind, tmp_path):
    def rows(shift):
        return [{"id": n, "pose": {"at": [{"x": n + shift}], "tags": ["a"]}} for n in range(9)]

    def moved(window):
        for pose in window["pose"]:
            pose["at"][0]["x"] += 100
        return window

    given, offsets = rows(0), {"pose": [-2, -1, 0, 0, 1]}
    if kind == "lists":
        source = sp.from_arrays(id=column(given, "id"), pose=column(given, "pose"))
    else:
        source = SOURCES[kind](given, tmp_path)
    assert plain(list(source.windows(offsets).map(moved))) == model(rows(100), offsets)
    assert given == rows(0)


def test_objects_and_ragged_tensors_are_copied_and_open_files_are_shared(tmp_path):
    with (tmp_path / "log").open("w") as file:
        rows = [
            {"box": SimpleNamespace(seen=[]), "wave": torch.zeros(1 + n), "file": file}
            for n in range(4)
        ]
        for window in sp.source(rows).windows(dict.fromkeys(rows[0], (0, 1))):
            assert window["file"] == [file, file]
            for box, wave in zip(window["box"], window["wave"], strict=True):
                assert not box.seen
                assert not wave.any()
                box.seen.append(wave.add_(1))


@pytest.fixture
def decoded(monkeypatch):
    """How often each row group was decoded, by file name and number."""
    counts, tables = Counter(), parquet.Decoder.tables

    def counting(self, opened, file, number, constants):
        counts[file.name, number] += 1
        return tables(self, opened, file, number, constants)

    monkeypatch.setattr(parquet.Decoder, "tables", counting)
    return counts


# The 400 rows take 13,200 bytes, and may have half of the limit.
@pytest.mark.parametrize(("memory_limit", "is_kept"), [(1 << 30, True), (26_000, False)])
def test_a_small_table_is_decoded_only_in_the_first_epoch(
    tmp_path, monkeypatch, decoded, memory_limit, is_kept
):
    monkeypatch.setattr(forward, "BLOCK_BYTES", 20_000)
    sp.configure(memory_limit=memory_limit)
    source = as_parquet(rows := numeric(frames([50] * 8)), tmp_path, 200, 50)
    pipe = source.windows(AHEAD, within="episode").shuffle()
    loader, size = sp.DataLoader(pipe, 10), len(pickle.dumps(pipe))
    for epoch in range(3):
        decoded.clear()
        batches = list(loader)
        assert by_id(unbatched(batches)) == model(rows, AHEAD, "episode")
        assert len(decoded) == (0 if epoch and is_kept else 8)
        for batch in batches:
            batch["action"].zero_()
    assert len(pickle.dumps(pipe)) < size + 10_000


def test_kept_rows_never_mix_with_those_of_a_changed_file(tmp_path):
    rows = numeric(frames([20, 20]))
    source = as_parquet(rows, tmp_path, file_rows=20)
    whole, begun = (source.windows(AHEAD, within="episode") for _ in range(2))
    assert plain(list(whole)) == (expected := model(rows, AHEAD, "episode"))
    assert plain(begun[0]) == expected[0]
    as_parquet(numeric(frames([50])), tmp_path, file_rows=25)
    (tmp_path / "000025.parquet").replace(tmp_path / "000020.parquet")
    assert plain(list(whole)) == expected
    with pytest.raises(sp.DataError, match="has changed"):
        list(begun)


def test_kept_rows_mix_with_rows_of_another_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "BLOCK_BYTES", 1500)
    rows = [
        {"id": n, "action": [n] * (1 + n // 40), "gap": None if n == 20 else n} for n in range(60)
    ]
    pipe = as_parquet(rows, tmp_path).windows(AHEAD)
    for order in (pipe, pipe.shuffle(), pipe.shuffle(seed=1), pipe):
        assert by_id(order) == model(rows, AHEAD)


def test_a_rank_decodes_only_the_row_groups_of_its_windows(tmp_path, decoded):
    rows = as_parquet(frames([50] * 16), tmp_path, file_rows=200, group_rows=50)
    pipe = rows.windows({"action": range(-8, 9)}, within="episode").shuffle().sharding_filter()
    assert len(pipe) == 800
    decoded.clear()
    assert len(consumer(pipe.batch(10).collate(), 1, 4)) == 20
    assert list(decoded.values()) == [1] * 4


def test_scattered_windows_hold_only_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded_rows, "_MOST_BLOCKS", 0)
    pipe = as_parquet(rows := frames([9, 30]), tmp_path).windows(AHEAD, within="episode")
    assert by_id(pipe.shuffle(algo="naive")) == model(rows, AHEAD, "episode")


def test_a_rank_reads_each_row_once_for_each_of_its_windows():
    read = []
    rows = sp.source(frames([100])).map(lambda row: read.append(row["id"]) or row)
    consumer(rows.windows({"action": [0, 1, 1], "task": [1]}).sharding_filter(), 7, 46)
    assert read == [7, 8, 53, 54, 99]


@pytest.mark.parametrize("kind", ["arrays", "parquet", "jsonl"])
def test_an_earlier_shuffle_or_shard_acts_on_the_windows(kind, tmp_path):
    source = SOURCES[kind](rows := frames([9, 14, 7]), tmp_path)
    expected, right = model(rows, AHEAD, "episode"), source.windows(AHEAD, "episode")
    early = source.shuffle(seed=3).sharding_filter().windows(AHEAD, "episode")
    late = right.shuffle(seed=3).sharding_filter()
    assert plain(simulate(early, 2, 2)) == plain(simulate(late, 2, 2))
    for pipe in (source, source.sharding_filter().map(dict), prebuilt(source).take(99)):
        pipe = pipe.windows(AHEAD, "episode")
        assert unbatched(sp.DataLoader(pipe, 4)) == expected
        for loader in (sp.DataLoader, torch.utils.data.DataLoader):
            windows = plain(list(loader(pipe, batch_size=None, shuffle=True)))
            assert windows != expected == by_id(windows)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda rows: rows.filter(bool), r"filter\(bool\)"),
        (lambda rows: rows.shuffle().sharding_filter().filter(bool), r"shuffle.*filter\(bool\)"),
        (lambda rows: rows.shuffle().take(4), r"shuffle\(\).header\(limit=4\)"),
        (lambda rows: rows.sample([1] * 9, 5), "sample"),
        (lambda rows: rows.cycle(2), "cycle"),
        (lambda rows: rows.batch(2), "batch"),
        (lambda rows: rows.concat(rows), "concat"),
    ],
)
def test_rows_that_are_not_neighbours_raise_and_show_the_chain(before, after):
    chain = rf"Write\n.*source\(\.\.\.\).windows\(\.\.\.\)\.{after}"
    with pytest.raises(sp.PipeOrderError, match=chain):
        before(sp.source(frames([9]))).windows(AHEAD)


def test_the_error_blames_a_filter_and_not_the_shuffle_of_a_prebuilt_data_set():
    with pytest.raises(sp.PipeOrderError, match="after filter a row has other neighbours"):
        prebuilt(sp.source(frames([9]))).filter(bool).windows(AHEAD)


def test_bad_arguments_and_rows():
    rows = sp.source(frames([3]))
    for offsets in ([0, 1], {}, {0: [1]}, {"id": 3}, {"id": []}, {"id": [0.1]}, {"id": [1 << 63]}):
        with pytest.raises((TypeError, ValueError), match="offset"):
            rows.windows(offsets)
    with pytest.raises(TypeError, match="within must be the name"):
        rows.windows(AHEAD, within=[0, 0, 1])
    with pytest.raises(sp.PipeOrderError, match="is a stream"):
        sp.source(lambda: iter(frames([3]))).windows(AHEAD)
    for pipe, message in [
        (rows.windows({"act": [0]}), "names the field 'act'"),
        (as_arrays(frames([3])).windows({"act": [0]}), "names the field 'act'"),
        (rows.windows(AHEAD, within="run"), "no field 'run'"),
        (rows.windows(AHEAD).windows(AHEAD), "'action_is_pad', which a row has already"),
        (sp.from_arrays(np.arange(3)).windows(AHEAD), "rows that are dicts"),
    ]:
        with pytest.raises(sp.DataError, match=message):
            list(pipe)


def episodes(count=12):
    rows = frames([3 + number % 4 for number in range(count)])
    runs = (list(run) for _, run in groupby(rows, lambda row: row["episode"]))
    return [{**row, "episode": number} for number, run in enumerate(runs) for row in run]


@pytest.mark.parametrize("kind", ["arrays", "parquet"])
@pytest.mark.parametrize("key", ["place", lambda row: row["episode"]])
def test_random_split_keeps_episodes_whole(kind, key, tmp_path):
    windows = SOURCES[kind](rows := episodes(), tmp_path).windows(AHEAD, within="episode")
    rest, test = windows.shuffle().sharding_filter().map(dict).random_split([3, 1], 0, key=key)
    subsets = [*rest.random_split([2, 1], 0, key=key), test]
    members = [by_id(chain(*simulate(subset, 2, 2))) for subset in subsets]
    assert by_id(chain(*members)) == model(rows, AHEAD, "episode")
    held = [set(column(own, "episode")) for own in members]
    assert sum(map(len, held)) == 12
    if key == "place":
        assert list(map(len, subsets)) == list(map(len, members))
        assert list(map(sorted, held)) == json.loads(STATES.read_text())["subsets"]


def test_splits_that_would_leak_raise(tmp_path):
    rows = as_parquet(episodes(), tmp_path)
    windows = rows.windows(AHEAD, within="episode")
    for split, message in [
        (lambda: rows.windows(AHEAD).random_split([1, 1], 0, key=len), r"rows.skip\(n\).windows"),
        (lambda: windows.random_split([1, 1], 0), r"key=lambda row: row\['episode'\]"),
        (lambda: windows.random_split([1, 1], 0, key="record"), "key='place'"),
        (lambda: windows.batch(2).random_split([1, 1], 0, key="place"), "before batch"),
        (lambda: rows.windows(AHEAD).skip(5), r"rows.skip\(5\).windows"),
        (lambda: windows.map(dict).skip(5), r"'episode' together, with\n +.random_split"),
    ]:
        with pytest.raises(sp.PipeOrderError, match=message):
            split()
    with pytest.raises(sp.DataError, match="another with the same 'episode'"):
        list(windows.random_split([1, 1], 0, key=lambda row: row["id"])[0])
    with pytest.raises(sp.DataError, match="of 12 it gives subset 1 none"):
        len(windows.random_split([99, 1], 0, key="place")[1])
    assert windows.skip(5, varying=True)[0]["id"] == 5


def from_files(folder):
    return sp.read_parquet(f"{folder}/*.parquet")


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (lambda rows: rows.windows(AHEAD).take(20), lambda rows: rows.skip(20).windows(AHEAD)),
        (lambda rows: rows.windows(AHEAD).header(20), lambda rows: rows.map(dict).skip(21)),
        (lambda rows: rows.windows(AHEAD, "episode").take(9), lambda rows: rows.skip(9)),
        (lambda rows: rows.map(dict).windows(AHEAD).batch(5).take(4), lambda rows: rows.skip(20)),
        (lambda rows: rows.windows(AHEAD).shuffle().take(20), lambda rows: rows.skip(20)),
        (lambda rows: rows.windows(AHEAD).filter(bool).take(20), lambda rows: rows.skip(20)),
        (lambda rows: rows.skip(5).windows(AHEAD).take(15), lambda rows: rows.skip(9).skip(11)),
        (
            lambda rows: prebuilt(rows).windows(AHEAD).take(20).map(dict),
            lambda rows: prebuilt(rows).skip(20).windows(AHEAD),
        ),
    ],
)
def test_a_take_of_windows_that_reach_skipped_rows_raises(training, held_out, tmp_path):
    rows = as_parquet(frames([10, 30]), tmp_path)
    for first, second in [(training, held_out), (held_out, training)]:
        pipe = first(rows)
        for same in (rows, from_files(tmp_path)):
            with pytest.raises(sp.PipeOrderError, match=r"rows.take\(\d+\).windows\(offsets="):
                second(same)
        assert list(pipe)
        del pipe


def test_takes_of_windows_that_leak_nothing_work(tmp_path):
    rows = as_parquet(frames([10, 30]), tmp_path)
    held_out = [rows.skip(10), rows.skip(20).windows(AHEAD), rows.skip(30, varying=True)]
    for pipe, length in [
        (rows.take(20).windows(AHEAD).shuffle().take(20), 20),
        (rows.windows(AHEAD).shuffle().take(19), 19),
        (rows.windows(AHEAD, within="episode").take(10), 10),
        (rows.windows({"action": [-2, 0]}).take(20), 20),
        (rows.windows(AHEAD).take(18), 18),
        (rows.windows(AHEAD).take(30), 30),
        (rows.windows({"action": range(30)}).take(2), 2),
        (held_out[1].take(5), 5),
        (as_arrays(frames([40])).windows(AHEAD).take(20), 20),
    ]:
        assert len(list(pipe)) == length


def test_a_look_at_a_few_windows_is_no_split():
    rows, ahead = as_arrays(frames([40])), {"action": range(16)}
    kept = [rows.zip(rows.skip(1)), rows.skip(8).windows(ahead)]
    for n in (1, 5):
        assert len(rows.windows(ahead).take(n)) == len(rows.windows(ahead).shuffle().take(n)) == n
    with pytest.raises(sp.PipeOrderError, match="earlier attempt"):
        rows.windows(ahead).take(8)
    assert list(map(len, kept)) == [39, 32]


def test_a_dropped_pipe_is_freed_and_refuses_nothing():
    rows = as_arrays(frames([40]))
    loader = sp.DataLoader(rows.windows(AHEAD).take(20), 4)
    loader.cycle = loader  # Only the garbage collector can free it.
    assert len(list(loader)) == 5
    del loader
    assert len(rows.skip(20)) == 20


def loader_of(source, rank=None, ranks=None, **options):
    pipe = source.windows(AHEAD, within="episode").shuffle(seed=5)
    return sp.DataLoader(pipe.sharding_filter(rank=rank, world_size=ranks), 4, **options)


@pytest.mark.parametrize("kind", ["arrays", "parquet", "mapped parquet"])
def test_a_stored_state_resumes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "BLOCK_BYTES", 6000)
    stored = json.loads(STATES.read_text())[kind]
    source = SOURCES[kind](episodes(), tmp_path)
    list(islice(iter(begun := loader_of(source)), 5))
    # A state of Parquet files holds their size, which depends on the version of pyarrow.
    for state in (begun.state_dict(), stored.get("state", begun.state_dict())):
        (loader := loader_of(source)).load_state_dict(state)
        assert column(unbatched(loader), "id") == stored["rest"]


def test_a_state_is_refused_if_the_runs_or_offsets_differ():
    def loader(episode, offsets):
        rows = sp.source([{"x": 0, "run": run} for run in episode], fingerprint="the same")
        return sp.DataLoader(rows.windows(offsets, "run"), 2)

    state = loader([0, 0, 1, 1], {"x": [0, 1]}).state_dict()
    for other in (loader([0, 1, 1, 1], {"x": [0, 1]}), loader([0, 0, 1, 1], {"x": [0, 2]})):
        with pytest.raises(sp.StateError):
            other.load_state_dict(state)


@pytest.mark.parametrize("lanes", [None, 4])
def test_real_ranks_and_workers_resume_on_another_layout(tmp_path, lanes):
    source = as_parquet(rows := episodes(), tmp_path)

    def first_steps(rank):
        loader = loader_of(source, num_workers=2, lanes=lanes)
        return unbatched(islice(iter(loader), 3)), loader.state_dict()

    (first, state), (second, _) = run_ranks(2, first_steps)
    for rank in range(3):
        loader = loader_of(source, rank, 3, lanes=lanes)
        loader.load_state_dict(state)
        second += unbatched(loader)
    assert by_id(first + second) == model(rows, AHEAD, "episode")


def test_remote_parquet(tmp_path):
    as_parquet(rows := episodes(), tmp_path, file_rows=27)
    with http_server(tmp_path) as server:
        source = sp.read_parquet([f"{server.url}/{start:06}.parquet" for start in (0, 27)])
        first = unbatched(islice(iter(begun := loader_of(source)), 5))
        (loader := loader_of(source, num_workers=2)).load_state_dict(begun.state_dict())
        assert by_id(first + unbatched(loader)) == model(rows, AHEAD, "episode")
        assert server.count()


def test_spawned_workers(tmp_path):
    source = as_parquet(rows := numeric(episodes()), tmp_path)
    pipe = source.windows(AHEAD, within="episode").shuffle().sharding_filter()
    assert by_id(pipe) == (expected := model(rows, AHEAD, "episode"))
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = sp.DataLoader(pipe, 4, **spawned)
    first, second = unbatched(loader), unbatched(loader)
    assert first != second
    assert by_id(first) == by_id(second) == expected


def test_seeking_and_writing(tmp_path):
    source = as_parquet(rows := episodes(), tmp_path)
    batches, loader = plain(list(loader_of(source))), loader_of(source)
    assert plain(loader.batch_at(5)) == batches[5]
    loader.skip(9)
    assert plain(list(loader)) == batches[9:]
    windows = source.windows(AHEAD, within="episode")
    for name, pipe in {"rows": windows, "columns": windows.batch(8).columns()}.items():
        sp.write(pipe, str(tmp_path / name / "part-{:03d}.parquet"))
        assert by_id(sp.read_parquet(tmp_path / name)) == model(rows, AHEAD, "episode")


@pytest.mark.parametrize("kind", ["arrays", "parquet", "jsonl"])
def test_the_audit_counts_each_window_once(kind, tmp_path):
    pipe = SOURCES[kind](rows := episodes(), tmp_path).windows(AHEAD, within="episode")
    pipe = pipe.shuffle().sharding_filter().batch(4).collate()
    assert "Own share only: yes" in pipe.explain()
    report = sp.audit(pipe, world_size=2, num_workers=2, label=lambda window: window["episode"])
    assert (report.samples, report.lost, report.duplicated) == (len(rows), 0, 0)
    assert report.epochs_differ
