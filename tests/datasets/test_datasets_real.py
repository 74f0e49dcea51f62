"""The parsers on real files. Hashes of first items are those that torchtext's tests recorded."""

import gzip
import hashlib
import json
import shutil
import struct
from collections import Counter

import pyarrow.parquet
import pytest
import torch
from dataset_archives import publish, tgz, zipped

import shardpipes as sp
from servers import closed_url


@pytest.fixture(autouse=True)
def _no_public_hosts(_isolated, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_MIRROR", closed_url())


@pytest.fixture
def as_published(real_data, tmp_path):
    """A split from the very files that are published, so the catalogue's checksums apply."""

    def read(name, split):
        shutil.copytree(real_data / name, tmp_path / "datasets" / name, dirs_exist_ok=True)
        return list(getattr(sp.datasets, name)(tmp_path, split))

    return read


@pytest.fixture
def repacked(real_data, tmp_path, monkeypatch):
    """A split from real members, put in an archive of the published name."""

    def read(name, split, archive, folder="", **extra):
        members = {
            folder + path.relative_to(real_data / name).as_posix(): path.read_bytes()
            for path in (real_data / name).rglob("*")
            if path.is_file()
        }
        for new, old in extra.items():
            members[folder + new] = members[folder + old] if isinstance(old, str) else old
        if archive:
            members = {archive: (zipped if archive.endswith(".zip") else tgz)(members)}
        publish(monkeypatch, tmp_path / "datasets", name, members)
        return list(getattr(sp.datasets, name)(tmp_path, split))

    return read


def md5(item):
    return hashlib.md5(json.dumps(item).encode()).hexdigest()


@pytest.mark.parametrize(
    ("name", "split", "count", "first"),
    [
        ("UDPOS", "train", 12543, "4ae412a6dd492715b1043d85057ab5a6"),
        ("UDPOS", "valid", 2002, "32b0524ae43937d1c36dcbca1cf4ee61"),
        ("UDPOS", "test", 2077, "c81f4ab7afe76c346680b81ab4cb0b36"),
        ("WikiText2", "valid", 3760, "c3e189c0ef8590f093c38b41bdba5239"),
        ("WikiText2", "test", 4358, "c3e189c0ef8590f093c38b41bdba5239"),
        ("Multi30k", "train", 29000, "51cf1f8f5fd11c9299e1502e3ee3743a"),
        ("Multi30k", "valid", 1014, "496d7eab1215ebf8d40fa530dbf6debb"),
        ("Multi30k", "test", 1000, "5c5a9e6b599a340baf3aaec68dd43b0e"),
    ],
)
def test_published_files(as_published, name, split, count, first):
    items = as_published(name, split)
    # The hashes are from when Multi30k kept its newlines.
    item = [f"{side}\n" for side in items[0]] if name == "Multi30k" else items[0]
    assert (len(items), md5(item)) == (count, first)


def test_cola_keeps_its_first_rows(as_published):
    splits = [as_published("CoLA", split) for split in ("train", "dev", "test")]
    assert list(map(len, splits)) == [8551, 527, 516]
    assert splits[0][0][:2] == ("gj04", 1)


def test_mnist(as_published):
    items = as_published("MNIST", "test")
    assert [label for _, label in items[:5]] == [7, 2, 1, 0, 4]
    images = torch.stack([image for image, _ in items])
    assert (images.shape, images.dtype) == ((10000, 1, 28, 28), torch.uint8)
    ones = images[torch.tensor([label == 1 for _, label in items])].float().mean((0, 1))
    assert ones[:, 14].mean() > 2 * ones[14].mean()  # they stand upright


def test_fashion_mnists_labels(repacked):
    blank = gzip.compress(struct.pack(">4i", 2051, 10000, 28, 28) + bytes(7_840_000))
    items = repacked("FashionMNIST", "test", "", **{"t10k-images-idx3-ubyte.gz": blank})
    assert Counter(label for _, label in items) == dict.fromkeys(range(10), 1000)


@pytest.mark.parametrize(
    ("name", "folder", "hashes"),
    [
        (
            "DBpedia",
            "dbpedia_csv",
            "6639f35b320ce28b049cc0d781fbcec3 48b9dbea275bfafeda43777028224056",
        ),
        (
            "YahooAnswers",
            "yahoo_answers_csv",
            "4de4cb818d91c577c003f8407f7044a4 c78f4e2e02649045b67500fadc0622b3",
        ),
        (
            "AmazonReviewPolarity",
            "amazon_review_polarity_csv",
            "4716fc2a803320fc5e209ddeee668c9a c553d41569a163927dfb8eec9019be36",
        ),
    ],
)
def test_csv_excerpts(repacked, name, folder, hashes):
    for split, first in zip(("train", "test"), hashes.split(), strict=True):
        items = repacked(name, split, f"{folder}.tgz", f"{folder}/")
        assert (len(items), md5(items[0])) == (5, first)


@pytest.mark.parametrize(
    ("name", "archive", "folder", "counts", "types"),
    [
        ("SogouNews", "sogou_news_csv.tgz", "sogou_news_csv/", {"train": 2}, (int, str)),
        ("SST2", "SST-2.zip", "SST-2/", {"dev": 872}, (str, int)),
        ("SST2", "SST-2.zip", "SST-2/", {"test": 1821}, (str,)),
        ("QNLI", "QNLIv2.zip", "QNLI/", {"dev": 5463}, (int, str, str)),
        ("WNLI", "WNLI.zip", "WNLI/", {"dev": 71}, (int, str, str)),
        (
            "MNLI",
            "multinli_1.0.zip",
            "multinli_1.0/",
            {"train": 4, "dev_matched": 4, "dev_mismatched": 4},
            (int, str, str),
        ),
        (
            "STSB",
            "Stsbenchmark.tar.gz",
            "stsbenchmark/",
            {"train": 5749, "dev": 1500, "test": 1379},
            (int, float, str, str),
        ),
    ],
)
def test_real_members(repacked, name, archive, folder, counts, types):
    for split, count in counts.items():
        items = repacked(name, split, archive, folder)
        assert Counter(tuple(map(type, item)) for item in items) == {types: count}


def test_rte_agrees_with_hugging_faces_copy(repacked, real_data):
    items = repacked("RTE", "dev", "RTE.zip", "RTE/", **{"dev.tsv": "resplit-dev.tsv"})
    rows = pyarrow.parquet.read_table(next((real_data / "RTE").glob("*.parquet"))).to_pylist()
    assert len(items) == 139
    # The two files are different cuts of RTE, which share some rows.
    labels = {(row["sentence1"], row["sentence2"]): row["label"] for row in rows}
    assert [labels[item[1:]] == item[0] for item in items if item[1:] in labels] == [True] * 17


def test_squad(repacked):
    items = repacked("SQuAD1", "dev", "", **{"dev-v1.1.json": "xquad.en.json"})
    assert len(items) == 1190
    assert all(context.startswith(texts[0], starts[0]) for context, _, texts, starts in items)
    items = repacked("SQuAD2", "dev", "", **{"dev-v2.0.json": "dev-v2.0-small.json"})
    assert (len(items), sum(item[2:] == ([""], [-1]) for item in items)) == (14, 6)


def test_clips(repacked):
    lists = {"validation_list.txt": b"", "testing_list.txt": b"down/0c40e715_nohash_0.wav\n"}
    items = repacked("SpeechCommands", "train", "speech_commands_v0.02.tar.gz", **lists)
    words = sp.datasets.class_names("SpeechCommands")
    assert [(clip.shape, words[label], *rest) for clip, label, *rest in items] == [
        ((1, 16000), "backward", 16000, "0a2b400e", 0),
        ((1, 16000), "backward", 16000, "0a2b400e", 1),
        ((1, 16000), "down", 16000, "0c540988", 0),
    ]
    ((clip, transcript, *rest),) = repacked(
        "LibriSpeech", "dev-clean", "dev-clean.tar.gz", "LibriSpeech/"
    )
    assert (len(clip), clip.dtype, transcript[:14]) == (1, torch.float32, "MISTER QUILTER")
    assert rest == [16000, 1272, 128104, 0]
