"""read_tokens."""

import gzip
import json
import os
import pickle
import shutil
import struct
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import shardpipes as sp
from helpers import simulate
from servers import http_server, s3_server
from shardpipes.formats import megatron
from token_helpers import (
    numbered,
    plain,
    windows_of,
    write_llm_c,
    write_megatron,
    write_npy,
    write_raw,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOCUMENTS = numbered([(7 * n) % 23 for n in range(120)])


def write_own(stem, documents, dtype="uint16"):
    sp.write(sp.source(documents), f"{stem}-{{:03}}.bin", dtype=dtype)


KINDS = {
    "own": write_own,
    "megatron": write_megatron,
    "npy": write_npy,
    "llm.c": write_llm_c,
    "raw": write_raw,
}
BOUNDED = ("own", "megatron")


def corpus(folder, kind="own", documents=DOCUMENTS, files=3):
    folder.mkdir(exist_ok=True)
    each = -(-len(documents) // files)
    for number in range(files):
        KINDS[kind](folder / str(number), documents[number * each :][:each])
    return folder


def ids(windows):
    return [window["input_ids"] for window in windows]


@given(
    kind=st.sampled_from(list(KINDS)),
    files=st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=8), min_size=1, max_size=4),
    step=st.integers(1, 9),
    overlap=st.integers(0, 9),
    batch=st.integers(1, 5),
)
def test_windows_run_through_all_the_files(kind, files, step, overlap, batch):
    documents, length = [], step + overlap
    assume(sum(map(sum, files)) >= length)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(megatron, "_PAGE", 2):
        for number, sizes in enumerate(files):
            documents += (own := numbered(sizes, sum(map(len, documents))))
            KINDS[kind](f"{folder}/{number}", own)
        expected = windows_of(documents, length, overlap)
        pipe = sp.read_tokens(folder, length, "uint16" if kind == "raw" else None, overlap)
        assert (len(pipe), plain(pipe)) == (len(expected), ids(expected))
        if kind in BOUNDED:
            pipe = sp.read_tokens(folder, length, overlap=overlap, positions=True)
            assert plain(pipe) == expected
        batches = pipe.shuffle().batch(batch)
        assert plain(batches.collate()) == plain(batches.map(torch.utils.data.default_collate))


def test_windows_are_those_of_pack_whatever_the_shards_size(tmp_path):
    packs = list(sp.source(DOCUMENTS).pack(16, drop_last=True))
    for most in (100, 1000, 10_000):
        paths = sp.write(
            sp.source(DOCUMENTS), tmp_path / f"{most}/{{:03}}.bin", dtype="int32", max_bytes=most
        )
        assert plain(sp.read_tokens(paths, 16)) == packs


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("loader", [sp.DataLoader, torch.utils.data.DataLoader])
def test_batches_are_int64_tensors_that_stay_as_they_came(tmp_path, loader, positions):
    """They are large enough to come from reused memory."""
    documents = [[n % 251] * (1 + 37 * n) for n in range(130)]
    pipe = sp.read_tokens(corpus(tmp_path, "own", documents), 4096, positions=positions)
    batches, expected = list(loader(pipe, 8)), windows_of(documents, 4096)
    for name in ("input_ids", "position_ids")[: 1 + positions]:
        columns = [batch[name] if positions else batch for batch in batches]
        assert (columns[0].shape, columns[0].dtype) == ((8, 4096), torch.int64)
        assert torch.cat(columns).tolist() == [window[name] for window in expected]


def test_a_window_has_its_own_memory(tmp_path):
    for window in sp.read_tokens(corpus(tmp_path), 8, positions=True):
        assert all(one.base is None and one.dtype == np.int64 for one in window.values())


