import datetime
import decimal
import math
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from helpers import consumer, flat, simulate
from servers import http_server
from shardpipes.formats import arrow_block, parquet

F = pc.field
EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
TENTH = decimal.Decimal("0.1")


def written(folder, *tables, **options):
    for number, columns in enumerate(tables):
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", **options)
    return folder


def ids(pipe):
    return [row["id"] for row in pipe]


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "lr=0.1" / "data"
    numbers = np.arange(240)
    table = {
        "id": numbers,
        "score": [
            math.nan if n % 11 == 0 else None if n % 13 == 0 else n // 40 / 2 for n in numbers
        ],
        "year": 2020 + numbers % 2,
        "label": [["a/b", "é =", None][n % 3] for n in numbers],
    }
    keys = ["year", "label"]
    pq.write_to_dataset(
        pa.table(table), folder, keys, basename_template="{i}.parquet", row_group_size=5
    )
    return folder, pa.table(table)


@pytest.mark.parametrize(
    "filters",
    [
        [("id", "<", 50)],
        [("year", "==", 2021), ("score", ">", 1)],
        [[("label", "in", ["a/b"])], [("id", ">=", 230)]],
        [("label", "not in", ["é ="])],
        [("score", "!=", 0.5)],
        F("label").is_null(),
        F("score").is_nan(),
        F("score").isin([math.nan]),
        ~(F("score") < 100),
        pc.bit_wise_and(F("id"), 3) == 1,
    ],
    ids=str,
)
def test_filters_keep_the_rows_that_pass_and_the_count(partitioned, filters):
    folder, table = partitioned
    wanted = table.filter(pq.filters_to_expression(filters))["id"].to_pylist()
    pipe = sp.read_parquet(folder, columns=["id"], filters=filters)
    assert len(pipe) == len(wanted) > 0
    assert all(list(row) == ["id"] for row in pipe)
    batches = pipe.shuffle().sharding_filter().batch(4).columns().map(lambda one: one["id"])
    ranks = simulate(batches, 3, 2)
    assert sorted(flat(ranks)) == wanted
    assert len(set(map(len, ranks))) == 1


@pytest.mark.parametrize(
    ("values", "filters", "wanted"),
    [
        ([1.0, math.nan], (F("c") < 2) == pc.scalar(False), [1]),
        ([1.0, math.nan], pc.and_not_kleene(F("id") >= 0, F("c") < 2), [1]),
        ([1.0, math.nan], [("c", "in", [*range(10, 30), math.nan, *range(40, 60)])], [1]),
        ([{"f": 1.0}, {"f": math.nan}], F("c", "f") != 1, [1]),
        ([0.0, 0.0], [("c", "in", [0.0, 1.0])], [0, 1]),
        (pa.array([0, 1], pa.timestamp("s", "CET")), [("c", "in", [EPOCH])], [0]),
        (pa.array(["a", "b"], pa.string_view()), [("c", "in", ["b"])], [1]),
        (pa.array(["a", "b"]).dictionary_encode(), pc.starts_with(F("c"), "b"), [1]),
    ],
)
def test_neither_statistics_nor_storage_change_what_passes(tmp_path, values, filters, wanted):
    written(tmp_path, {"id": [0, 1], "c": values})
    assert ids(sp.read_parquet(tmp_path, filters=filters)) == wanted


def test_a_list_of_values_may_be_empty_but_not_a_text_or_an_iterator(tmp_path):
    written(tmp_path, {"id": [0, 1, 2], "c": ["ab", "a", None]})
    assert ids(sp.read_parquet(tmp_path, filters=[("c", "not in", [])])) == [0, 1, 2]
    assert ids(sp.read_parquet(tmp_path, filters=[[("c", "in", set())], [("id", "=", 1)]])) == [1]
    for operator in ("in", "not in"):
        with pytest.raises(ValueError, match=r"takes a list, as in \['ab'\]"):
            sp.read_parquet(tmp_path, filters=[("c", operator, "ab")])
        with pytest.raises(ValueError, match="takes a list, not an iterator"):
            sp.read_parquet(tmp_path, filters=[("c", operator, map(str.lower, ["AB"]))])


