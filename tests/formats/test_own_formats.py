"""Formats that users add, with the docs' TFRecord as the example."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import count, spans_of
from shardpipes.formats import RecordFormat, custom, register, table

EXAMPLE = str(Path(__file__).parents[2] / "docs/examples/tfrecord.py")
tf = SimpleNamespace(**runpy.run_path(EXAMPLE))  # not importable, as a user's script is not
ROWS = [b"%d" % n * n for n in range(20)]
DATA = b"".join(map(tf.encode, ROWS))


@pytest.fixture(autouse=True)
def _own_registrations():
    before = dict(table.FORMATS)
    yield
    table.FORMATS.clear()
    table.FORMATS.update(before)


class Fixed(RecordFormat):
    name = "fixed"

    def __init__(self, size):
        self.size = size

    def record_size(self, data):
        return self.size

    def decode(self, record):
        return record


class Terminated(Fixed):
    def record_size(self, data):
        return data.find(b";") + 1 or None


def test_the_example_follows_the_specification():
    # As tensorboardX's RecordWriter writes it.
    assert tf.encode(b"abc").hex() == "0300000000000000b099490e6162636e57f121"


def test_the_example_is_counted_as_a_script_and_resumes(save, tmp_path, monkeypatch):
    monkeypatch.setattr(custom, "CHUNK_BYTES", 50)
    path, counts = save("a.tfrecord", DATA), tmp_path / "counts.json"
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "count", str(path), "-o", str(counts)])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(EXAMPLE, run_name="__main__")
    for given_counts in (None, counts):
        pipe = sp.read_files(path, tf.TFRecord(), counts=given_counts)
        assert list(pipe) == ROWS
        sp.testing.assert_resumable(pipe.shuffle)
    assert len(pipe) == len(ROWS)


def test_spawned_workers_need_no_registration(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(DATA)
    pipe = sp.read_files(tmp_path, tf.TFRecord()).sharding_filter()
    assert list(sp.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")) == ROWS


def test_bad_records_may_be_skipped_but_bad_framing_may_not(save):
    path = save("a.tfrecord", DATA[:-5] + b"?" + DATA[-4:])
    with pytest.raises(sp.DataError, match=r"a\.tfrecord.*the CRC of its data"):
        list(sp.read_files(path, tf.TFRecord()))
    with pytest.warns(sp.ShardpipesWarning, match="skipped"):
        assert list(sp.read_files(path, tf.TFRecord(), on_error="skip")) == ROWS[:-1]
    for name, data, message in [
        ("b", DATA[:-1], "cut off"),
        ("c", DATA + b"\0", "cut off"),
        ("d", DATA[:16] + DATA[17:], "no tfrecord record at byte 16.*the CRC of its length"),
    ]:
        with pytest.raises(sp.DataError, match=message):
            list(sp.read_files(save(name, data), tf.TFRecord(), on_error="skip"))


@given(st.lists(st.sampled_from([1, 2, 256, 257, 1100]), max_size=5), st.integers(1, 600))
def test_records_are_found_wherever_the_chunks_end(monkeypatch, sizes, chunk):
    monkeypatch.setattr(custom, "CHUNK_BYTES", chunk)
    data = b"".join(b";".rjust(size) for size in sizes)
    spans = spans_of(custom.Custom.of(Terminated(0), 1100), data)
    assert [end - start for start, end in spans] == sizes


@pytest.mark.parametrize("format", [Fixed(1 << 40), Terminated(0)])
def test_the_record_limit(save, format):
    with pytest.raises(sp.DataError, match="max_record_bytes=100"):
        list(sp.read_files(save("a", bytes(101)), format, max_record_bytes=100))


def test_other_options_get_no_index_or_counts_of_these(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"abcdef")
    assert [len(sp.read_files(path, Fixed(size))) for size in (2, 3)] == [3, 2]
    register(Fixed(2))
    counts = count(path, tmp_path / "counts.json", *table.flags_of(custom.Custom.of(Fixed(2), 9)))
    assert len(sp.read_files(path, Fixed(2), counts=counts)) == 3
    with pytest.raises(sp.DataError, match="same options"):
        sp.read_files(path, Fixed(3), counts=counts)


def test_mistakes_in_a_format_are_named(tmp_path):
    def but(**members):
        return type("Mine", (Fixed,), members)(1)

    (tmp_path / "a").write_bytes(b"ab")
    for format, message in [
        (Fixed, "an instance"),
        (but(name=None), "needs a name"),
        (but(suffixes=".rec"), "must be a tuple"),
        (Fixed(np.dtype("f4")), r"options\(\) method"),
        (Fixed(0), "record_size must be an integer of at least 1"),
        (Fixed(1.0), "record_size must be an integer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            list(sp.read_files(tmp_path, format))
    with pytest.raises(ValueError, match="built-in"):
        register(but(name="csv"))
