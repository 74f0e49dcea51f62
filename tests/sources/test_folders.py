"""Which files a reader takes from a folder, and which folders it refuses, local or remote."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from servers import http_server, s3_server
from shardpipes.cli import main


@pytest.fixture(params=["local", "http"])
def top(request, tmp_path):
    """The path or URL of `tmp_path`."""
    if request.param == "local":
        yield str(tmp_path)
    else:
        with http_server(tmp_path) as server:
            yield server.url


def put(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())


def write(folder, names):
    """Each file holds its own name, as a line of JSON."""
    for name in names.split():
        put(folder, name, json.dumps(name) + "\n")


def globs_in(read, location, cause, **options):
    """The globs that the reader's error shows."""
    with pytest.raises(sp.DataError, match=cause) as caught:
        read(location, **options)
    return re.findall(r"'([^' ]*\*[^' ]*)'", str(caught.value))


# The files of the split that the error shows, those of the others, and the glob.
SPLITS = [
    ("train-00000-of-00002.jsonl train-00001-of-00002.jsonl", "test-0.jsonl", "train-*.jsonl"),
    ("train-0-of-1-a09b74b3ef9c3b56.jsonl", "test-0-of-1-8c7c51afc6d45980.jsonl", "train-*.jsonl"),
    ("c4-train.00000-of-01024.json.gz", "c4-validation.0-of-8.json.gz", "c4-train*.json.gz"),
    ("train/a.jsonl train/b.jsonl", "test/c.jsonl", "train/*.jsonl"),
    ("train/x/0.jsonl", "val.jsonl", "train/**/*.jsonl"),
    ("de/train.jsonl en/train.jsonl", "en/dev.jsonl", "*/train*.jsonl"),
    ("train2014/a.jsonl train2017/a.jsonl", "val2017/a.jsonl", "train*/*.jsonl"),
    ("train.jsonl train.jsonl.gz", "validation_matched.jsonl", "train*.jsonl*"),
    ("Training_data/a.jsonl", "Test_data/a.jsonl", "Training_data/*.jsonl"),
    ("1_train_sft.jsonl 2_train_sft.jsonl", "1_test_sft.jsonl", "*_train*.jsonl"),
    ("valid.jsonl", "eval.jsonl", "valid*.jsonl"),
]


@pytest.mark.parametrize(("one", "others", "pattern"), SPLITS)
def test_several_splits_are_refused_with_globs_that_work(tmp_path, one, others, pattern):
    write(tmp_path, f"{one} {others}")
    first, everything = globs_in(sp.read_jsonl, tmp_path, "several splits")
    assert first == f"{tmp_path}/{pattern}"
    assert list(sp.read_jsonl(first)) == one.split()
    assert list(sp.read_jsonl(everything)) == sorted(f"{one} {others}".split())


@pytest.mark.parametrize(
    "names",
    [
        "train-0.jsonl train-1.jsonl",
        "test.jsonl extra.jsonl",
        "pretrain.jsonl latest.jsonl contest.jsonl interval.jsonl devices.jsonl",
        "train_times.jsonl test_scores.jsonl",
        "night_train.jsonl blood_test.jsonl",
        "split=train/train-0.jsonl split=test/test-0.jsonl",
        "train/test.jsonl train/a.jsonl",
        "train.jsonl training/a.jsonl",
    ],
)
def test_other_names_with_such_words_are_read(tmp_path, names):
    write(tmp_path / "train" / "test", names)
    assert list(sp.read_jsonl(tmp_path / "train" / "test")) == sorted(names.split())


def test_every_reader_refuses_splits(tmp_path, top):
    readers = {
        "jsonl": sp.read_jsonl,
        "json": sp.read_json,
        "csv": sp.read_csv,
        "tar": sp.read_tar,
        "txt": sp.read_lines,
        "parquet": sp.read_parquet,
        "bin": lambda paths: sp.read_tokens(paths, 2, "uint16"),
    }
    for suffix, read in readers.items():
        write(tmp_path / suffix, f"train.{suffix} val.{suffix}")
        shown = globs_in(read, f"{top}/{suffix}", "several splits")
        assert shown[0] == f"{top}/{suffix}/train*.{suffix}"
    np.arange(4, dtype="uint16").tofile(tmp_path / "bin/train.bin")
    assert len(readers["bin"](f"{top}/bin/train*.bin")) == 2


def test_splits_that_are_named_are_read_and_indexed_together(tmp_path):
    write(tmp_path, "d/train/a.jsonl d/test/b.jsonl")
    for paths in (tmp_path / "d/*", tmp_path / "d/{train,test}", sorted(tmp_path.glob("d/*"))):
        assert len(sp.read_jsonl(paths)) == 2
    assert main(["count", f"{tmp_path}/d", "-o", f"{tmp_path}/counts.json"]) == 0
    assert len(sp.read_jsonl(tmp_path / "d/train", counts=tmp_path / "counts.json")) == 1