@pytest.mark.parametrize("kind", ["int64", "float32"])
def test_filters_skip_files_and_row_groups(tmp_path, monkeypatch, kind):
    for name in ("split=test", "split=train"):
        (tmp_path / name).mkdir()
    written(tmp_path / "split=test", {"id": np.arange(100, dtype=kind)}, row_group_size=10)
    (tmp_path / "split=train" / "0.parquet").write_text("not opened")
    decoded, tables = set(), parquet.Decoder.tables
    monkeypatch.setattr(
        parquet.Decoder, "tables", lambda *given: decoded.add(given[3]) or tables(*given)
    )
    pipe = sp.read_parquet(tmp_path, filters=[("split", "=", "test"), ("id", ">", 77)])
    assert ids(pipe) == list(range(78, 100))
    assert decoded == {7, 8, 9}


def test_the_order_and_the_state_go_by_the_rows_that_pass(partitioned):
    def loader(filters):
        pipe = sp.read_parquet(partitioned[0], columns=["id"], filters=filters)
        return sp.DataLoader(pipe.shuffle(seed=1, block_size=10).sharding_filter(), 4)

    first, alike = loader([("year", "=", 2021)]), loader(pc.bit_wise_and(F("id"), 1) == 1)
    order = flat([one["id"] for one in alike])
    assert next(iter(first))["id"].tolist() == order[:4] == [181, 175, 199, 169]
    alike.load_state_dict(state := first.state_dict())
    assert flat([one["id"] for one in alike]) == order[4:]
    for other in ([("year", "=", 2020)], None):
        with pytest.raises(sp.StateError, match="filtered to 120 rows"):
            loader(other).load_state_dict(state)


def test_a_filter_on_remote_files_fetches_little(tmp_path):
    noise = [np.random.default_rng(n).bytes(1000) for n in range(2000)]
    written(tmp_path, {"id": range(2000), "blob": noise}, row_group_size=100)
    with http_server(tmp_path) as server:
        pipe = sp.read_parquet(f"{server.url}/0.parquet", filters=F("id").isin([150, 151]))
        assert [row["blob"] for row in pipe] == noise[150:152]
        assert server.sent < 400_000


def test_bad_filters_are_refused(partitioned):
    folder = partitioned[0]
    for filters in ("id > 3", [], [("id", "~", 3)], [("id", 3)], lambda row: True):
        with pytest.raises(ValueError, match="filters must be"):
            sp.read_parquet(folder, filters=filters)
    with pytest.raises(ValueError, match="must name its columns"):
        sp.read_parquet(folder, filters=F(0) > 3)
    for filters in ([("idd", ">", 3)], [("label", ">", 3)], F("id") + 1):
        with pytest.raises(sp.DataError, match=r"does not fit .*The columns are id: int64"):
            len(sp.read_parquet(folder, filters=filters))
    for filters in ([("year", "=", 1)], [("id", "<", 0)], pc.scalar(False)):
        with pytest.warns(sp.ShardpipesWarning, match="no row passes"):
            assert list(sp.read_parquet(folder, filters=filters).shuffle().batch(2).columns()) == []


def test_partitions_are_columns_with_pyarrows_types(partitioned):
    folder = partitioned[0]
    [batch] = sp.read_parquet(folder).batch(999).columns("arrow")
    wanted = ds.dataset(folder, partitioning="hive").to_table()
    assert batch.schema.names == ["id", "score", "year", "label"]
    for name in ("id", "year", "label"):
        assert pa.chunked_array([batch[name]]) == wanted[name]


def test_only_folders_inside_the_data_are_partitions(partitioned):
    folder = partitioned[0]
    file = sorted(folder.rglob("*.parquet"))[0]

    def extra(paths, **options):
        return [name for name in next(iter(sp.read_parquet(paths, **options))) if name != "id"]

    assert extra(f"{folder}/*/*/*.parquet") == extra([file]) == ["score", "year", "label"]
    assert extra(sorted(folder.glob("year=2020/*/*"))) == ["score", "year", "label"]
    assert extra(folder / "year=2020") == ["score", "label"]
    assert extra(file) == extra(folder, partitioning=None) == ["score"]
    assert next(iter(sp.read_parquet(file, columns=["lr", "year"]))) == {"lr": "0.1", "year": 2020}
    assert len(list(sp.read_parquet(folder, columns=["year"]))) == 240


def test_the_working_folder_and_brackets_make_no_partitions(tmp_path, monkeypatch):
    (trial := tmp_path / "[old]" / "lr=0.1").mkdir(parents=True)
    (trial / "k=1").mkdir()
    written(trial / "k=1", {"id": [0]})
    written(trial, {"id": [0]})
    monkeypatch.chdir(trial)
    for paths in ["0.parquet"], ["*.parquet"], trial / "0.parquet":
        assert list(sp.read_parquet(paths)) == [{"id": 0}]
    assert list(sp.read_parquet(["k=1/0.parquet"])) == [{"id": 0, "k": 1}]


