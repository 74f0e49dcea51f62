"""The CRC-32C checksum of TFRecord files, from the optional package google-crc32c."""

from shardpipes import checks


def crc32c(data: bytes) -> int:
    """Return the checksum of `data`.

    >>> hex(crc32c(b"123456789"))
    '0xe3069283'
    """
    checksum: int = checks.optional_module("google_crc32c", "tfrecord").value(data)
    return checksum
