"""`sp.datasets.load` gives the rows of `datasets.load_dataset`, which is the oracle here."""

import gzip
import io
import json
import pickle
import re
import wave
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants
from PIL import Image

import datasets
import shardpipes as sp
from file_helpers import tar_bytes
from helpers import flat, run_ranks
from hub_server import STRANGER, TOKEN, hub_server
from shardpipes.cli import main
from shardpipes.datasets.hub import inference, record_formats
from shardpipes.sources.files import opening

load = sp.datasets.load


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def card(**fields):
    return f"---\n{json.dumps(fields)}\n---\n"


def configured(pattern, **options):
    return card(configs=[{"config_name": "default", "data_files": pattern, **options}])


def declared(*features):
    return card(dataset_info={"features": list(features)})


def classes(name, *names):
    return {"name": name, "dtype": {"class_label": {"names": dict(enumerate(names))}}}


def parquet(features=None, **columns):
    table = datasets.Dataset.from_dict(columns, features).data.table if features else None
    pq.write_table(table or pa.table(columns), out := io.BytesIO())
    return out.getvalue()


def arrow(writer, **columns):
    table, out = pa.table(columns), io.BytesIO()
    with writer(out, table.schema) as file:
        file.write_table(table)
    return out.getvalue()


def png(shade):
    Image.new("L", (4, 2), shade).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def wav(frames):
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))
    return out.getvalue()


def npy(values):
    np.save(out := io.BytesIO(), np.array(values))
    return out.getvalue()


def tar(*keys):
    members = {"PNG": png(7), "cls": b"3", "txt": b"cat", "npy": npy([[1.5], [2]]), "bin": b"\0"}
    members["meta.json.gz"] = gzip.compress(b'{"size": [4, 2]}')
    return tar_bytes([(f"{key}.{name}", data) for key in keys for name, data in members.items()])


def written(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def undecoded(feature):
    if isinstance(feature, dict):
        return {name: undecoded(one) for name, one in feature.items()}
    if isinstance(feature, datasets.List):
        return datasets.List(undecoded(feature.feature), feature.length)
    return datasets.Image(decode=False) if isinstance(feature, datasets.Image) else feature


def rows_of(split):
    return list(split.cast(datasets.Features(undecoded(split.features))))


def texts(splits):
    """Unlike equality, the text tells 1 from 1.0 and from True, and shows the order of columns."""
    return {str(name): list(map(repr, rows)) for name, rows in splits.items()}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("oracle"))


def test_clients_that_were_imported_at_collection_reach_no_host():
    assert constants.HF_HUB_OFFLINE
    assert constants.HF_HUB_DISABLE_TELEMETRY
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


