"""`sp.read_mds`, on shards from MosaicML's own writer and on damaged, nested or remote ones."""

import io
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import shardpipes as sp
from file_helpers import count, index
from helpers import flat, simulate
from hub_server import hub_server, next_run
from mds_helpers import write_mds
from mds_samples import FOLDER, PARTS, picture, sample
from servers import http_server, s3_server
from shardpipes.cli import main
from shardpipes.formats import mds
from shardpipes.sources.files import opening

SAFE = [name for name in sample(0) if name != "pkl"]
SHARDS = [range(40), range(40, 40), range(40, 100)]


def ids(pipe, name="id"):
    return [row[name] for row in pipe]


def numbers(paths):
    return [n + 3 for n in ids(sp.read_mds(paths, columns=["int"]), "int")]


def edit_index(folder, **changes):
    content = json.loads((folder / "index.json").read_text())
    content["shards"][0] |= changes
    (folder / "index.json").write_text(json.dumps(content))


def assert_same(name, value, written):
    if isinstance(written, list) and name != "json":
        assert len(value) == len(written)
        for pair in zip(value, written, strict=True):
            assert_same(name, *pair)
    elif isinstance(written, Image.Image):
        image = Image.open(io.BytesIO(value))
        assert (type(value), image.mode, image.size) == (bytes, written.mode, written.size)
        assert np.allclose(image, written, atol=8 * ("jpeg" in name))
    elif isinstance(written, np.ndarray):
        np.testing.assert_array_equal(value, written, strict=True)
        assert value.flags.writeable
    else:
        assert (name, type(value), value) == (name, type(written), written)


@pytest.mark.parametrize("part", ["", "plain"])
def test_every_encoding_compression_and_hash(part):
    pipe, wanted = sp.read_mds(FOLDER / part, columns=SAFE), range(6, 8) if part else range(12)
    assert len(pipe) == len(wanted)
    for n, row in zip(wanted, pipe, strict=True):
        assert list(row) == SAFE
        for name, value in row.items():
            assert_same(name, value, sample(n)[name])


def test_images_of_all_encodings_can_be_decoded():
    names = ["pil", "png", "list[pil]", "jpeg_array"]
    row = list(sp.read_mds(FOLDER, columns=names).decode(image=names, image_mode="RGB"))[4]
    for image in (row["pil"], row["png"]):
        assert np.array_equal(image.permute(1, 2, 0), picture(4))
    assert row["list[pil]"][0].shape == row["jpeg_array"][0].shape == (3, 2, 3)


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_real_shards(real_data, name):
    rows = list(sp.read_mds(real_data / "mds" / name).decode(image="image"))
    assert ids(rows) == list(range(60))
    assert (rows[1]["text"], rows[1]["tokens"].tolist()) == ("row 1 é", [1, 2])


def test_pickles_and_unknown_columns_are_refused_at_once(tmp_path):
    with pytest.raises(sp.DataError, match=r"'pkl', which is never loaded.*with columns="):
        sp.read_mds(FOLDER)
    with pytest.raises(sp.DataError, match="there is no column 'x', only"):
        sp.read_mds(FOLDER, columns=["x"])
    edit_index(write_mds(tmp_path, SHARDS), column_encodings=["int", "ndarray:object"])
    with pytest.raises(sp.DataError, match="'ndarray:object', which is unknown"):
        sp.read_mds(tmp_path)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xxhash", None)
    with pytest.raises(ImportError, match=r"shardpipes\[mds\]"):
        numbers(FOLDER)


@pytest.mark.parametrize("merged", [True, False])
def test_nested_folders_give_each_sample_once(tmp_path, merged):
    shutil.copytree(FOLDER, root := tmp_path / "a [1]")
    if not merged:
        (root / "index.json").unlink()
    pattern = f"{tmp_path}/a*"
    for paths in (root, f"{pattern}/*", f"{pattern}/**/index.json", f"{pattern}/*/*.mds*"):
        assert numbers(paths) == list(range(12)), paths
    assert numbers([root / "zstd/index.json", root / "br/shard.00000.mds.br"]) == [10, 11, 0, 1]
    with pytest.raises(sp.DataError, match="listed twice"):
        numbers([root, root / "gz"])
    with http_server(tmp_path) as served:
        assert numbers(f"{served.url}/a%20%5B1%5D/") == list(range(12))
    (root / "gz/index.json").unlink()
    if merged:
        assert (numbers(root), numbers(root / "gz/shard.00000.mds.gz")) == (list(range(12)), [4, 5])
    else:
        with pytest.raises(sp.DataError, match=r"no index\.json lists .*gz.*has not finished"):
            numbers(root)


def test_a_folder_of_splits_is_refused(tmp_path):
    write_mds(tmp_path / "train", SHARDS), write_mds(tmp_path / "val", [[7]])
    with pytest.raises(sp.DataError, match=r"several splits.*train/\*\.mds"):
        sp.read_mds(tmp_path)
    assert len(sp.read_mds(tmp_path / "train/*.mds")) == 100


def test_shards_that_streaming_has_unpacked_are_read_once(tmp_path):
    write_mds(tmp_path, SHARDS), write_mds(tmp_path, SHARDS, gz=True)
    (tmp_path / "shard.00002.mds.gz").unlink()
    assert ids(sp.read_mds(tmp_path)) == ids(sp.read_mds(tmp_path / "*")) == list(range(100))
    (tmp_path / "shard.00002.mds").unlink()
    with pytest.raises(sp.DataError, match=r"lists the shard .*00002\.mds\.gz, which is missing"):
        sp.read_mds(tmp_path)


