"""`sp.read_arrow`: both IPC formats, folders from `save_to_disk`, and damaged or remote files."""

import datetime
import decimal
import json
import os
import pickle
import shutil
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from file_helpers import index
from helpers import consumer, flat, simulate
from servers import http_server, s3_server
from shardpipes.cli import main
from shardpipes.formats import arrow_block, arrow_ipc

FORMS = {"stream": pa.ipc.new_stream, "file": pa.ipc.new_file}


def write(path, table, form="stream", rows=10, **options):
    table = pa.table(table)
    path.parent.mkdir(exist_ok=True, parents=True)
    with FORMS[form](path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def numbered(start, stop):
    return {"id": range(start, stop), "text": [f"é{n}" * (n % 7) for n in range(start, stop)]}


def ids(pipe):
    return [row["id"] for row in pipe]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(arrow_ipc, "_PART_ROWS", 20)


@pytest.fixture
def folder(tmp_path, small_parts):
    for number in range(3):
        form = ("stream", "file")[number % 2]
        write(tmp_path / f"data/{number}.arrow", numbered(200 * number, 200 * number + 200), form)
    return tmp_path / "data"


def every_type():
    words = ["b", None, "a", "b", "c"] * 9
    lists = [[1, 2], [], None, [3], [4, None]] * 9
    return pa.table(
        {
            "id": range(45),
            "nothing": pa.nulls(45),
            "flag": [True, None, False] * 15,
            "word": pa.array(words).dictionary_encode(),
            "view": pa.array(words, pa.string_view()),
            "large": pa.array(words, pa.large_string()),
            "lists": lists,
            "list_view": pa.array(lists, pa.list_view(pa.int64())),
            "words": pa.ListArray.from_arrays(range(46), pa.array(words).dictionary_encode()),
            "image": [{"bytes": b"\0\1", "path": None}, None, {"bytes": None, "path": "a"}] * 15,
            "map": pa.array([[("a", 1)], [], None] * 15, pa.map_(pa.string(), pa.int8())),
            "time": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)] * 45,
            "price": [decimal.Decimal("1.25")] * 45,
            "uuid": pa.array([uuid.UUID(int=n).bytes for n in range(45)], pa.uuid()),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((45, 2, 3), "f4")),
            "runs": pa.RunEndEncodedArray.from_arrays([7, 45], ["x", "y"]),
        }
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}]
)
def test_rows_are_those_that_pyarrow_reads(tmp_path, small_parts, form, options):
    table = every_type()
    path = write(tmp_path / "a.arrow", table, form, **options)
    pipe = sp.read_arrow(path)
    assert (len(pipe), list(pipe)) == (45, table.to_pylist())
    assert sorted(pipe.shuffle(), key=lambda row: row["id"]) == table.to_pylist()
    names = ["words", "id", "view"]
    chosen = list(sp.read_arrow(path, columns=names))
    assert (chosen, list(chosen[0])) == (table.select(names).to_pylist(), names)


@pytest.mark.parametrize(("form", "deltas"), [("stream", False), ("stream", True), ("file", True)])
def test_dictionaries_that_change_between_batches(tmp_path, form, deltas):
    def batch(n):
        values = [
            f"w{k}" for k in (range(n + 1) if deltas and n != 4 + 9 * (form == "file") else [n])
        ]
        fixed = pa.DictionaryArray.from_arrays([0, 1], ["x", "y"])
        word = pa.DictionaryArray.from_arrays([len(values) - 1, 0], values)
        return pa.record_batch({"id": [2 * n, 2 * n + 1], "fixed": fixed, "word": word})

    table = pa.Table.from_batches(map(batch, range(8)))
    pipe = sp.read_arrow(write(tmp_path / "a.arrow", table, form, emit_dictionary_deltas=deltas))
    assert sorted(pipe.shuffle(), key=lambda row: row["id"]) == table.to_pylist()


def test_a_file_whose_first_message_has_no_prefix_is_read_by_its_footer(tmp_path):
    path = write(tmp_path / "a.ipc", numbered(0, 30), "file")
    path.write_bytes(path.read_bytes()[:8] + bytes(8) + path.read_bytes()[16:])
    assert ids(sp.read_arrow(tmp_path)) == list(range(30))