NESTED = datasets.Features(
    label=datasets.ClassLabel(names=["no", "yes"]),
    photo=datasets.Image(),
    objects=datasets.List(
        {"kind": datasets.ClassLabel(names=["cat"]), "area": datasets.Value("float32")}
    ),
    grid=datasets.Array2D((1, 2), "int32"),
)
IMAGES = {
    f"{split}/{kind}/{n}.png": png(n) for split in ("train", "test") for n, kind in enumerate("bab")
}
CASES = {
    "parquet": {
        "data/train-00000-of-00002.parquet": parquet(id=[1, 2], text=["a", None]),
        "data/train-00001-of-00002.parquet": parquet(id=[3], text=["c"]),
        "data/held_out-00000-of-00001.parquet": parquet(id=[4], text=[None]),
    },
    "parquet with nested features": {
        "x=1/train.parquet": parquet(
            NESTED,
            label=[1, -1],
            photo=[{"bytes": png(1), "path": "a.png"}, None],
            objects=[[{"kind": 0, "area": 0.1}], []],
            grid=[[[1, 2]], [[3, 4]]],
        )
    },
    "parquet that the card casts": {
        "README.md": declared(
            classes("label", "no", "yes"),
            {"name": "score", "dtype": "float32"},
            {"name": "id", "dtype": "string"},
            {"name": "absent", "dtype": "int64"},
        ),
        "train.parquet": parquet(id=[1, 2], label=["yes", "no"], score=[0.1, 2]),
    },
    "parquet with columns and filters": {
        "README.md": configured("*.parquet", columns=["b"], filters=[["a", ">", 1]]),
        "rows.parquet": parquet(a=[1, 2, 3], b=[4, 5, 6]),
    },
    "arrow": {
        "train.arrow": arrow(pa.ipc.new_stream, id=[1, 2], tags=[["a"], []]),
        "test.arrow": arrow(pa.ipc.new_file, id=[3], tags=[["b"]]),
    },
    "jsonl with missing keys": {
        "train.jsonl": jsonl(
            {"id": 1, "score": 1, "at": "2024-05-01", "box": {"x": 1, "y": [1, 2.5]}},
            {"score": 0.5, "tags": ["a", None], "at": "2024-05-01T10:00:00+02:00", "id": None},
        ),
        "dev.jsonl.gz": gzip.compress(b'{"score": 3, "tags": []}\r\n\r\n'),
    },
    "jsonl with uneven structs": {
        "train.jsonl": jsonl({"turns": [{"role": "user"}, {"role": "tool", "name": "f"}]})
    },
    "jsonl that the card casts": {
        "README.md": declared(
            {"name": "id", "dtype": "string"},
            classes("label", "no", "yes"),
            {"name": "day", "dtype": "date32"},
            {"name": "tags", "sequence": classes("", "O", "B")["dtype"]},
            {"name": "answers", "sequence": [{"name": "start", "dtype": "int32"}]},
        ),
        "train.jsonl": jsonl(
            {"id": 7, "label": "yes", "day": "2024-05-01", "tags": [1], "answers": {"start": [2]}}
        ),
    },
    "json arrays and objects": {
        "train-0.json": json.dumps([{"a": 1}, {"a": 2, "b": "x"}], indent=2),
        "train-1.json": json.dumps({"a": 3, "b": "y"}, indent=2),
        "train-2.json": '{\n"a": 5\n}\n{\n"b": "} {"\n}\n',
        "test.json": jsonl({"a": 4, "b": "z"}),
    },
    "json of texts": {"rows.json": '["a", "b"]'},
    "json with a field": {
        "README.md": configured("rows.json", field="data"),
        "rows.json": json.dumps({"version": 1, "data": [{"q": "why", "n": [1]}, {"q": "how"}]}),
    },
    "csv": {
        "train.csv": '\ufeff,n,x,ok,text,text, gap\r\n0,1,1,True,"a,\nb",NA,1\r\n\r\n'
        '1,2,2.5,false,5" nail,007x,\r\n2,3,,TRUE,"say ""hi""",\r\n',
        "test.csv": ",n,x,ok,text,text, gap\n3,,4,False,t,u,2\n,,,,,,\n",
    },
    "csv with an index": {"train.csv": "a,b\nx,1,2\ny,3,4\n"},
    "csv with an index that counts": {"train.csv": "a,b\n1,x,2\n2,y,4\n3,z,5\n"},
    "tsv": {"train.tsv": "a\tb\n1,5\t2\n\t\n"},
    "csv with options": {
        "README.md": configured(
            "*.csv",
            sep=";",
            decimal=",",
            thousands=".",
            skiprows=2,
            encoding="cp1252",
            na_values=["-"],
            keep_default_na=False,
            true_values=["ja"],
            false_values=["nein"],
            skipinitialspace=True,
            usecols=["name", "preis", "neu"],
        ),
        "rows.csv": 'Titel\n\nname; preis; x; neu\n"Käse; alt"; 1.200,5; 1; ja\n'
        "NA; -; 2; nein\n".encode("cp1252"),
    },
    "csv with no header": {"README.md": configured("*.csv", header=None), "a.csv": "1,a\n2,b\n"},
    "csv with names and plain quotes": {
        "README.md": configured("*.csv", column_names=["n", "text"], delimiter="|", quoting=3),
        "a.csv": '1|"open\n2|b\n',
    },
    "csv with features": {
        "README.md": configured(
            "*.csv", features=[{"name": "zip", "dtype": "string"}, classes("y", "a", "b")]
        ),
        "a.csv": "y,zip\nb,007\na,\n",
    },
    "text": {"train.txt": "one\r\n\r\n two \nthree", "test.txt.gz": gzip.compress(b"four\n")},
    "text with line breaks": {
        "README.md": configured("*.txt", keep_linebreaks=True),
        "a.txt": "one\r\n\ntwo",
    },
    "paragraphs": {
        "README.md": configured("*.txt", sample_by="paragraph"),
        "a.txt": "\n\none\r\ntwo\r\n\r\nthree\n\n\nfour\n\n\n\nfive\n",
    },
    "documents": {
        "README.md": configured("*.txt", sample_by="document"),
        "a.txt": "one\n\ntwo\n",
        "b.txt": "three",
    },
    "tar": {"train/0.tar": tar("a", "in/b"), "test/0.tar": tar("c")},
    "images in class folders": IMAGES | {"train/notes.txt": "no row"},
    "images with no classes": {"a.png": png(1), "b.png": png(2)},
    "images with metadata in csv": {
        "train/metadata.csv": "n,file_name,mask_file_name\n1,b.png,in/a.png\n2,in/a.png,b.png\n",
        **{f"train/{name}.png": png(1) for name in ("in/a", "b", "unused")},
    },
    "images with metadata in jsonl": {
        "metadata.jsonl": jsonl(
            {"file_names": ["a.png", "b.png"], "w": 1},
            {"file_names": ["b.png"], "w": 0.5, "t": "x"},
        ),
        **{f"{name}.png": png(1) for name in "ab"},
    },
    "images with metadata in parquet": {
        "metadata.parquet": parquet(
            file_name=["b.png"], mask_file_name=["a.png"], box=[{"x": [1]}]
        ),
        **{f"{name}.png": png(1) for name in "ab"},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_the_rows_are_those_of_load_dataset(case, tmp_path):
    if case == "images with metadata in csv" and datasets.__version__ < "5":
        pytest.skip("with pandas 3, this version of datasets finds no file_name in a CSV file")
    folder = str(written(tmp_path, CASES[case]))
    oracle = datasets.load_dataset(folder)
    pipes = load(folder)
    expected = {name: rows_of(split) for name, split in oracle.items()}
    assert all(expected.values())
    assert texts(pipes) == texts(expected)
    assert texts(pickle.loads(pickle.dumps(pipes))) == texts(expected)


@pytest.mark.parametrize(
    "case",
    ["parquet", "arrow", "jsonl with missing keys", "csv", "tar", "images with metadata in jsonl"],
)
def test_the_hub_gives_what_its_clone_does(case, tmp_path):
    def comparable(pipe):
        rows = list(pipe.decode())
        count = len(pipe) if pipe._graph.counted else None
        return count, [repr({**row, "__url__": None}) for row in rows]

    local = load(written(tmp_path, CASES[case]), shuffle=True, seed=3)
    with hub_server() as hub:
        hub.commit("me/data", CASES[case])
        remote = load("me/data", shuffle=True, seed=3)
        assert list(remote) == list(local)
        assert list(map(comparable, remote.values())) == list(map(comparable, local.values()))


def test_small_remote_files_are_downloaded_once_and_large_ones_streamed(monkeypatch):
    files = {f"train-{n}.jsonl": jsonl(*({"id": 5 * n + k} for k in range(5))) for n in range(2)}
    with hub_server() as hub:
        hub.commit("me/data", files)
        first, second = (load("me/data", split="train") for _ in range(2))
        assert len(first) == 10
        hub.reset()
        assert second[7] == {"id": 7}
        assert hub.count() == 0
        monkeypatch.setattr(opening, "MOST_INDEXED_BYTES", 10)
        large = load("me/data", split="train")
        assert not large._graph.counted
        assert list(large) == list(first)


def test_a_file_whose_name_has_braces_is_read_as_named():
    names = ["train/a1.jsonl", "train/a2.jsonl", "train/a{1,2}.jsonl", "train/{x,y}/b.jsonl"]
    with hub_server() as hub:
        hub.commit("me/data", {name: jsonl({"id": n}) for n, name in enumerate(names)})
        assert [row["id"] for row in load("me/data", split="train")] == [0, 1, 2, 3]
        for name, ids in {"a{1,2}": [2], "a{2,1}": [1, 0]}.items():
            rows = sp.read_jsonl(f"hf://datasets/me/data/train/{name}.jsonl")
            assert [row["id"] for row in rows] == ids


def test_folders_from_save_to_disk(tmp_path):
    table = datasets.load_dataset(
        str(written(tmp_path / "in", CASES["parquet with nested features"]))
    )
    saved = datasets.DatasetDict(
        train=table["train"].select([1, 0]), extra=table["train"].select([0])
    )
    saved.save_to_disk(tmp_path / "both", num_shards={"train": 2, "extra": 1})
    written(
        tmp_path / "both/train", {"cache-0123456789abcdef.arrow": arrow(pa.ipc.new_stream, a=[1])}
    )
    expected = {name: rows_of(split) for name, split in saved.items()}
    assert texts(load(tmp_path / "both")) == texts(expected)
    one = load(tmp_path / "both/train", split="train")
    assert list(one) == expected["train"]
    assert sp.datasets.class_names(one, "label") == {0: "no", 1: "yes"}
    (tmp_path / "both/dataset_dict.json").write_text("{")
    with pytest.raises(sp.DataError, match="not a whole folder from save_to_disk"):
        load(tmp_path / "both")
    for name in ("state.json", "dataset_info.json"):  # as after an interrupted save
        (tmp_path / "both/extra" / name).unlink()
    with pytest.raises(sp.DataError, match="not a whole folder from save_to_disk"):
        load(tmp_path / "both/extra")


def test_an_uploaded_folder_from_save_to_disk_has_its_saved_rows_and_splits(tmp_path):
    fit, holdout = (datasets.Dataset.from_dict({"id": ids}) for ids in ([0, 1, 2], [3]))
    saved = datasets.DatasetDict(fit=fit, holdout=holdout)
    saved.save_to_disk(tmp_path, num_shards={"fit": 3, "holdout": 1})
    saved.save_to_disk(tmp_path, num_shards={"fit": 2, "holdout": 1})  # The first shards stay.
    written(tmp_path, {"fit/cache-0123456789abcdef.arrow": arrow(pa.ipc.new_stream, indices=[1])})
    with hub_server() as hub:
        hub.commit("me/both", tmp_path)
        splits = {name: list(pipe) for name, pipe in load("me/both").items()}
        assert splits == {"fit": list(fit), "holdout": list(holdout)}
        for name in ("me/one", "me/chosen", "me/cut"):
            hub.commit(name, tmp_path / "fit")
        assert list(load("me/one", split="train")) == list(fit)
        hub.commit("me/chosen", {"README.md": configured("cache-*.arrow")})
        assert list(load("me/chosen", split="train")) == [{"indices": 1}]
        hub.commit("me/cut", {"data-00001-of-00002.arrow": None})
        with pytest.raises(sp.DataError, match=r"00001-of-00002\.arrow', which is missing"):
            load("me/cut")


def test_configs(tmp_path):
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "de")]
    files = {f"{name}/train.jsonl": jsonl({"language": name}) for name in ("en", "de")}
    written(tmp_path, files | {"README.md": card(configs=configs)})
    assert list(load(tmp_path, "de", split="train")) == [{"language": "de"}]
    with pytest.raises(ValueError, match=r"no default config; pass config= one of \['en', 'de'\]"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"no config 'fr'; pass config= one of \['en', 'de'\]"):
        load(tmp_path, "fr")
    with pytest.raises(ValueError, match=r"no split 'train\[:5\]'.*\['train'\].*random_split"):
        load(tmp_path, "en", split="train[:5]")
    configs[1]["default"] = True
    written(tmp_path, {"README.md": card(configs=configs)})
    assert list(load(tmp_path, split="train")) == [{"language": "de"}]


