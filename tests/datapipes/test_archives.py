"""Archives, compressed files and TFRecords, as torchdata documents them."""

import gzip
import io
import pickle
import struct
import sys
import tarfile
import zipfile
import zlib

import pytest
import torch

import shardpipes as sp
import shardpipes.datapipes as dp
from file_helpers import COMPRESSORS, tar_bytes, write_shards
from helpers import flat, simulate
from shardpipes.datapipes.files import archives
from shardpipes.datapipes.iter import FileLister, IterableWrapper
from shardpipes.formats.crc32c import crc32c
from shardpipes.testing import assert_resumable

MEMBERS = [("a.txt", b"one\ntwo\n"), ("deep/" + "b" * 120, b"3" * 700), ("empty", b"")]


def holding(name, content):
    return IterableWrapper([(name, io.BytesIO(content))])


def zip_bytes(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("deep")
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def rar_bytes(members):
    """RAR 4, with each member stored as it is."""

    def block(kind, flags, body=b""):
        head = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(head) & 0xFFFF) + head

    data = b"Rar!\x1a\x07\x00" + block(0x73, 0, bytes(6))
    for name, content in members:
        size, crc = len(content), zlib.crc32(content)
        fields = size, size, 3, crc, 0x50210000, 20, 0x30, len(name), 0o100644
        data += block(0x74, 0x8000, struct.pack("<IIBIIBBHI", *fields) + name.encode()) + content
    return data + block(0x7B, 0x4000)


ARCHIVES = {
    "tar": (dp.iter.TarArchiveLoader, tar_bytes),
    "packed under a plain name": (dp.iter.TarArchiveLoader, lambda m: gzip.compress(tar_bytes(m))),
    "zip": (dp.iter.ZipArchiveLoader, zip_bytes),
    "rar": (dp.iter.RarArchiveLoader, rar_bytes),
}


