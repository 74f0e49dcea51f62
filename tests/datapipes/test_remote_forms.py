"""URLs, and caching on disk what comes from them."""

import gzip
import hashlib
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import cloudpickle
import pytest
from torch.utils.data import DataLoader

import shardpipes as sp
import shardpipes.datapipes as dp
from file_helpers import tar_bytes
from helpers import flat, run_ranks, simulate
from servers import http_server, s3_server
from shardpipes.datapipes.files import remote
from shardpipes.datapipes.iter import FileLister, FileOpener, HttpReader, IterableWrapper
from shardpipes.storage import single_url
from shardpipes.testing import assert_resumable

FORMAT_1 = Path(__file__).parents[1] / "fixtures/on_disk_cache_format_1"
MEMBERS = [(f"{n}.txt", b"%d\n%d\n" % (2 * n, 2 * n + 1)) for n in range(3)]
ARCHIVE = gzip.compress(tar_bytes(MEMBERS))


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    for name, content in [*MEMBERS, ("all.tgz", ARCHIVE)]:
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def server(site):
    with http_server(site) as served:
        yield served


def urls(server, *names):
    return IterableWrapper([f"{server.url}/{name}" for name in names])


def numbers(files):
    return files.readlines(return_path=False).map(int)


@pytest.mark.parametrize("streamed", [False, True])
def test_http(server, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(single_url, "_TAKEN_WHOLE_BYTES", 0)
    options = {"auth": ("me", "p%41:w"), "headers": {"X-Key": "k"}, "allow_redirects": True}
    pipe = HttpReader(urls(server, "0.txt?v=*"), timeout=5, **options)
    assert (len(pipe), server.requests) == (1, [])
    assert list(pipe.readlines()) == [(f"{server.url}/0.txt?v=*", line) for line in (b"0", b"1")]
    assert server.count() == 1
    sent = {(headers["Authorization"], headers["X-Key"]) for headers in server.headers}
    assert sent == {("Basic bWU6cCU0MTp3", "k")}
    members = dp.iter.OnlineReader(urls(server, "all.tgz")).load_from_tar()
    assert list(numbers(members)) == list(range(6))
    assert not os.listdir(os.environ["SHARDPIPES_CACHE"])


def test_http_replies_of_other_kinds(server, site):
    [(_, page)] = urls(server, "").read_from_http().read_from_stream()
    assert b"0.txt" in page
    server.edit = lambda method, headers: headers.update({"Content-Encoding": "gzip"})
    (site / "kept").write_bytes(gzip.compress(b"7"))
    assert list(numbers(urls(server, "kept").read_from_http())) == [7]
    server.ranges = False
    server.edit = lambda _, headers: headers.update({"Content-Length": None, "Connection": "close"})
    assert list(numbers(urls(server, "1.txt").read_from_http())) == [2, 3]


def test_http_failures(server):
    pipe = urls(server, "0.txt", "gone?token=secret", "1.txt")
    with pytest.raises(sp.DataError, match="gone: HTTP Error 404"):
        list(pipe.read_from_http())
    skipping = pipe.read_from_remote(skip_on_error=True)
    with pytest.warns(sp.ShardpipesWarning, match="skipped.*gone: .*404"):
        assert list(numbers(skipping)) == [0, 1, 2, 3]
    assert len(skipping) == 3
    server.latency = 0.5
    with pytest.raises(sp.DataError, match="Timeout"):
        list(pipe.read_from_http(timeout=0.02))


def test_http_refuses_what_it_cannot_honour():
    pipe = IterableWrapper(["a.txt"])
    for options, remedy in (
        ({"params": {"a": 1}}, "query in the URL"),
        ({"verify": False}, "SSL_CERT_FILE"),
        ({"allow_redirects": False}, "requests in a map"),
        ({"auth": object()}, r"\(user, password\)"),
    ):
        with pytest.raises(TypeError, match=remedy):
            pipe.read_from_http(**options)
    with pytest.raises(ValueError, match="not an HTTP URL"):
        list(pipe.read_from_http())


def test_the_fsspec_forms_read_http_with_the_same_client(server, tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.get_filesystem_class", None)
    options = {"headers": {"X-Key": "1"}}
    listed = IterableWrapper([server.url]).list_files_by_fsspec("[01].txt", **options)
    assert list(numbers(listed.open_files_by_fsspec(**options))) == [0, 1, 2, 3]
    server.edit = lambda method, headers: (
        headers.update({"Content-Length": len(body)}) or (method == "GET" and body)
    )
    body, unpack = gzip.compress(b"7\n"), {"compression": "gzip"}
    opened = urls(server, "0.txt").open_files_by_fsspec(kwargs_for_open=unpack, **options)
    assert list(numbers(opened)) == [7]
    assert {sent["X-Key"] for sent in server.headers} == {"1"}


def test_a_link_to_drive_is_refused(server, monkeypatch):
    monkeypatch.setattr(remote, "_DRIVE_HOSTS", ("127.0.0.1",))
    with pytest.raises(ValueError, match="Google Drive"):
        list(urls(server, "0.txt").read_from_remote())
    assert not server.requests


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
@pytest.mark.parametrize("kind", ["FSSpec", "IoPath"])
def test_other_file_systems(tmp_path, scheme, kind):
    root = f"{scheme}{tmp_path}"
    saver, lister, opener = (
        getattr(dp.iter, kind + name) for name in ("Saver", "FileLister", "FileOpener")
    )
    items = IterableWrapper([("b.txt", "2"), ("a.txt", "1"), ("c.md", "3"), ("d.txt/e.txt", "4")])
    saved = saver(items, "w", lambda name: f"{root}/{name}")
    assert list(saved) == [f"{root}/{name}" for name, _ in items]
    expected = [(f"{root}/a.txt", "1"), (f"{root}/b.txt", "2")]
    for roots in (root, IterableWrapper([root])):
        assert list(opener(lister(roots, "*.txt")).read_from_stream()) == expected
    assert list(lister(f"{root}/c.md")) == [f"{root}/c.md"]


def test_options_for_opening(tmp_path):
    options = {"kwargs_for_open": {"encoding": "cp1252", "compression": "gzip"}}
    saved = IterableWrapper([(tmp_path / "a.gz", "é")]).save_by_fsspec(**options)
    assert list(saved.open_files_by_fsspec(**options).readlines(return_path=False)) == ["é"]
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == b"\xe9"
    for method in ("list_files_by_iopath", "open_files_by_iopath", "save_by_iopath"):
        with pytest.raises(TypeError, match=r"pathmgr=.*_by_fsspec"):
            getattr(saved, method)(pathmgr=object())


@pytest.mark.exhaustive
def test_s3(site):
    with s3_server(site) as served:
        new = IterableWrapper([(f"{served.url}/deep/3.txt", b"6")])
        list(new.save_by_fsspec("wb", **served.options))
        roots = IterableWrapper([served.url])
        files = roots.list_files_by_fsspec("*.txt", **served.options)
        assert list(numbers(files.open_files_by_fsspec(**served.options))) == list(range(6))
        files = dp.iter.S3FileLister(roots, request_timeout_ms=5000, masks="*.txt")
        assert list(numbers(dp.iter.S3FileLoader(files, region="us-east-1"))) == list(range(7))
        prefixes = IterableWrapper([f"{served.url}/de", f"{served.url}/deep/"])
        assert list(prefixes.list_files_by_s3()) == [f"{served.url}/deep/3.txt"] * 2


def downloaded(server, root, *names, **options):
    start = urls(server, *names).on_disk_cache(
        lambda url: f"{root}/{os.path.basename(url)}", **options
    )
    return HttpReader(start).end_caching(mode="wb", same_filepath_fn=True)


def extracted(server, root, entry="all", then=lambda item: item):
    hashes = {f"{root}/all.tgz": hashlib.md5(ARCHIVE).hexdigest()}
    archive = downloaded(server, root, "all.tgz", hash_dict=hashes, hash_type="md5")
    start = dp.iter.OnDiskCacheHolder(archive, filepath_fn=lambda _: f"{root}/{entry}")
    members = FileOpener(start, mode="b").load_from_tar().map(then)
    return dp.iter.EndOnDiskCacheHolder(members, filepath_fn=lambda path: path.replace(".tgz", ""))


def test_one_download_for_all_ranks_workers_and_runs(server, tmp_path):
    def make():
        lines = numbers(extracted(server, tmp_path / "cache").open_files())
        return lines.shuffle().set_shuffle(False).sharding_filter()

    shares = run_ranks(2, lambda rank: list(DataLoader(make(), None, num_workers=2)))
    assert (sorted(flat(shares)), list(map(len, shares))) == (list(range(6)), [3, 3])
    assert list(pickle.loads(cloudpickle.dumps(make()))) == list(range(6))
    assert sp.audit(make(), world_size=2, num_workers=2).ok
    assert "on_disk_cache" in make().explain()
    assert_resumable(make)
    assert server.count() == 1


def test_the_order_is_the_same_whatever_is_cached(server, tmp_path):
    list(downloaded(server, tmp_path, "1.txt"))
    pipe = downloaded(server, tmp_path, "0.txt", "1.txt", "2.txt").sharding_filter()
    assert simulate(pipe, 3) == [[f"{tmp_path}/{n}.txt"] for n in range(3)]
    assert server.count() == 3


def test_cached_files_are_checked(server, tmp_path):
    path, content = tmp_path / "0.txt", MEMBERS[0][1]
    pipe = downloaded(server, tmp_path, "0.txt", hash_dict={path: "0" * 64})
    with pytest.raises(sp.DataError, match="has the sha256 hash"):
        list(pipe)
    assert not [*tmp_path.glob("*.txt"), *tmp_path.glob("*.part")]
    for check in (
        {"hash_dict": {path: hashlib.sha256(content).hexdigest()}},
        {"extra_check_fn": lambda path: os.path.getsize(path) == len(content)},
    ):
        server.reset()
        pipe = downloaded(server, tmp_path, "0.txt", **check)
        for held, downloads in ((content, 0), (b"damaged", 1), (content, 1)):
            path.write_bytes(held)
            assert list(pipe) == [str(path)]
            assert (path.read_bytes(), server.count()) == (content, downloads)


def test_one_archive_gives_many_files(server, tmp_path):
    seen = []

    def pipe(root):
        return extracted(server, tmp_path / root, then=lambda item: seen.append(1) or item)

    expected = [f"{tmp_path}/a/all/{name}" for name, _ in MEMBERS]
    assert list(pipe("a")) == list(FileLister(pipe("a"))) == expected
    assert list(FileLister(tmp_path / "a")) == [f"{tmp_path}/a/all.tgz"]
    (tmp_path / "a").rename(tmp_path / "b")
    assert (list(numbers(pipe("b").open_files())), len(seen)) == (list(range(6)), 3)
    (tmp_path / "b/all/1.txt").unlink()
    assert (list(numbers(pipe("b").open_files())), len(seen)) == (list(range(6)), 6)
    assert server.count() == 1


def test_a_cache_of_format_1(tmp_path):
    def pipe(root):
        start = IterableWrapper([f"{root}/all"]).on_disk_cache()
        texts = start.flatmap(lambda _: [(f"{tmp_path}/new/all/{x}.txt", f"{x}\n") for x in "ba"])
        return texts.end_caching()

    def stored(root):
        files = (file for file in root.rglob("*") if file.suffix in (".txt", ".json"))
        return {file.relative_to(root): file.read_text() for file in files}

    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    assert list(pipe(old)) == [f"{old}/all/{x}.txt" for x in "ba"]
    made = list(pipe(tmp_path / "new"))
    assert stored(tmp_path / "new") == stored(FORMAT_1)
    [record] = old.glob(".*.json")
    for text, expected in (
        (f'{{"format": 1, "files": [[false, "{__file__}"]]}}', [__file__]),
        (f'{{"format": 2, "files": [[false, "{__file__}"]]}}', made),
        ("{", made),
    ):
        record.write_text(text)
        assert list(pipe(old)) == expected


@pytest.mark.parametrize("entry", ["all", "all/0.txt"])
def test_a_kill_leaves_nothing_that_passes_for_whole(server, tmp_path, entry):
    def dying():
        yield b"9" * 10_000
        os.kill(os.getpid(), signal.SIGKILL)

    def last_dies(item):
        return (item[0], dying()) if item[0].endswith("2.txt") else item

    doomed = extracted(server, tmp_path, entry, last_dies)
    process = multiprocessing.get_context("fork").Process(target=list, args=(doomed,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert list(numbers(extracted(server, tmp_path, entry).open_files())) == list(range(6))
    assert (list(tmp_path.rglob("*.part")), server.count()) == ([], 1)


def test_waiting_for_another_process(tmp_path):
    begun, go_on = threading.Event(), threading.Event()

    def slowly(path):
        begun.set()
        go_on.wait()
        return path, "x"

    making = IterableWrapper([tmp_path / "a"]).on_disk_cache().map(slowly)
    (thread := threading.Thread(target=list, args=(making.end_caching("w"),))).start()
    try:
        begun.wait(60)
        with pytest.raises(TimeoutError, match="another process is still making"):
            list(making.end_caching("w", timeout=0))
    finally:
        go_on.set()
        thread.join()
    assert list(making.end_caching("w", timeout=0)) == [str(tmp_path / "a")]


def test_a_skipped_download_is_tried_again(server, site, tmp_path):
    start = urls(server, "late").on_disk_cache(lambda _: tmp_path / "late")
    pipe = start.read_from_http(skip_on_error=True).end_caching(same_filepath_fn=True)
    with pytest.warns(sp.ShardpipesWarning, match="404"):
        assert list(pipe) == []
    (site / "late").write_text("x")
    assert list(pipe) == [str(tmp_path / "late")]


def test_caching_that_is_misused(site, tmp_path):
    paths = IterableWrapper([site / "all.tgz"])
    start = paths.on_disk_cache(lambda _: tmp_path / "one")
    members = start.open_files("b").load_from_tar()
    with pytest.raises(RuntimeError, match="needs an end_caching"):
        list(members)
    for unopened in (paths, members.end_caching()):
        with pytest.raises(RuntimeError, match="needs an on_disk_cache"):
            unopened.end_caching()
    for wrong in (start.sharding_filter(), start.zip(paths)):
        with pytest.raises(sp.PipeOrderError, match="for each item by itself"):
            wrong.end_caching()
    with pytest.raises(ValueError, match="not both"):
        members.end_caching(filepath_fn=str, same_filepath_fn=True)
    with pytest.raises(sp.DataError, match=r"two items as .*one"):
        list(members.end_caching(same_filepath_fn=True))
    assert not (tmp_path / "one").exists()