def test_class_names(tmp_path):
    names = sp.datasets.class_names
    photos = load(written(tmp_path / "photos", IMAGES), split="test")
    assert names(photos.decode().batch(2)) == {0: "a", 1: "b"}
    table = load(written(tmp_path / "table", CASES["parquet with nested features"]), split="train")
    assert names(table, "objects.kind") == {0: "cat"}
    with pytest.raises(ValueError, match=r"column= one of \['label', 'objects.kind'\]"):
        names(table)
    with pytest.raises(ValueError, match="different classes"):
        names(photos.concat(table), "label")
    with pytest.raises(ValueError, match=r"a pipe from sp\.datasets\.load"):
        names(sp.source([1]))


def test_decode_knows_the_columns_of_media(tmp_path):
    def first(case, **options):
        return next(
            iter(load(written(tmp_path / case, CASES[case]), split="train").decode(**options))
        )

    assert first("tar")["PNG"].shape == (1, 2, 4)
    assert [one.shape for one in first("images with metadata in jsonl")["images"]] == [
        (1, 2, 4)
    ] * 2
    masked = first("images with metadata in parquet", mask="mask", image_mode="RGB", image_size=2)
    assert (masked["image"].shape, masked["mask"].shape) == ((3, 2, 2), (1, 2, 2))
    table = load(written(tmp_path / "table", CASES["parquet with nested features"]), split="train")
    photo, absent = (row["photo"] for row in table.decode(image_size=2))
    assert (photo.shape, absent) == ((1, 2, 2), None)
    assert table.decode().decode()[0]["photo"].shape == (1, 2, 4)
    assert [row["photo"] for row in table.map(lambda row: {"photo": "x"}).decode()] == ["x", "x"]
    clips = load(
        written(tmp_path / "clips", {"no/a.wav": wav(5), "yes/b.wav": wav(9)}), split="train"
    )
    assert [(row["audio"][0].shape[-1], row["label"]) for row in clips.decode()] == [(5, 0), (9, 1)]


