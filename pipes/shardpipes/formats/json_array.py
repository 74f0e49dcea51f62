"""JSON files that hold one array, at the top or in a field of the top-level object."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardpipes.formats.base import CHUNK_BYTES, Chunk, Malformed, Read, Record, Reject
from shardpipes.formats.json_outline import END, Segment, outline
from shardpipes.formats.json_values import json_values
from shardpipes.formats.text import Text, check_start
from shardpipes.order.keys import Positions

_SPACE = b" \t\r\n"
_LONGEST_NAME = 1 << 16
_NAMES_SHOWN = 20
_CLOSING = {b"[": b"]", b"{": b"}"}
_LINES_HINT = "If the file has a JSON value on each line, use read_jsonl"
_STRAY_COMMA = "invalid JSON: a comma has nothing on one side of it; remove it"
_CUT_OFF = "the JSON never closes: the file is cut off, or a quote or a bracket is missing"


class _Token(NamedTuple):
    """An outer separator, and the text before it without leading spaces, starting at `offset`."""

    offset: int
    text: bytes
    separator: bytes

    def is_just(self, *separators: bytes) -> bool:
        """Whether the token is one of `separators`, with no text before it."""
        return not self.text and self.separator in separators

    def unexpected(self, wanted: str) -> Malformed:
        cause = _CUT_OFF if self.separator == END else f"invalid JSON: expected {wanted}"
        return Malformed(cause, self.offset)


@dataclass(frozen=True)
class JsonArray(Text):
    """The format of `read_json`, where each element of the array is a record."""

    field: str | None

    reader = "read_json"
    suffixes = (".json",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.field, str | None):
            raise TypeError(f"field must be the name of one field, or None, not {self.field!r}")

    def options(self) -> dict[str, Any]:
        return super().options() | {"field": self.field}

    def scan(self, read: Read, offset: int, layout: Any) -> Iterator[Chunk]:
        blocks: Iterator[bytes] = iter(lambda: read(CHUNK_BYTES), b"")
        element_depth, in_array = 1 if self.field is None else 2, offset > 0
        if not in_array:
            check_start(top := read(max(CHUNK_BYTES, len(codecs.BOM_UTF8))))
            offset = len(codecs.BOM_UTF8) * top.startswith(codecs.BOM_UTF8)
            blocks = chain([top[offset:]], blocks)
        segments = outline(blocks, offset, element_depth * in_array, element_depth)
        if not in_array:
            self._check_opening(_token(segments))
        if self.field is None:
            yield from self._elements(segments)
            _check_end(segments, "array")
        else:
            yield from self._in_object(segments, in_array)

    def _check_opening(self, first: _Token) -> None:
        if first.is_just(b"[" if self.field is None else b"{"):
            return
        if first.is_just(END):
            raise Malformed("the file is empty or cut off; an array of no elements is written []")
        if first.is_just(b"["):
            raise Malformed(f"the file holds an array, with no field {self.field!r}; omit field=")
        if first.is_just(b"{"):
            raise Malformed(
                "the file begins with an object, not an array; name the field that holds the "
                f"array, as in field='data'. {_LINES_HINT}"
            )
        raise Malformed(
            f"the file begins with {(first.text or first.separator)[:20]!r}, not with an array or "
            f"an object. {_LINES_HINT}",
            first.offset,
        )

    def _in_object(self, segments: Iterator[Segment], in_array: bool) -> Iterator[Chunk]:
        """Yield the elements of the array in `field` of the top-level object.

        The later fields are read too, because one of them could have the same name.
        """
        has_array, names, after = in_array, list[str](), None
        if in_array:
            yield from self._elements(segments)
            after = _after_value(_token(segments))
        while after != b"}":
            key = _token(segments)
            if key.is_just(b"}"):
                if after:
                    raise Malformed(_STRAY_COMMA, key.offset)
                break
            name, value = _name(key), _token(segments)
            if len(names) <= _NAMES_SHOWN:
                names.append(name)
            if name != self.field:
                after = _skip(value, segments)
                continue
            if has_array:
                raise Malformed(f"the field {name!r} appears twice; make it one", key.offset)
            if value.separator == END:
                raise value.unexpected("an array")
            if not value.is_just(b"["):
                raise Malformed(
                    f"the field {name!r} is not an array; field= must name one. {_LINES_HINT}",
                    value.offset,
                )
            has_array = True
            yield from self._elements(segments)
            after = _after_value(_token(segments))
        _check_end(segments, "object")
        if not has_array:
            shown = f"{names[:_NAMES_SHOWN]}{' and more' * (len(names) > _NAMES_SHOWN)}"
            raise Malformed(f"there is no field {self.field!r}; for field=, the file has {shown}")

    def _elements(self, segments: Iterator[Segment]) -> Iterator[Chunk]:
        """Yield the elements from the current position in the array to its closing bracket."""
        pending: list[bytes] = []  # the bytes so far of an element that spans several segments
        size, after_comma = 0, False
        for offset, text, commas, separator in segments:
            if separator not in (b"", b"]"):
                raise _Token(offset + len(text), b"", separator).unexpected("',' or ']'")
            if separator and not (after_comma or size or text.strip(_SPACE)):
                return
            ends = np.append(commas, len(text)) if separator else commas
            if ends.size:
                yield self._chunk(offset - size, b"".join([*pending, text]), ends + size)
                pending, size, after_comma = [], 0, True
            if separator:
                return
            rest = text[ends[-1] + 1 :] if ends.size else text
            if rest := rest if size else rest.lstrip(_SPACE):
                pending.append(rest)
                size += len(rest)
            if size > self.max_record_bytes:
                raise self.too_long(offset + len(text) - size)

    def _chunk(self, offset: int, data: bytes, ends: Positions) -> Chunk:
        starts = _past_spaces(data, np.append(0, ends[:-1] + 1))
        if (empty := starts == ends).any():
            raise Malformed(_STRAY_COMMA, offset + int(ends[empty.argmax()]))
        if (long := ends - starts > self.max_record_bytes).any():
            raise self.too_long(offset + int(starts[long.argmax()]))
        return Chunk(offset, data, starts, ends)

    def parse(
        self, records: Iterator[Record], layouts: Iterator[Any], reject: Reject
    ) -> Iterator[Any]:
        return json_values(records, reject, _explain)


def _explain(error: json.JSONDecodeError) -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"invalid JSON in the element that begins on this line: {error.msg}, near {near!r}"


def _past_spaces(data: bytes, starts: Positions) -> Positions:
    """Move each offset in `starts` past any white space, in place, and return `starts`."""
    array = np.frombuffer(data, np.uint8)
    space = np.zeros(array.size + 1, bool)
    for byte in _SPACE:
        space[:-1] |= array == byte
    words = np.flatnonzero(space[:-1] > space[1:]) + 1
    spaced = space[starts]
    starts[spaced] = words[np.searchsorted(words, starts[spaced], "right")]
    return starts


def _token(segments: Iterator[Segment]) -> _Token:
    """Read the next token. Text beyond `_LONGEST_NAME` bytes comes as tokens with no separator."""
    text, separator = b"", b""
    while not separator and len(text) <= _LONGEST_NAME:
        offset, more, _, separator = next(segments)
        text = (text + more).lstrip(_SPACE)
    return _Token(offset + len(more) - len(text), text, separator)


def _name(key: _Token) -> str:
    """Return the field name in `key`."""
    try:
        if key.separator == b":" and key.text.startswith(b'"'):
            return str(json.loads(key.text.decode(errors="replace")))
    except ValueError:
        pass
    raise key.unexpected(f"a name in double quotes, of at most {_LONGEST_NAME} bytes, and ':'")


def _skip(value: _Token, segments: Iterator[Segment]) -> bytes:
    """Skip the value of another field, and return the separator after it."""
    if not (value.text or value.separator in _CLOSING):
        raise value.unexpected("a value")
    if value.text:
        while not value.separator:
            value = _token(segments)
        return _after_value(value._replace(text=b""))
    offset, text, _, separator = next(segment for segment in segments if segment.separator)
    if separator != _CLOSING[value.separator]:
        raise _Token(offset + len(text), b"", separator).unexpected(
            repr(_CLOSING[value.separator].decode())
        )
    return _after_value(_token(segments))


def _after_value(token: _Token) -> bytes:
    if not token.is_just(b",", b"}"):
        raise token.unexpected("',' or '}'")
    return token.separator


def _check_end(segments: Iterator[Segment], container: str) -> None:
    if not (token := _token(segments)).is_just(END):
        raise Malformed(
            f"there is more after the {container} has closed. {_LINES_HINT}", token.offset
        )