@pytest.mark.parametrize(
    "stray",
    ["b.jsonl.1", "a-0.jsonl.1", "a-0.jsonl-2026.gz", "b.jsonl.part", "sub/part-00001", "a-1.zip"],
)
def test_a_file_that_looks_like_more_data_is_refused(tmp_path, top, stray):
    write(tmp_path, f"a-0.jsonl {stray}")
    [pattern] = globs_in(sp.read_jsonl, f"{top}/", f"look like data.*{stray}")
    assert list(sp.read_jsonl(pattern)) == ["a-0.jsonl"]


def test_files_of_other_kinds_are_left_out(tmp_path, top):
    write(tmp_path, "a.jsonl a.jsonl.bak a.jsonl~ b.jsonl.md5 notes.txt plot-1.png VERSION")
    write(tmp_path, "_staging/c.jsonl.1 .cache/d.jsonl.incomplete")
    put(tmp_path, "done-0", "")
    assert list(sp.read_jsonl(f"{top}/")) == ["a.jsonl"]


def test_numbered_files_that_accompany_the_data_are_left_out(tmp_path):
    write(tmp_path, "0.json 0.jpg 1.jpg 1.log CC0 blobs/0001 images/2.png")
    assert list(sp.read_jsonl(tmp_path)) == ["0.json"]


def test_every_suffix_and_compression_of_a_format_is_read(tmp_path):
    write(tmp_path, names := "0.jsonl 1.ndjson 2.JSON 3.jsonl.gz")
    assert list(sp.read_jsonl(tmp_path)) == names.split()


def test_lines_leave_out_the_folders_own_notes(tmp_path, top):
    data = "license-plates.txt log.md sub/README.md"
    write(tmp_path, f"{data} README.md LICENSE SHA256SUMS sub/a.md5")
    assert list(map(json.loads, sp.read_lines(f"{top}/"))) == data.split()
    assert list(sp.read_lines(f"{top}/sub/*.md")) == ['"sub/README.md"']


def test_objects_among_objects_are_data_and_only_one_is_looked_into(tmp_path):
    names = ["about.json", *(f"{number}/index.json" for number in range(5))]
    for name in names:
        put(tmp_path, name, json.dumps({"page": name}))
    with http_server(tmp_path) as served:
        pipe = sp.read_jsonl(f"{served.url}/")
        assert sum(asked[0] == "GET" and ".json" in asked[1] for asked in served.requests) == 2
        assert [row["page"] for row in pipe] == sorted(names)


def test_descriptions_are_left_out(tmp_path, top, monkeypatch):
    write(tmp_path, "a.jsonl")
    monkeypatch.chdir(tmp_path)
    assert main(["count", "."]) == 0
    put(tmp_path, "dataset_infos.json", '{"default": {"description": ""}}')
    put(tmp_path, "metadata.json", '{\n  "source": "web"\n}\n')
    assert list(sp.read_jsonl(f"{top}/")) == ["a.jsonl"]
    assert list(sp.read_lines(f"{top}/")) == ['"a.jsonl"']
    assert list(sp.read_jsonl(f"{top}/dataset_*")) == [{"default": {"description": ""}}]


def test_data_under_the_name_of_a_description_is_read(tmp_path):
    write(tmp_path / "lines", "a.jsonl")
    put(tmp_path, "lines/index.json", '{"n": 1}\n{"n": 2}\n')
    put(tmp_path, "lines/word_counts.json", '{"n": 3}\n')
    assert list(sp.read_jsonl(tmp_path / "lines")) == ["a.jsonl", {"n": 1}, {"n": 2}, {"n": 3}]
    put(tmp_path, "lines/meta.json", f'{{"n": 4{" " * 70_000}}}\n{{"n": 5}}\n')
    assert len(sp.read_jsonl(tmp_path / "lines")) == 6
    put(tmp_path, "alone/metadata.json", '{"images": [1, 2]}')
    assert list(sp.read_json(tmp_path / "alone", field="images")) == [1, 2]


@pytest.mark.parametrize("read", [sp.read_jsonl, sp.read_lines])
def test_a_folder_of_another_format_is_named(tmp_path, read):
    put(tmp_path, "index.json", '{"shards": [{"format": "mds"}], "version": 2}')
    write(tmp_path, "shard.00000.mds")
    with pytest.raises(sp.DataError, match=r"index\.json is the index of MosaicML's MDS"):
        read(tmp_path)