def test_a_path_in_a_row_from_the_hub_is_opened_only_on_request(tmp_path):
    path = str(written(tmp_path, {"own.png": png(9)}) / "own.png")
    files = {
        "README.md": declared({"name": "photos", "list": "image"}),
        "a.jsonl": jsonl({"photos": [path]}),
    }
    with hub_server() as hub:
        hub.commit("me/data", files)
        remote = load("me/data", split="train")
        with pytest.raises(sp.DataError, match=r"only a path.*decode\(image='photos'\)"):
            list(remote.decode())
        local = load(written(tmp_path / "clone", files), split="train")
        for pipe in (remote.decode(image="photos"), local.decode()):
            assert pipe[0]["photos"][0].max() == 9


def test_no_sample_is_repeated_and_no_split_becomes_a_class(tmp_path):
    twice = {"README.md": configured(["*.jsonl", "a.*"]), "a.jsonl": jsonl({"id": 1})}
    assert list(load(written(tmp_path / "twice", twice), split="train")) == [{"id": 1}]
    photos = written(tmp_path / "photos", {"train/a.png": png(1), "test/b.png": png(2)})
    assert [list(row) for row in load(photos, split="test")] == [["image"]]


def test_a_comma_at_the_end_of_each_row_shifts_no_column(tmp_path):
    pipe = load(written(tmp_path, {"a.csv": "a,b\nx,1,\ny,2,\n"}), split="train")
    assert texts({"": pipe}) == texts({"": [{"a": "x", "b": 1}, {"a": "y", "b": 2}]})


