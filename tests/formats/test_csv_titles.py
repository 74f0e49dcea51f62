"""Titles above a CSV's header, and the ends of long records."""

import io
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes.formats import lines
from shardpipes.formats.base import Malformed
from shardpipes.formats.csv import Csv
from shardpipes.formats.csv_layout import Layout

TABLE = "item,2024,note\ntea,2,\nrice,3,a b\n"
ROWS = [{"item": "tea", "2024": "2", "note": ""}, {"item": "rice", "2024": "3", "note": "a b"}]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "title",
    [
        "Sales\n\n",
        "Sales,,\n,,\n",
        "\ufeffSales\r\n\r\n\r\n",
        ",,\n,Sales,\n,,\n",
        '"Sales, by item",,\nin tonnes,,\n,,\n',
        "Sales\n\nin tonnes\n\n",
    ],
)
def test_a_title_above_an_empty_row_is_left_out(save, title, delimiter):
    path = save("a.csv", (title + TABLE).replace(",", delimiter).encode())
    assert list(sp.read_csv(path)) == list(sp.read_csv(path, delimiter=delimiter)) == ROWS
    typed = sp.read_csv(path, columns=["2024"], dtypes={"2024": int})
    assert list(typed) == [{"2024": 2}, {"2024": 3}]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Sales, by item\n\na,b,c\n1,2,3\n", [{"a": "1", "b": "2", "c": "3"}]),
        ("Sales, by item\n\na;b\n1;2\n", [{"a": "1", "b": "2"}]),
        ("Sales;\n;\na;b\n", []),
        ("name\n\nAda\nAlan\n", [{"name": "Ada"}, {"name": "Alan"}]),
        ("text\n\na; b\nc; d\ne\n", [{"text": "a; b"}, {"text": "c; d"}, {"text": "e"}]),
        ("a,b\n,\nx;y;z,1\nu;v;w,2\n", [{"a": "x;y;z", "b": "1"}, {"a": "u;v;w", "b": "2"}]),
        ("a,b\r\r\nx,y\r\r\n", [{"a": "x", "b": "y"}]),
    ],
)
def test_a_line_is_a_title_only_if_it_can_not_be_the_header(save, text, rows):
    assert list(sp.read_csv(save("a.csv", text.encode()))) == rows


@pytest.mark.parametrize(
    "text",
    [
        "Sales,,\n" + TABLE,
        "text\nyes\n\nno, never\n",
        "price\n\n1,5\n2,5\n",
        "a,b\n\nx,1,2\ny,3,4\n",
        "a,b\n1,2\n\nc,d,e\n3,4,5\n",
    ],
)
def test_what_may_be_a_header_or_data_is_not_left_out(save, text):
    with pytest.raises(sp.DataError, match="skip_lines="):
        list(sp.read_csv(save("a.csv", text.encode())))


def test_skip_lines_alone_says_where_the_header_is(save):
    path = save("a.csv", b"Poems\ntext\nAlone\n\nI; you\nwe; they\n")
    rows = sp.read_csv(path, skip_lines=1)
    assert [row["text"] for row in rows] == ["Alone", "I; you", "we; they"]


@given(st.text('",x \r\n', max_size=30), st.booleans(), st.booleans(), st.integers(1, 3))
def test_records_that_span_many_reads_end_where_short_ones_do(text, quoting, spaced, size):
    format, layout = Csv(99, "utf-8", False, ",", quoting, 0), Layout(",", 0, spaced=spaced)

    def records(size):
        with mock.patch.object(lines, "CHUNK_BYTES", size):
            try:
                chunks = format.scan(io.BytesIO(text.encode()).read, 0, layout)
                return [record for chunk in chunks for record in chunk.records(slice(None))]
            except Malformed as error:
                return error.offset

    assert records(size) == records(99)
    start, rest = text[: len(text) // 2].encode(), text[len(text) // 2 :].encode()
    if start and not format._spans(start, False, layout)[2]:
        whole, short = start + rest, format.abridged(start, layout) + rest
        ends = [format._spans(data, False, layout)[2] for data in (whole, short)]
        assert ends == [0, 0] or len(whole) - ends[0] == len(short) - ends[1]
