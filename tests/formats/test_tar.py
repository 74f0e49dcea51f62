"""How tar members become samples."""

import subprocess
import sys
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import spans_of, tar_bytes
from shardpipes.formats import tar
from shardpipes.formats.base import Malformed

DIALECTS = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
TAR = tar.Tar(1 << 20)


def archive(names):
    return tar_bytes((name, name.encode()) for name in names.split())


def test_tar_keys_end_at_the_base_names_first_dot(save):
    members = ["v1.0/a.jpg", "v1.0/._a.jpg", "v1.0/a.seg.PNG", "v1.0/b.jpg"]
    assert list(sp.read_tar(save("a.tar", tar_bytes((name, b"1") for name in members)))) == [
        {"__key__": "v1.0/a", "jpg": b"1", "seg.png": b"1"},
        {"__key__": "v1.0/b", "jpg": b"1"},
    ]


@pytest.mark.parametrize("format", DIALECTS)
@pytest.mark.parametrize("chunk", [512, 700, 1 << 20])
def test_tar_dialects_long_names_and_concatenated_archives(save, monkeypatch, format, chunk):
    monkeypatch.setattr(tar, "CHUNK_BYTES", chunk)
    samples = [{"__key__": f"{'d' * 120}/é{n}", "a": b"x" * 300 * n, "b": b""} for n in range(8)]
    archives = [
        tar_bytes([(f"{one['__key__']}.{key}", one[key]) for one in part for key in "ab"], format)
        for part in (samples[:5], samples[5:])
    ]
    assert list(sp.read_tar(save("a.tar", b"".join(archives)))) == samples


def test_tar_members_that_are_no_samples_are_not_passed_over_silently(save):
    notes = "README d/LICENSE-2 SHA256SUMS __pycache__/a.pyc"
    assert list(sp.read_tar(save("a.tar", archive(f"{notes} a.x")))) == [
        {"__key__": "a", "x": b"a.x"}
    ]
    for number, names in enumerate(["0.json d/0", "cat dog"]):
        with pytest.raises(sp.DataError, match=r"has no extension.*load_from_tar"):
            list(sp.read_tar(save(f"{number}.tar", archive(names))))
    link = tarfile.TarInfo("b.x")
    link.type, link.linkname = tarfile.LNKTYPE, "a.x"
    with pytest.raises(sp.DataError, match=r"'b\.x' is a link"):
        list(sp.read_tar(save("b.tar", link.tobuf() + bytes(1024))))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "./", "v1.0/", "é/", "d" * 120 + "/"]),
            st.dictionaries(st.sampled_from(["a", "B", "c.d"]), st.integers(0, 1100), min_size=1),
        ),
        max_size=5,
    ),
    st.sampled_from(DIALECTS),
    st.sampled_from([300, 512, 1536, 1 << 20]),
)
def test_samples_are_the_same_from_any_start_in_any_chunks(monkeypatch, shapes, dialect, chunk):
    monkeypatch.setattr(tar, "CHUNK_BYTES", chunk)
    members, expected = [], []
    for number, (folder, sizes) in enumerate(shapes):
        expected.append({"__key__": f"{folder}{number}"})
        for extension, size in sizes.items():
            content = expected[-1][extension.lower()] = extension[0].encode() * size
            members += [(f"{folder}{number}.{extension}", content), (f"._{number}.a", b"?")]
    data = tar_bytes(members, dialect)
    spans = spans_of(TAR, data)
    for kind in (bytes, memoryview):
        records = (kind(data[start:end]) for start, end in spans)
        assert repr(list(TAR.parse(records, iter(()), pytest.fail))) == repr(expected)
    for number, (start, _) in enumerate(spans):
        assert spans_of(TAR, data, start) == spans[number:]


@pytest.mark.parametrize(
    "names", ["0.txt 1.txt 0.cls 1.cls", "0.a 0.b 1.a 2.a 2.b 1.b", "d/0.txt e/0.txt d/0.cls"]
)
def test_a_sample_whose_members_are_apart_is_an_error(save, names):
    path = save("a.tar", archive(names))
    with pytest.raises(sp.DataError, match=r"a\.tar.*not side by side.*--sort=name"):
        list(sp.read_tar(path, on_error="skip"))
    members = sp.datapipes.iter.FileLister(path).open_files("b").load_from_tar()
    assert len(list(members)) == len(names.split())


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize("whole", [0, 50])
def test_members_far_apart_are_found_with_few_keys_in_mind(monkeypatch, start, whole):
    monkeypatch.setattr(tar, "_REMEMBERED_KEYS", 16)
    names = [f"w{n}.txt" for n in range(whole)]
    names += [f"{n}.{ext}" for ext in ("txt", "cls") for n in range(24 if whole else 100)]
    with pytest.raises(Malformed, match="--sort=name"):
        spans_of(TAR, archive(" ".join(names)), start * 1024)