def test_a_split_by_record_keeps_its_media_when_files_are_added(tmp_path):
    def held_out():
        rows = load(tmp_path, split="train").random_split([0.5, 0.5], seed=0, key="record")[1]
        return {row["image"]["path"] for row in rows}

    written(tmp_path, {f"{n}.png": b"" for n in range(1, 20)})
    before = held_out()
    written(tmp_path, {"0.png": b""})
    assert before == held_out() - {str(tmp_path / "0.png")} != set()


def test_json_that_differs_from_its_beginning_keeps_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_JSON_BYTES", 1)
    rows = [{"n": 1, "at": "2024-05-01"}, {"n": 1.5, "at": "never", "late": [1]}]
    pipe = load(written(tmp_path, {"0.jsonl": "", "1.jsonl": jsonl(*rows)}), split="train")
    assert list(pipe) == [{"n": 1, "at": datetime(2024, 5, 1)}, rows[1]]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_paragraphs_do_not_depend_on_where_reads_end(size):
    stream = io.BytesIO(b"ab\r\n\r\nc\r\nd\r\r\n\ne\n\n\n\nf")
    chunks = record_formats.Passages(100, "utf-8", record_formats.BLANK_LINE).scan(
        lambda _: stream.read(size), 0, None
    )
    assert flat([chunk.records(slice(None)) for chunk in chunks]) == [
        b"ab",
        b"c\r\nd",
        b"\ne",
        b"f",
    ]


