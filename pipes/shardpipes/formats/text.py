"""The base class of text formats, which converts other encodings to UTF-8 while reading."""

import codecs
import io
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from shardpipes.formats.base import CHUNK_BYTES, Format, Malformed, Read


def not_utf8(error: UnicodeDecodeError) -> str:
    """Return the message for bytes that are not valid UTF-8."""
    return (
        f"byte {error.object[error.start]:#04x} is not valid {error.encoding}. "
        "Name the file's encoding, as in encoding='cp1252' or encoding='utf-16'"
    )


def zeros_error(offset: int) -> Malformed:
    """Return the error for text whose record at `offset` runs into zero bytes."""
    return Malformed(
        "there are zero bytes in place of text, as a broken download or copy leaves them; "
        "fetch the file again",
        offset,
    )


def check_start(data: bytes) -> None:
    """Raise `Malformed` if the first bytes of a file are zeros, or look like UTF-16."""
    if data.startswith(bytes(4)):
        raise zeros_error(0)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        raise Malformed("the file is not UTF-8; it looks like it needs encoding='utf-16'")


@dataclass(frozen=True)
class Text(Format):
    """A format of text files. `scan` and `parse` always see UTF-8, whatever the `encoding`."""

    encoding: str
    errors: str = field(default="strict", kw_only=True)

    has_lines = True

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError):
            raise ValueError(
                f"encoding={self.encoding!r} is not a text encoding; try 'utf-8' or 'cp1252'"
            ) from None
        try:
            codecs.lookup_error(self.errors)
        except (LookupError, TypeError):
            raise ValueError(
                f"errors={self.errors!r} is no error handler; try 'strict', 'replace' or 'ignore'"
            ) from None

    def options(self) -> dict[str, Any]:
        return {"encoding": codecs.lookup(self.encoding).name if self.recodes else "utf-8"}

    @property
    def recodes(self) -> bool:
        is_utf8 = codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
        return not is_utf8 or self.errors != "strict"

    @property
    def recoding_errors(self) -> str:
        """The error handler that encodes the decoded text as UTF-8 and back without loss."""
        return "strict" if self.errors == "strict" else "surrogatepass"

    def reading(self, stream: BinaryIO, offset: int) -> Read:
        if not self.recodes:
            return super().reading(stream, offset)
        text = io.TextIOWrapper(stream, self.encoding, self.errors, newline="")
        pending = b""

        def read(size: int) -> bytes:
            nonlocal pending
            try:
                pending += text.read(max(size - len(pending), 0)).encode(
                    errors=self.recoding_errors
                )
            except UnicodeError as error:
                raise Malformed(f"encoding={self.encoding!r} does not fit: {error}") from None
            data, pending = pending[:size], pending[size:]
            return data

        while offset > 0 and (skipped := read(min(offset, CHUNK_BYTES))):
            offset -= len(skipped)
        return read
