"""A damaged file gives an error or the right data. docs/reference/formats.md has exceptions."""

import io
import json
import struct
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import COMPRESSORS, tar_bytes, zstd
from shardpipes.formats.crc32c import crc32c
from shardpipes.formats.tar import MOST_PADDING
from token_helpers import plain, write_llm_c, write_megatron, write_npy, write_raw

ROWS = [{"id": str(n), "text": f"row {n * 7919 % 1009}"} for n in range(60)]
DOCUMENTS = [list(range(1 + n, 41 + n)) for n in range(400)]
CHECKED = COMPRESSORS | {
    ".zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1})
}
examples = settings(max_examples=settings.default.max_examples // 3)
fractions = st.integers(0, 9999).map(lambda number: number * 7919 % 10_000 / 10_000)


class Sized(sp.formats.RecordFormat):
    """A byte of length, JSON, and a line feed."""

    name = "sized"

    def record_size(self, data):
        return data[0] + 2

    def decode(self, record):
        if not record.endswith(b"\n"):
            raise ValueError("it has no end")
        return json.loads(record[1:])


def lines_of(texts):
    return "".join(f"{text}\n" for text in texts).encode()


RECORD_FILES = {
    "txt": (sp.read_lines, lines_of(row["text"] for row in ROWS)),
    "jsonl": (sp.read_jsonl, lines_of(map(json.dumps, ROWS))),
    "json": (sp.read_json, json.dumps(ROWS).encode()),
    "csv": (sp.read_csv, lines_of(["id,text", *(",".join(row.values()) for row in ROWS)])),
    "tar": (sp.read_tar, tar_bytes((f"{row['id']}.txt", row["text"].encode()) for row in ROWS)),
    "sized": (
        partial(sp.read_files, format=Sized()),
        lines_of(chr(len(text)) + text for text in map(json.dumps, ROWS)),
    ),
}


def damaged(data, damage, at):
    if damage == "cut":
        return data[:at]
    if damage == "zeroed":
        return data[:at].ljust(len(data), b"\0")
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def outcome(read, files):
    """The samples in these files, or None for a `DataError` that names one of them."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            return list(read(Path(folder, next(iter(files)))))
        except sp.DataError as error:
            if any(name in str(error) for name in files):
                return None
            raise


@cache
def stored(kind, compression):
    read, content = RECORD_FILES[kind]
    right = outcome(read, {f"a.{kind}{compression}": (data := CHECKED[compression](content))})
    assert len(right) == len(ROWS)
    return read, data, right


@pytest.mark.parametrize("compression", [name for name in CHECKED if name])
@pytest.mark.parametrize("kind", RECORD_FILES)
@examples
@example("zeroed", 0)
@given(st.sampled_from(["cut", "zeroed", "flipped"]), fractions)
def test_compressed_records(kind, compression, damage, fraction):
    read, data, right = stored(kind, compression)
    data = damaged(data, damage, int(fraction * len(data)))
    assert outcome(read, {f"a.{kind}{compression}": data}) in (None, right)


@pytest.mark.parametrize("kind", RECORD_FILES)
@given(st.sampled_from(["cut", "zeroed", "flipped"]), fractions)
def test_plain_records(kind, damage, fraction):
    read, data, right = stored(kind, "")
    at = int(fraction * len(data))
    if damage == "flipped":  # of these, only tar's headers have a checksum
        at = at // 1024 * 1024 % (1024 * len(ROWS)) + at % 512
        damage = damage if kind == "tar" and not 148 <= at % 512 < 156 else "zeroed"
        at %= len(data)
    found = outcome(read, {f"a.{kind}": damaged(data, damage, at)})
    if found in (None, right):
        return
    if kind == "tar":
        assert damage == "zeroed"
        assert len(data) - at <= MOST_PADDING + 512
    else:  # nothing marks the end of these
        assert damage == "cut"
        assert kind != "json"
    whole = found if kind in ("jsonl", "sized") else found[:-1]
    assert whole == right[: len(whole)]


@cache
def parquet_file(codec):
    """A file, and the offsets of the last bytes of its columns, which are inside pages."""
    options = {"compression": codec, "row_group_size": 25, "write_page_checksum": True}
    pq.write_table(pa.Table.from_pylist(ROWS), buffer := io.BytesIO(), **options)
    groups = pq.read_metadata(buffer).to_dict()["row_groups"]
    ends = [
        column["dictionary_page_offset"] + column["total_compressed_size"]
        for group in groups
        for column in group["columns"]
    ]
    return buffer.getvalue(), [end - back for end in ends for back in range(1, 9)]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
@examples
@given(st.sampled_from(["cut", "zeroed", "flipped"]), fractions)
def test_parquet(codec, damage, fraction):
    data, in_pages = parquet_file(codec)
    offsets = in_pages if damage == "flipped" else range(len(data))
    data = damaged(data, damage, offsets[int(fraction * len(offsets))])
    assert outcome(sp.read_parquet, {"a.parquet": data}) is None


def test_written_parquet_has_checksums(tmp_path):
    sp.write(sp.source([{"a": "one"}, {"a": "qzqjx"}, {"a": "zoo"}]), tmp_path / "{}.parquet")
    data = (tmp_path / "0.parquet").read_bytes()
    assert outcome(sp.read_parquet, {"a.parquet": data.replace(b"qzqjx", b"qzqjy")}) is None


@given(st.sampled_from(["cut", "zeroed", "flipped"]), fractions)
def test_tfrecord(damage, fraction):
    def framed(content):
        crc = crc32c(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def read(path):
        return sp.datapipes.iter.FileLister(path).open_files("b").load_from_tfrecord()

    example = b"\n\x0e\n\x0c\n\x01x\x12\x07\n\x05\n\x03abc"  # {"x": [b"abc"]}
    record = framed(struct.pack("<Q", len(example))) + framed(example)
    at = int(fraction * len(record) * 9)
    found = outcome(read, {"a.tfrecord": damaged(record * 9, damage, at)})
    between_records = damage == "cut" and at % len(record) == 0
    assert found == ([{"x": [b"abc"]}] * (at // len(record)) if between_records else None)


def write_own(stem, documents):
    sp.write(sp.source(documents), f"{stem}{{}}.bin", dtype="uint16")


@cache
def token_files(write):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "a"), DOCUMENTS)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("a*.[bin]??"))}


@pytest.mark.parametrize("write", [write_own, write_megatron, write_npy, write_llm_c, write_raw])
@examples
@given(st.sampled_from(["cut", "zeroed"]), fractions, st.integers(0, 1), st.booleans())
def test_tokens(write, damage, fraction, which, positions):
    positions &= write in (write_own, write_megatron)

    def read(path):
        return plain(sp.read_tokens(path, 4000, "uint16", positions=positions))

    files = token_files(write)
    name = list(files)[which % len(files)]
    size = len(files[name])
    at = int((1 - fraction**2) * (size - 1))
    right, found = (
        outcome(read, files),
        outcome(read, files | {name: damaged(files[name], damage, at)}),
    )
    assert len(right) == 4
    if found in (None, right):
        return
    if damage == "cut":
        assert write is write_raw
        assert found == right[: len(found)]
    elif write is write_own:  # the bits of the last 16 documents
        assert positions
        assert size - at <= 16 * 40 // 8
    else:  # less than a window, or a file that has nothing but zeros
        assert size - at < 2 * 4000 or not np.any(found)
