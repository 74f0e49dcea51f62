"""Token files: where their tokens are, and where documents start (see docs/reference/tokens.md)."""

import io
import math
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardpipes.errors import DataError
from shardpipes.storage.compression import compressed, compression_of
from shardpipes.storage.files import File

# Returns the bytes of a file from a start offset up to a stop offset.
Fetch: TypeAlias = Callable[[File, int, int], bytes]
# For each token, whether a document starts there.
DocumentStarts: TypeAlias = NDArray[np.bool_]

HEAD_BYTES = 4096  # enough for any header here

MAGIC, VERSION = b"\x93SPTOKEN", 1
# The magic, the version, NumPy's code for the type, the tokens, the documents, and a CRC-32.
HEADER = struct.Struct("<8sI4sQQI28x")
# The header's last bytes may record the tokenizer: the record's version, and a `TokenizerRecord`.
# They are zeros if they don't. A reader that knows nothing of them can still read the shard.
_RECORD, _RECORD_OFFSET, _RECORD_VERSION = struct.Struct("<I8sII8x"), 36, 1
_TYPES = {np.dtype(f"<{kind}{size}").str.encode() for kind in "ui" for size in (1, 2, 4, 8)}

# llm.c's shards begin with 256 int32: a magic number, a version, and the count of tokens.
_LLM_C = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLM_C_HEADER = struct.Struct("<8xi1012x")
# A chunk of LitData's begins with its number of items, and then the offset of each and of the end.
_LITDATA_HEADER = struct.Struct("<III")


class Boundaries(Protocol):
    """A lookup of where documents start in a token file."""

    def marks(self, fetch: Fetch, first: int, stop: int) -> DocumentStarts:
        """For each token from `first` up to `stop`, whether a document starts there."""


class TokenizerRecord(NamedTuple):
    """What a shard stores of the tokenizer that made its tokens."""

    fingerprint: str  # 16 hexadecimal digits, as `tokenize` shows them in a pipe's repr
    vocabulary: int  # one more than the largest id
    end_token: int

    def __str__(self) -> str:
        return f"{self.fingerprint} ({self.vocabulary:,} tokens, end token {self.end_token})"

    def in_header(self, header: bytes) -> bytes:
        """Return a shard's header with this record in it."""
        record = _RECORD.pack(_RECORD_VERSION, bytes.fromhex(self.fingerprint), *self[1:])
        return header[:_RECORD_OFFSET] + record


class TokenFile(NamedTuple):
    """One file of tokens: their type, their offset and number, and any document boundaries."""

    file: File
    dtype: np.dtype[Any]
    offset: int  # of the first token, in bytes
    tokens: int
    boundaries: Boundaries | None = None
    row: int = 0  # the tokens in a row of an array, which may all but one be padding
    starts_with_zeros: bool = False
    tokenizer: TokenizerRecord | None = None