def test_whole_samples_may_share_a_key(save):
    data = archive("0.jpg 0.cls 1.jpg 0.png 0.cls 1.jpg") + archive("1.png")
    assert [one["__key__"] for one in sp.read_tar(save("a.tar", data))] == list("01011")


def test_metadata_is_no_sample(save):
    names = "__meta__/a.json 0.a __meta__/0.b 0.b ./__meta__/b.json __meta__ __MACOSX/._0.a __x.a"
    assert list(sp.read_tar(save("a.tar", archive(names)))) == [
        {"__key__": "0", "a": b"0.a", "b": b"0.b"},
        {"__key__": "__x", "a": b"__x.a"},
    ]
    with pytest.raises(sp.DataError, match=r"__background__ marks metadata\. Rename"):
        list(sp.read_tar(save("b.tar", archive("__background__/0.jpg"))))


def test_sparse_members_are_called_so(save):
    old, posix = tarfile.TarInfo("a.npy"), tarfile.TarInfo("GNUSparseFile.1/a.npy")
    old.type = tarfile.GNUTYPE_SPARSE
    posix.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.name": "a.npy"}
    for name, header in (("old.tar", old.tobuf(tarfile.GNU_FORMAT)), ("new.tar", posix.tobuf())):
        with pytest.raises(sp.DataError, match=r"'a\.npy' is stored as a sparse file.*--sparse"):
            list(sp.read_tar(save(name, header + bytes(1024))))


def test_any_changed_byte_of_a_header_is_noticed():
    data = archive("0.a")
    for at in [*range(148), *range(156, 512)]:
        with pytest.raises(Malformed, match="wrong checksum"):
            spans_of(TAR, data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :])


def test_a_bad_sample_is_rejected_before_the_next_is_taken():
    data = archive("0.a 1.a 1.A 2.a")
    records = iter([data[start:end] for start, end in spans_of(TAR, data)])
    parsed = TAR.parse(records, iter(()), lambda cause: (cause, len(list(records))))
    assert list(parsed)[1:] == [("member '1.a' appears twice", 1)]


def keys_and_files(path):
    files = sp.datapipes.iter.FileLister(path).open_files("b").load_from_tar()
    return [sample["__key__"] for sample in sp.read_tar(path)], len(list(files))


@pytest.mark.parametrize("format", DIALECTS[:2])
@pytest.mark.parametrize("name", ["d", "d" * 120])
def test_a_folder_has_no_content_whatever_size_it_states(save, format, name):
    folder = tarfile.TarInfo(name)
    folder.type, folder.size = tarfile.DIRTYPE, 4096
    path = save("a.tar", folder.tobuf(format) + archive("0.a 1.a 2.a 3.a 4.a 5.a"))
    assert keys_and_files(path) == (list("012345"), 6)


@pytest.mark.parametrize("zeroed", [slice(28 * 1024, None), slice(1024, 90 * 1024), slice(None)])
def test_zeros_in_place_of_members_are_an_error(save, zeroed):
    data = bytearray(archive(" ".join(f"{n}.a" for n in range(100))))
    data[zeroed] = bytes(len(data[zeroed]))
    path = save("a.tar", bytes(data))
    files = sp.datapipes.iter.FileLister(path).open_files("b").load_from_tar()
    for pipe in sp.read_tar(path, on_error="skip"), files:
        with pytest.raises(sp.DataError, match=r"a\.tar.*more than tar's padding"):
            list(pipe)


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU tar")
def test_the_padding_of_gnu_tar_is_no_damage(tmp_path):
    for name, size in ("0.a", 1), ("1.a", 9000):
        (tmp_path / name).write_bytes(b"x" * size)
    commands = "cf a.tar 0.a", "cf b.tar 1.a", "Af a.tar b.tar", "-b 2048 -cf c.tar 0.a 1.a"
    for command in commands:
        subprocess.run(["tar", *command.split()], cwd=tmp_path, check=True)
    assert (
        keys_and_files(tmp_path / "a.tar") == keys_and_files(tmp_path / "c.tar") == (["0", "1"], 2)
    )
