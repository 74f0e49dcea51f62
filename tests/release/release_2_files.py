"""The data files that the second release's cases need, beyond those of the first.

Files whose bytes no library decides are written here. The others are stored in the fixture, along
with all that the release itself wrote: indexes, counts, shards and a cache.
"""

import bz2
import io
import json
import lzma
import shutil
import struct
import tarfile
import zipfile
from functools import partial

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import release_2_jobs
from fsspec.implementations.local import LocalFileSystem
from release_files import PARTS, RELEASES, stored_gzip, write_file, write_small_files

import shardpipes as sp
from shardpipes.cli import main
from shardpipes.datapipes.iter import IterableWrapper


class _Far(LocalFileSystem):
    """Local files that count as remote, so that small ones are read as large ones would be."""

    protocol = "far"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("far://"))


fsspec.register_implementation("far", _Far)


class Words(sp.formats.RecordFormat):
    """Two bytes of length, and then that many digits."""

    name = "release-words"
    suffixes = (".release-words",)

    def __init__(self, byteorder="big"):
        self.byteorder = byteorder

    def record_size(self, data):
        return 2 + int.from_bytes(data[:2], self.byteorder) if len(data) >= 2 else None

    def decode(self, record):
        return int(record[2:])


# For each folder, these are its reader and the flags that tell the commands the same.
READERS = {
    "txt": (sp.read_lines, []),
    "jsonl": (sp.read_jsonl, []),
    "csv": (sp.read_csv, []),
    "tar": (sp.read_tar, []),
    "json": (partial(sp.read_json, field="data"), ["--format", "json", "--field", "data"]),
    "words": (partial(sp.read_files, format=Words()), ["--format", Words.name]),
    "semicolons": (
        partial(sp.read_csv, header=False, delimiter=";", skip_lines=1, quoting=False),
        ["--no-header", "--delimiter", ";", "--skip-lines", "1", "--no-quoting"],
    ),
    "utf16": (partial(sp.read_lines, encoding="utf-16-le"), ["--encoding", "utf-16-le"]),
    "jsonl_gz": (sp.read_jsonl, []),
    "csv_gz": (sp.read_csv, []),
    "json_gz": (partial(sp.read_json, field="data"), ["--format", "json", "--field", "data"]),
    "words_gz": (partial(sp.read_files, format=Words()), ["--format", Words.name]),
    "long": (sp.read_lines, []),
}


def write_files(folder, fixtures=RELEASES[2]):
    _write_reproducible(folder)
    shutil.copytree(fixtures / "data", folder, dirs_exist_ok=True)
    with tarfile.open(folder / "written.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def cached_files(folder, content):
    """One entry of the cache is a single file, and two are lists of files."""

    def files_of(name):
        names = [name] if name == "one" else [f"{name}/{part}" for part in "cab"]
        return [(one, content(one)) for one in names]

    def path_of(name):
        return f"{folder}/cache/{name}"

    entries = IterableWrapper(["two", "one", "three"]).on_disk_cache(filepath_fn=path_of)
    return entries.flatmap(files_of).end_caching(filepath_fn=path_of)


def store_files(scratch, data):
    """Make the fixture's `data` folder. Only the recorder calls this."""
    _write_reproducible(scratch)
    _store_tables(data)
    for index, (suffix, compress) in enumerate(
        [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", _zstd)]
    ):
        content = (scratch / f"jsonl/{index}.jsonl").read_bytes()
        write_file(data / f"codecs/{index}.jsonl.{suffix}", compress(content))
    sp.formats.register(Words())
    for folder in ("indexes", "counts"):
        (data / folder).mkdir()
    for name, (_, flags) in READERS.items():
        for command, output in (("index", f"indexes/{name}"), ("count", f"counts/{name}.json")):
            assert main([command, str(scratch / name), *flags, "-o", str(data / output)]) == 0
    list(cached_files(data, lambda name: f"stored {name}"))
    for lock in data.rglob("*.lock"):
        lock.unlink()
    release_2_jobs.write_jobs(scratch)
    with tarfile.open(data / "written.tar.xz", "w:xz") as archive:
        archive.add(scratch / "written", "written", filter=_without_owner)


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def _store_tables(data):
    for index, numbers in enumerate(PARTS[:4]):
        table = pa.table({"id": list(numbers), "price": [one % 7 for one in numbers]})
        path = data / f"sales/year={2023 + index % 2}/{index}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, row_group_size=5, compression="none", store_schema=False)


def _write_reproducible(folder):
    write_small_files(folder)
    for index, numbers in enumerate(PARTS):
        array = json.dumps({"version": 2, "data": [{"id": one} for one in numbers]}, indent=1)
        words = b"".join(struct.pack(">H", len(str(one))) + b"%d" % one for one in numbers)
        for name, content in (("json/{}.json", array.encode()), ("words/{}.release-words", words)):
            write_file(folder / name.format(index), content)
            write_file(
                folder / f"{name.format(index).replace('/', '_gz/')}.gz", stored_gzip(content)
            )
        rows = "".join(f'{one};5" disk\n' for one in numbers)
        write_file(folder / f"semicolons/{index}.csv", f"a title\n{rows}".encode())
        lines = "".join(f"{one}\n" for one in numbers)
        write_file(folder / f"utf16/{index}.txt", lines.encode("utf-16-le"))
        write_file(folder / f"zip/{index}.zip", _zip(numbers))
        _write_tokens(folder, index, np.arange(5 * numbers.start, 5 * numbers.stop, dtype="<u2"))


def _zip(numbers):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for one in numbers:
            archive.writestr(zipfile.ZipInfo(f"{one}.txt"), str(one))
    return content.getvalue()


def _write_tokens(folder, index, tokens):
    content, count = tokens.tobytes(), len(tokens)
    write_file(folder / f"raw_tokens/{index}.bin", content)
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({count},), }}".ljust(117)
    write_file(
        folder / f"npy_tokens/{index}.npy", b"\x93NUMPY\1\0v\0%s\n%s" % (header.encode(), content)
    )
    header = struct.pack("<3i", 20240520, 1, count).ljust(1024, b"\0")
    write_file(folder / f"llmc_tokens/{index}.bin", header + content)
    # Megatron's index lists the documents' lengths and offsets. Each has five tokens here.
    documents = count // 5
    parts = (
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1),
        np.full(documents, 5, "<i4").tobytes(),
        (10 * np.arange(documents)).astype("<i8").tobytes(),
        np.arange(documents + 1, dtype="<i8").tobytes(),
    )
    write_file(folder / f"megatron_tokens/{index}.bin", content)
    write_file(folder / f"megatron_tokens/{index}.idx", b"".join(parts))