@pytest.mark.parametrize("shuffles", [False, True])
def test_every_layout_has_the_same_steps(tmp_path, shuffles):
    source = sp.read_tokens(corpus(tmp_path, "npy", files=10), 5).shuffle().set_shuffle(shuffles)

    def steps(ranks, workers):
        shares = simulate(source.sharding_filter().batch(12 // ranks).collate(), ranks, workers)
        return [sorted(torch.cat(step)[:, 0].tolist()) for step in zip(*shares, strict=True)]

    alone = steps(1, 1)
    assert sorted(first for step in alone for first in step) == list(range(0, 5 * len(source), 5))
    assert (max(alone[0]) - min(alone[0]) > 2 * len(source)) == shuffles
    for layout in ((2, 1), (3, 2), (4, 3)):
        assert steps(*layout)[:-2] == alone[:-2]


def test_workers_resumes_and_seeks(tmp_path):
    pipe = sp.read_tokens(corpus(tmp_path, "megatron"), 6, overlap=1, positions=True)
    pipe = pickle.loads(pickle.dumps(pipe.shuffle().sharding_filter()))
    whole = plain(sp.DataLoader(pipe, 4))
    loader = sp.DataLoader(pipe, 4, num_workers=2)
    assert plain([next(iter(loader))]) == whole[:1]
    resumed = sp.DataLoader(pipe, 4)
    resumed.load_state_dict(loader.state_dict())
    assert plain([resumed.batch_at(40)]) == whole[40:41]
    assert plain(resumed) == whole[1:]


@pytest.mark.parametrize("positions", [False, True])
def test_explain_and_audit(tmp_path, positions):
    source = sp.read_tokens(corpus(tmp_path), 8, positions=positions)
    pipe = source.shuffle().sharding_filter().batch(4).collate()
    told = pipe.explain()
    assert told.count(": yes") == 8
    assert "read_tokens(length=8)" in told
    assert "algorithm: naive\ncolumns: kept up to collate" in told
    report = sp.audit(pipe, world_size=2, num_workers=2)
    assert (report.ok, report.samples) == (True, len(source))


def test_a_mix_of_token_files_stays_counted_and_batches(tmp_path):
    first = sp.read_tokens(corpus(tmp_path / "a"), 8, positions=True)
    other = corpus(tmp_path / "b", "megatron", numbered([9] * 30, 5000))
    mixed = sp.mix([first, sp.read_tokens(other, 8, positions=True)], [1, 1]).batch(6)
    assert len(mixed) == len(rows := plain(mixed.map(torch.utils.data.default_collate)))
    assert plain(mixed.collate()) == plain(mixed.columns()) == rows


@pytest.mark.parametrize("kind", list(KINDS))
def test_a_state_of_other_tokens_is_refused_and_a_copy_is_not(tmp_path, kind):
    def loader(folder, length=8, **options):
        return sp.DataLoader(sp.read_tokens(folder, length, "uint16", **options).shuffle(), 4)

    state = loader(corpus(tmp_path / "a", kind)).state_dict()
    loader(shutil.copytree(tmp_path / "a", tmp_path / "copy")).load_state_dict(state)
    other = corpus(tmp_path / "b", kind, [[token + 1 for token in one] for one in DOCUMENTS])
    for misfit in (loader(other), loader(tmp_path / "a", 9), loader(tmp_path / "a", overlap=1)):
        with pytest.raises(sp.StateError):
            misfit.load_state_dict(state)


def test_a_shard_is_told_from_another_by_all_of_its_content(tmp_path):
    def loader(name, documents):
        return sp.DataLoader(sp.read_tokens(corpus(tmp_path / name, "own", documents, 1), 8), 4)

    state = loader("a", [[1] * 9000, [2, 3]]).state_dict()
    for name, ending in {"tokens": [[2, 4]], "documents": [[2], [3]]}.items():
        with pytest.raises(sp.StateError):
            loader(name, [[1] * 9000, *ending]).load_state_dict(state)


def test_the_first_format_is_read():
    documents = [[1, 2, 3], [], [65535], list(range(10, 30)), [7, 7]]
    pipe = sp.read_tokens(FIXTURES / "tokens_format_1", 5, overlap=1, positions=True)
    assert plain(pipe) == windows_of(documents, 5, 1)
    loader = sp.DataLoader(pipe.shuffle(seed=1), 2)
    loader.load_state_dict(json.loads((FIXTURES / "state_tokens.json").read_text()))
    assert [batch["input_ids"][:, 0].tolist() for batch in loader] == [[18, 10], [1, 22]]


@pytest.mark.parametrize("paths", ["", "*", "*.bin", "{0..2}.bin", "{0..2}.{idx,bin}"])
def test_megatrons_index_is_found_listed_or_not(tmp_path, paths):
    (corpus(tmp_path, "megatron") / "other.idx").write_bytes(b"of some other program")
    assert plain(sp.read_tokens(tmp_path / paths, 9, positions=True)) == windows_of(DOCUMENTS, 9)


def test_a_large_index_is_searched_in_few_reads(tmp_path):
    documents = numbered(np.random.default_rng(0).integers(0, 9, 60_000).tolist())
    write_megatron(tmp_path / "a", documents, "int32", sentence=2)
    with http_server(tmp_path) as served:
        pipe = sp.read_tokens(served.url + "/a.bin", 64, positions=True)
        batch = sp.DataLoader(pipe, 1).batch_at(2500)
        assert plain([{name: rows[0] for name, rows in batch.items()}]) == [
            windows_of(documents, 64)[2500]
        ]
        # The read-ahead's thread may fetch the same pages.
        assert served.sent < (tmp_path / "a.idx").stat().st_size / 10


@pytest.mark.parametrize(
    "save",
    [
        lambda path, tokens: np.save(path, tokens),
        lambda path, tokens: np.save(path, tokens.astype(">u4")),
        lambda path, tokens: np.save(path, tokens.reshape(6, 4).astype("uint64")),
        lambda path, tokens: write_llm_c(path.with_suffix(""), [tokens], "uint32"),
    ],
)
def test_arrays_as_they_are_saved(tmp_path, save):
    save(tmp_path / "a.npy", np.arange(70_000, 70_024))
    batch = next(iter(sp.DataLoader(sp.read_tokens(tmp_path, 8), 3)))
    assert torch.equal(batch, torch.arange(70_000, 70_024).view(3, 8))


@pytest.mark.parametrize("dtype", ["uint16", np.uint16, np.dtype("<u2"), torch.uint16])
@pytest.mark.parametrize("name", ["a.npy", "a.dat"])
def test_raw_tokens_under_any_name(tmp_path, name, dtype):
    np.array([0x8B1F, 8, 3, 4], "<u2").tofile(tmp_path / name)  # as gzip begins
    assert plain(sp.read_tokens(tmp_path / name, 2, dtype)) == [[0x8B1F, 8], [3, 4]]


@pytest.mark.parametrize("size", [0, 10, 10_000])
def test_gzip_under_a_plain_name_is_not_taken_for_tokens(tmp_path, size):
    (tmp_path / "a.bin").write_bytes(gzip.compress(np.arange(size, dtype="<u2").tobytes()))
    with pytest.raises(sp.DataError, match=r"a\.bin is compressed"):
        sp.read_tokens(tmp_path, 2, "uint8")
    np.array([0x8B1F, 8, *range(size)], "<u2").tofile(tmp_path / "a.bin")
    assert len(sp.read_tokens(tmp_path, 1, "uint16")) == 2 + size


@pytest.mark.parametrize(
    ("at", "patch", "cause"),
    [
        (-80, bytes(80), "without its documents"),
        (-160, bytes(80), "out of order"),
        (-160, b"\xff" * 80, "out of order"),
        (-800, bytes(80), "out of order"),  # among the sequences' offsets
    ],
    ids=["ending", "zeros", "ones", "offsets"],
)
def test_a_damaged_index_gives_its_tokens_and_no_wrong_positions(tmp_path, at, patch, cause):
    write_megatron(tmp_path / "a", documents := numbered([7] * 50))
    with (tmp_path / "a.idx").open("r+b") as file:
        file.seek(at, os.SEEK_END)
        file.write(patch)
    assert plain(sp.read_tokens(tmp_path, 8)) == ids(windows_of(documents, 8))
    with pytest.raises(sp.DataError, match=rf"a\.idx is damaged.*{cause}"):
        list(sp.read_tokens(tmp_path, 8, positions=True))


@pytest.mark.parametrize("count", [0, 3])
def test_too_few_tokens_for_a_window_are_an_error(tmp_path, count):
    write_npy(tmp_path / "a", [range(count)])
    with pytest.raises(sp.DataError, match=f"hold {count} tokens, too few .* length=4"):
        sp.read_tokens(tmp_path, 4, overlap=3)


@pytest.mark.parametrize("shape", [(8,), (8, 1), (1, 8)])
def test_a_flat_array_in_fortran_order(tmp_path, shape):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<u2", "fortran_order": True, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(np.arange(8, dtype="<u2").tobytes())
    assert plain(sp.read_tokens(tmp_path, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("items", [1, 2000])
def test_a_chunk_of_litdata_is_named(tmp_path, items):
    header = np.array([items, *(4 * (items + 2) + 20 * np.arange(items + 1))], "<u4")
    (tmp_path / "chunk-0-0.bin").write_bytes(header.tobytes() + b"\1\0" * 10 * items)
    for dtype in None, "uint16":
        with pytest.raises(sp.DataError, match=r"chunk-0-0\.bin is a chunk in LitData's"):
            sp.read_tokens(tmp_path, 4, dtype)


@pytest.mark.parametrize("kind", BOUNDED)
def test_a_system_without_positional_reads(tmp_path, monkeypatch, kind):
    KINDS[kind](tmp_path / "a", DOCUMENTS)
    monkeypatch.delattr(os, "pread")
    monkeypatch.delattr(os, "preadv")
    assert plain(sp.read_tokens(tmp_path, 50, positions=True)) == windows_of(DOCUMENTS, 50)


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_file_is_examined_only_if_zeros_are_read_from_it(tmp_path, kind):
    KINDS[kind](tmp_path / "a", [range(1, 9001)])
    [path] = (*tmp_path.glob("*.bin"), *tmp_path.glob("*.npy"))
    with http_server(tmp_path) as served:
        pipe = sp.read_tokens(f"{served.url}/{path.name}", 1000, "uint16")
        assert len(list(pipe)) == 9
        assert served.requests.count(("GET", f"/{path.name}")) == 2  # the header and the tokens
        path.write_bytes(path.read_bytes()[:9000].ljust(path.stat().st_size, b"\0"))
        with pytest.raises(sp.DataError, match="broken download"):
            list(sp.read_tokens(f"{served.url}/{path.name}", 1000, "uint16"))


def test_padding_and_a_long_last_document_are_no_damage(tmp_path):
    rows = np.zeros((3, 5000), "uint16")
    rows[:, 0] = 7
    np.save(tmp_path / "rows.npy", rows)
    assert len(sp.read_tokens(tmp_path / "rows.npy", 100)) == 150
    rows.tofile(tmp_path / "rows.bin")
    assert len(sp.read_tokens(tmp_path / "rows.bin", 5000, "uint16")) == 3
    for name, first in ("full", [1]), ("with-empty", []):
        documents = [first, *[[2]] * 99, [0] * 5000]
        write_own(tmp_path / name / "a", documents)
        assert plain(sp.read_tokens(tmp_path / name, 50, positions=True)) == windows_of(
            documents, 50
        )


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("raw", {}, "0.bin has no header.*dtype='uint16'"),
        ("raw", {"dtype": "int64"}, "no whole number of int64"),
        *((kind, {"dtype": "int16"}, "holds uint16, not int16") for kind in list(KINDS)[:4]),
        ("raw", {"dtype": "uint16", "positions": True}, "where documents start.*0.bin"),
        ("npy", {"positions": True}, "where documents start.*0.npy"),
        ("own", {"dtype": "float32"}, "must be an integer type"),
        ("own", {"dtype": "word"}, "must be an integer type"),
        ("own", {"overlap": 8}, "overlap must be less than length=8"),
        ("own", {"overlap": -1}, "overlap must be an integer of at least 0"),
    ],
)
def test_arguments_that_do_not_fit(tmp_path, kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        sp.read_tokens(corpus(tmp_path, kind), 8, **options)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("own", "1-000.bin"),
        ("megatron", "1.bin"),
        ("megatron", "1.idx"),
        ("npy", "1.npy"),
        ("llm.c", "1.bin"),
    ],
)
def test_a_cut_file_is_refused_wherever_it_was_cut(tmp_path, kind, name):
    path = corpus(tmp_path, kind) / name
    for size in (path.stat().st_size - 2, 200, 20, 8, 2, 0):
        os.truncate(path, size)
        with pytest.raises(sp.DataError, match=f"{name} is cut off"):
            sp.read_tokens(tmp_path / "*", 8, "uint16")
    with pytest.raises(sp.DataError, match=f"{name} is .*cut off"):
        sp.read_tokens(tmp_path / "*", 8)


@pytest.mark.parametrize(
    ("kind", "name", "at", "patch", "cause"),
    [
        ("own", "0-000.bin", 8, struct.pack("<I", 2), "token format 2; upgrade shardpipes"),
        ("own", "0-000.bin", 12, b"<f2", "damaged header"),
        ("own", "0-000.bin", 5000, b"more", "too long"),
        ("megatron", "0.idx", 9, b"\2", "version 2 of Megatron's"),
        ("megatron", "0.idx", 17, b"\7", "none of Megatron's integer types"),
        ("megatron", "0.bin", 5000, b"more", "too long.*0.idx says"),
        ("npy", "0.npy", 10, b"((", "cut off or damaged"),
    ],
)
def test_a_header_that_cant_be_followed(tmp_path, kind, name, at, patch, cause):
    with (corpus(tmp_path, kind) / name).open("r+b") as file:
        file.seek(at)
        file.write(patch)
    with pytest.raises(sp.DataError, match=cause):
        sp.read_tokens(tmp_path / "*", 8)


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda at: np.save(at / "x", np.zeros(4)), "holds float64"),
        (lambda at: np.save(at / "x", np.zeros((4, 4), "uint16").T), "column by column"),
        (lambda at: (at / "x.bin.gz").write_bytes(gzip.compress(b"ab")), "compressed"),
        (lambda at: torch.save(torch.arange(4), at / "x.bin"), "an archive"),
        (lambda at: (at / "meta.json").write_text("{}"), "meta.json is not named as"),
        (lambda at: (at / "1.idx").unlink(), "1.bin is cut off, or of another kind"),
        (lambda at: (at / "1.bin").unlink(), "1.idx is listed without the .bin"),
    ],
)
def test_what_would_pass_for_tokens_is_refused(tmp_path, add, cause):
    add(corpus(tmp_path, "megatron"))
    with pytest.raises(sp.DataError, match=cause):
        sp.read_tokens(tmp_path / "*", 8, "uint16")


