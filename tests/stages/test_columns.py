import datetime
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from helpers import consumer
from shardpipes.formats import arrow_block
from shardpipes.stages.columns.collate import collate_rows


def numbered(folder, first, sizes, kind="float32"):
    folder.mkdir()
    for number, size in enumerate(sizes):
        ids = np.arange(first, first := first + size)
        table = {"id": ids.astype("int32"), "x": (ids / 2).astype(kind), "s": ids.astype(str)}
        pq.write_table(pa.table(table), folder / f"{number}.parquet", row_group_size=9)
    return sp.read_parquet(folder)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return numbered(folder / "a", 0, [20, 31]), numbered(folder / "b", 100, [25, 1, 14])


CHAINS = {
    "shuffle": lambda a, b: a.shuffle().sharding_filter().batch(7),
    "concat": lambda a, b: a.concat(b).shuffle().sharding_filter().batch(7),
    "mix": lambda a, b: sp.mix([a.shuffle(), b], [1, 2], stop="all").sharding_filter().batch(7),
    "endless mix": lambda a, b: (
        sp.mix([a.shuffle(), b.shuffle()], [1, 2], stop="never")
        .sharding_filter()
        .batch(7)
        .header(30)
    ),
    "mux": lambda a, b: a.mux(b).sharding_filter().batch(7),
    "cycle": lambda a, b: a.shuffle().sharding_filter().cycle(3).batch(7),
    "many laps": lambda a, b: a.header(3).shuffle().cycle().sharding_filter().header(99).batch(7),
    "cycled batches": lambda a, b: a.sharding_filter().batch(7).cycle(2),
    "joined batches": lambda a, b: a.batch(4).concat(b.batch(5)).sharding_filter(),
    "header": lambda a, b: a.shuffle().header(40).sharding_filter().batch(7),
    "split": lambda a, b: (
        a.concat(b).random_split([2, 1], seed=0, key="place")[0].sharding_filter().batch(7)
    ),
    "sample": lambda a, b: a.sample([1, 0, 3] * 17, 200).sharding_filter().batch(7),
    "prefetch": lambda a, b: a.prefetch(9).concat(b).sharding_filter().batch(7).prefetch(2),
    "local shuffle": lambda a, b: a.sharding_filter().local_shuffle(8).batch(7),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_columns_get_through_without_rows(two, monkeypatch, chain):
    batches = CHAINS[chain](*two)
    wanted = consumer(batches, 1, 2, 0, 2)
    assert wanted
    monkeypatch.setattr(arrow_block.Table, "rows", None)
    kept, collated = (consumer(one, 1, 2, 0, 2) for one in (batches.columns(), batches.collate()))
    for rows, columns, as_torch_does in zip(wanted, kept, collated, strict=True):
        assert (columns["id"].dtype, columns["x"].dtype) == (torch.int32, torch.float32)
        assert columns["id"].tolist() == [row["id"] for row in rows]
        assert (columns["x"] * 2).tolist() == list(map(int, columns["s"])) == columns["id"].tolist()
        assert str(as_torch_does) == str(collate_rows(rows))
    assert "columns: kept up to columns, so no rows are made" in batches.columns().explain()


@pytest.mark.exhaustive
@pytest.mark.parametrize("chain", ["concat", "endless mix", "prefetch", "sample"])
def test_columns_resume_and_pass_the_audit(two, chain):
    pipe = CHAINS[chain](*two).columns("numpy")
    sp.testing.assert_resumable(lambda: pipe.map(str))
    report = sp.audit(pipe, world_size=2, num_workers=2, label=lambda row: row["id"] % 2)
    assert report.lost == 0
    assert report.duplicated == 0 or chain in ("endless mix", "sample")


@pytest.mark.parametrize("format", ["torch", "numpy", "arrow"])
def test_workers_deliver_columns(two, format):
    pipe = CHAINS["concat"](*two).columns(format)
    batches = list(sp.DataLoader(pipe, None, num_workers=2))
    ids = [int(one) for batch in batches for one in np.asarray(batch["id"])]
    assert sorted(ids) == [*range(51), *range(100, 140)]


def test_large_batches_of_joined_tables_share_one_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipes.sources.files.forward.REQUEST_SIZE", 7)
    batches = CHAINS["concat"](*(numbered(tmp_path / f"{n}", n, [280]) for n in (0, 1000)))
    wanted = [[row["id"] for row in rows] for rows in consumer(batches)]
    cuts, cut = [], arrow_block.Table.cut
    monkeypatch.setattr(
        arrow_block.Table, "cut", lambda block, edges: cuts.append(edges) or cut(block, edges)
    )
    got = []
    for columns in consumer(batches.columns()):
        got.append(columns["id"].tolist())
        assert columns["id"].untyped_storage().nbytes() == columns["id"].nbytes
    assert got == wanted
    assert [edges for edges in cuts if len(edges) > 2] == [[0, 7, 14, 21, 28]] * 20


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("difference", ["nullable", "order", "metadata"])
def test_tables_with_the_same_columns_are_joined(tmp_path, difference, size):
    first = pa.table({"id": [0, 1, 2, 3], "x": [0.0] * 4})
    second = pa.table({"id": [4, 5, 6, 7], "x": [0.0] * 4})
    second = {
        "nullable": second.cast(pa.schema([one.with_nullable(False) for one in second.schema])),
        "order": second.select(["x", "id"]),
        "metadata": second.replace_schema_metadata({"made by": "another"}),
    }[difference]
    pq.write_table(first, tmp_path / "a.parquet")
    pq.write_table(second, tmp_path / "b.parquet")
    pipe = sp.read_parquet(tmp_path / "a.parquet").concat(sp.read_parquet(tmp_path / "b.parquet"))
    assert torch.cat([one["id"] for one in pipe.batch(size).columns()]).tolist() == [*range(8)]


@pytest.mark.parametrize("join", ["concat", "cycle", "mix"])
def test_arrays_are_gathered_across_joins(monkeypatch, join):
    a, b = (sp.from_arrays(x=torch.arange(n, n + 9), y=np.eye(9, dtype="f4")) for n in (0, 50))
    joined = {"concat": a.concat(b), "cycle": a.cycle(3), "mix": sp.mix([a, b], [1, 1])}[join]
    batches = joined.shuffle().batch(4)
    wanted = [str(collate_rows(rows)) for rows in consumer(batches)]
    monkeypatch.setattr("shardpipes.sources.memory.rows_of", None)
    assert list(map(str, consumer(batches.collate()))) == wanted
    assert list(map(str, consumer(batches.columns()))) == wanted


def test_explain_names_the_stage_that_makes_rows(two, tmp_path):
    a, b = two
    wider = numbered(tmp_path / "wider", 200, [4], "float64")
    buffered = sp.mix([a, b], [1, 1], stop="never").shuffle(buffer_size=5).batch(3).columns()
    assert "columns: filter makes rows\n" in a.filter(bool).batch(2).columns().explain()
    assert "columns: collate makes rows\n" in a.batch(2).collate(len).explain()
    assert "columns: kept to the end" in a.shuffle().explain()
    assert "concat makes rows, as 'x' is float in one" in a.concat(wider).batch(2).explain()
    assert "shuffle makes rows, as the pipe is uncounted" in buffered.explain()
    assert "columns:" not in sp.source([{}]).explain()
    assert next(iter(buffered))["x"].dtype == torch.float32
    assert {one["x"].dtype for one in a.concat(wider).batch(2).columns()} == {torch.float64}


def test_a_vectorised_map_gets_and_gives_arrow_batches(two):
    def doubled(batch):
        assert isinstance(batch, pa.RecordBatch)
        return pa.record_batch({"x": pc.add(batch["x"], batch["x"])})

    batches = list(two[0].batch(30).columns("arrow").map(doubled).columns())
    assert torch.equal(torch.cat([one["x"] for one in batches]), torch.arange(51.0))


def test_a_batch_has_memory_of_its_own(tmp_path):
    batches = numbered(tmp_path / "many", 0, [3000]).batch(2)
    assert len(pickle.dumps(next(iter(batches.columns("arrow"))))) < 2000
    assert next(iter(batches.columns("numpy")))["x"].flags.writeable


def from_both(tmp_path, values, kind=None, **options):
    """The column `c`, made from Parquet and from rows."""
    pq.write_table(pa.table({"c": pa.array(values, kind)}), tmp_path / "c.parquet")
    for source in sp.read_parquet(tmp_path / "c.parquet"), sp.source([{"c": v} for v in values]):
        yield lambda source=source: next(iter(source.batch(9).columns(**options)))["c"]


def plain(column):
    if isinstance(column, dict):
        return {name: plain(field) for name, field in column.items()}
    return column if isinstance(column, list) else column.tolist()


@pytest.mark.parametrize(
    ("values", "options", "wanted"),
    [
        ([[1, 2], [3, 4]], {}, [[1, 2], [3, 4]]),
        ([[1, 2], [], [3]], {"pad": -1}, [[1, 2], [-1, -1], [3, -1]]),
        ([[[1], [2]], [[3, 4]]], {"pad": {"c": 0}}, [[[1, 0], [2, 0]], [[3, 4], [0, 0]]]),
        ([[1, None], None], {"fill_null": 9}, [[1, 9], [9, 9]]),
        ([[], []], {}, [[], []]),
        ([1.5, None], {"fill_null": 0}, [1.5, 0]),
        ([True, None], {"fill_null": 0}, [True, False]),
        ([None, None], {"fill_null": 0.5}, [0.5, 0.5]),
        ([None, None], {"fill_null": {"c": 0.5}}, [0.5, 0.5]),
        (["a", None], {"fill_null": 0}, ["a", None]),
        (["a", None], {"fill_null": {"c": ""}}, ["a", ""]),
        ([["a"], ["b", "c"]], {}, [["a"], ["b", "c"]]),
        ([[{"k": 1}], []], {}, [[{"k": 1}], []]),
        ([{"n": 1, "t": "a"}, None], {"fill_null": 0}, {"n": [1, 0], "t": ["a", None]}),
        ([1, None], {"fill_null": 7, "format": "arrow"}, [1, 7]),
        ([[1], None, [2, 3]], {"format": "arrow"}, [[1], None, [2, 3]]),
    ],
)
def test_a_column_is_the_same_from_parquet_and_from_rows(tmp_path, values, options, wanted):
    for make in from_both(tmp_path, values, **options):
        assert plain(make()) == wanted
        assert not isinstance(make(), list) or not isinstance(wanted[0], int | float)


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        ([1, None], {}, "'c': row 1 .* null.*fill_null="),
        ([{"n": 1}, {"n": None}], {}, "'c.n': row 1"),
        ([[1, 2, None]], {}, "'c': a list has a null"),
        ([[1], [2, 3]], {}, "'c': its lists have from 1 to 2 values.*pad="),
        ([1, None], {"fill_null": float("nan")}, "'c': fill_null=nan does not fit .*int64"),
        ([1, None], {"fill_null": 0.5}, "'c': fill_null=0.5 does not fit"),
        ([1, None], {"fill_null": 0.5, "format": "arrow"}, "'c'"),
        ([True, None], {"fill_null": 2, "format": "arrow"}, "'c': fill_null=2 does not fit"),
        ([1, None], {"fill_null": {"c": "a"}, "format": "arrow"}, "'c': fill_null='a' does not"),
        ([1.0, None], {"fill_null": "1"}, "'c': fill_null='1' does not fit"),
        ([[1], []], {"pad": 1 << 70}, "'c': pad=.* does not fit"),
        ([1], {"pad": {"d": 0}}, r"pad names \['d'\], but the fields are \['c'\]"),
    ],
)
def test_errors_name_the_column(tmp_path, values, options, cause):
    for make in from_both(tmp_path, values, **options):
        with pytest.raises(sp.DataError, match=cause):
            make()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1, "a"], "both 1 and 'a'"),
        ([[1], 2], r"both \[1\] and 2"),
        ([{"n": 1}, 2], "both dicts and 2"),
        ([1 << 63, -1], "64 bits"),
        ([(1 << 53) + 1, 0.5], "would round 9007199254740993"),
        ([np.zeros((2, 3)), np.zeros((2, 4))], "dimension"),
        ([torch.zeros(2, 3), torch.zeros(2, 4)], "size"),
    ],
)
def test_rows_that_are_not_alike_are_refused(values, cause):
    with pytest.raises(sp.DataError, match=f"column of 'c'.*{cause}"):
        list(sp.source([{"c": value} for value in values]).batch(2).columns())