def written(folder, count=60):
    rows = sp.source(range(count)).map(lambda n: {"n": 1 // (60 - n) + n})
    return sp.write(rows, folder / "d/x y/{:02}.jsonl", max_bytes=200)


def test_an_unfinished_job_is_refused(tmp_path, top):
    with pytest.raises(ZeroDivisionError):
        written(tmp_path, 61)
    globs_in(sp.read_jsonl, f"{top}/d", r"has not finished .*/d/x y/\{\}\.jsonl")
    assert 0 < len(list(sp.read_jsonl(f"{top}/d/*/*.jsonl"))) < 60


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(Path.unlink, "is missing"), (lambda path: path.write_text(""), "0 bytes")],
)
def test_a_lost_shard_is_refused(tmp_path, top, damage, cause):
    last = Path(written(tmp_path)[-1])
    lost = len(last.read_text().splitlines())
    assert len(list(sp.read_jsonl(f"{top}/d"))) == 60
    damage(last)
    globs_in(sp.read_jsonl, f"{top}/d", f"{last.name}, .* {lost} samples, .*{cause}")
    assert len(list(sp.read_jsonl(f"{top}/d/*/*.jsonl"))) == 60 - lost


def test_a_job_that_was_compressed_or_given_up_is_no_loss(tmp_path):
    first, *rest = map(Path, written(tmp_path))
    put(first.parent, f"{first.name}.gz", first.read_text())
    first.unlink()
    assert len(list(sp.read_jsonl(tmp_path))) == 60
    for path in rest:
        path.unlink()
    assert 0 < len(list(sp.read_jsonl(tmp_path))) < 60


def table(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"file": [name]}), folder / name)


def commit(folder, number, *actions):
    put(folder, f"t/_delta_log/{number:020}.json", "\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize(
    "change",
    [
        [{"remove": {"path": "k=1/a.parquet"}}],
        [{"add": {"path": "k=1/a.parquet", "deletionVector": {"cardinality": 1}}}],
    ],
)
def test_a_delta_table_is_read_only_while_all_its_files_are_live(tmp_path, top, change):
    for number, name in enumerate(["k=1/a.parquet", "k=2/b.parquet"]):
        table(tmp_path / "t", name)
        commit(tmp_path, number, {"commitInfo": {}}, {"add": {"path": name}})
    assert len(sp.read_parquet(f"{top}/t")) == 2
    commit(tmp_path, 2, *change)
    for folder in ("/", "/t", "/t/k=1"):
        globs_in(sp.read_parquet, top + folder, rf"Delta.*DeltaTable\('{top}/t'\)\.file_uris")
    assert len(sp.read_parquet(f"{top}/t/k=2")) == 1


@pytest.mark.parametrize(("live", "deletes"), [(1, 0), (2, 1)])
def test_an_iceberg_table_is_read_only_while_all_its_files_are_live(tmp_path, top, live, deletes):
    def version(number, live, deletes):
        summary = {"total-data-files": str(live), "total-delete-files": str(deletes)}
        snapshots = [{"snapshot-id": 7, "summary": summary}]
        text = json.dumps({"current-snapshot-id": 7, "snapshots": snapshots})
        put(tmp_path, f"t/metadata/v{number}.metadata.json", text)

    table(tmp_path, "t/data/k=1/a.parquet")
    table(tmp_path, "t/data/k=2/b.parquet")
    version(9, 2, 0)
    folders = [f"{top}/t", f"{top}/t/data", f"{top}/t/data/k=1"]
    assert [len(sp.read_parquet(folder)) for folder in folders] == [2, 2, 1]
    version(10, live, deletes)
    for folder in folders:
        globs_in(sp.read_parquet, folder, r"Iceberg.*v10\.metadata\.json.*plan_files")


def test_a_hudi_table_is_refused(tmp_path, top):
    table(tmp_path, "t/p/a.parquet")
    write(tmp_path, "t/.hoodie/hoodie.properties t/p/.hoodie_partition_metadata")
    for folder in ("t", "t/p"):
        [pattern] = globs_in(sp.read_parquet, f"{top}/{folder}", "Hudi")
        assert len(sp.read_parquet(pattern)) == 1


@pytest.mark.exhaustive
def test_the_rules_hold_on_s3(tmp_path):
    Path(written(tmp_path)[1]).unlink()
    write(tmp_path, "splits/train/a.jsonl splits/test/a.jsonl stray/a.jsonl stray/b.jsonl.1")
    table(tmp_path, "t/a.parquet")
    commit(tmp_path, 0, {"remove": {"path": "a.parquet"}})
    with s3_server(tmp_path) as s3:
        for folder, cause in {"d": "is missing", "splits": "splits", "stray": "look like"}.items():
            globs_in(sp.read_jsonl, f"{s3.url}/{folder}", cause, storage_options=s3.options)
        globs_in(sp.read_parquet, f"{s3.url}/t", "Delta", storage_options=s3.options)
