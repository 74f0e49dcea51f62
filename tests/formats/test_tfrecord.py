"""The optional dependency of the TFRecord parser."""

import io
import sys

import pytest

from shardpipes.datapipes.iter import IterableWrapper


def test_a_missing_checksum_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    files = IterableWrapper([("a.tfrecord", io.BytesIO(bytes(16)))])
    with pytest.raises(ImportError, match=r"shardpipes\[tfrecord\]"):
        list(files.load_from_tfrecord())