def test_files_of_different_types_are_refused(tmp_path):
    write_npy(corpus(tmp_path) / "x", DOCUMENTS, "int32")
    with pytest.raises(sp.DataError, match=r"holds uint16, but .*x.npy holds int32.*concat"):
        sp.read_tokens(tmp_path, 8)


def test_an_unfinished_job_is_refused(tmp_path):
    with pytest.raises(sp.DataError):
        sp.write(sp.source([*DOCUMENTS, [-1]]), tmp_path / "{}.bin", dtype="uint16", max_bytes=900)
    with pytest.raises(sp.DataError, match="has not finished"):
        sp.read_tokens(tmp_path, 8)


CHANGES = {
    "cut": lambda path: os.truncate(path, 100),
    "rewritten": lambda path: (path.write_bytes(path.read_bytes()[::-1]), os.utime(path, (1, 1))),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("change", list(CHANGES))
@pytest.mark.parametrize("remote", [False, True])
def test_a_file_that_changes_under_a_run_is_an_error(tmp_path, change, remote):
    documents, delivered = numbered([600] * 100), []  # more than is read ahead at first
    path = corpus(tmp_path, "own", documents, 1) / "0-000.bin"
    with http_server(tmp_path) as served:
        pipe = sp.read_tokens(f"{served.url}/{path.name}" if remote else path, 256, positions=True)
        windows = iter(pipe)
        delivered.append(next(windows))
        CHANGES[change](path)
        with pytest.raises(sp.DataError, match=r"0-000\.bin"):
            delivered += windows
    assert plain(delivered) == windows_of(documents, 256)[: len(delivered)]


@pytest.mark.parametrize(
    ("server", "kind", "paths"),
    [
        (http_server, "own", "{0..2}-000.bin"),
        (http_server, "megatron", "{0..2}.bin?signature=1"),
        (http_server, "megatron", ""),
        (http_server, "raw", "{0..2}.bin"),
        (http_server, "raw", "*.bin"),
        pytest.param(s3_server, "megatron", "*.bin", marks=pytest.mark.exhaustive),
        pytest.param(s3_server, "raw", "", marks=pytest.mark.exhaustive),
    ],
)
def test_remote_files_give_the_same_batches_and_states(tmp_path, server, kind, paths):
    def loader(paths, **options):
        pipe = sp.read_tokens(paths, 11, "uint16", 2, kind in BOUNDED, **options)
        return sp.DataLoader(pipe.shuffle().sharding_filter(), 7)

    local = loader(corpus(tmp_path, kind))
    first, state = plain([next(iter(local))]), local.state_dict()
    whole = plain(loader(tmp_path))
    with server(tmp_path) as served:
        remote = loader(f"{served.url}/{paths}", storage_options=served.options)
        remote.load_state_dict(state)
        assert first + plain(remote) == whole


def test_only_what_is_read_is_transferred_and_neighbours_come_together(tmp_path):
    np.arange(1 << 21, dtype="int32").tofile(tmp_path / "a.bin")
    with http_server(tmp_path) as served:
        pipe = sp.read_tokens(served.url + "/a.bin", 64, "int32")
        served.reset()
        batch = sp.DataLoader(pipe.shuffle(), 8).batch_at(3000)
        assert served.sent < 200_000
        assert torch.equal(batch, batch[:, :1] + torch.arange(64))
        served.reset()
        assert torch.equal(
            torch.cat(list(sp.DataLoader(pipe, 512))).flatten(), torch.arange(1 << 21)
        )
        assert served.count() < 80


def test_a_failing_server_is_not_taken_for_a_missing_index(tmp_path):
    with http_server(corpus(tmp_path, "megatron"), failing=".idx", failures=2) as served:
        assert plain(sp.read_tokens(served.url + "/0.bin", 8, positions=True).header(3))
        served.failures = 1000
        with pytest.raises(sp.DataError, match=r"0\.idx.*503"):
            sp.read_tokens(served.url + "/0.bin", 8, "uint16")


def test_a_server_without_ranges(tmp_path):
    with http_server(corpus(tmp_path), ranges=False) as served:
        pipe = sp.read_tokens(served.url + "/{0..2}-000.bin", 50, positions=True)
        assert plain(pipe) == windows_of(DOCUMENTS, 50)


def test_a_trillion_tokens_take_little_memory_and_no_descriptor(tmp_path):
    for number in range(500):
        with open(tmp_path / f"{number:03}.bin", "wb") as file:
            file.truncate(4 * 10**9)
    descriptors = psutil.Process().num_fds()
    tracemalloc.start()
    try:
        loader = sp.DataLoader(sp.read_tokens(tmp_path, 1000, "uint16").shuffle(), 10)
        assert len(loader) == 10**8
        assert loader.batch_at(10**8 - 1).shape == (10, 1000)
        for _, _ in zip(range(100), loader, strict=False):
            assert psutil.Process().num_fds() <= descriptors
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_one_of_many_files_is_examined_when_zeros_are_read_from_it(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("shardpipes.sources.files.tokens._MOST_CHECKED_AT_START", 0)
    KINDS[kind](tmp_path / "a", [range(1, 9001)])
    [path] = (*tmp_path.glob("*.bin"), *tmp_path.glob("*.npy"))
    path.write_bytes(path.read_bytes()[:9000].ljust(path.stat().st_size, b"\0"))
    pipe = sp.read_tokens(path, 1000, "uint16")
    for whole in (pipe, pipe.shuffle().batch(2).collate()):
        with pytest.raises(sp.DataError, match="broken download"):
            list(whole)