@pytest.mark.parametrize("kind", ARCHIVES)
@pytest.mark.parametrize("held", [archives.HELD_BYTES, 4])
def test_members(kind, held, monkeypatch):
    if kind == "rar":
        pytest.importorskip("rarfile")
    monkeypatch.setattr(archives, "HELD_BYTES", held)
    load, pack = ARCHIVES[kind]
    data = pack(MEMBERS)
    pipe = load(holding("x", data), length=3)
    assert len(pipe) == 3
    members = pickle.loads(pickle.dumps(list(pipe)))
    assert [(path, file.read()) for path, file in members] == [(f"x/{n}", c) for n, c in MEMBERS]
    file = members[0][1]
    assert (file.seek(-4, io.SEEK_END), file.read(), file.seek(1), file.read(2)) == (
        *(4, b"two\n", 1, b"ne"),
    )
    assert list(pipe.header(1).readlines(return_path=False)) == [b"one", b"two"]
    assert [path for path, _ in load(holding("./x", pack([("../../a", b"")])))] == ["x/a"]
    with pytest.raises(TypeError, match="no len"):
        len(load(holding("x", data)))
    for size in (0, 60, len(data) // 9 * 2):
        with pytest.raises(sp.DataError, match="x can't be read"):
            list(load(holding("x", data[:size])).read_from_stream())


def test_rar_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rarfile", None)
    with pytest.raises(ImportError, match=r"shardpipes\[rar\]"):
        holding("x", b"").load_from_rar()


def test_links_in_a_tar(tmp_path):
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
    data = link.tobuf() + tar_bytes(MEMBERS[:1]) + tar_bytes(MEMBERS[2:])
    assert [path for path, _ in holding("x", data).load_from_tar("r|")] == ["x/a.txt", "x/empty"]
    link.type = tarfile.LNKTYPE
    with pytest.raises(sp.DataError, match="--hard-dereference"):
        list(holding("x", link.tobuf() + data).load_from_tar())
    (path := tmp_path / "x.tar").write_bytes(data)
    with pytest.raises(sp.DataError, match="--dereference"):
        list(sp.read_tar(path))


@pytest.mark.parametrize(
    ("suffix", "file_type"), [(".gz", "GZIP"), (".bz2", "bz2"), (".xz", "lzma"), (".zst", "zstd")]
)
def test_decompress(suffix, file_type):
    name, data = f"a.csv{suffix}", COMPRESSORS[suffix](b"12\n")
    pipe = dp.iter.Decompressor(holding(name, data))
    assert list(pipe.read_from_stream()) == [(name, b"12\n")]
    assert list(pipe.readlines()) == [(name, b"12")]
    assert list(pipe.parse_csv()) == [["12"]]
    assert list(pipe.parse_json_files()) == [(name, 12)]
    assert list(holding("a", data).extract(file_type).read_from_stream()) == [("a", b"12\n")]
    with pytest.raises(sp.DataError, match=r"a\.csv"):
        list(holding(name, data[:-5]).decompress().read_from_stream())
    with pytest.raises(sp.DataError, match="file_type="):
        list(holding("a", data).decompress())


def test_decompress_opens_archives():
    tar = holding("a.tar.gz", gzip.compress(tar_bytes(MEMBERS))).decompress()
    [(_, archive)] = tar
    assert [(member.name, archive.extractfile(member).read()) for member in archive] == MEMBERS
    assert len(list(tar.load_from_tar())) == 3
    [(_, archive)] = holding("a.zip", zip_bytes(MEMBERS)).decompress()
    assert archive.open("a.txt").read() == MEMBERS[0][1]


@pytest.mark.parametrize(
    ("suffix", "load"), [(".bz2", dp.iter.Bz2FileLoader), (".xz", dp.iter.XzFileLoader)]
)
def test_one_compressed_file(suffix, load):
    pipe = load(holding(f"fizz{suffix}", COMPRESSORS[suffix](b"1\n")), length=5)
    assert (list(pipe.readlines()), len(pipe)) == ([("fizz", b"1")], 5)


def test_webdataset(tmp_path):
    files = FileLister(write_shards(tmp_path, [2] * 4, "tar")).shuffle().sharding_filter()
    samples = dp.iter.WebDataset(files.open_files("b").load_from_tar(length=16).routed_decode())
    assert sorted(sample[".cls"] for sample in flat(simulate(samples, 2, 2))) == list(range(8))
    assert sp.audit(samples, world_size=2, num_workers=2).ok
    assert_resumable(lambda: samples)


def slow_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.mark.parametrize("size", [0, 3, 47, 48, 1024, 1027, 2100])
def test_crc32c(size):
    data = bytes(n * n % 251 for n in range(size))
    assert crc32c(data) == slow_crc(data)


def framed(*records):
    def checked(data):
        crc = slow_crc(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


# As protobuf serialises them, by TensorFlow's example.proto.
EXAMPLE = bytes.fromhex(
    "0a530a080a046e6f6e6512000a0c0a016212070a050a01780a000a190a0166121412120a100000003f0000803f"
    "00000040000040400a1e0a016912191a170a15ffffffffffffffffff01ac02808080808080808040"
)
SEQUENCE = bytes.fromhex(
    "0a0c0a0a0a016912051a030a010712340a190a05737465707312100a061a040a0201020a061a040a0203040a17"
    "0a05776f726473120e0a050a030a01610a050a030a0162"
)


def plainly(value):
    if isinstance(value, dict):
        return {name: plainly(feature) for name, feature in value.items()}
    if isinstance(value, list):
        return list(map(plainly, value))
    return (value.tolist(), value.dtype) if isinstance(value, torch.Tensor) else value


def test_tfrecord_examples():
    pipe = holding("a.gz", gzip.compress(framed(EXAMPLE, SEQUENCE)))
    assert plainly(list(dp.iter.TFRecordLoader(pipe))) == [
        {
            "f": ([0.5, 1, 2, 3], torch.float32),
            "i": ([-1, 300, 2**62], torch.int64),
            "b": [b"x", b""],
            "none": [],
        },
        {
            "i": ([7], torch.int64),
            "steps": [([1, 2], torch.int64), ([3, 4], torch.int64)],
            "words": [[b"a"], [b"b"]],
        },
    ]
    assert len(pipe.load_from_tfrecord(length=2)) == 2
    assert_resumable(pipe.load_from_tfrecord)


def test_tfrecord_spec():
    def read(record, **spec):
        [example] = holding("a", framed(record)).load_from_tfrecord(spec)
        return plainly(example)

    assert read(EXAMPLE, f=((-1, 2), torch.float64), b=((2, 1), None), i=None) == {
        "f": ([[0.5, 1], [2, 3]], torch.float64),
        "b": [[b"x"], [b""]],
        "i": ([-1, 300, 2**62], torch.int64),
    }
    assert read(SEQUENCE, i=((), torch.int32), steps=(None, torch.int64), words=((-1,), None)) == {
        "i": (7, torch.int32),
        "steps": ([[1, 2], [3, 4]], torch.int64),
        "words": [b"a", b"b"],
    }
    for spec in ({"x": None}, {"f": ((3,), torch.float32)}, {"b": (None, torch.uint8)}):
        with pytest.raises(sp.DataError, match=r"a, record 0: '.' does not fit spec"):
            read(EXAMPLE, **spec)


def test_damaged_tfrecords():
    whole = framed(EXAMPLE)
    for data, cause in (
        (whole + whole[:-1], "cut off"),
        (b"\1" + whole[1:], "checksum of its length"),
        (whole[:20] + b"?" + whole[21:], "checksum of its data"),
        (framed(EXAMPLE[:-1]), "neither a tf.train.Example"),
    ):
        with pytest.raises(sp.DataError, match=cause):
            list(holding("a", data).load_from_tfrecord())