def test_wrong_items_and_arguments_are_refused():
    with pytest.raises(sp.DataError, match=r"\['b'\]: row 0 .*lacks"):
        list(sp.source([{"a": 1}, {"a": 1, "b": 2}]).batch(2).columns())
    for pipe in sp.source([{"a": 1}]), sp.from_arrays(torch.ones(2), torch.ones(2)).batch(2):
        with pytest.raises(TypeError, match=r"batch\(n\).columns"):
            list(pipe.columns())
    with pytest.raises(ValueError, match="format"):
        pipe.columns("pandas")
    with pytest.raises(ValueError, match="pad has no meaning"):
        pipe.columns("arrow", pad=0)
    with pytest.raises(TypeError, match="fill_null must be one value"):
        pipe.columns(fill_null=[0])


def test_rows_keep_the_dtypes_of_their_arrays():
    rows = [
        {"a": np.float32(1), "b": torch.ones(n, 2).bfloat16(), "c": np.ones(n, "u1"), "d": d}
        for n, d in ((1, torch.tensor(1).short()), (2, None))
    ]
    [batch] = sp.source(rows).batch(2).columns(pad=0, fill_null=3)
    assert [one.dtype for one in batch.values()] == [
        *(torch.float32, torch.bfloat16, torch.uint8, torch.int16)
    ]
    assert batch["b"].tolist() == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    assert batch["d"].tolist() == [1, 3]
    with pytest.raises(sp.DataError, match="'b': NumPy has no"):
        list(sp.source(rows).batch(2).columns("numpy", pad=0, fill_null=3))
    [table] = sp.source([{"m": torch.eye(2), "n": np.int8(1)}]).batch(1).columns("arrow")
    assert table.schema.types == [pa.list_(pa.list_(pa.float32())), pa.int8()]


