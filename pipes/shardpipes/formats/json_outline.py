"""Finding the outer punctuation of JSON text of any size, without parsing what lies between."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions

END = b"end"
_QUOTE, _COMMA, _COLON, _OPEN, _CLOSE = b'",:{}'
_SQUARE_TO_CURLY = 0x20  # setting this bit turns [ and ] into { and }


class Segment(NamedTuple):
    """The JSON text before an outer bracket, comma or colon, which is its `separator`.

    `separator` is empty if the text continues in the next segment, and `END` at the file's end.
    """

    offset: int
    text: bytes
    commas: Positions  # the offsets in `text` of the commas at `element_depth`
    separator: bytes


def outline(
    blocks: Iterator[bytes], offset: int, depth: int, element_depth: int
) -> Iterator[Segment]:
    """Split JSON at each bracket, comma and colon inside fewer than `element_depth` brackets.

    `blocks` are consecutive reads of the file. They begin at `offset`, outside any string, and
    inside `depth` brackets.
    """
    quoted = escaped = False
    for data in blocks:
        unescaped = b"_" + data[1:] if escaped else data
        if b"\\" in unescaped:
            unescaped = unescaped.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = unescaped.endswith(b"\\")
        array = np.frombuffer(unescaped, np.uint8)
        curly = array | _SQUARE_TO_CURLY
        punctuation = (curly == _OPEN) | (curly == _CLOSE) | (array == _COMMA) | (array == _COLON)
        positions = np.flatnonzero(punctuation | (array == _QUOTE))
        quotes = array[positions] == _QUOTE
        in_string = np.logical_xor.accumulate(quotes) ^ quoted
        quoted = bool(in_string[-1]) if positions.size else quoted
        positions = positions[np.flatnonzero(~(quotes | in_string))]
        opens, closes = curly[positions] == _OPEN, curly[positions] == _CLOSE
        depths = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int64)
        depth = int(depths[-1]) if positions.size else depth
        depths -= opens  # a bracket is not inside itself
        commas = positions[(depths == element_depth) & (array[positions] == _COMMA)]
        ends = np.append(positions[depths < element_depth], len(data))
        start = first = 0
        for end, last in zip(ends.tolist(), np.searchsorted(commas, ends).tolist(), strict=True):
            inside = commas[first:last] - start
            yield Segment(offset + start, data[start:end], inside, data[end : end + 1])
            start, first = end + 1, last
        offset += len(data)
    yield Segment(offset, b"", np.empty(0, np.int64), END)
