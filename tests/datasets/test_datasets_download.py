import argparse
import gzip
import lzma
import multiprocessing
import random
import shutil
import time

import pytest
from dataset_archives import publish, tgz, zipped
from msgspec.structs import replace

import shardpipes as sp
from servers import closed_url, http_server, s3_server
from shardpipes.commands.datasets import add_commands
from shardpipes.datasets import archives, download
from shardpipes.datasets.catalogue import CATALOGUE
from shardpipes.storage.cache import cache_root

LINES = [random.Random(n).randbytes(512).hex() for n in range(1024)]
TEXT = "".join(f"{line}\n" for line in LINES)
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    files = {"ptb.train.txt": TEXT, "ptb.valid.txt": "v\n", "ptb.test.txt": "t\n"}
    publish(monkeypatch, tmp_path / "mirror", "PennTreebank", files)
    with http_server(tmp_path / "mirror") as server:
        monkeypatch.setenv("SHARDPIPES_MIRROR", f"{server.url}/")
        yield server


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "datasets/PennTreebank/ptb.train.txt"
    path.parent.mkdir(parents=True)
    return path


def check(root):
    assert list(sp.datasets.PennTreebank(root, "train")) == LINES


def set_urls(monkeypatch, *urls):
    entry = CATALOGUE["PennTreebank"]
    files = tuple(replace(file, urls=urls) for file in entry.files)
    monkeypatch.setitem(CATALOGUE, "PennTreebank", replace(entry, files=files))


def command(*words):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    arguments = parser.parse_args(map(str, words))
    return arguments.run(arguments)


def test_ranks_with_their_own_caches_share_one_transfer(mirror, tmp_path, target, monkeypatch):
    mirror.bytes_per_second, processes = 2 << 20, []
    for number in range(8):
        monkeypatch.setenv("SHARDPIPES_CACHE", str(tmp_path / f"cache{number % 2}"))
        processes.append(FORK.Process(target=check, args=(tmp_path,)))
        processes[-1].start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 8
    assert mirror.requests == [("GET", "/PennTreebank/ptb.train.txt")]
    assert target.read_text() == TEXT


def test_a_killed_download_is_resumed(mirror, tmp_path, target):
    mirror.hold_at = len(TEXT) // 2
    process = FORK.Process(target=check, args=(tmp_path,))
    process.start()
    while process.is_alive() and not any(p.stat().st_size for p in target.parent.glob(".*.part")):
        time.sleep(0.01)
    process.kill()
    process.join()
    assert not target.exists()
    mirror.hold_at = None
    check(tmp_path)
    assert "Range" in mirror.headers[-1]


@pytest.mark.parametrize(
    ("left", "requests"),
    [(TEXT, 0), ("other bytes", 2), (TEXT + "more", 2), ("", 1)],
    ids=["whole", "foreign", "too long", "empty"],
)
def test_whatever_a_kill_left(mirror, tmp_path, target, left, requests):
    target.with_name(f".{target.name}.part").write_text(left)
    check(tmp_path)
    assert mirror.count() == requests


@pytest.mark.parametrize("content", ["", "wrong"])
def test_a_wrong_file_is_replaced_even_over_a_bad_line(mirror, tmp_path, target, content):
    target.write_text(content)
    mirror.cut_off = 2
    check(tmp_path)
    assert target.read_text() == TEXT


def test_a_file_in_a_read_only_root_is_used_as_it_is(mirror, tmp_path, target):
    target.write_text(TEXT)
    target.parent.chmod(0o555)
    check(tmp_path)
    assert (mirror.requests, list(target.parent.iterdir())) == ([], [target])


def test_a_wrong_checksum_is_refused(mirror, tmp_path, target):
    (tmp_path / "mirror/PennTreebank/ptb.train.txt").write_text("<html>quota exceeded</html>")
    with pytest.raises(sp.DataError, match="does not have the published checksum"):
        check(tmp_path)
    assert [path.suffix for path in target.parent.iterdir()] in ([], [".lock"])


def test_hosts_are_tried_in_turn_unless_there_is_a_mirror(mirror, tmp_path, monkeypatch):
    with http_server(tmp_path / "mirror/PennTreebank") as host:
        set_urls(monkeypatch, closed_url(), f"{host.url}/ptb.test.txt", f"{host.url}/ptb.train.txt")
        check(tmp_path / "one")
        assert (mirror.count(), host.count()) == (1, 0)
        monkeypatch.delenv("SHARDPIPES_MIRROR")
        check(tmp_path / "other")
        assert (mirror.count(), host.count()) == (1, 2)