def test_times_and_tensors_keep_their_types(tmp_path):
    ones = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4), "f2"))
    columns = {"t": pa.array([1, 2], pa.timestamp("ns")), "m": ones}
    pq.write_table(pa.table(columns | {"d": [datetime.date.min] * 2}), tmp_path / "t.parquet")
    [batch] = sp.read_parquet(tmp_path).shuffle().batch(2).columns()
    assert sorted(batch["t"]) == list(np.array([1, 2], "datetime64[ns]"))
    assert (batch["m"].shape, batch["m"].dtype) == ((2, 3, 4), torch.float16)
    assert batch["d"].dtype == "datetime64[D]"


@pytest.mark.parametrize("workers", [0, 1])
def test_times_get_through_the_loaders(tmp_path, workers):
    pq.write_table(pa.table({"t": pa.array([1, None], pa.timestamp("ns"))}), tmp_path / "t.parquet")
    pipe = sp.read_parquet(tmp_path).sharding_filter().batch(2)
    for loader in sp.DataLoader, torch.utils.data.DataLoader:
        [batch] = loader(pipe.columns(fill_null=np.datetime64("NaT")), None, num_workers=workers)
        assert (batch["t"].dtype, batch["t"].tolist()) == ("datetime64[ns]", [1, None])
        assert type(np.isnat(batch["t"])) is np.ndarray


