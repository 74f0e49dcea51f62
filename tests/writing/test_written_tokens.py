"""sp.write of .bin shards."""

import os
import struct
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from writing_helpers import contents, drafts

import shardpipes as sp
from token_helpers import numbered, plain

DOCUMENTS = numbered([(7 * n) % 23 for n in range(120)])


def documents_in(path):
    """As in docs/reference/tokens.md. Also how many were written, with the empty ones."""
    data = Path(path).read_bytes()
    magic, version, code, count, records, crc = struct.unpack_from("<8sI4sQQI", data)
    assert (magic, version, crc) == (b"\x93SPTOKEN", 1, zlib.crc32(data[64:]))
    tokens = np.frombuffer(data, code.rstrip(b"\0").decode(), count, 64)
    bits = np.unpackbits(np.frombuffer(data[64 + tokens.nbytes :], np.uint8), bitorder="little")
    return plain(np.split(tokens, np.flatnonzero(bits))[1:]), records


@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 7, 8, 9, 40]), max_size=25),
    dtype=st.sampled_from(["uint16", "int32", "int64", "uint64"]),
    most=st.integers(1, 400),
    held=st.sampled_from([1, 20, 1000]),
)
def test_shards_are_full_and_hold_whole_documents(sizes, dtype, most, held):
    documents, size = numbered(sizes), np.dtype(dtype).itemsize
    holding = mock.patch("shardpipes.writing.tokens._HELD_BYTES", held)
    with tempfile.TemporaryDirectory() as folder, holding:
        paths = sp.write(sp.source(documents), folder + "/{:02}.bin", dtype=dtype, max_bytes=most)
        for path in paths:
            found, records = documents_in(path)
            assert found == [one for one in documents[:records] if one]
            assert os.path.getsize(path) <= most or records == 1
            one_more, documents = sum(map(len, documents[: records + 1])), documents[records:]
            assert not documents or 64 + one_more * size + -(-one_more // 8) > most
    assert documents == []


def test_the_first_format_is_written(tmp_path):
    documents = [[1, 2, 3], [], [65535], list(range(10, 30)), [7, 7]]
    sp.write(sp.source(documents), tmp_path / "{}.bin", dtype="uint16", max_bytes=112)
    assert contents(tmp_path) == contents(Path(__file__).parents[1] / "fixtures/tokens_format_1")


@pytest.mark.parametrize(
    "form",
    [
        *(list, tuple, bytes, bytearray, np.array, torch.tensor),
        lambda tokens: list(np.array(tokens, "uint8")),
        lambda tokens: np.repeat(tokens, 2).astype(">i4")[::2],
        lambda tokens: {"input_ids": tokens},
    ],
)
def test_every_form_of_a_document(tmp_path, form):
    pipe = sp.source([[1, 255], [], [3]]).map(form)
    (path,) = sp.write(pipe, tmp_path / "{}.bin", dtype=torch.int16)
    assert documents_in(path) == ([[1, 255], [3]], 3)


def test_a_column_of_tokens(tmp_path):
    rows = sp.source([{"ids": [1, 2]}, {"ids": [3]}]).batch(2).columns("arrow")
    (path,) = sp.write(rows, tmp_path / "{}.bin", dtype="uint8")
    assert documents_in(path) == ([[1, 2], [3]], 2)


@pytest.mark.parametrize(
    ("dtype", "bad", "cause"),
    [
        ("uint16", [1, 65536], "token 65536 doesn't fit dtype='uint16', which holds 0 to 65535"),
        ("uint16", [-100, 1], "token -100 doesn't fit.*a signed one"),
        ("int8", [-129], "token -129 doesn't fit.*a wider one"),
        ("uint16", ["to", "ken"], "Map each document to its tokens"),
        ("uint16", list(torch.arange(2)), "Map each document to its tokens"),
        ("uint16", np.array([65536]), "token 65536 doesn't fit"),
        ("uint16", np.array([1, -1], "int8"), "token -1 doesn't fit"),
        ("int16", np.array([-32768, 32768]), "token 32768 doesn't fit"),
        ("int64", np.array([2**63], "uint64"), f"token {2**63} doesn't fit"),
        ("uint16", np.ones((1, 2), int), "unbatch"),
        ("uint32", torch.tensor([5, -1]), "token -1 doesn't fit"),
        ("int8", b"\x80", "token 128 doesn't fit"),
        ("int64", [1, 2**70], f"token {2**70} doesn't fit"),
        ("uint64", [2**63], f"token {2**63} doesn't fit"),
        ("uint16", [1, 2.5], "not a sequence of integers"),
        ("uint16", np.ones(2), "not a sequence of integers"),
        ("uint16", [1, None], "not a sequence of integers"),
        ("uint16", "text", "Map each document to its tokens"),
        ("uint16", 7, "Map each document to its tokens"),
        ("uint16", torch.tensor(7), "Map each document to its tokens"),
        ("uint16", [[1], [2, 3]], "unbatch"),
        ("uint16", [torch.tensor([1]), torch.tensor([2])], "unbatch"),
        ("uint16", torch.ones(2, 2, dtype=int), "unbatch"),
        ("uint16", {"input_ids": [1], "labels": [1]}, "holds one field"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, dtype, bad, cause):
    with pytest.raises(sp.DataError, match=f"stopped at sample 1: .*{cause}"):
        sp.write(sp.source([[1], bad]), tmp_path / "{}.bin", dtype=dtype)
    assert (contents(tmp_path), drafts(tmp_path)) == ({}, [])


@pytest.mark.parametrize(
    ("pattern", "dtype", "cause"),
    [
        ("{}.bin", None, "need dtype=, such as 'uint16'"),
        ("{}.bin", "float16", "must be an integer type"),
        ("{}.bin.gz", "uint16", "must end in one of"),
        ("{}.jsonl", "uint16", "dtype= means nothing"),
    ],
)
def test_a_bad_dtype_touches_nothing(tmp_path, pattern, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        sp.write(sp.source([[1]]), tmp_path / pattern, dtype=dtype)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rerun_ends_in_the_same_bytes_and_needs_the_same_dtype(tmp_path, workers):
    def job(folder, dtype, bad=None):
        pipe = sp.source(range(120)).map(lambda n: [-1] if n == bad else DOCUMENTS[n])
        return sp.write(pipe, folder / "{:02}.bin", dtype=dtype, max_bytes=300, num_workers=workers)

    whole = job(tmp_path / "whole", "uint16")
    found = [one for path in whole for one in documents_in(path)[0]]
    assert sorted(found) == [one for one in DOCUMENTS if one]
    with pytest.raises(sp.DataError, match="doesn't fit"):
        job(tmp_path / "broken", "uint16", bad=100)
    with pytest.raises(sp.DataError, match="another job"):
        job(tmp_path / "broken", "uint32")
    job(tmp_path / "broken", np.uint16)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_a_rerun_with_another_tokenizer_is_refused_and_told_not_to_mix_them(tmp_path):
    def job(first_token):
        pipe = sp.source(range(50)).map(lambda n: [first_token, n if n < 40 else -1])
        sp.write(pipe, tmp_path / "{}.bin", dtype="uint16", max_bytes=100)

    with pytest.raises(sp.DataError, match="doesn't fit"):
        job(1)
    before = contents(tmp_path)
    with pytest.raises(sp.DataError, match="never after a change of tokenizer"):
        job(2)
    assert contents(tmp_path) == before != {}