def zipped(name, content):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return out.getvalue()


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "a", "b.txt": POINTER}, r"b\.txt is a Git LFS pointer.*git lfs pull"),
        ({"a.csv": POINTER}, "Git LFS pointer"),
        ({"a.parquet": POINTER}, "Git LFS pointer"),
        ({"README.md": "Nothing yet."}, "no data files of a known kind"),
        ({"a.xml": "<a/>"}, "format 'xml'.*pass the split to sp.source"),
        ({"a.zip": zipped("a.csv", "a\n1\n")}, "zip archive a.zip"),
        ({"README.md": configured("*.csv", comment="#"), "a.csv": "a\n1\n"}, "sets comment='#'"),
        ({"README.md": configured("*.csv", sep="::"), "a.csv": "a\n1\n"}, "one ASCII character"),
        ({"README.md": configured("../*.csv"), "../a.csv": "a\n1\n"}, "a data file outside itself"),
        ({"README.md": configured("gone.csv"), "a.csv": "a\n1\n"}, r"gone\.csv"),
        ({"README.md": "---\nconfigs: [\n---\n", "a.csv": "a\n1\n"}, "datasets can't"),
        ({"a.jsonl": '{"a": 1}\n{"a": \n'}, r"a\.jsonl, line 2: invalid JSON"),
        ({"a.csv": "a,b\n1,2\n3,4,5\n"}, r"a\.csv, line 3: the row has 3 fields"),
        (
            {"train.csv": "a\n1\n", "test.csv": "a\nx\n"},
            r"test\.csv, line 2: the column 'a' is int64",
        ),
        ({"README.md": declared(classes("y", "a")), "a.csv": "y\nb\n"}, "line 2: 'y' is 'b'"),
        (
            {"a.png": png(1), "metadata.jsonl": jsonl({"file_name": "../a.png"})},
            "not a path inside",
        ),
        ({"a.png": png(1), "metadata.csv": "name\na.png\n"}, "file_name"),
    ],
)
def test_errors_name_the_cause(files, message, tmp_path):
    with pytest.raises(sp.DataError, match=message):
        texts(load(written(tmp_path / "data", files)))