class Matrix(pa.ExtensionType):
    """Like Hugging Face's `Array2D`, and with no hash, as pyarrow leaves such a type."""

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.int8())), "tests.matrix")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def tensors(values, shape, **options):
    kind = pa.fixed_shape_tensor(pa.int8(), shape, **options)
    return kind.wrap_array(pa.array(values, kind.storage_type))


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        (pa.array([None], pa.list_(pa.int8(), 2)), [[9, 9]]),
        (pa.array([5, None], pa.int8()).dictionary_encode(), [5, 9]),
        (tensors([[1, None], None], [1, 2]), [[[1, 9]], [[9, 9]]]),
        (tensors([range(6)], [1, 2, 3], permutation=[2, 0, 1]), [[[[0, 3]], [[1, 4]], [[2, 5]]]]),
        (Matrix().wrap_array(pa.array([[[1, 2]]], Matrix().storage_type)), [[[1, 2]]]),
    ],
    ids=["fixed size", "dictionary", "tensor", "permuted", "extension"],
)
def test_wrapped_numbers_keep_their_shape_and_dtype(column, wanted):
    [batch] = sp.source([pa.table({"c": column})]).columns(fill_null=9)
    assert (batch["c"].dtype, batch["c"].tolist()) == (torch.int8, wanted)


