"""The elements of a Matroska or WebM file."""

SIGNATURE = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_BLOCKS = (0xA1, 0xA3)
# The other elements that a file, a segment, a cluster or a block group can hold.
_SKIPPED = {
    *(0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770),
    *(0x1254C367, 0xE7, 0xA7, 0xAB, 0xAF, 0x5854, 0xEC, 0xBF, 0xA0, *_BLOCKS),
    *(0x75A1, 0x9B, 0xFA, 0xFB, 0xFD, 0xA2, 0xA4, 0x75A2, 0x8E, 0xC8),
}
MAX_HEADER_BYTES = 12


def stated_length(head: bytes) -> int:
    """Return the length of the file that starts with `head`, or 0 if its writer could not know."""
    _, body, size = _element(head, 0)
    name, body, size = _element(head, body + (size or 0))
    return body + size if name == _SEGMENT and size is not None else 0


def step(header: bytes) -> int | None:
    """Return how far the next element is from the one with this header, or None if it is none."""
    name, body, size = _element(header, 0)
    if name in (_SEGMENT, _CLUSTER):
        return body
    return body + size if name in _SKIPPED and size is not None else None


def block_header_length(before: bytes) -> int | None:
    """Return the length of the block's header that ends `before`, or None if it is ambiguous."""
    lengths = [
        len(before) - at
        for at, byte in enumerate(before)
        if byte in _BLOCKS and _element(before, at)[1] == len(before)
    ]
    return lengths[0] if len(lengths) == 1 else None


def _element(data: bytes, at: int) -> tuple[int, int, int | None]:
    """Return the ID of the element at `at`, where its body starts, and its size if it has one."""
    size_at = at + _width(data[at : at + 1])
    body = size_at + (width := _width(data[size_at : size_at + 1]))
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[size_at:body]) & unknown
    return int.from_bytes(data[at:size_at]), body, None if size == unknown else size


def _width(first_byte: bytes) -> int:
    """The zeros that lead a number say how many bytes it has."""
    return 9 - int.from_bytes(first_byte).bit_length()