def test_odd_folder_names_stay_distinct(tmp_path):
    for name in ("%E8", "%E9", r"a\b", r"a\c"):
        (tmp_path / f"k={name}").mkdir()
        written(tmp_path / f"k={name}", {"id": [0]})
    assert [row["k"] for row in sp.read_parquet(tmp_path)] == [r"\xe8", r"\xe9", r"a\b", r"a\c"]


def test_a_files_own_column_wins_over_its_folder(tmp_path):
    (tmp_path / "id=7").mkdir()
    written(tmp_path / "id=7", {"id": [1, 2]})
    assert ids(sp.read_parquet(tmp_path, filters=[("id", "<", 2)])) == [1]


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ({"x": [0]}, {"x": [0], "id": [9]}, [1, 9]),
        ({"x": [0], "id": [9]}, {"x": [0]}, [9, 2]),
        ({"x": [], "id": []}, {"x": [0]}, [2]),
        ({"x": []}, {"x": [0], "id": [9]}, [9]),
    ],
)
def test_only_some_files_may_hold_a_folders_column(tmp_path, first, second, wanted):
    for name, table in {"id=1": first, "id=2": second}.items():
        (tmp_path / name).mkdir()
        written(tmp_path / name, table)
    for options in {}, {"columns": ["id"]}, {"filters": F("id") > 0}:
        assert ids(sp.read_parquet(tmp_path, **options)) == wanted


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ([1], [0.5], [1.0, 0.5]),
        (pa.array([1], pa.int8()), [300], [1, 300]),
        ([None], ["a"], [None, "a"]),
        ([{"a": 1}], [{"b": "x", "a": 2}], [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
        ([[{"a": 1}]], [[{"a": 2, "b": 3}]], [[{"a": 1, "b": None}], [{"a": 2, "b": 3}]]),
        ([[]], [[1]], [[], [1]]),
        ([2], pa.array([TENTH], pa.decimal128(38, 1)), [decimal.Decimal("2.0"), TENTH]),
        (pa.json_(pa.string_view()).wrap_array(pa.array(["1"], "string_view")), ["2"], ["1", "2"]),
        (pa.array(["a"]).dictionary_encode(), ["b"], ["a", "b"]),
        (pa.array(["a"], pa.string_view()), pa.array(["b"], pa.large_string()), ["a", "b"]),
        (pa.array([[b"a"]], pa.list_(pa.binary_view())), [[b"b"]], [[b"a"], [b"b"]]),
    ],
)
def test_all_files_get_one_schema_on_every_layout(tmp_path, first, second, wanted):
    pipe = sp.read_parquet(written(tmp_path, {"c": first}, {"c": second})).sharding_filter()
    assert str([row["c"] for row in pipe]) == str(wanted)
    assert str([row["c"] for [row] in simulate(pipe, 2)]) == str(wanted)


def test_a_filter_sees_the_common_type(tmp_path):
    tables = {"id": [0], "c": [None]}, {"id": [1, 2], "c": [1, 2]}, {"c": [1.5, 0.5], "id": [3, 4]}
    assert ids(sp.read_parquet(written(tmp_path, *tables), filters=F("c") > 1.25)) == [2, 3]


def test_a_filter_sees_a_field_that_only_some_files_have(tmp_path):
    written(tmp_path, {"id": [0], "c": [{"a": 1, "b": 2}]}, {"id": [1], "c": [{"a": 1}]})
    assert ids(sp.read_parquet(tmp_path, filters=F("c", "b") == 2)) == [0]


@pytest.mark.parametrize("filters", [None, [("id", ">", 0), ("s", "=", "a")]])
def test_a_file_without_rows_has_no_say_in_the_types(tmp_path, filters):
    as_pandas_guesses = {"id": np.array([]), "s": np.array([])}
    written(tmp_path, as_pandas_guesses, {"id": [1], "s": ["a"]}, {"other": []})
    assert str(list(sp.read_parquet(tmp_path, filters=filters))) == "[{'id': 1, 's': 'a'}]"


def test_a_clash_of_types_raises_on_every_rank(tmp_path):
    written(tmp_path, {"c": [1], "id": [0]}, {"c": ["a"], "id": [1]})
    for rank in range(2):
        with pytest.raises(sp.DataError, match=r"'c' is string in .*1.parquet, but int64"):
            consumer(sp.read_parquet(tmp_path).sharding_filter(), rank, 2)
    assert ids(sp.read_parquet(tmp_path, columns=["id"])) == [0, 1]