def test_a_registered_extension_type_is_read(tmp_path):
    column = Matrix().wrap_array(pa.array([[[1]], [[2]]], Matrix().storage_type))
    pq.write_table(pa.table({"c": column}), tmp_path / "c.parquet")
    pa.register_extension_type(Matrix())
    try:
        [batch] = sp.read_parquet(tmp_path).shuffle().batch(2).columns()
    finally:
        pa.unregister_extension_type("tests.matrix")
    assert sorted(batch["c"].tolist()) == [[[1]], [[2]]]


def test_unsigned_hashes_fit_and_a_repeated_name_does_not():
    [batch] = sp.source([{"c": 1}, {"c": (1 << 64) - 1}]).batch(2).columns()
    assert batch["c"].tolist() == [1, (1 << 64) - 1]
    with pytest.raises(sp.DataError, match="column 'c' twice"):
        list(sp.source([pa.table({"c": [1]}).append_column("c", [[2]])]).columns())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=4), min_size=1))
def test_padding_and_filling_lose_no_value(values):
    longest = max(len(one or ()) for one in values)
    wanted = [
        [-2] * longest
        if one is None
        else [-2 if v is None else v for v in one] + [-1] * (longest - len(one))
        for one in values
    ]
    table = pa.table({"c": pa.array(values, pa.list_(pa.int8()))})
    batches = [table] + [[{"c": one} for one in values]] * any(one is not None for one in values)
    for batch in sp.source(batches).columns(fill_null=-2, pad=-1):
        assert batch["c"].tolist() == wanted


@pytest.mark.parametrize("size", [1, 7, 9000])
@pytest.mark.parametrize("shuffle", [False, True])
def test_changing_a_batch_in_place_changes_no_other(two, size, shuffle):
    pipe = two[0].cycle(3).set_shuffle(shuffle).batch(size).columns()
    seen = []
    for batch in pipe:
        seen += batch["id"].tolist()
        batch["id"].fill_(-1)
    assert sorted(seen) == sorted(list(range(51)) * 3)


def test_views_of_lists_are_lists_and_a_repeated_field_is_refused():
    views = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_view(pa.int8()))[1:]
    [batch] = sp.source([pa.record_batch({"v": views})]).columns()
    assert (batch["v"].tolist(), batch["v"].dtype) == ([[3, 4], [5, 6]], torch.int8)
    twice = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    with pytest.raises(sp.DataError, match="'s': it has the field 'a' twice"):
        list(sp.source([pa.record_batch({"s": twice})]).columns())