def test_names_that_are_no_data_set(tmp_path):
    with pytest.raises(sp.DataError, match="there is no folder"):
        load(tmp_path / "absent")
    with pytest.raises(sp.DataError, match=r"to a reader such as sp\.read_parquet"):
        load(written(tmp_path, {"a.csv": "a\n1\n"}) / "a.csv")
    with pytest.raises(ValueError, match="revision= is for a data set on the Hub"):
        load(tmp_path, revision="main")


def test_scripts_are_never_run_and_partial_conversions_never_read(tmp_path):
    script = {"data.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "a.csv": "a\n1\n"}
    with pytest.raises(sp.DataError, match=r"never runs one\. Move the script"):
        load(written(tmp_path / "data", script))
    folders = ["en/train", "en/validation_matched", "en/other", "de/partial-train"]
    converted = {f"{name}/0000.parquet": parquet(at=[name]) for name in folders}
    with hub_server() as hub:
        hub.commit("me/data", script)
        hub.commit("me/data", converted, ref=(revision := "refs/convert/parquet"))
        with pytest.raises(sp.DataError, match=f"never runs one. Pass revision='{revision}'"):
            load("me/data")
        with pytest.raises(ValueError, match=r"no default config.*\['de', 'en'\]"):
            load("me/data", revision=revision)
        splits = load("me/data", "en", revision=revision)
        assert {name: list(pipe) for name, pipe in splits.items()} == {
            name[3:]: [{"at": name}] for name in folders[:3]
        }
        with pytest.raises(sp.DataError, match="partial conversion"):
            load("me/data", "de", split="train", revision=revision)
    assert not (tmp_path / "ran").exists()


def test_repositories_that_refuse(monkeypatch):
    with hub_server() as hub:
        hub.commit("me/data", {"README.md": "Terms.", "train.csv": "a\n1\n"})
        with pytest.raises(sp.DataError, match=r"me/absent.*private"):
            load("me/absent")
        with pytest.raises(sp.DataError, match="revision 'v9'"):
            load("me/data", revision="v9")
        hub.repos["me/data"].gated = True
        with pytest.raises(sp.DataError, match=r"gated.*HF_TOKEN"):
            load("me/data")
        monkeypatch.setenv("HF_TOKEN", STRANGER)
        with pytest.raises(sp.DataError, match=r"gated.*access"):
            load("me/data")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert list(load("me/data", split="train")) == [{"a": 1}]


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "png"])
def test_ranks_and_workers_get_each_row_once_and_resume_on_another_layout(kind):
    table = "id,file_name\n" + "".join(f"{n},{n % 2}.png\n" for n in range(24))
    files = {
        "csv": {"a.csv": table},
        "csv.gz": {"a.csv.gz": gzip.compress(table.encode())},
        "png": {"metadata.csv": table, "0.png": png(0), "1.png": png(1)},
    }[kind]

    def loader(workers):
        pipe = load("me/data", split="train").decode()
        return sp.DataLoader(pipe, batch_size=4, shuffle=True, num_workers=workers)

    def first_step(rank):
        batches = iter(data := loader(2))
        return next(batches)["id"].tolist(), data.state_dict()

    with hub_server() as hub:
        hub.commit("me/data", files)
        (one, state), (other, _) = run_ranks(2, first_step)
        (rest := loader(0)).load_state_dict(state)
        ids = one + other + torch.cat([batch["id"] for batch in rest]).tolist()
    assert sorted(ids) == list(range(24)) != ids


@pytest.mark.parametrize("case", ["csv", "parquet that the card casts", "images in class folders"])
def test_it_is_a_prebuilt_data_set(case, tmp_path):
    pipe = load(written(tmp_path, CASES[case]), split="train", shuffle=True)
    assert "exactly once: yes" in pipe.explain().lower()
    assert sp.audit(pipe, world_size=2, num_workers=2).ok
    with pytest.raises(sp.PipeOrderError, match="prebuilt"):
        pipe.shuffle()


