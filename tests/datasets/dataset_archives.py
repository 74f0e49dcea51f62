"""Small archives in each data set's published layout, with the items that they must give."""

import gzip
import hashlib
import io
import json
import lzma
import struct
import tarfile
import zipfile

import numpy as np
import soundfile
import torch
from msgspec.structs import replace
from PIL import Image

from shardpipes.datasets.catalogue import CATALOGUE

N = range(12)
TVT = ("train", "valid", "test")


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def tgz(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(as_bytes(content))
            archive.addfile(info, io.BytesIO(as_bytes(content)))
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def publish(patch, folder, name, files, counts=None):
    """Write `files` to `folder/name`, and give the catalogue their checksums and no public URL."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    sums = {}
    for file, content in files.items():
        (folder / name / file).write_bytes(as_bytes(content))
        sums[file] = f"sha256:{hashlib.sha256(as_bytes(content)).hexdigest()}"
    entry = CATALOGUE[name]
    downloads = [
        replace(one, urls=(), checksum=sums.get(one.name, one.checksum)) for one in entry.files
    ]
    splits = dict.fromkeys(entry.splits, 0) | (counts or {})
    patch.setitem(CATALOGUE, name, replace(entry, files=tuple(downloads), splits=splits))


def plain(item):
    """An item that `==` can compare, types included."""
    if isinstance(item, torch.Tensor):
        return str(item.dtype), tuple(item.shape), item.numpy().tobytes()
    if isinstance(item, tuple | list):
        return type(item)(map(plain, item))
    return item if isinstance(item, str) else repr(item).encode()


def _zhang(folder):
    rows = {s: [(n % 2 + 1, f'{s} "{n}", a\\nb é') for n in N] for s in ("train", "test")}
    texts = {s: "".join(f'"{n % 2 + 1}","{s} ""{n}"",","a\\nb é"\n' for n in N) for s in rows}
    for split in rows:
        rows[split].append((1, "x" * 200_000))
        texts[split] += "1," + "x" * 200_000
    if not folder:
        return {f"{split}.csv": text for split, text in texts.items()}, rows
    return {f"{folder}.tgz": tgz({f"{folder}/{s}.csv": text for s, text in texts.items()})}, rows


def _table(pattern, splits, row, item, *, header="head\n", test=None, pack=None, end=""):
    """`row` and `item` make a line and its item from a number and two texts."""
    members, items = {}, {}
    for split, word in (
        splits.items() if isinstance(splits, dict) else zip(splits, splits, strict=True)
    ):
        make_row, make_item = test if test and split == "test" else (row, item)
        values = [(n, f"{split} {n}", '"open quote') for n in N]
        lines = ("\t".join(map(str, make_row(*value))) + "\n" for value in values)
        members[pattern.format(word)] = header + "".join(lines) + end
        items[split] = [make_item(*value) for value in values]
    if pack:
        members = {pack: (zipped if pack.endswith(".zip") else tgz)(members)}
    return members, items


def _tables():
    tdt = ("train", "dev", "test")
    entailment = ("entailment", "not_entailment")
    three = ("entailment", "neutral", "contradiction")
    unlabelled = (lambda n, a, b: (n, a, b), lambda n, a, b: (a, b))
    yield (
        "CoLA",
        _table(
            "cola_public/raw/{}.tsv",
            {"train": "in_domain_train", "dev": "in_domain_dev", "test": "out_of_domain_dev"},
            lambda n, a, b: (a, n % 2, "*", b),
            lambda n, a, b: (a, n % 2, b),
            header="",
            pack="cola_public_1.1.zip",
        ),
    )
    yield (
        "SST2",
        _table(
            "SST-2/{}.tsv",
            tdt,
            lambda n, a, b: (f"{a} ", n % 2),
            lambda n, a, b: (a, n % 2),
            test=(lambda n, a, b: (n, f"{a} "), lambda n, a, b: (a,)),
            pack="SST-2.zip",
        ),
    )
    yield (
        "MRPC",
        _table(
            "msr_paraphrase_{}.txt",
            ("train", "test"),
            lambda n, a, b: (n % 2, 7, 8, a, b),
            lambda n, a, b: (n % 2, a, b),
            header="\ufeffQuality\n",
        ),
    )
    yield (
        "QQP",
        _table(
            "quora_duplicate_questions.tsv",
            ("all",),
            lambda n, a, b: (n, 1, 2, a, '"two\nlines"', n % 2),
            lambda n, a, b: (n % 2, a, "two\nlines"),
        ),
    )
    yield (
        "STSB",
        _table(
            "stsbenchmark/sts-{}.csv",
            tdt,
            lambda n, a, b: ("g", "f", "y", f"000{n}", n / 4, a, b, *"xy"[: n % 2 * 2]),
            lambda n, a, b: (n, n / 4, a, b),
            header="",
            pack="Stsbenchmark.tar.gz",
        ),
    )
    yield (
        "MNLI",
        _table(
            "multinli_1.0/multinli_1.0_{}.txt",
            ("train", "dev_matched", "dev_mismatched"),
            lambda n, a, b: (three[n % 3], *"pppp", a, b),
            lambda n, a, b: (n % 3, a, b),
            end="-\tp\tp\tp\tp\ta\tb\n",
            pack="multinli_1.0.zip",
        ),
    )
    for name, pack in (("QNLI", "QNLIv2.zip"), ("RTE", "RTE.zip")):
        yield (
            name,
            _table(
                name + "/{}.tsv",
                tdt,
                lambda n, a, b: (n, a, b, entailment[n % 2]),
                lambda n, a, b: (n % 2, a, b),
                test=unlabelled,
                pack=pack,
            ),
        )
    yield (
        "WNLI",
        _table(
            "WNLI/{}.tsv",
            tdt,
            lambda n, a, b: (n, a, "b", n % 2),
            lambda n, a, b: (n % 2, a, "b"),
            test=(lambda n, a, b: (n, a, "b"), lambda n, a, b: (a, "b")),
            pack="WNLI.zip",
        ),
    )


def _lines():
    lines = {s: [f" {s}\u2028{n} \n" for n in N] + [" \n"] for s in TVT}
    text = {split: "".join(lines[split]) for split in TVT}
    stripped = {split: [line.strip() for line in lines[split]] for split in TVT}
    yield "PennTreebank", ({f"ptb.{s}.txt": text[s] for s in TVT}, stripped)
    for size in (2, 103):
        members = {f"wikitext-{size}/wiki.{s}.tokens": text[s] for s in TVT}
        yield f"WikiText{size}", ({f"wikitext-{size}-v1.zip": zipped(members)}, lines)
    bare = [line[:-1] for line in lines["train"]]
    yield "EnWik9", ({"enwik9.zip": zipped({"enwik9": text["train"][:-1]})}, {"all": bare})
    packed = lzma.compress(text["train"].encode())
    yield "CC100", ({"en.txt.xz": packed}, {"all": [("en", line) for line in bare]})

    def tagged(split, gap):
        return "\n".join(f"{split}{gap}A{gap}B\n{n}{gap}C{gap}D\n" for n in N)

    columns = {s: [[[s, str(n)], ["A", "C"], ["B", "D"]] for n in N] for s in TVT}
    both = ("train", "test")
    files = {f"{s}.txt.gz": gzip.compress(tagged(s, " ").encode()) for s in both}
    yield "CoNLL2000Chunking", (files, {s: columns[s] for s in both})
    members = {
        f"en-ud-v2/en-ud-tag.v2.{s.replace('valid', 'dev')}.txt": tagged(s, "\t") for s in TVT
    }
    yield "UDPOS", ({"en-ud-v2.zip": zipped(members)}, columns)


def _imdb():
    members = {"aclImdb/train/unsup/0_0.txt": "no", "aclImdb/train/urls_pos.txt": "no"}
    items = {}
    for split in ("test", "train"):
        for kind in ("pos", "neg"):
            for n in N:
                members[f"aclImdb/{split}/{kind}/{n}_7.txt"] = (
                    f"{split}\x85{kind}{n}".encode() + b"\xff"
                )
        labels = ((1, "neg"), (2, "pos"))
        items[split] = [(label, f"{split}\x85{kind}{n}") for label, kind in labels for n in N]
    return {"aclImdb_v1.tar.gz": tgz(members)}, items


def _squad(version):
    files, items = {}, {}
    for split in ("train", "dev"):
        asked = [
            {"question": f"{n}?", "answers": [{"text": "a", "answer_start": n}] * (n % 3)}
            for n in N
        ]
        document = {"data": [{"paragraphs": [{"context": split, "qas": asked}]}]}
        files[f"{split}-v{version}.json"] = json.dumps(document)
        items[split] = [(split, f"{n}?", ["a"] * (n % 3) or [""], [n] * (n % 3) or [-1]) for n in N]
    return files, items


def _multi30k():
    files = {}
    names = {"training": "train", "validation": "val", "mmt16_task1_test": "./test"}
    for (archive, stem), split in zip(names.items(), TVT, strict=True):
        members = {"./._test.de": b"\x80"}
        for language in ("de", "en"):
            lines = "".join(f"{split} {language} {n} \n" for n in N)
            members[f"{stem}.{language}"] = lines + "\n" * (split != "test")
        files[f"{archive}.tar.gz"] = tgz(members)
    return files, {s: [(f"{s} de {n} ", f"{s} en {n} ") for n in N] for s in TVT}


def iwslt(year, outer, inner, sets):
    members = {}
    for language in ("en", "de"):
        talk = "".join(f" train &amp; {language} {n}\n" for n in N)
        members[f"de-en/train.tags.de-en.{language}"] = f"<url>u</url>\n{talk} </doc>\n"
        for name in ("dev2010", "tst2010", "tst2013", "tst2014"):
            segments = "".join(f"<seg id='{n}'> {name} &amp; {language} {n} </seg>" for n in N)
            xml = f"<mteval><srcset><doc><title>t</title>{segments}</doc></srcset></mteval>"
            members[f"de-en/IWSLT{year}.TED.{name}.de-en.{language}.xml"] = xml
    stems = dict(zip(TVT, ("train &amp;", *(f"{name} &" for name in sets)), strict=True))
    items = {s: [(f"{stem} de {n}\n", f"{stem} en {n}\n") for n in N] for s, stem in stems.items()}
    return {outer: tgz({inner: tgz(members)} if inner else members)}, items


def _cnndm():
    files, items, members = {}, {}, {"cnn": {}, "dailymail": {}}
    for split in ("train", "val", "test"):
        urls = {f"{split} {paper} {n}": paper for paper in members for n in N[:6]}
        files[f"all_{split}.txt"] = "".join(f"{url}\n" for url in reversed(urls))
        for url, paper in urls.items():
            name = f"./{paper}/stories/{hashlib.sha1(url.encode()).hexdigest()}.story"
            members[paper][name] = (
                f" {url}\n\nSaid “So”\n\n@highlight\n\nOne\n\n@highlight\n\nTwo!\n"
            )
        items[split] = [(f"{url} . Said “So”", "One . Two!") for url in urls]
    return files | {f"{paper}_stories.tgz": tgz(members[paper]) for paper in members}, items


def _pictures(seed, shape, count=12):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)
    return [(torch.from_numpy(image), n % 10) for n, image in enumerate(pixels)]


def _mnist():
    files, items = {}, {"train": _pictures(0, (1, 28, 28)), "test": _pictures(1, (1, 28, 28))}
    for stem, rows in zip(("train", "t10k"), items.values(), strict=True):
        pixels = b"".join(image.numpy().tobytes() for image, _ in rows)
        labels = bytes(label for _, label in rows)
        files[f"{stem}-images-idx3-ubyte.gz"] = struct.pack(">4i", 2051, 12, 28, 28) + pixels
        files[f"{stem}-labels-idx1-ubyte.gz"] = struct.pack(">2i", 2049, 12) + labels
    return {name: gzip.compress(data) for name, data in files.items()}, items


def _cifar(classes):
    def records(rows):
        coarse = b"\x13" * (classes == 100)
        return b"".join(coarse + bytes([label]) + image.numpy().tobytes() for image, label in rows)

    train, test = _pictures(2, (3, 32, 32), 15), _pictures(3, (3, 32, 32))
    members = {"cifar-100-binary/train.bin": train, "cifar-100-binary/test.bin": test}
    if classes == 10:
        members = {
            f"cifar-10-batches-bin/data_batch_{n}.bin": train[3 * n - 3 : 3 * n]
            for n in (4, 2, 5, 1, 3)
        }
        members["cifar-10-batches-bin/test_batch.bin"] = test
    archive = tgz({name: records(rows) for name, rows in members.items()})
    return {f"cifar-{classes}-binary.tar.gz": archive}, {"train": train, "test": test}


def _clip(level, kind):
    out = io.BytesIO()
    soundfile.write(out, np.full(20, level, np.int16), 16000, format=kind)
    return out.getvalue(), torch.full((1, 20), level / 32768)


def _speech_commands():
    members, items = {"./_background_noise_/hum.wav": b"no"}, {}
    for number, split in enumerate(TVT):
        rows = {}
        for n in N:
            word, label = ("zero", 34) if n % 2 else ("bed", 1)
            path = f"{word}/{split}_nohash_{n}.wav"
            members[f"./{path}"], waveform = _clip(number * 100 + n, "WAV")
            rows[path] = waveform, label, 16000, split, n
        order = sorted(rows, reverse=split != "train")
        items[split] = [rows[path] for path in order]
        if split != "train":
            members["./validation_list.txt" if split == "valid" else "./testing_list.txt"] = (
                "\n".join(order)
            )
    return {"speech_commands_v0.02.tar.gz": tgz(members)}, items


def _librispeech():
    files, items = {}, {}
    for chapter, split in enumerate(CATALOGUE["LibriSpeech"].splits):
        members, items[split] = {"LibriSpeech/README.TXT": "no"}, []
        for speaker in (9, 10):
            stem = f"LibriSpeech/{split}/{speaker}/{chapter}/{speaker}-{chapter}"
            for n in N[:6]:
                members[f"{stem}-000{n}.flac"], waveform = _clip(speaker * 10 + n, "FLAC")
                items[split].append((waveform, f"SAY {n}", 16000, speaker, chapter, n))
            members[f"{stem}.trans.txt"] = "".join(
                f"{speaker}-{chapter}-000{n} SAY {n}\n" for n in N[:6]
            )
        items[split].sort(key=lambda item: str(item[3]))
        files[f"{split}.tar.gz"] = tgz(members)
    return files, items


def image_folder(folder):
    """Write a folder of images, and return its items."""
    items = []
    for n, (image, _) in enumerate(_pictures(4, (3, 2, 5))):
        path = folder / ("cat", "cat/kitten", "cat-fish")[n // 4] / f"{n:02}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
        items.append((image, n // 8))
    return items


def built():
    """For each data set, its files and the items of each split."""
    folders = {
        "AG_NEWS": "",
        "AmazonReviewFull": "amazon_review_full_csv",
        "AmazonReviewPolarity": "amazon_review_polarity_csv",
        "DBpedia": "dbpedia_csv",
        "SogouNews": "sogou_news_csv",
        "YahooAnswers": "yahoo_answers_csv",
        "YelpReviewFull": "yelp_review_full_csv",
        "YelpReviewPolarity": "yelp_review_polarity_csv",
    }
    return {
        **{name: _zhang(folder) for name, folder in folders.items()},
        **dict(_tables()),
        **dict(_lines()),
        "IMDB": _imdb(),
        "SQuAD1": _squad("1.1"),
        "SQuAD2": _squad("2.0"),
        "Multi30k": _multi30k(),
        "IWSLT2016": iwslt(
            16, "2016-01.tgz", "2016-01/texts/de/en/de-en.tgz", ("tst2013", "tst2014")
        ),
        "IWSLT2017": iwslt(17, "DeEnItNlRo-DeEnItNlRo.tgz", "", ("dev2010", "tst2010")),
        "CNNDM": _cnndm(),
        "MNIST": _mnist(),
        "FashionMNIST": _mnist(),
        "CIFAR10": _cifar(10),
        "CIFAR100": _cifar(100),
        "SpeechCommands": _speech_commands(),
        "LibriSpeech": _librispeech(),
    }