def test_an_outage_is_waited_out_only_if_no_other_host_works(mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDPIPES_MIRROR")
    monkeypatch.setattr(download, "_FIRST_SECONDS", 0)
    sp.configure(retry_seconds=10)
    url, mirror.failing, mirror.failures = f"{mirror.url}/PennTreebank", "down", 1000
    set_urls(monkeypatch, f"{url}/down", f"{url}/ptb.train.txt")
    check(tmp_path / "one")
    assert mirror.count() == 3
    mirror.failing, mirror.failures = "train", 4
    set_urls(monkeypatch, f"{url}/ptb.train.txt", f"{url}/missing")
    check(tmp_path / "other")
    assert mirror.count("GET", "/PennTreebank/missing") == 1


def test_the_folder_is_deleted_mid_download(mirror, tmp_path, target):
    mirror.edit = lambda *_: shutil.rmtree(target.parent) if mirror.count() == 1 else None
    check(tmp_path)
    assert mirror.count() == 2


@pytest.mark.exhaustive
def test_a_mirror_on_s3(mirror, tmp_path, monkeypatch):
    with s3_server(tmp_path / "mirror") as server:
        monkeypatch.setenv("SHARDPIPES_MIRROR", server.url)
        check(tmp_path)
        assert (server.count(), mirror.count()) == (1, 0)


def test_a_damaged_corpus_with_no_checksum_is_an_error(tmp_path, monkeypatch):
    cut = lzma.compress(TEXT.encode())[:-100]
    publish(monkeypatch, tmp_path / "datasets", "CC100", {"yo.txt.xz": cut})
    with pytest.raises(sp.DataError, match=r"yo\.txt\.xz is damaged"):
        list(sp.datasets.CC100(tmp_path, "yo"))


def test_offline_the_error_names_the_url_and_the_path(mirror, tmp_path, target, monkeypatch):
    url = f"{closed_url()}/published.txt"
    set_urls(monkeypatch, url)
    monkeypatch.setenv("SHARDPIPES_MIRROR", closed_url().replace("//", "//me:hunter2@"))
    with pytest.raises(sp.DataError, match=f"Download {url} and put it at {target}") as caught:
        check(tmp_path)
    assert "hunter2" not in str(caught.value)


def test_a_data_set_with_no_source_says_what_to_put_where(tmp_path):
    assert not any(file.urls for file in CATALOGUE["IWSLT2016"].files)
    path = tmp_path / "datasets/IWSLT2016/2016-01.tgz"
    with pytest.raises(sp.DataError, match=f"No public source.*{path}"):
        len(sp.datasets.IWSLT2016(tmp_path, "train"))


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("DBpedia", "dbpedia_csv.tgz", tgz({"d/train.csv": "1,a\n" * 10**5}), "limit"),
        ("RTE", "RTE.zip", zipped({"RTE/train.tsv": "\n" * 10**6}), "limit"),
        ("CoNLL2000Chunking", "train.txt.gz", gzip.compress(b"a\n" * 10**6), "limit"),
        ("DBpedia", "dbpedia_csv.tgz", tgz({"d/._train.csv": ""}), "no member train.csv"),
        ("DBpedia", "dbpedia_csv.tgz", tgz({"d/train.csv": ""}), "no items"),
        ("DBpedia", "dbpedia_csv.tgz", tgz({"d/train.csv": TEXT})[:50], r"dbpedia_csv\.tgz"),
        ("DBpedia", "dbpedia_csv.tgz", tgz({"d/train.csv": "1,a\nb,c"}), r"d/train\.csv.*after 1"),
        ("RTE", "RTE.zip", zipped({"RTE/train.tsv": "h\n0\ta\tb\tmaybe"}), "maybe"),
        ("Multi30k", "training.tar.gz", tgz({"train.de": "a\nb", "train.en": "a"}), "2 lines"),
    ],
    ids=range(9),
)
def test_bad_archives(tmp_path, monkeypatch, name, file, content, message):
    monkeypatch.setattr(archives, "FLOOR_BYTES", 10_000)
    publish(monkeypatch, tmp_path / "datasets", name, {file: content})
    with pytest.raises(sp.DataError, match=message):
        len(getattr(sp.datasets, name)(tmp_path, "train"))
    assert not list(cache_root().glob("records/[!.]*"))


def test_members_are_never_written_out_and_a_wrong_count_raises(tmp_path, monkeypatch):
    files = {"dbpedia_csv.tar.gz": tgz({"../../escaped": "x", "d/train.csv": "1,a"})}
    publish(monkeypatch, tmp_path / "a/datasets", "DBpedia", files, {"train": 2})
    with pytest.raises(sp.DataError, match="1 items, where 2 are published"):
        list(sp.datasets.DBpedia(tmp_path / "a", "train"))
    assert not list(tmp_path.parent.rglob("escaped"))


@pytest.mark.parametrize("size", [0, 8, 4096, 4099])
def test_a_cut_record_file_is_made_again(mirror, size):
    check(None)
    (path,) = cache_root().glob("records/[!.]*")
    path.write_bytes(path.read_bytes()[:size])
    check(None)
    assert path.stat().st_size > size


def test_the_commands(mirror, tmp_path, target, capsys, monkeypatch):
    monkeypatch.setattr(download, "_QUIET_SECONDS", 0)
    assert command("download", "PennTreebank", "--root", tmp_path, "--split", "train") == 0
    printed = capsys.readouterr()
    assert printed.out == f"{target}\n"
    assert "PennTreebank/ptb.train.txt:" in printed.err
    assert command("download", "PennTreebank", "--root", tmp_path) == 0
    check(tmp_path)
    assert mirror.count() == 3
    for words in (["Nope"], ["CC100"], ["IMDB", "--split", "dev"], ["IMDB", "--language", "de"]):
        with pytest.raises(ValueError, match=r"NAME|--"):
            command("download", *words)
    assert command("datasets") == command("datasets", "AG_NEWS") == 0
    listed = capsys.readouterr().out
    assert all(word in listed for word in (*CATALOGUE, "train 120,000", "4 Sci/Tech"))
