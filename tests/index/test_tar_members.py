"""The keys and members' places that the cached index of tar files holds."""

import gc
import json
import os
import tarfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import index, tar_bytes
from shardpipes.formats.base import Chunk
from shardpipes.formats.tar import Tar
from shardpipes.index import maps, members, packs
from shardpipes.sources.files import descriptors

FIXTURE = Path(__file__).parent.parent / "fixtures" / "tar_members_1.json"


@pytest.fixture(params=["maps", "pread"])
def reading(request, monkeypatch):
    """Reads records in either way, a few at a time, with a pack for each file."""
    monkeypatch.setattr(maps, "_LONG_RECORD", 1 << 30 if request.param == "maps" else 0)
    monkeypatch.setattr("shardpipes.sources.files.seeking._BYTES_AT_ONCE", 6000)
    monkeypatch.setattr(packs, "_MAX_FILES", 1)


def save(path, samples, format=tarfile.PAX_FORMAT):
    named = [(f"{one['__key__']}.{name}", one[name]) for one in samples for name in list(one)[1:]]
    path.write_bytes(tar_bytes([("README", b"a note"), *named], format) if named else bytes(1024))
    return path


def packs_below(folder):
    """Return the path, the content and the directory of each pack."""
    folders = {path.parent for path in Path(folder).rglob("*.idx")}
    return [(one / name, *rest) for one in folders for name, *rest in packs.packs_in(one, set())]


def cached():
    return packs_below(os.environ["SHARDPIPES_CACHE"])


def numbered(count):
    return [{"__key__": f"{n}", "a": b"%d" % n, "b": b"x" * n} for n in range(count)]


_STEMS = st.sampled_from(["", "./", "v1.0/", "é/", "\udcff", "d" * 110 + "/"])
_FIELDS = st.dictionaries(
    st.sampled_from(["a", "b", "c.d", "\udcfe"]), st.binary(max_size=600), min_size=1
)


