"""The writer of token shards: a header, all the tokens, and a bitmap of where documents start."""

import reprlib
import struct
import zlib
from collections.abc import Mapping, Sized
from contextlib import suppress
from numbers import Integral
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch

from shardpipes.core.stage import Stage
from shardpipes.formats.tokens import HEADER, MAGIC, VERSION, TokenizerRecord, bitmap_bytes
from shardpipes.sources.files.tokens import Tokens
from shardpipes.stages.tokenizing.tokenize import Tokenize
from shardpipes.writing.shards import ShardWriter, WriterSettings
from shardpipes.writing.values import UnwritableSample, as_array

_LARGEST = np.iinfo(np.int64).max  # as tokens are read as int64
_HELD_BYTES = 128 << 10
_STRUCT_CODES = {"u1": "B", "i1": "b", "u2": "H", "i2": "h", "u4": "I", "i4": "i", "i8": "q"}


class TokenWriter(ShardWriter):
    """A writer whose samples are documents, each a sequence of tokens.

    It writes many documents at once, because a fast tokenizer takes only microseconds for one.
    """

    options = ("dtype",)
    required_options: ClassVar[Mapping[str, str]] = {"dtype": "'uint16' for tokens below 65,536"}

    def __init__(self, settings: WriterSettings) -> None:
        super().__init__(settings)
        self._dtype = np.dtype(settings.options["dtype"]).newbyteorder("<")
        self._code = _STRUCT_CODES.get(self._dtype.str[1:])
        self._least, self._most = (limits := np.iinfo(self._dtype)).min, min(limits.max, _LARGEST)
        size = self._dtype.itemsize
        self._room = 8 * (settings.max_bytes - HEADER.size) // (8 * size + 1) * size  # for tokens
        self._buffered: list[bytes] = []

    def add(self, sample: Any) -> None:
        record = self._encoded(sample)
        if self._record_bytes + len(record) > self._room:
            self.finish()
        if not self._records:
            self._begin_draft()
        self._records += 1
        if record:
            self._buffered.append(record)
            self._record_bytes += len(record)
            if self._record_bytes - self._stored_bytes >= _HELD_BYTES:
                self._flush()

    def _begin_draft(self) -> BinaryIO:
        self._file = super()._begin_draft()
        self._file.write(bytes(HEADER.size))
        self._open.callback(self._complete)
        self._stored_bytes, self._bitmap, self._crc = 0, bytearray(), 0
        return self._file

    def _flush(self) -> None:
        """Write the buffered documents, and set the bitmap's bit for the start of each."""
        documents, self._buffered = self._buffered, []
        edges = np.cumsum([self._stored_bytes, *map(len, documents)]) // self._dtype.itemsize
        self._bitmap += bytes(bitmap_bytes(int(edges[-1])) - len(self._bitmap))
        byte_indexes, bits = np.divmod(edges[:-1], 8)
        np.bitwise_or.at(
            np.frombuffer(self._bitmap, np.uint8), byte_indexes, 1 << bits.astype(np.uint8)
        )
        self._file.write(data := b"".join(documents))
        self._stored_bytes, self._crc = self._record_bytes, zlib.crc32(data, self._crc)

    def _complete(self) -> None:
        """End the draft: write the bitmap, and fill in the header."""
        self._flush()
        self._file.write(self._bitmap)
        self._file.seek(0)
        code, crc = self._dtype.str.encode(), zlib.crc32(self._bitmap, self._crc)
        tokens = self._record_bytes // self._dtype.itemsize
        header = HEADER.pack(MAGIC, VERSION, code, tokens, self._records, crc)
        tokenizer = self.settings.options.get("tokenizer")
        self._file.write(tokenizer.in_header(header) if tokenizer else header)

    def _encoded(self, document: Any) -> bytes:
        is_integers = type(document) is np.ndarray and document.dtype.kind in "iu"
        # One bitwise OR replaces min and max, because the limit's bits are all ones.
        if (
            is_integers
            and document.ndim == 1
            and 0 <= int(np.bitwise_or.reduce(document)) <= self._most
        ):
            return np.asarray(document, self._dtype).tobytes()
        if type(document) is list and self._code and document and type(document[0]) is int:
            # struct is several times as fast as NumPy here, and refuses tokens that don't fit.
            with suppress(struct.error, TypeError):
                return struct.Struct(f"<{len(document)}{self._code}").pack(*document)
        if isinstance(document, Mapping) and len(document) == 1:
            return self._encoded(*document.values())
        tokens = _integers(document)
        for token in map(int, (tokens.min(), tokens.max()) if tokens.size else ()):
            if not self._least <= token <= self._most:
                needed = "signed" if token < 0 == self._least else "wider"
                raise UnwritableSample(
                    f"the token {token} doesn't fit dtype={self._dtype.name!r}, which holds "
                    f"{self._least} to {self._most}. Write all the shards anew with a {needed} one"
                )
        return tokens.astype(self._dtype).tobytes()


def options_from(pipe: Stage) -> dict[str, Any]:
    """Return the "tokenizer" that made a pipe's tokens and a "dtype" for them, if it is known."""
    found, waiting = set[TokenizerRecord](), [pipe]
    while waiting:
        if isinstance(stage := waiting.pop(), Tokenize):
            encoder = stage.encoder
            found.add(TokenizerRecord(encoder.fingerprint, encoder.size, encoder.end[-1]))
        elif isinstance(stage, Tokens):
            found.update(part.tokenizer for part in stage.data.parts if part.tokenizer)
        else:
            waiting += stage.parents
    if len(found) > 1:
        listed = " and ".join(map(str, sorted(found)))
        raise ValueError(
            f"the pipe has tokens of several tokenizers: {listed}. Write each to its own folder."
        )
    if not found:
        return {}
    [tokenizer] = found
    dtype = "uint16" if tokenizer.vocabulary <= 1 << 16 else "uint32"
    return {"dtype": dtype, "tokenizer": tokenizer}


def _integers(document: Any) -> np.ndarray[Any, Any]:
    """Return a document as a 1-D array, of Python objects if no NumPy type holds all its tokens."""
    if isinstance(document, bytes | bytearray):
        return np.frombuffer(document, np.uint8)
    remedy = "Map each document to its tokens first"
    if isinstance(document, Mapping):
        remedy = "A shard holds one field; choose it, as in .map(lambda row: row['input_ids'])"
    elif isinstance(document, np.ndarray | torch.Tensor | list | tuple | range):
        is_array = isinstance(document, np.ndarray | torch.Tensor)
        tokens = as_array(document) if is_array else np.fromiter(document, object)
        if tokens.ndim == 1 and (
            tokens.dtype.kind in "iu" or all(isinstance(token, Integral) for token in tokens)
        ):
            return tokens
        if tokens.ndim > 1 or (tokens.ndim and _may_be_document(tokens[0])):
            remedy = "If it is a batch of documents, call .unbatch()"
    raise UnwritableSample(
        f"it is {reprlib.repr(document)}, and not a sequence of integers. {remedy}"
    )


def _may_be_document(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