ROWS = [{"id": n, "file_name": f"{n}.png"} for n in range(12)]
STORED = {
    "json": {"a.jsonl": jsonl(*ROWS)},
    "csv": {"a.csv": "id\n" + "".join(f"{n}\n" for n in range(12))},
    "text": {"a.txt": "".join(f"{n}\n" for n in range(12))},
    "media": {row["file_name"]: b"" for row in ROWS},
    "metadata": {"metadata.jsonl": jsonl(*ROWS), "0.png": b""},
}


def stored_loader(case, folder):
    def number(row):
        return int(row["id"] if "id" in row else row.get("text") or Path(row["image"]["path"]).stem)

    pipe = load(written(folder, STORED[case]), split="train", shuffle=True, seed=1)
    return sp.DataLoader(pipe.map(number), batch_size=4)


@pytest.mark.parametrize("case", STORED)
def test_a_stored_state_resumes_in_its_order(case, tmp_path):
    saved = json.loads((Path(__file__).parents[1] / "fixtures/state_load.json").read_text())[case]
    (loader := stored_loader(case, tmp_path)).load_state_dict(saved["state"])
    assert [batch.tolist() for batch in loader] == saved["rest"]


def test_peek(tmp_path, monkeypatch, capsys):
    def peek(*arguments):
        assert main(["peek", *arguments]) == 0
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "de")]
    files = {
        f"{name}/{split}.csv": f"n,at\n1,{name}\n"
        for name in ("en", "de")
        for split in ("train", "test")
    }
    with hub_server() as hub:
        commit = hub.commit("me/data", files | {"README.md": card(configs=configs)})
        lines = peek("me/data")
        assert lines[:4] == [
            "sp.datasets.load('me/data', 'en', split='train')",
            f"commit: {commit}",
            "configs: en, de",
            "splits: train (1 file), test (1 file)",
        ]
        assert {"  {'n': 1, 'at': 'en'}", "  n: int64"} <= {*lines}
        assert "  {'n': 1, 'at': 'de'}" in peek("me/data", "--config", "de", "--split", "test")
    written(tmp_path / "photos", IMAGES)
    assert "  label: int, one of 2 classes: a, b" in peek("photos")
    for case in ("parquet", "arrow"):
        written(tmp_path / case, CASES[case])
        assert any(line.startswith("  {'id': 2, ") for line in peek(case, "--split", "train"))
    assert peek("arrow")[0] == "sp.datasets.load('arrow', split='train')"
    assert peek("arrow/train.arrow")[0].startswith("read_arrow(")
    written(tmp_path / "odd", {"README.md": configured("*.csv", comment="#"), "a.csv": "a\n1\n"})
    assert peek("odd")[0].startswith("read_csv(")
    assert main(["peek", "photos/absent"]) == 2
    assert "Hub" not in capsys.readouterr().err


def test_a_reader_of_several_splits_names_load(tmp_path):
    with pytest.raises(sp.DataError, match=r"several splits.*sp\.datasets\.load"):
        sp.read_csv(written(tmp_path, CASES["csv"]))


def test_the_examples_of_the_docs():
    page = (Path(__file__).parents[2] / "docs/datasets.md").read_text()
    reviews = jsonl(*({"text": f"review {n}", "label": n % 2} for n in range(100)))
    names = {"__name__": "__main__"}
    with hub_server() as hub:
        hub.commit("owner/reviews", {"train.jsonl": reviews})
        hub.commit("owner/pets", {"train/cat/0.png": png(0), "train/dog/0.png": png(9)})
        exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), names)
        assert [int(text[7:]) % 2 for text in names["texts"]] == names["labels"].tolist()
        assert len({row["text"] for row in [*names["train"], *names["valid"]]}) == 100
        assert 0 < len(names["valid"]) == 100 - len(names["train"]) < 20
        assert [row["image"].shape for row in names["pets"]] == [(3, 224, 224)] * 2
        assert names["names"] == {0: "cat", 1: "dog"}