@given(
    st.lists(st.lists(st.tuples(_STEMS, _FIELDS), max_size=5), min_size=1, max_size=3),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_samples_come_whole_without_a_header_being_parsed(
    tmp_path_factory, monkeypatch, reading, shapes, format
):
    monkeypatch.setattr(Tar, "parse", None)
    monkeypatch.setattr(members, "_LARGEST_SHARE", 1)
    folder, samples = tmp_path_factory.mktemp("tars"), []
    for file, shape in enumerate(shapes):
        own = [{"__key__": f"{stem}{file}-{n}", **rest} for n, (stem, rest) in enumerate(shape)]
        save(folder / f"{file}.tar", own, format)
        samples += own
    assert repr(list(sp.read_tar(folder))) == repr(samples)
    order = sp.source(range(len(samples))).shuffle(seed=1) if samples else []
    assert list(sp.read_tar(folder).shuffle(seed=1)) == [samples[n] for n in order]


@pytest.mark.parametrize("names", [("ab", "ab"), ("ab", "ba"), ("ab", "cd"), ("ab", "a")])
def test_each_pack_has_its_own_extensions(tmp_path, monkeypatch, reading, names):
    monkeypatch.setattr(Tar, "parse", None)
    samples = []
    for file, extensions in enumerate(names):
        fields = {name: name.encode() for name in extensions}
        samples += (own := [{"__key__": f"{file}-{n}", **fields} for n in range(5)])
        save(tmp_path / f"{file}.tar", own)
    order = sp.source(range(10)).shuffle(seed=1)
    assert repr(list(sp.read_tar(tmp_path).shuffle(seed=1))) == repr([samples[n] for n in order])


@pytest.mark.parametrize(
    "odd",
    [
        [{"__key__": "k" * 900, "a": b""}, *numbered(9)],
        [{"__key__": "k" * 2000, "a": bytes(99_000)}],
        [{"__key__": f"{n}", f"a{n}": b"1"} for n in range(300)],
    ],
    ids=["a large share", "a long row", "many extensions"],
)
def test_headers_are_parsed_if_a_table_would_be_large(tmp_path, reading, odd):
    save(tmp_path / "0.tar", odd)
    save(tmp_path / "1.tar", numbered(3))
    assert list(sp.read_tar(tmp_path)) == odd + numbered(3)
    assert sorted(bool(directory.members) for *_, directory in cached()) == [False, True]


@pytest.mark.parametrize("name", ["1.a", "1.A", "1.__key__"])
def test_a_repeated_member_is_an_error(tmp_path, reading, name):
    (tmp_path / "0.tar").write_bytes(tar_bytes((one, b"") for one in ("0.a", "1.a", name)))
    with pytest.raises(sp.DataError, match="appears twice"):
        list(sp.read_tar(tmp_path))


def test_a_member_of_4_gib_is_refused_by_name(tmp_path, monkeypatch):
    def scan(self, *_):  # Reading such a member would take too long.
        self.on_sample("0", ["a"], [512, 1 << 32])
        yield Chunk(0, b"", np.array([0]), np.array([512 + (1 << 32)]))

    monkeypatch.setattr(Tar, "scan", scan)
    with pytest.raises(sp.DataError, match=r"0\.tar has a record of 4 GiB"):
        len(sp.read_tar(save(tmp_path / "0.tar", numbered(1)), max_record_bytes=1 << 33))


def test_a_decode_error_names_the_file(tmp_path, reading):
    save(tmp_path / "0.tar", [{"__key__": "good", "json": b"1"}])
    save(tmp_path / "1.tar", [{"__key__": "bad", "json": b"{"}])
    with pytest.raises(sp.DataError, match=r"1\.tar.*bad"):
        list(sp.read_tar(tmp_path).decode())


def test_a_file_that_is_cut_under_a_pass_is_an_error(tmp_path, reading):
    path = save(tmp_path / "0.tar", numbered(20))
    items = iter(sp.read_tar(path))
    assert next(items) == numbered(1)[0]
    os.truncate(path, 4096)
    with pytest.raises(sp.DataError, match="changed"):
        list(items)


@pytest.mark.parametrize("reading", ["pread"], indirect=True)
def test_readers_share_a_few_open_files_and_close_them(tmp_path, monkeypatch, reading):
    def open_tars():
        return sum(one.path.endswith(".tar") for one in psutil.Process().open_files())

    gc.collect()  # Earlier tests may have left iterators that hold files.
    monkeypatch.setattr(descriptors, "_MOST_KEPT", len(descriptors._all_kept) + 3)
    for file in range(4):
        save(tmp_path / f"{file}.tar", numbered(20))
    wanted, before = list(sp.read_tar(tmp_path).shuffle(seed=1)), open_tars()
    finished, dropped = (iter(sp.read_tar(tmp_path).shuffle(seed=1)) for _ in range(2))
    first = list(islice(finished, 40))
    assert list(islice(dropped, 40)) == first
    assert open_tars() == before + 3
    assert first + list(finished) == wanted
    assert len(list(islice(dropped, 30))) == 30
    assert open_tars() == before + 3
    del dropped
    assert open_tars() == before


def test_a_file_that_is_replaced_under_a_pass_is_an_error(tmp_path, reading):
    path = save(tmp_path / "0.tar", numbered(20))
    items = iter(sp.read_tar(path))
    assert next(items) == numbered(1)[0]
    time.sleep(0.02)  # The clock of file times moves in steps.
    save(tmp_path / "new", numbered(30)).replace(path)
    with pytest.raises(sp.DataError, match="changed"):
        list(items)


@pytest.mark.parametrize(
    ("offset", "damage"),
    [(0, b"\0"), (1, bytes(4)), (3, b"\1"), (7, b"\1"), (9, b"\2")],
    ids=["no key", "no member", "offset", "size", "extension"],
)
def test_a_damaged_table_is_reported_once(tmp_path, offset, damage):
    assert len(sp.read_tar(save(tmp_path / "0.tar", numbered(3)))) == 3
    [(path, *_)] = cached()
    with path.open("r+b") as pack:
        pack.seek(3 * packs.ROW.itemsize + offset)
        pack.write(damage)
    with pytest.raises(sp.DataError, match="damaged, and is deleted"):
        list(sp.read_tar(tmp_path))
    assert list(sp.read_tar(tmp_path)) == numbered(3)


def test_an_index_folder_has_no_table_and_gives_the_same_samples(tmp_path):
    path = save(tmp_path / "0.tar", numbered(20))
    folder = index(path, tmp_path / "index")
    [(pack, _, directory)] = packs_below(folder)
    assert not directory.members
    assert b"members" not in pack.read_bytes()
    assert list(sp.read_tar(path, index=folder).shuffle(seed=1)) == list(
        sp.read_tar(path).shuffle(seed=1)
    )


def test_the_table_is_stored_as_its_version_says(tmp_path):
    samples = [{"__key__": "é/0", "b": b"12345"}, {"__key__": "1", "a": b"", "b": b"6"}]
    assert len(sp.read_tar(save(tmp_path / "0.tar", samples, tarfile.USTAR_FORMAT))) == 2
    [(_, content, directory)] = cached()
    layout, rows = packs.member_table(content, directory)
    assert json.loads(FIXTURE.read_text()) == {
        "version": members.VERSION,
        "layout": json.loads(packs.dumps(layout)),
        "rows": [row.tobytes().hex(" ", 4) for row in rows],
    }
