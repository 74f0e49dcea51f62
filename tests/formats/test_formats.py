"""What each reader makes of a file's bytes, good or bad."""

import csv
import gzip
import io
import json
import math
import pickle
import tarfile
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, default_collate

import shardpipes as sp
from file_helpers import COMPRESSORS, READERS, WRITERS, id_of, tar_bytes
from shardpipes.formats import lines

RECORD_KINDS = [kind for kind in READERS if kind != "parquet"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\xe2\x80\xa8b\nc\xe2\x80\xa9d\n", ["a\u2028b", "c\u2029d"]),
        (b"a\r\n\r\nb\rc\x0b\x0c\xc2\x85\n\nd", ["a", "", "b", "c\x0b\x0c\x85", "", "d"]),
        (b"\xef\xbb\xbfa\n", ["a"]),
        (b"\xef\xbb\xbf", []),
        (b"", []),
        (b"\n", [""]),
    ],
)
def test_lines(save, data, expected):
    assert list(sp.read_lines(save("a.txt", data))) == expected


@given(st.text("ab\r\n é", max_size=60), st.integers(4, 9))
def test_lines_agree_with_python_wherever_the_chunks_end(save, monkeypatch, text, chunk):
    monkeypatch.setattr(lines, "CHUNK_BYTES", chunk)
    expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert list(sp.read_lines(save(f"{hash(text)}.txt", text.encode()))) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_other_encodings(save, encoding):
    path = save("a.csv", "name;x\r\nZoë;1\r\n€;2\r\n".encode(encoding))
    pipe = sp.read_csv(path, encoding=encoding)
    assert list(pipe) == [{"name": "Zoë", "x": "1"}, {"name": "€", "x": "2"}]
    sp.testing.assert_resumable(pipe.shuffle)
    if encoding != "utf-8-sig":
        with pytest.raises(sp.DataError, match=r"a\.csv.*encoding='"):
            list(sp.read_csv(path))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("kind", RECORD_KINDS)
