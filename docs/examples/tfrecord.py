"""TFRecord files as a format of your own, with no TensorFlow.

    pipe = sp.read_files("train/", TFRecord())

Run as a script, this is the `shardpipes` command with one more format:

    python tfrecord.py count train/ -o counts.json

It needs google-crc32c, which comes with the extra shardpipes[tfrecord].
"""

import sys

import google_crc32c

import shardpipes as sp
import shardpipes.cli

# A record is 8 bytes of length and 4 of their CRC, then the data and 4 bytes of its CRC.
HEAD, TAIL = 12, 4


class TFRecord(sp.formats.RecordFormat):
    """Yields each record's data as bytes, usually a serialised `tf.train.Example`."""

    name = "tfrecord"
    suffixes = (".tfrecord", ".tfrecords")

    def record_size(self, data):
        if len(data) < HEAD:
            return None
        if data[8:HEAD] != masked_crc(data[:8]):
            raise ValueError("the CRC of its length is wrong")
        return HEAD + int.from_bytes(data[:8], "little") + TAIL

    def decode(self, record):
        data = record[HEAD:-TAIL]
        if record[-TAIL:] != masked_crc(data):
            raise ValueError("the CRC of its data is wrong")
        return data


def encode(data):
    """One record. A file is these, one after another."""
    length = len(data).to_bytes(8, "little")
    return length + masked_crc(length) + data + masked_crc(data)


def masked_crc(data):
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


if __name__ == "__main__":
    sp.formats.register(TFRecord())
    sys.exit(shardpipes.cli.main())
