"""The table of formats, as the command line and `sp.write` use it."""

import argparse
import inspect
from dataclasses import fields, replace

import pytest

import shardpipes as sp
from file_helpers import count
from shardpipes.cli import main
from shardpipes.commands.file_arguments import add_file_arguments, named_files
from shardpipes.formats.custom import Custom
from shardpipes.formats.table import FLAGS, FORMATS, SELF_COUNTING, flags_of
from shardpipes.writing.table import WRITERS

BUILT_IN = [name for name, format in FORMATS.items() if format.reader != "read_files"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lines", {"encoding": "cp1252"}),
        ("jsonl", {}),
        ("json", {"field": "-d"}),
        ("csv", {"header": False, "quoting": False, "delimiter": "\t", "skip_lines": 2}),
        ("tar", {"max_record_bytes": 9}),
    ],
)
def test_the_flags_of_a_format_give_that_format(name, options):
    format = replace(FORMATS[name], **options)
    add_file_arguments(parser := argparse.ArgumentParser())
    assert named_files(parser.parse_args([__file__, *flags_of(format)]), bool).format == format


@pytest.mark.parametrize("name", ["lines", "jsonl", "json", "csv"])
def test_the_counts_of_a_format_fit_its_reader(tmp_path, name):
    (path := tmp_path / "a").write_text("[1]\n")
    counts = count(path, tmp_path / "counts.json", "--format", name)
    assert len(getattr(sp, f"read_{name}")(path, counts=counts)) == (name != "csv")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_row_has_its_readers_defaults_and_a_flag_for_each_option(name):
    format = FORMATS[name]
    parameters = inspect.signature(getattr(sp, format.reader)).parameters
    shared = [field.name for field in fields(format) if field.name in parameters]
    assert {key: getattr(format, key) for key in shared} == {
        key: parameters[key].default for key in shared
    }
    assert format.options().keys() <= FLAGS.keys()


def test_each_writer_has_a_format():
    assert WRITERS.keys() <= {*BUILT_IN, *SELF_COUNTING}


@pytest.mark.parametrize("command", ["count", "index"])
@pytest.mark.parametrize(
    ("files", "name"),
    [
        (["x.parquet"], "parquet"),
        (["x.pq"], "parquet"),
        (["X.PARQ", "info.json"], "parquet"),
        (["x.bin"], "tokens"),
        (["x.bin", "x.idx"], "tokens"),
        (["x.npy"], "tokens"),
    ],
)
def test_files_that_hold_their_own_counts_are_refused(tmp_path, capsys, command, files, name):
    (data := tmp_path / "data").mkdir()
    for file in files:
        (data / file).write_bytes(b"a\nb\n")
    assert main([command, str(data), "-o", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert f"the suffix of {files[0]} stands for the format {name!r}" in error
    assert f"read_{name} needs no counts= or index=" in error
    assert not (tmp_path / "out").exists()


def test_a_named_or_registered_format_can_count_bin_files(tmp_path, monkeypatch):
    class Pairs(sp.formats.RecordFormat):
        name, suffixes = "pairs", (".bin",)

        def record_size(self, data):
            return 2

        def decode(self, record):
            return record

    (path := tmp_path / "x.bin").write_bytes(b"abc\nd\n")
    counts = count(path, tmp_path / "counts.json", "--format", "lines")
    assert len(sp.read_lines(path, counts=counts)) == 2
    monkeypatch.setitem(FORMATS, "pairs", Custom.of(Pairs(), 2))
    assert len(sp.read_files(path, Pairs(), counts=count(path, counts))) == 3


@pytest.mark.parametrize("ending", [".json", ".pq", ".npy", ".tar.gz", ".jsonl.bz2"])
def test_only_the_first_suffix_of_a_format_can_be_written(tmp_path, ending):
    endings = ".jsonl, .jsonl.gz, .jsonl.zst, .parquet, .tar, .bin, not"
    with pytest.raises(ValueError, match=f"must end in one of {endings}"):
        sp.write(sp.source([1]), tmp_path / ("{}" + ending))