def test_compressed_files_whole_and_cut_off(tmp_path, kind, compression):
    path = tmp_path / f"a.{kind}{compression}"
    data = COMPRESSORS[compression](WRITERS[kind](range(300)))
    path.write_bytes(data)
    assert list(map(id_of, READERS[kind](path))) == list(range(300))
    if compression or kind == "tar":
        for size in (len(data) // 2, 0):
            path.write_bytes(data[:size])
            with pytest.raises(sp.DataError, match=f"a.{kind}.*cut off"):
                list(READERS[kind](path))


def test_jsonl_reads_all_that_python_writes(save):
    rows = [{"a": 2**64 + 1, "b": -(2**63) - 1, "c": 10**40}, [math.inf, "\ud800"], None, 0.1]
    text = "\n \t\n".join(map(json.dumps, [*rows, {"big": 2**70, "x": math.nan}]))
    *read, last = sp.read_jsonl(
        [save("a.jsonl", text.encode("utf-8-sig")), save("b.jsonl", b"\xef\xbb\xbf\n")]
    )
    assert repr(read) == repr(rows)
    assert repr(last) == repr({"big": 2**70, "x": math.nan})


@pytest.mark.parametrize(
    ("reader", "data", "message"),
    [
        (sp.read_jsonl, b'1\r\n\r\n{"a": }\r\n', "line 3: invalid JSON at column 7"),
        (sp.read_jsonl, b'{"a": 1}\n{"a": "cut', "line 2: invalid JSON"),
        (sp.read_jsonl, b'1\n"\xe9"\n', "line 2: byte 0xe9.*encoding="),
        (sp.read_jsonl, b"1\n// a note\n", "line 2: '// a note' is a comment"),
        (sp.read_jsonl, b"```json\n1\n```\n", "line 1: '```json' is a comment or a code fence"),
        (sp.read_jsonl, b'{"a": 1},\n{"a": 2}\n', "line 1: .*a comma has no value after it"),
        (sp.read_jsonl, b'1\n{"a": [1, ]}\n', "line 2: .*a comma has no value after it"),
        (sp.read_jsonl, b"1, 2\n", "line 1: .*one whole JSON value"),
        (sp.read_jsonl, b"[" * 100_000, "line 1"),
        (sp.read_lines, b"a\n\n\xff\n", "line 3: byte 0xff.*encoding="),
        (sp.read_csv, b'a,b\n"x\ny",1\n2\n', "line 4: the row has 1 fields"),
        (sp.read_csv, b'a,b\n1,"cut\n2,3\n', "line 2: a quote opens.*quoting=False"),
        (sp.read_csv, b'a,b\n1,"x" y\n', "line 2: bad quoting.*quoting=False"),
        (sp.read_csv, b"Report\na;b\n1;2\n3;4\n", "skip_lines="),
        (sp.read_csv, b"Report,\na,b\n1,2\n", "line 2.*skip_lines="),
        (sp.read_csv, b"a,a\n1,2\n", "line 1.*2 columns named 'a'"),
        (sp.read_csv, b"a,b;c\n1,2;3\n", "delimiter=',' or delimiter=';'"),
        (sp.read_tar, b"not a tar" * 100, "not a tar archive"),
        (sp.read_tar, tar_bytes([("a.x", b"1")])[:1024], "cut off.*'a.x'"),
        (sp.read_tar, tar_bytes([("a.x", b"1"), ("a.x", b"2")]), "'a.x' appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_the_place_and_the_cause(save, reader, data, message):
    with pytest.raises(sp.DataError, match=f"bad.dat.*{message}"):
        list(reader(save("bad.dat", data)))


def test_skipping_is_opt_in_and_reported(save):
    pipe = sp.read_jsonl(save("a.jsonl", b"1\n" + b"oops\n" * 12 + b"2\n"), on_error="skip")
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert sorted(pipe.shuffle().sharding_filter()) == [1, 2]
    assert "a.jsonl" in str(caught[0].message)
    assert "12 samples in all" in str(caught[-1].message)
    with pytest.raises(TypeError):
        len(pipe)


@pytest.mark.parametrize("kind", ["txt", "csv", "tar"])
def test_an_oversized_record_is_refused_before_it_is_read(tmp_path, kind):
    header = tarfile.TarInfo("big.bin")
    header.size = 1 << 32
    start = {"txt": b"a\n", "csv": b'a\n"', "tar": header.tobuf()}[kind]
    path = tmp_path / f"bomb.{kind}.gz"
    path.write_bytes(gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 4096)
    with pytest.raises(sp.DataError, match="max_record_bytes=100000"):
        list(READERS[kind](path, max_record_bytes=100_000))


def test_the_record_limit_is_exact(save):
    path = save("a.txt", b"12345\r\n123456\n")
    assert len(list(sp.read_lines(path, max_record_bytes=6))) == 2
    with pytest.raises(sp.DataError, match="line 2"):
        list(sp.read_lines(path, max_record_bytes=5))


@pytest.mark.parametrize(
    "data",
    [
        b"a,b\n1,x y\n2,z\n",
        b'\xef\xbb\xbf"a","b"\r\n"1","x y"\r\n"2","z"',
        b"a;b\r1;x y\r2;z\r",
        b"a\tb\n1\tx y\n2\tz\n",
        b'a , b\n1, "x y"\n2, z\n',
        b"a|b\n1|x y\n2|z\n",
        b"sep=;\r\na;b\r\n1;x y\r\n2;z\r\n",
        b"\n,,\na,b,,\n1,x y,,\n,,,\n\n2,z,,\n  \n,,,\n",
    ],
)
def test_csv_as_people_save_it(save, data):
    assert list(sp.read_csv(save("a.csv", data))) == [{"a": "1", "b": "x y"}, {"a": "2", "b": "z"}]


def test_csv_options(save):
    tsv = save("a.tsv", b'a\t1\n"b\t2\nc,d\t3\n')
    assert list(sp.read_csv(tsv, header=False, quoting=False)) == [
        ["a", "1"],
        ['"b', "2"],
        ["c,d", "3"],
    ]
    titled = save("b.csv", b'A "title\n\nx;y\n1,5;5" nail\n')
    assert list(sp.read_csv(titled, skip_lines=1)) == [{"x": "1,5", "y": '5" nail'}]
    assert list(sp.read_csv(save("c.csv", b"text\none; two\nthree\n"))) == [
        {"text": "one; two"},
        {"text": "three"},
    ]
    assert list(sp.read_csv([save("d.csv", b"a,b\n"), save("e.csv", b"")])) == []


def test_a_space_after_the_delimiter_counts_only_if_the_header_has_none(save):
    assert list(sp.read_csv(save("a.csv", b'a, b\n1, "x,\n""y"\n'))) == [{"a": "1", "b": 'x,\n"y'}]
    assert list(sp.read_csv(save("b.csv", b"a,b\n1, x\n"))) == [{"a": "1", "b": " x"}]


def test_each_csv_file_has_its_own_header_and_delimiter(save):
    pipe = sp.read_csv([save("1.csv", b"a,b\n1,2\n"), save("2.csv", b"b;a\n2;1\n")])
    assert list(pipe.shuffle()) == [{"a": "1", "b": "2"}] * 2


@given(st.text('a,"\r\n', max_size=40), st.integers(4, 9))
def test_csv_agrees_with_python_wherever_the_chunks_end(save, monkeypatch, text, chunk):
    monkeypatch.setattr(lines, "CHUNK_BYTES", chunk)
    text = "a" + text.replace("\n", "\na").replace("\r", "\r\na")
    pipe = sp.read_csv(save(f"{hash(text)}.csv", text.encode()), header=False, delimiter=",")
    try:
        expected = list(csv.reader(io.StringIO(text, newline=""), strict=True))
    except csv.Error:
        with pytest.raises(sp.DataError):
            list(pipe)
    else:
        assert list(pipe) == expected


def test_long_fields_and_quoted_breaks_in_spawned_workers(tmp_path):
    long = "x," * 100_000
    (tmp_path / "a.csv").write_bytes(f'id,t\n1,"x\r\ny"\n2,"{long}"\n'.encode())
    loader = DataLoader(sp.read_csv(tmp_path), None, num_workers=2, multiprocessing_context="spawn")
    assert list(loader) == [{"id": "1", "t": "x\r\ny"}, {"id": "2", "t": long}]


def saved_by(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def test_decode(save):
    def write_wav(file):
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(b"\x00\x40" * 5)

    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    members = {
        "png": saved_by(lambda file: Image.fromarray(pixels).save(file, "png")),
        "meta.json": b'{"a": 1}',
        "txt.gz": gzip.compress("é".encode()),
        "cls": b"7\n",
        "npy": saved_by(lambda file: np.save(file, np.arange(3))),
        "wav": saved_by(write_wav),
        "pkl": pickle.dumps([1]),
    }
    path = save("a.tar", tar_bytes((f"k.{name}", data) for name, data in members.items()))
    [sample] = sp.read_tar(path).shuffle().sharding_filter().decode()
    assert torch.equal(sample.pop("png"), torch.from_numpy(pixels).permute(2, 0, 1))
    assert sample.pop("npy").tolist() == [0, 1, 2]
    waveform, rate = sample.pop("wav")
    assert (waveform.tolist(), rate) == ([[0.5] * 5], 8000)
    assert sample == {
        "__key__": "k",
        "meta.json": {"a": 1},
        "txt.gz": "é",
        "cls": 7,
        "pkl": members["pkl"],
    }
    assert next(iter(sp.read_tar(path).decode(image_mode="L")))["png"].shape == (1, 2, 3)


def test_decode_errors(save):
    objects = saved_by(lambda file: np.save(file, np.array([{}])))
    pipe = sp.read_tar(
        save("a.tar", tar_bytes([("a.npy", objects), ("b.cls", b"1"), ("c.jpg", b"?")]))
    )
    with pytest.raises(sp.DataError, match=r"a\.tar.*member 'a\.npy'.*allow_pickle"):
        list(pipe.decode())
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert list(pipe.decode(on_error="skip")) == [{"__key__": "b", "cls": 1}]
    assert "c.jpg" in str(caught[1].message)


def test_parquet_rows_and_gathered_columns(tmp_path):
    table = pa.table(
        {
            "small": pa.array(range(30), pa.int8()),
            "half": pa.array([n / 4 for n in range(30)], pa.float32()),
            "flag": [n % 2 == 0 for n in range(30)],
            "text": [f"é{n}" for n in range(30)],
            "pair": [[n, -n] for n in range(30)],
            "holes": [None if n % 3 else n for n in range(30)],
            "gaps": [None if n % 3 else "x" for n in range(30)],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    assert repr(list(sp.read_parquet(tmp_path))) == repr(table.to_pylist())
    batches = sp.read_parquet(tmp_path, columns=table.column_names[4::-1]).shuffle().batch(4)
    gathered = list(sp.source(batches).collate())
    assert repr(gathered) == repr(list(batches.map(list).collate()))
    assert repr(list(batches.collate(default_collate))) == repr(list(map(default_collate, batches)))


def test_parquet_errors(tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [2], "b": [3]}), tmp_path / "2.parquet")
    with pytest.raises(sp.DataError, match=r"2\.parquet has the columns.*columns="):
        list(sp.read_parquet(tmp_path))
    assert list(sp.read_parquet(tmp_path, columns=["a"])) == [{"a": 1}, {"a": 2}]
    (tmp_path / "2.parquet").write_bytes((tmp_path / "2.parquet").read_bytes()[:-9])
    with pytest.raises(sp.DataError, match=r"2\.parquet is cut off"):
        list(sp.read_parquet(tmp_path))


def test_csv_spectrum(real_data):
    paths = sorted((real_data / "csv-spectrum/csvs").iterdir())
    assert len(paths) == 12
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_bytes())
        if path.stem == "location_coordinates":  # its JSON is wrong at the source
            expected = list(csv.DictReader(io.StringIO(path.read_text(), newline="")))
        assert list(sp.read_csv(path)) == expected, path.name


def test_real_glue_files(real_data):
    assert len(list(sp.read_csv(real_data / "QNLI/dev.tsv", quoting=False))) == 5463
    with pytest.raises(sp.DataError, match="quoting=False"):
        list(sp.read_csv(real_data / "QNLI/dev.tsv"))
    rte = real_data / "RTE/validation-00000-of-00001.parquet"
    assert list(sp.read_parquet(rte)) == pq.read_table(rte).to_pylist()
    assert len(sp.read_csv(real_data / "RTE/resplit-dev.tsv", quoting=False)) == 139


def test_real_webdataset_shards(real_data):
    images = list(sp.read_tar(real_data / "webdataset/sample.tgz").decode())
    assert len(images) == 90
    assert all(one["png"].dtype == torch.uint8 and isinstance(one["cls"], int) for one in images)
    assert len(sp.read_tar(real_data / "webdataset/mpdata.tar")) == 100
    texts = sp.read_tar(real_data / "webdataset/compressed.tar").decode()
    assert [type(one["txt.gz"]) for one in texts] == [str] * 3


@pytest.mark.parametrize("kind", RECORD_KINDS)
@pytest.mark.parametrize(("suffix", "name"), [(".gz", "gzip"), (".zst", "zstd")])
def test_compression_under_a_plain_name_is_named(tmp_path, kind, suffix, name):
    (path := tmp_path / f"a.{kind}").write_bytes(COMPRESSORS[suffix](WRITERS[kind]([1, 2])))
    with pytest.raises(sp.DataError, match=f"compressed with {name}"):
        list(READERS[kind](path, on_error="skip"))