def test_files_get_common_types_and_empty_ones_have_no_say(tmp_path):
    write(tmp_path / "a.arrow", {"id": pa.array([1], pa.int8()), "x": [None]})
    write(tmp_path / "b.arrow", {"other": pa.array([], pa.string())})
    write(tmp_path / "c.feather", {"x": ["a"], "id": [300]}, "file")
    assert list(sp.read_arrow(tmp_path)) == [{"id": 1, "x": None}, {"id": 300, "x": "a"}]
    assert list(sp.read_arrow(tmp_path / "b.arrow")) == []
    write(tmp_path / "d.arrow", {"id": [2]})
    with pytest.raises(sp.DataError, match=r"d\.arrow has the columns \['id'\]"):
        len(sp.read_arrow(tmp_path))
    assert ids(sp.read_arrow(tmp_path, columns=["id"])) == [1, 300, 2]


@pytest.mark.parametrize("columns", [None, ["id"]])
def test_a_large_batch_is_read_in_blocks_and_a_cut_is_an_error(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(arrow_ipc, "_MAPPED_BYTES", 1000)
    monkeypatch.setattr(arrow_ipc, "_BLOCK_BYTES", 20_000)
    path = write(tmp_path / "a.arrow", numbered(0, 40_000), rows=None)
    pipe = sp.read_arrow(path, columns=columns)
    assert ids(pipe.skip(39_990)) == list(range(39_990, 40_000))
    rows = iter(pipe)
    assert next(rows)["id"] == 0
    os.truncate(path, 100)
    with pytest.raises(sp.DataError, match="changed"):
        list(rows)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_or_zeroed_anywhere_is_refused(tmp_path, form):
    path = write(tmp_path / "a.arrow", numbered(0, 30), form)
    data, ends = path.read_bytes(), set()
    if form == "stream":  # One that ends between two messages is valid.
        source = pa.BufferReader(data)
        ends = {source.tell() for _ in pa.ipc.MessageReader.open_stream(source)}
    for size in range(0, len(data) - 4, 16):
        for rest in (b"", bytes(len(data) - size))[size in ends :]:
            path.write_bytes(data[:size] + rest)
            with pytest.raises(sp.DataError, match=r"a\.arrow is cut off, damaged or not Arrow"):
                len(sp.read_arrow(path))


def test_a_stream_whose_writer_was_not_closed_is_read_whole(tmp_path, small_parts):
    table = pa.table(numbered(0, 45))
    with pa.OSFile(str(path := tmp_path / "a.arrow"), "wb") as file:
        pa.ipc.new_stream(file, table.schema).write_table(table, 10)
    assert path.read_bytes() + arrow_ipc._END == write(tmp_path / "b.arrow", table).read_bytes()
    pipe = sp.read_arrow(path)
    assert (len(pipe), list(pipe)) == (45, table.to_pylist())


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_byte_never_crashes_or_loses_rows(tmp_path, form):
    path = write(tmp_path / "a.arrow", numbered(0, 12), form, rows=6)
    data, refused = path.read_bytes(), 0
    for place in range(0, len(data), 3):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0xC4]) + data[place + 1 :])
        try:
            assert len(list(sp.read_arrow(path))) == 12, place
        except sp.DataError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"PAR1....", "use sp.read_parquet"),
        (b"\x1f\x8b\x08....", "compressed as a whole, with gzip"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "a.arrow").write_bytes(content)
    with pytest.raises(sp.DataError, match=cause):
        len(sp.read_arrow(tmp_path))