def test_a_common_type_changes_no_value(tmp_path):
    with pytest.raises(sp.DataError, match=r"0.parquet: the column 'c' does not fit double"):
        list(sp.read_parquet(written(tmp_path, {"c": [(1 << 60) + 1]}, {"c": [0.5]})))


@pytest.mark.parametrize(
    ("first", "second"), [(TENTH, 0.5), (TENTH, 1), ({"a": TENTH}, {"a": 0.5, "b": TENTH})]
)
def test_decimals_that_would_be_rounded_or_not_fit_clash_at_once(tmp_path, first, second):
    with pytest.raises(sp.DataError, match=r"types don't agree: 'c' is .* but .*decimal128"):
        len(sp.read_parquet(written(tmp_path, {"c": [first]}, {"c": [second]})))


def test_small_dictionaries_may_hold_many_values_together(tmp_path):
    words = [[f"{file}-{n}" for n in range(100)] for file in range(3)]
    kind = pa.dictionary(pa.int8(), pa.string())
    written(tmp_path, *({"c": pa.array(one).cast(kind)} for one in words))
    [batch] = sp.read_parquet(tmp_path).shuffle().batch(300).collate()
    assert sorted(batch["c"]) == sorted(flat(words))


def test_a_batch_too_large_for_short_offsets_gets_long_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_block, "_LARGE_OFFSET_BYTES", 100)
    written(tmp_path, {"c": [b"x" * 99, b"y"]})
    [batch] = sp.read_parquet(tmp_path).shuffle().batch(2).columns("arrow")
    assert (batch["c"].type, sorted(batch["c"].to_pylist())) == (
        pa.large_binary(),
        [b"x" * 99, b"y"],
    )


def test_small_rows_do_not_let_large_ones_be_decoded_all_at_once(tmp_path, monkeypatch):
    blobs = [None] * 100 + [bytes([n]) * 1000 for n in range(100)]
    written(tmp_path, {"c": [b""] * 99}, {"c": blobs}, use_dictionary=False)
    monkeypatch.setattr(parquet, "_MOST_BLOCK_BYTES", 5000)
    sizes, conformed = [], parquet.conformed
    monkeypatch.setattr(
        parquet, "conformed", lambda *given: sizes.append(given[0].nbytes) or conformed(*given)
    )
    assert [row["c"] for row in sp.read_parquet(tmp_path)] == [b""] * 99 + blobs
    assert max(sizes) < 12_000


@pytest.mark.parametrize(
    "column", [pa.array([1 << 62], pa.timestamp("us")), pa.array([b"\xff"]).view(pa.string())]
)
def test_a_value_that_python_cannot_hold_names_its_column(tmp_path, column):
    pipe = sp.read_parquet(written(tmp_path, {"c": column}))
    with pytest.raises(sp.DataError, match=r"column 'c', of .* Python can't hold"):
        list(pipe)
    assert next(iter(pipe.batch(1).columns("arrow")))["c"].equals(column)


def test_without_pandas_rows_hold_whole_microseconds_and_refuse_nanoseconds(tmp_path):
    times = pa.list_(pa.timestamp("ns"))
    written(tmp_path, {"us": pa.array([[1000]], times), "t": pa.array([[1001]], times)})
    (tmp_path / "pandas.py").write_text("raise ImportError")
    reads = "for name in ('us', 't'): print(list(sp.read_parquet('.', columns=[name])))"
    program = [sys.executable, "-c", f"import shardpipes as sp\n{reads}"]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str([{"us": [datetime.datetime(1970, 1, 1, 0, 0, 0, 1)]}])
    assert "has nanoseconds, which Python's own types lack. Install pandas" in done.stderr


@pytest.mark.parametrize(
    ("names", "values"),
    [(["007", "7"], ["007", "7"]), (["-0", "0"], ["-0", "0"]), (["-7", "7"], [-7, 7])],
)
def test_partitions_are_numbers_only_if_they_come_back_as_written(tmp_path, names, values):
    for name in names:
        (tmp_path / f"id={name}").mkdir()
        written(tmp_path / f"id={name}", {"x": [1]})
    assert ids(sp.read_parquet(tmp_path)) == values
    assert ids(sp.read_parquet(tmp_path, filters=[("id", "=", values[1])])) == values[1:]


