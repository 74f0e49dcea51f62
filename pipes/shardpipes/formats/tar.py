"""Tar shards in WebDataset's convention: adjacent members with the same key are one sample."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from shardpipes.formats.base import CHUNK_BYTES, Chunk, Format, Malformed, Read, Record, Reject
from shardpipes.formats.tar_headers import (
    BLOCK,
    FILE,
    HARD_LINK,
    NO_DATA,
    REGULAR,
    SPARSE,
    fields,
    has_right_checksum,
    member,
    number,
    text,
)

FILE_KEY = "__file__"

# Two blocks of zeros end an archive, and more fill it up to 10 KiB. `tar -A` does so twice.
MOST_PADDING = 2 * BLOCK + 2 * 10240
_LARGEST_BLOCKING = 4 << 20  # `tar -b` may fill it up to a larger size instead

_PADDING = bytes(BLOCK)
_reserved = re.compile(r"(?:\./)*(__[^/]*__)(?:/|$)").match
_METADATA_FOLDERS = ("__meta__", "__MACOSX", "__pycache__")
# A name without an extension is taken for a sample's if it has a number, unlike README.
_is_numbered = re.compile(r"(?!README|LICEN|[A-Z0-9]+SUMS?$).*\d").match
_AS_FILES = (
    "or read the archive file by file, with "
    "sp.datapipes.iter.FileLister(path).open_files('b').load_from_tar()"
)
_REMEMBERED_KEYS = 4096
_REMEMBERED_FIELDS = 256


@dataclass(frozen=True)
class Tar(Format):
    """The format of `read_tar`. A record is all the members of one sample, with their headers."""

    # Whether to add the file to each sample, so that a later `decode` can name it in errors.
    names_file: bool = False
    # `scan` calls it with each sample's key and extensions, and with a list in which each member's
    # offset in the record and its size alternate.
    on_sample: Callable[[str, list[str], list[int]], None] | None = None

    reader = "read_tar"
    suffixes = (".tar",)
    padded = True
    scan_version = 2

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        data, position, name, closed = b"", 0, "", False
        # The unfinished sample. If it starts before `data`, then `earlier` has its first bytes.
        key, start, end, extensions = None, 0, 0, list[str]()
        on_sample, places = self.on_sample, list[int]()
        earlier: list[Record] = []
        seen: dict[str, list[str]] = {}
        zeros, no_sample, left_out = 0, not offset, None
        while more := read(max(len(data) - position, CHUNK_BYTES)):
            used = min(position, len(data))
            if key is not None:
                earlier = earlier if start < 0 else []
                earlier.append(memoryview(data)[max(start, 0) : used])
            data = data[used:] + more  # no copy, unless a header was cut in two
            offset, position, start, end = offset + used, position - used, start - used, end - used
            edges: list[int] = []
            while position + BLOCK <= len(data):
                header = data[position : position + BLOCK]
                if closed := header == _PADDING:  # the end, unless archives were concatenated
                    split, stop, zeros = None, position + BLOCK, zeros + BLOCK
                elif checked := _checked_member(header, data, position, offset, self):
                    if zeros:
                        _check_padding(zeros, offset + position, name)
                        zeros = 0
                    name, member_type, content, size = checked
                    stop = content + size + -size % BLOCK
                    if member_type not in REGULAR:
                        split = None
                        _check_has_no_data(name, member_type)
                    elif not (split := _sample_part(name)):
                        left_out = _note(name) or left_out
                else:
                    break
                if key is not None and (closed or (split and split[0] != key)):
                    edges += start, end
                    _check_not_split(seen, key, extensions)
                    if on_sample:
                        on_sample(key, extensions, places)
                        places = []
                    key, no_sample = None, False
                if split:
                    if key is None:
                        key, start, extensions = split[0], position, []
                    extensions.append(split[1])
                    if on_sample:
                        places += content - start, size
                    end = stop
                if closed:
                    seen.clear()
                elif stop - (position if key is None else start) > self.max_record_bytes:
                    raise self.too_long(offset + position, f", at member {name!r}")
                position = stop
            yield from _chunks(offset, data, edges, earlier)
        if not closed:
            raise _cut_off(name)
        _check_padding(zeros, offset + position, name)
        if no_sample and left_out:
            raise _no_extension(left_out)

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        names_file = self.names_file
        for record in records:
            # An ordinary first member is parsed inline: calls would double the cost of a sample.
            name, size, member_type, has_prefix = fields(record)
            stem, _, rest = name.partition(b".")
            if member_type == FILE and not has_prefix and (extension := _extensions.get(rest)):
                stop = BLOCK + (_sizes.get(size) or _size(size))
                # Adding to b"" makes bytes of a memoryview, and does not copy bytes.
                sample = {
                    "__key__": stem.decode("utf-8", "surrogateescape"),
                    extension: b"" + record[BLOCK:stop],
                }
                repeated = len(record) - stop >= BLOCK and _fill(sample, record, stop, stem)
            else:
                repeated = _fill(sample := {"__key__": ""}, record, 0, None)
            if names_file:
                sample[FILE_KEY] = next(layouts)
            yield reject(f"member {repeated!r} appears twice") if repeated else sample


def _checked_member(
    header: bytes, data: bytes, position: int, offset: int, format: Format
) -> tuple[str, int, int, int] | None:
    """Return the name, type, content start and size of the member at `data[position]`.

    Return None if its headers continue beyond `data`.
    """
    try:
        if not has_right_checksum(header):
            raise ValueError("wrong checksum")
        return member(data, position)
    except struct.error:  # a long name or an extended header runs past `data`
        if max(number(header[124:136]), len(data) - position - BLOCK) > format.max_record_bytes:
            raise format.too_long(
                offset + position, f", at member {text(header[:100])!r}"
            ) from None
        return None
    except (ValueError, RecursionError) as error:
        raise Malformed(
            f"there is no tar header at byte {offset + position} ({error}); the file is damaged, "
            "or is not a tar archive"
        ) from None


def _cut_off(name: str) -> Malformed:
    return Malformed(f"the archive is cut off, at or after member {name!r}")


def _check_padding(zeros: int, end: int, name: str) -> None:
    """Raise if the `zeros` bytes before offset `end` are more than tar adds after its members."""
    blocking = min(
        end & -end, _LARGEST_BLOCKING
    )  # the largest power of two that `end` is filled to
    if zeros > max(MOST_PADDING, blocking + BLOCK):
        raise Malformed(
            f"the archive has {zeros} bytes of zeros {f'after member {name!r}' if name else 'here'}"
            ", which is more than tar's padding. A broken download or copy leaves such zeros in "
            "place of the data; fetch the file again. If it is whole, make it again without tar -b",
            end - zeros,
        )


# Caches of parsed header fields. `_extensions` is keyed by the bytes after a name's first dot.
_extensions: dict[bytes, str] = {}
_sizes: dict[bytes, int] = {}


def _size(field: bytes) -> int:
    size = number(field)
    if len(_sizes) < _REMEMBERED_FIELDS:
        _sizes[field] = size
    return size


def _fill(sample: dict[str, Any], record: Record, stop: int, stem: bytes | None) -> str | None:
    """Add the members after offset `stop` to `sample`. Return the name of a repeated one, if any.

    `stem` is the sample's key as bytes, if it is known.
    """
    repeated = None
    while (position := stop + -stop % BLOCK) < len(record):
        name, size, member_type, has_prefix = fields(record, position)
        before, _, rest = name.partition(b".")
        if before == stem and member_type == FILE and not has_prefix and rest in _extensions:
            extension, start = _extensions[rest], position + BLOCK
            stop = start + (_sizes.get(size) or _size(size))
        else:
            name, member_type, start, size = member(record, position)
            stop = start + size
            if not (split := member_type in REGULAR and _sample_part(name)):
                continue
            sample["__key__"], extension = split
            plain = start == position + BLOCK and not has_prefix and "." not in split[0]
            if plain and extension != "__key__" and len(_extensions) < _REMEMBERED_FIELDS:
                _extensions[rest] = extension
        if extension in sample:
            repeated = f"{sample['__key__']}.{extension}"
        sample[extension] = b"" + record[start:stop]
    return repeated


def _chunks(offset: int, data: bytes, edges: list[int], earlier: list[Record]) -> Iterator[Chunk]:
    """Yield the samples whose starts and ends alternate in `edges`.

    A sample that began before `data` gets a chunk of its own, so that `data` is not copied.
    """
    spans = np.array(edges, dtype=np.int64).reshape(-1, 2)
    if edges and edges[0] < 0:
        joined = b"".join([*earlier, memoryview(data)[: max(edges[1], 0)]])
        earlier.clear()
        first, spans = spans[:1] - edges[0], spans[1:]
        yield Chunk(offset + edges[0], joined, first[:, 0], first[:, 1])
    if spans.size:
        yield Chunk(offset, data, spans[:, 0], spans[:, 1])


def _check_not_split(seen: dict[str, list[str]], key: str, extensions: list[str]) -> None:
    """Raise if `key` was seen before with only other extensions: its members are not adjacent."""
    if key in seen and set(seen[key]).isdisjoint(extensions):
        raise Malformed(
            f"the members {f'{key}.{seen[key][0]}'!r} and {f'{key}.{extensions[0]}'!r} are not "
            "side by side, so each would be part of a sample. Make the archive from its folder "
            "with tar --sort=name; if they are two samples, give each its own name"
        )
    seen[key] = extensions
    if len(seen) > _REMEMBERED_KEYS:
        # A sample's other members may be close by, or after all the files of one extension. So
        # keep the first key, and drop every second one of the others.
        for forgotten in list(islice(seen, 1, None, 2)):
            del seen[forgotten]


def _check_has_no_data(name: str, member_type: int) -> None:
    """Raise unless a member that is not a regular file can be ignored, as a folder can."""
    if member_type == SPARSE:
        raise Malformed(
            f"member {name!r} is stored as a sparse file. Make the archive without tar --sparse"
        )
    if member_type not in NO_DATA:
        raise Malformed(
            f"member {name!r} is a link or a special file. "
            "Make the archive with tar --dereference --hard-dereference"
        )


def _note(name: str) -> str | None:
    """Check a file that is part of no sample, and return its name if it is a note such as README.

    Hidden files and metadata give None. A file that looks like data is an error.
    """
    base = name.rpartition("/")[2]
    if reserved := _reserved(name):
        if reserved[1] not in _METADATA_FOLDERS and split_name(name):
            raise Malformed(
                f"member {name!r} may be data, but a name such as {reserved[1]} marks metadata. "
                f"Rename the folder, to __meta__ if it is to be left out, {_AS_FILES}"
            )
        return None
    if not base or "." in base:
        return None
    if _is_numbered(base):
        raise _no_extension(name)
    return name


def _no_extension(name: str) -> Malformed:
    return Malformed(
        f"member {name!r} has no extension, which a sample needs as the name of its field. "
        f"Give such files one, as in {name + '.bin'!r}, {_AS_FILES}"
    )


def _sample_part(name: str) -> tuple[str, str] | None:
    """Like `split_name`, but None for top-level names like `__meta__`, which are reserved."""
    return None if "__" in name and _reserved(name) else split_name(name)


def regular_files(stream: BinaryIO, offset: int = 0) -> Iterator[tuple[str, int, int]]:
    """Yield the name, offset and size of each regular file, with `stream` at that offset.

    At first `stream` must be at `offset`, which is 0 or the end of a member. It never seeks
    backwards. Folders, symbolic links and devices have no content to yield.
    """
    name, zeros, limits = "", 0, Tar(CHUNK_BYTES)
    while len(header := stream.read(BLOCK)) == BLOCK:
        if header == _PADDING:  # the end, unless archives were concatenated
            offset, zeros = offset + BLOCK, zeros + BLOCK
            continue
        _check_padding(zeros, offset, name)
        data, zeros = header, 0
        while not (checked := _checked_member(header, data, 0, offset, limits)):
            if not (more := stream.read(BLOCK)):
                raise _cut_off(name)
            data += more
        name, member_type, start, size = checked
        if member_type in REGULAR:
            yield name, offset + start, size
        elif member_type in (HARD_LINK, SPARSE):
            _check_has_no_data(name, member_type)
        offset += start + size + -size % BLOCK
        stream.seek(offset)
    if not zeros:
        raise _cut_off(name)
    _check_padding(zeros, offset, name)


def split_name(name: str) -> tuple[str, str] | None:
    """Split a member's name at the first dot of its base name, into key and lower-case extension.

    Return None if the base name has no dot, or starts with one.
    """
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    return (name[:dot], name[dot + 1 :].lower()) if dot > base else None