def test_a_shuffle_mixes_all_files_and_consumers_read_their_own_parts(folder):
    pipe = (
        sp.read_arrow(folder).shuffle(block_size=200).sharding_filter().map(lambda row: row["id"])
    )
    assert {id // 200 for id in list(pipe)[:100]} == {0, 1, 2}
    assert sorted(flat(simulate(pipe, 2, 3))) == list(range(600))
    assert len({id // 20 for id in consumer(pipe, 1, 2, 1, 3)}) == 5


def test_columns_and_lengths_come_without_rows(folder, tmp_path):
    pq.write_table(pa.table(numbered(0, 600)), tmp_path / "a.parquet")
    for chain in (
        lambda pipe: pipe.batch(64).columns().map(lambda batch: batch["id"].tolist()),
        lambda pipe: pipe.expand("id", lambda row, k: (row["id"], k)).header(999),
        lambda pipe: pipe.windows({"id": [-1, 0]}).map(lambda row: row["id"].tolist()),
    ):
        assert list(chain(sp.read_arrow(folder))) == list(
            chain(sp.read_parquet(tmp_path / "a.parquet"))
        )


def test_a_split_by_record_survives_new_files(folder):
    def held_out():
        return ids(sp.read_arrow(folder).random_split([0.8, 0.2], seed=0, key="record")[1])

    before = held_out()
    write(folder / "00.arrow", numbered(600, 700))
    assert 90 < len(before) < 150
    assert [id for id in held_out() if id < 600] == before


def test_remote_files_give_the_same_order_and_are_counted_once(folder):
    local = ids(sp.read_arrow(folder).shuffle())
    with http_server(folder) as served:
        pipe = sp.read_arrow(served.url + "/").shuffle()
        assert ids(pipe) == local
        served.reset()
        assert (
            ids(pickle.loads(pickle.dumps(sp.read_arrow(served.url + "/{0..2}.arrow").shuffle())))
            == local
        )
        assert served.count() == 0
        assert ids(sp.read_arrow(served.url + "/", cache_limit=0).shuffle()) == local


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        id=datasets.Value("int32"),
        label=datasets.ClassLabel(names=["a", "b"]),
        grid=datasets.Array2D((2, 2), "int16"),
        nested={"grids": datasets.List(datasets.Array2D((None, 1), "float32"))},
    )
    rows = [
        {
            "id": n,
            "label": n % 2,
            "grid": [[n, 0], [1, 2]],
            "nested": {"grids": [[[0.5]]] * (n % 3)},
        }
        for n in range(30)
    ]
    whole = datasets.Dataset.from_list(rows, features)
    splits = datasets.DatasetDict(fit=whole.select(range(20)).shuffle(0), check=whole.skip(20))
    root = tmp_path_factory.mktemp("saved")
    splits.save_to_disk(root, num_shards={"fit": 3, "check": 1})
    loaded = datasets.load_from_disk(root / "fit")
    loaded.shuffle(1), loaded.map(lambda row: {"id": -1})  # these leave their results in the folder
    return root, list(loaded)


def test_a_saved_data_set_gives_the_rows_of_load_from_disk(saved, tmp_path):
    root, rows = saved
    shutil.copytree(root / "fit", folder := tmp_path / "fit")
    shutil.copy(root / "check/data-00000-of-00001.arrow", folder)  # as from an earlier save
    assert len(list(folder.glob("cache-*.arrow"))) == 2
    assert list(sp.read_arrow(folder)) == rows
    assert next(iter(sp.read_arrow(folder, columns=["grid"]).batch(4).columns()))["grid"].shape == (
        4,
        2,
        2,
    )
    with http_server(folder) as served:
        assert list(sp.read_arrow(served.url + "/")) == rows


def test_a_folder_of_several_saved_splits_is_refused(saved, tmp_path):
    root, rows = saved
    with pytest.raises(sp.DataError, match=rf"several splits, \['fit', 'check'\].*'{root}/fit'"):
        sp.read_arrow(root)
    assert len(sp.read_arrow([root / "fit", root / "check"])) == 30
    shutil.copytree(root, tmp_path / "one")
    (tmp_path / "one/dataset_dict.json").write_text(json.dumps({"splits": ["fit"]}))
    assert list(sp.read_arrow(tmp_path / "one")) == rows


def test_a_saved_data_set_that_lacks_a_shard_is_refused(saved, tmp_path):
    shutil.copytree(saved[0] / "fit", folder := tmp_path / "fit")
    state = (folder / "state.json").rename(tmp_path / "state.json")
    assert list(sp.read_arrow(folder / "data-*.arrow")) == saved[1]
    (folder / "data-00001-of-00003.arrow").unlink()
    shutil.copy(state, folder)
    with pytest.raises(sp.DataError, match=r"'data-00001-of-00003\.arrow', which is missing"):
        sp.read_arrow(folder)
    (folder / "state.json").write_text(state.read_text()[:50])
    with pytest.raises(sp.DataError, match=r"state\.json is cut off or damaged"):
        sp.read_arrow(folder)


def test_an_interrupted_save_is_refused_though_all_its_shards_are_there(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    writer = datasets.arrow_writer.ArrowWriter

    def write_half(self, table, write_table=writer.write_table):
        write_table(self, table[:5])
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "write_table", write_half)
    with pytest.raises(KeyboardInterrupt):
        datasets.Dataset.from_dict({"id": range(10)}).save_to_disk(tmp_path)
    with pytest.raises(sp.DataError, match=r"no state\.json beside it.*'folder/data-\*\.arrow'"):
        sp.read_arrow(tmp_path)
    assert ids(sp.read_arrow(tmp_path / "data-*.arrow")) == list(range(5))


def test_cached_results_are_left_out_of_a_folder_without_a_state(tmp_path):
    write(tmp_path / "json-train.arrow", numbered(0, 3))
    write(tmp_path / "cache-0123456789abcdef.arrow", numbered(3, 6))
    assert ids(sp.read_arrow(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("list_type", [pa.list_(pa.int16()), pa.large_list(pa.float64())])
@pytest.mark.parametrize("odd", [[], None, [None]])
def test_long_lists_keep_their_values_and_type(tmp_path, monkeypatch, small_parts, list_type, odd):
    monkeypatch.setattr(arrow_block, "_MANY_VALUES", 1)
    lists = [odd if n == 33 else list(range(n, 2 * n)) for n in range(70)]
    table = pa.table({"id": range(70), "tokens": pa.array(lists, list_type)})
    pipe = sp.read_arrow(write(tmp_path / "a.arrow", table)).shuffle(block_size=30)
    taken = pa.Table.from_batches(pipe.batch(16).columns("arrow"))
    taken.validate(full=True)
    assert taken.sort_by("id").equals(table)
    sliced = arrow_block.Table.of(table).slice(35, 60).take(np.array([7, 0, 7]))
    assert sliced.arrow().equals(table.take([42, 35, 42]))


def test_an_index_saves_the_counting_and_keeps_the_order(folder, tmp_path, monkeypatch):
    order, made = ids(sp.read_arrow(folder).shuffle()), index(folder, tmp_path / "index")
    monkeypatch.delattr(arrow_ipc, "layout_of")
    with http_server(tmp_path) as served:
        pipe = sp.read_arrow(f"{served.url}/data/", index=f"{served.url}/index")
        assert ids(pipe.shuffle()) == order
    assert len(sp.read_arrow(folder / "1.arrow", index=made)) == 200
    with pytest.raises(sp.DataError, match="made for read_arrow"):
        sp.read_lines(folder, index=made)
    write(folder / "1.arrow", numbered(0, 3))
    with pytest.raises(
        sp.DataError, match=r"1\.arrow has changed since .*`shardpipes index` again"
    ):
        sp.read_arrow(folder, index=made)
    with pytest.raises(sp.DataError, match=r"lacks .*new\.arrow"):
        sp.read_arrow(write(folder / "new.arrow", numbered(0, 3)), index=made)


def test_a_bucket_is_indexed_and_read_as_a_local_folder_is(folder, monkeypatch):
    order = ids(sp.read_arrow(folder).shuffle())
    with s3_server(folder) as served:
        assert main(["index", served.url, "-o", made := f"{served.url}/index"]) == 0
        monkeypatch.delattr(arrow_ipc, "layout_of")
        assert ids(sp.read_arrow(served.url, index=made, cache_limit=0).shuffle()) == order
        assert ids(sp.read_arrow(folder, index=made).shuffle()) == order


def test_the_commands_take_a_saved_data_set(saved, tmp_path, capsys):
    root, rows = saved
    made = index(root, tmp_path / "index")
    assert "30 rows in 4 files" in capsys.readouterr().out
    assert list(sp.read_arrow(root / "fit", index=made)) == rows
    assert main(["peek", str(root / "fit"), "-n", "8", "--format", "arrow"]) == 0
    text = capsys.readouterr().out
    assert ("3 files; 20 rows" in text, text.count("  {'id': ")) == (True, 8)
    assert "  label: int64\n" in text
    assert main(["count", str(root), "-o", str(tmp_path / "counts.json")]) == 2
    assert "read_arrow takes no counts=" in capsys.readouterr().err


def test_peek_does_not_count_remote_files(folder, capsys):
    with http_server(folder) as served:
        assert main(["peek", served.url + "/{0..2}.arrow"]) == 0
        assert served.count(path="/1.arrow") == 0
    assert "rows, estimated from the first" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lists", "list_type"),
    [
        ([[1, 2], [3, 4]], pa.list_(pa.int32())),
        ([[[0.1], [2]], [[3], [4]]], pa.large_list(pa.list_(pa.float32(), 1))),
        ([[True], [False]], pa.list_(pa.bool_())),
        ([[], []], pa.list_(pa.float32())),
        ([[1], [2, 3]], pa.list_(pa.int8())),
        ([[1], [None]], pa.list_(pa.int8())),
        ([[1], None], pa.list_(pa.int8())),
    ],
)
def test_lists_are_collated_as_their_rows_are(tmp_path, lists, list_type):
    def collated(data):
        try:
            return [(batch["x"].dtype, batch["x"].tolist()) for batch in sp.DataLoader(data, 2)]
        except sp.DataError as error:
            return str(error)

    pipe = sp.read_arrow(write(tmp_path / "a.arrow", {"x": pa.array(lists * 2, list_type)}))
    assert collated(pipe) == collated(list(pipe))


@pytest.mark.parametrize("position", [-1, 3])
def test_a_position_outside_a_table_is_refused(position):
    with pytest.raises(IndexError, match="outside the table's 3 rows"):
        arrow_block.Table.of(pa.table({"a": [1, 2, 3]})).take(np.array([0, position])).arrow()
