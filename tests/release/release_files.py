"""The data files of the pinned cases.

A state holds its files' names and sizes, so no byte here may depend on a library's version. The
Parquet and count files, whose bytes do, are committed.
"""

import io
import json
import shutil
import struct
import tarfile
import zlib
from itertools import accumulate, pairwise
from pathlib import Path

RELEASES = {one: Path(__file__).parents[1] / "fixtures" / f"release_{one}" for one in (1, 2)}
FIXTURES = RELEASES[1]

PART_SIZES = (9, 14, 5, 11, 8, 14)
SIZE = sum(PART_SIZES)
PARTS = [range(*ends) for ends in pairwise(accumulate(PART_SIZES, initial=0))]
LONG_PART_SIZES = tuple(50 * size for size in PART_SIZES)

WIDE_RECORD_BYTES = 1024
_LARGEST_STORED_BLOCK = 0xFFFF


def write_small_files(folder, fixtures=FIXTURES):
    formats = {"txt": _lines, "jsonl": _jsonl, "csv": _csv, "tar": _tar}
    for index, numbers in enumerate(PARTS):
        contents = {f"{kind}/{index}.{kind}": make(numbers) for kind, make in formats.items()}
        contents[f"damaged/{index}.jsonl"] = _jsonl(numbers).replace(b"3}", b"3")
        contents[f"long/{index}.txt"] = _lines(range(50 * numbers.start, 50 * numbers.stop))
        for name, content in contents.items():
            write_file(folder / name, content)
            write_file(folder / f"{name.replace('/', '_gz/')}.gz", stored_gzip(content))
        for number in numbers:
            pixel = b"P6 1 1 255\n" + bytes([number, 0, 0])
            write_file(folder / "images" / f"class{index}" / f"{number}.ppm", pixel)
    shutil.copytree(fixtures / "data", folder, dirs_exist_ok=True)


def write_large_files(folder):
    """Files a little larger than the default block, in records and in bytes."""
    write_file(folder / "many.txt.gz", stored_gzip(_lines(range(270_000))))
    wide = (b"%d" % number for number in range(90_000))
    content = b"".join(line.ljust(WIDE_RECORD_BYTES) + b"\n" for line in wide)
    write_file(folder / "wide.txt.gz", stored_gzip(content))

    for name, size in (("4GiB.txt", 4 << 30), ("over_4GiB.txt", (4 << 30) + 1)):
        with (folder / name).open("wb") as sparse:
            for end in (*range(64 << 20, size, 64 << 20), size):
                sparse.seek(end - 1)
                sparse.write(b"\n")


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _lines(numbers):
    return "".join(f"{number}\n" for number in numbers).encode()


def _jsonl(numbers):
    return _lines(json.dumps({"id": number}) for number in numbers)


def _csv(numbers):
    return _lines(["id,text", *(f'{number},"two\nlines"' for number in numbers)])


def _tar(numbers):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for number in numbers:
            for extension, content in (("id", b"%d" % number), ("txt", b"text")):
                member = tarfile.TarInfo(f"{number:03}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def stored_gzip(content):
    """Even at level 0, the builds of zlib differ in where they cut blocks."""
    pieces = [b"\x1f\x8b\x08\0\0\0\0\0\0\xff"]
    for start in range(0, len(content), _LARGEST_STORED_BLOCK):
        block = memoryview(content)[start : start + _LARGEST_STORED_BLOCK]
        last = start + len(block) == len(content)
        pieces += [struct.pack("<?HH", last, len(block), len(block) ^ 0xFFFF), block]
    return b"".join([*pieces, struct.pack("<II", zlib.crc32(content), len(content))])
