"""The JSON Lines format, which has one JSON value on each line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardpipes.formats.base import Chunk, Malformed, Read, Record, Reject
from shardpipes.formats.json_values import json_values
from shardpipes.formats.lines import Lines
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.paths import File

_ARRAY_HINT = "use read_json (--format json on the command line)"
# Three lines are enough to tell JSON Lines from one multi-line value, even if the first is cut off.
_SAMPLED_LINES = 3


@dataclass(frozen=True)
class JsonLines(Lines):
    """The format of `read_jsonl`."""

    reader = "read_jsonl"
    suffixes = (".jsonl", ".ndjson", ".json", ".jsonlines")

    def filler(self, layout: Any) -> bytes:
        return b" \t"

    def scan(self, read: Read, offset: int, layout: File) -> Iterator[Chunk]:
        chunks = super().scan(read, offset, layout)
        if offset == 0:
            yield from _unless_one_array(chunks, layout)
        yield from chunks

    def too_long(self, offset: int, hint: str = "") -> Malformed:
        return super().too_long(offset, f"; if the file holds one JSON array, {_ARRAY_HINT}")

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        return json_values(records, reject, _explain)


def _explain(error: json.JSONDecodeError) -> str:
    line = error.doc.strip()
    if line.startswith(("//", "#", "/*", "```")):
        return f"{line[:40]!r} is a comment or a code fence, which JSON does not have; remove it"
    if _is_stray_comma(error):
        return f"invalid JSON at column {error.colno}: a comma has no value after it; remove it"
    return (
        f"invalid JSON at column {error.colno}: {error.msg}. Each line must hold one whole JSON "
        "value; if the whole file is one array, or an object that holds one, use read_json"
    )


def _is_stray_comma(error: json.JSONDecodeError) -> bool:
    """Whether the error is at a comma before a closing bracket, or after the line's whole value."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if after.startswith(","):
        return after[1:].lstrip()[:1] in ("", "]", "}")
    return before.endswith(",") and after.startswith(("]", "}"))


def _unless_one_array(chunks: Iterator[Chunk], file: File) -> list[Chunk]:
    """Take and return the first chunks, but raise if the whole file is one JSON array.

    Such a file would otherwise be read as one sample, or as bad lines that can be skipped.
    """
    first: list[Chunk] = []
    lines: list[bytes] = []
    while len(lines) <= _SAMPLED_LINES and (chunk := next(chunks, None)):
        first.append(chunk)
        lines += chunk.records(slice(_SAMPLED_LINES + 1))
        if not lines[0].lstrip().startswith(b"["):
            return first
    cause = f"the file holds one JSON array, not a value on each line; {_ARRAY_HINT}"
    if len(lines) > 1 and _are_one_value(lines[:_SAMPLED_LINES], len(lines) > _SAMPLED_LINES):
        raise Malformed(cause)
    alone = len(lines) == 1 and lines[0].rstrip().endswith(b"]")
    if alone and strip_compression(file.name).lower().endswith(".json"):
        raise Malformed(f"{cause}. If the array is one sample, name the file .jsonl")
    return first


def _are_one_value(lines: list[bytes], more_follow: bool) -> bool:
    """Whether the lines together are one JSON value, or the start of one if `more_follow`."""
    text = b"\n".join(lines).decode(errors="replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return more_follow and error.pos == len(text)
    except (ValueError, RecursionError):
        return False
    return True