@pytest.mark.parametrize("part", PARTS)
def test_a_cut_or_damaged_shard_is_refused(tmp_path, part):
    shutil.copytree(FOLDER / part, tmp_path / part)
    [path] = (tmp_path / part).glob("shard*")
    data, rows = path.read_bytes(), ids(sp.read_mds(path, columns=["str_int"]), "str_int")
    path.write_bytes(data[:-1])
    with pytest.raises(sp.DataError, match=r"cut off or has changed.*index\.json says"):
        numbers(path.parent)
    for place in (0, 5, len(data) // 2, len(data) - 20)[2 * (part == "gz") :]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x45]) + data[place + 1 :])
        with pytest.raises(sp.DataError, match=path.name):
            assert ids(sp.read_mds(path, columns=["str_int"], on_error="skip"), "str_int") != rows


def test_without_hashes_a_bad_sample_is_named_or_skipped(tmp_path):
    path = write_mds(tmp_path, [range(5)], hashed=False) / "shard.00000.mds"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(sp.DataError, match=r"mds, byte \d+: the column 'text' is no valid str"):
        list(sp.read_mds(tmp_path))
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))
    with pytest.warns(UserWarning, match="the sample has 16 bytes, but its columns 12"):
        assert ids(sp.read_mds(tmp_path, on_error="skip")) == [0, 1, 2, 3]
    with pytest.raises(sp.DataError, match="longer than max_record_bytes=13"):
        list(sp.read_mds(tmp_path, max_record_bytes=13))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"samples": 39}, r"counts 40 samples, but index\.json says 39"),
        ({"samples": 0}, r"counts 40 samples, but index\.json says 0"),
        ({"samples": "many"}, "is damaged, or no index of MDS shards"),
        ({"format": "json"}, "in the format 'json', not 'mds'"),
        ({"column_sizes": [8]}, "don't fit"),
        ({"zip_data": {"basename": "../a.mds.gz", "bytes": 1}}, "outside its folder"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, changes, cause):
    edit_index(write_mds(tmp_path, SHARDS, gz=True), **changes)
    with pytest.raises(sp.DataError, match=cause):
        list(sp.read_mds(tmp_path))


@pytest.mark.parametrize("gz", [False, True])
def test_remote_shards_are_counted_without_a_download(tmp_path, monkeypatch, gz):
    monkeypatch.setattr(mds, "CHUNK_BYTES", 100)
    with http_server(write_mds(tmp_path, SHARDS, gz=gz)) as served:
        pipe = sp.read_mds(f"{served.url}?key=a").shuffle().sharding_filter()
        assert len(pipe) == 100
        assert served.count(path=f"/shard.00000.mds{'.gz' * gz}") == 0
        assert sorted(ids(flat(simulate(pickle.loads(pickle.dumps(pipe)), 2, 2)))) == [*range(100)]


def test_a_bucket(tmp_path):
    write_mds(tmp_path / "train", SHARDS, gz=True)
    with s3_server(tmp_path) as served:
        pipe = sp.read_mds("s3://bucket/train", storage_options=served.options)
        assert ids(pipe) == list(range(100))


def test_an_index_gives_runs_of_remote_or_large_shards(tmp_path, monkeypatch):
    folder = write_mds(tmp_path / "data", SHARDS)
    made = index(folder, folder / "offsets", "--jobs", "1")
    with http_server(folder) as served:
        pipe = sp.read_mds(served.url, index=made).shuffle()
        assert "runs" in pipe.explain()
        assert sorted(ids(pipe)) == list(range(100))
    monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 0)
    for options in ({}, {"index": made}, {"counts": count(folder, tmp_path / "counts.json")}):
        assert ids(sp.read_mds(folder, **options).skip(57)) == list(range(57, 100))


def test_a_scan_may_start_at_any_sample(tmp_path):
    write_mds(tmp_path / "a", [range(40)]), write_mds(tmp_path / "b", [range(40, 50)], gz=True)
    made = index(tmp_path / "?", tmp_path / "offsets", "--jobs", "1")
    assert ids(sp.read_mds(tmp_path / "?", index=made).skip(17)) == list(range(17, 50))


def test_a_split_by_record_is_the_same_compressed_and_with_more_shards(tmp_path):
    def held_out(folder):
        return ids(sp.read_mds(folder).random_split([0.7, 0.3], seed=0, key="record")[1])

    plain = held_out(write_mds(tmp_path / "a", SHARDS))
    more = held_out(write_mds(tmp_path / "b", [*SHARDS, range(100, 150)], gz=True))
    assert (15 < len(plain) < 45, more[: len(plain)]) == (True, plain)


def test_peek(tmp_path, capsys):
    assert main(["peek", str(write_mds(tmp_path, SHARDS, gz=True)), "-n", "2"]) == 0
    text = capsys.readouterr().out
    assert "3 files; 100 records\n" in text
    assert "  {'id': 1, 'text': 'x'}\n\nfields:\n  id: int\n  text: str\n" in text
    assert main(["peek", str(FOLDER)]) == 0
    assert "  pkl: pkl, which columns= must leave out\n" in capsys.readouterr().out


def test_a_state_resumes_at_its_commit_of_the_hub(tmp_path):
    def loader():
        return sp.DataLoader(sp.read_mds("hf://datasets/me/data/train").shuffle(), 10)

    with hub_server() as hub:
        hub.commit("me/data", write_mds(tmp_path / "a/train", SHARDS, gz=True).parent)
        next(batches := iter(first := loader()))
        state, rest = first.state_dict(), [batch["id"].tolist() for batch in batches]
        assert hub.count("api") <= 3
        hub.commit("me/data", write_mds(tmp_path / "b/train", [[7, 8]], gz=True).parent)
        next_run()
        second = loader()
        assert len(second) == 1
        second.load_state_dict(state)
        assert [batch["id"].tolist() for batch in second] == rest