def test_a_filter_may_compare_a_padded_partition_with_a_number(tmp_path):
    def read(*filters):
        return [(row["month"], row["zip"]) for row in sp.read_parquet(tmp_path, filters=filters)]

    for folder in ("month=01/zip=007", "month=02/zip=007", "month=10/zip=010"):
        (tmp_path / folder).mkdir(parents=True)
        written(tmp_path / folder, {"x": [1]})
    assert read(("month", "=", "01")) == [("01", "007")]
    assert read(("month", "in", [1, 10])) == [(1, "007"), (10, "010")]
    assert read(("month", ">", 1), ("zip", "=", "007")) == [(2, "007")]
    (tmp_path / "month=02").rename(tmp_path / "month=1")
    with pytest.raises(sp.DataError, match="month: string"):
        read(("month", "=", 1))


def int96_file(folder, columns, **options):
    return written(folder, columns, use_deprecated_int96_timestamps=True, **options)


def times(*texts, unit="us"):
    return np.array(texts, f"datetime64[{unit}]")


def test_int96_timestamps_keep_far_years_and_nanoseconds(tmp_path):
    # Some versions of pyarrow write a negative time of day before 1970, which has its own test.
    far = times("9999-12-31T01:02:03.000004", "0001-01-01", "1960-01-01", "NaT").repeat(50)
    fine = times("2024-01-01T00:00:00.000000001", unit="ns") + np.arange(200).astype("m8[ns]")
    nested = [{"at": [moment], "by": [("k", moment)]} for moment in far.tolist()]
    moment = pa.timestamp("us")
    kind = pa.struct({"at": pa.list_(moment), "by": pa.map_(pa.string(), moment)})
    int96_file(tmp_path, {"far": far, "fine": fine, "nested": pa.array(nested, kind)})
    [batch] = sp.read_parquet(tmp_path).batch(200).columns("arrow")
    assert batch["far"].to_pylist() == far.tolist()
    assert batch["nested"].to_pylist() == nested
    assert (batch["fine"].to_numpy() == fine).all()
    late = sp.read_parquet(tmp_path, columns=["far"], filters=[("far", ">", far[100].item())])
    assert list(late) == [{"far": far[0].item()}] * 50


def test_int96_nanoseconds_are_never_cut(tmp_path):
    int96_file(tmp_path, {"t": times("2024-01-01", unit="ns")})
    (tmp_path / "later").mkdir()
    int96_file(tmp_path / "later", {"t": times("2024-01-01T00:00:00.000000001", unit="ns")})
    with pytest.raises(sp.DataError, match="column 't' does not fit"):
        list(sp.read_parquet(tmp_path))


def test_an_int96_time_of_day_may_be_negative(tmp_path):
    moment = times("1969-12-31T23")
    options = {"compression": None, "use_dictionary": False}
    path = int96_file(tmp_path, {"t": moment}, **options) / "0.parquet"
    usual, negative = (struct.pack("<qi", h * 3600 * 10**9, 2440587 + (h < 0)) for h in (23, -1))
    path.write_bytes(path.read_bytes().replace(usual, negative))
    assert negative in path.read_bytes()
    assert list(sp.read_parquet(path)) == [{"t": moment[0].item()}]


def test_a_pandas_index_that_is_only_in_the_metadata_is_called_so(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"x": [5, 6]}).rename_axis("id")
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(sp.DataError, match=r"'id'.* pandas index.*range\(0, 2, 1\).*index=True"):
        list(sp.read_parquet(tmp_path, columns=["id", "x"]))
    frame.to_parquet(tmp_path / "a.parquet", index=True)
    assert ids(sp.read_parquet(tmp_path, columns=["id", "x"])) == [0, 1]


@pytest.mark.parametrize(
    "ending",
    [
        b"PAR1",
        struct.pack("<I4s", 0, b"PAR1"),
        struct.pack("<I4s", 20, b"PAR1"),
        struct.pack("<I4s", 1 << 20, b"PAR1"),
        struct.pack("<I4s", 20, b"PAR0"),
    ],
)
def test_a_damaged_footer_is_named_before_any_row_is_read(tmp_path, ending):
    path = written(tmp_path, {"id": [0]}, {"id": [1]}) / "1.parquet"
    path.write_bytes(path.read_bytes()[:-8] + ending if len(ending) == 8 else ending)
    with pytest.raises(sp.DataError, match=r"1\.parquet is cut off, damaged or not Parquet"):
        len(sp.read_parquet(tmp_path))