class Bitmap(NamedTuple):
    """The `Boundaries` that `sp.write` stores: a bit for each token, at `offset` in the file.

    The boundaries of a window then take one read and no search.
    """

    file: File
    offset: int
    documents: int  # with the empty ones, which have no bit
    crc: int  # of the tokens and the bitmap

    def marks(self, fetch: Fetch, first: int, stop: int) -> DocumentStarts:
        data = fetch(self.file, self.offset + first // 8, self.offset + bitmap_bytes(stop))
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return bits[first % 8 :][: stop - first].view(np.bool_)


def bitmap_bytes(tokens: int) -> int:
    return -(-tokens // 8)


def token_type(value: Any) -> np.dtype[Any]:
    """Return the integer dtype for a `dtype=` argument, which may be NumPy's, torch's or a name."""
    name = str(value)
    try:
        dtype: np.dtype[Any] = np.dtype(name[6:] if name.startswith("torch.") else value)
        if dtype.kind in "iu":
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {value!r}")


def by_header(file: File, head: bytes) -> TokenFile | None:
    """Describe a token file from its first bytes, whatever its suffix. None if it has no header."""
    if head and MAGIC.startswith(head[: len(MAGIC)]):
        return _written(file, head)
    if head.startswith(npy.MAGIC_PREFIX):
        return _array(file, head)
    if code := _LLM_C.get(head[:8]):
        (tokens,) = _fields(_LLM_C_HEADER, file, head)
        return _size_checked(TokenFile(file, np.dtype(code), _LLM_C_HEADER.size, tokens))
    if compressed(file.name) or _is_compressed(head):
        raise DataError(
            f"{file} is compressed or an archive, so it can't be read at an offset; unpack it"
        )
    if _is_litdata(file, head):
        raise DataError(
            f"{file} is a chunk in LitData's or MosaicML's format, and begins with offsets, not "
            "tokens. Read it with its own library, and store the documents with "
            "sp.write(documents, 'tokens/{:05}.bin', dtype='uint16')"
        )
    return None


def raw(file: File, dtype: np.dtype[Any] | None) -> TokenFile:
    """Describe a file that holds only tokens of `dtype`, with no header."""
    if dtype is None and not file.size:
        raise DataError(f"{file} is empty, and so may be cut off; restore it, or leave it out")
    if dtype is None:
        raise DataError(
            f"{file} has no header, and no .idx of Megatron's beside it, to give the type of its "
            "tokens. Pass the one that it was written with, as in dtype='uint16'."
        )
    tokens, rest = divmod(file.size, dtype.itemsize)
    if rest:
        raise DataError(
            f"{file} has {file.size} bytes, which are no whole number of {dtype.name} tokens; "
            "it is cut off, or of another dtype"
        )
    return TokenFile(file, dtype, 0, tokens)


def check_size(file: File, size: int, claimed_by: str = "its header") -> None:
    """Raise unless the file has `size` bytes. `claimed_by` names the source of that number."""
    if file.size != size:
        fault = "is cut off" if file.size < size else "is too long"
        raise DataError(f"{file} {fault}: it has {file.size} bytes, and {claimed_by} says {size}")


def _is_compressed(head: bytes) -> bool:
    if (compression := compression_of(head)) != "gzip":
        return compression is not None
    # gzip's three bytes are too few: a first token could be just those.
    stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        return bool(stream.decompress(head)) or stream.eof
    except zlib.error:
        return False


def _is_litdata(file: File, head: bytes) -> bool:
    """Whether the first offset is the end of the offsets, and the others ascend."""
    if len(head) < _LITDATA_HEADER.size:
        return False
    items, first, _ = _LITDATA_HEADER.unpack_from(head)
    if not items or first != 4 * (items + 2) or first > file.size:
        return False
    offsets = np.frombuffer(head, "<u4", min(items + 1, len(head) // 4 - 1), 4)
    return bool((offsets[1:] >= offsets[:-1]).all())


def _written(file: File, head: bytes) -> TokenFile:
    """Describe a shard from `sp.write`."""
    _, version, code, tokens, documents, crc = _fields(HEADER, file, head)
    if version > VERSION:
        raise DataError(f"{file} has token format {version}; upgrade shardpipes to read it")
    if version < VERSION or (code := code.rstrip(b"\0")) not in _TYPES:
        raise DataError(f"{file} has a damaged header")
    dtype = np.dtype(code.decode())
    end = HEADER.size + tokens * dtype.itemsize
    check_size(file, end + bitmap_bytes(tokens))
    bitmap = Bitmap(file, end, documents, crc)
    return TokenFile(file, dtype, HEADER.size, tokens, bitmap, tokenizer=_tokenizer(file, head))


def _tokenizer(file: File, head: bytes) -> TokenizerRecord | None:
    version, fingerprint, *numbers = _RECORD.unpack_from(head, _RECORD_OFFSET)
    if version > _RECORD_VERSION:
        raise DataError(f"{file} has tokenizer record {version}; upgrade shardpipes to read it")
    return TokenizerRecord(fingerprint.hex(), *numbers) if version else None


def _array(file: File, head: bytes) -> TokenFile:
    """Describe a `.npy` file."""
    stream = io.BytesIO(head)
    try:
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except Exception as error:  # NumPy lets its parser's errors through
        raise DataError(f"{file} is cut off or damaged: {error}") from None
    if dtype.kind not in "iu":
        raise DataError(f"{file} holds {dtype}, and tokens must be of an integer type")
    if by_column and sum(size > 1 for size in shape) > 1:
        raise DataError(f"{file} is stored column by column; save np.ascontiguousarray of it")
    tokens = math.prod(shape)
    row = tokens // shape[0] if tokens and shape else 0
    return _size_checked(TokenFile(file, dtype, stream.tell(), tokens, row=row))


def _fields(header: struct.Struct, file: File, head: bytes) -> tuple[Any, ...]:
    if len(head) < header.size:
        raise DataError(f"{file} is cut off inside its header")
    return header.unpack_from(head)


def _size_checked(token_file: TokenFile) -> TokenFile:
    check_size(token_file.file, token_file.offset + token_file.tokens * token_file.dtype.itemsize)
    return token_file
