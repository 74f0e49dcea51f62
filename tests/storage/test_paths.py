import os
import pickle
import re
import traceback
from contextlib import nullcontext

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from servers import closed_url, http_server, s3_server
from shardpipes import DataError, configure
from shardpipes.storage import filesystems
from shardpipes.storage.paths import File, expand
from shardpipes.storage.urls import redacted


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names(*arguments, **options):
    return [file.name for file in expand(*arguments, **options)]


def test_a_file_knows_its_place_size_and_version(tmp_path, monkeypatch):
    write(tmp_path, "a?b#c.txt")
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a?b#c.txt"
    (file,) = expand("a?b#c.txt")
    assert file == File(str(path), 9, str(path.stat().st_mtime_ns))
    assert (file.name, file.remote, str(file)) == (path.name, False, str(path))
    assert pickle.loads(pickle.dumps(file)) == file
    assert expand(f"file://{path}") == (file,)


def test_lists_and_ranges_keep_their_order_and_the_rest_is_sorted(tmp_path):
    write(tmp_path, "s-10", "s-09", "s-08", "deep/er/z")
    assert names([tmp_path / "s-10", tmp_path / "s-08"]) == ["s-10", "s-08"]
    assert names(f"{tmp_path}/s-{{10..08}}") == ["s-10", "s-09", "s-08"]
    assert names(tmp_path / "s-*") == ["s-08", "s-09", "s-10"]
    for everything in ("", "*", "**", "**/*"):
        assert names(tmp_path / everything) == ["z", "s-08", "s-09", "s-10"]


def test_existing_names_are_literal(tmp_path):
    write(tmp_path, "a[1].txt", "a1.txt", "b{1,2}.txt", "c{.txt")
    for name in ("a[1].txt", "b{1,2}.txt", "c{.txt"):
        assert names(tmp_path / name) == [name]


def test_a_folder_skips_litter_and_follows_links_but_not_loops(tmp_path):
    write(tmp_path, "d/a.JSONL", "d/_b.jsonl.gz", "d/._a.jsonl", "d/_SUCCESS", "d/.git/c.jsonl")
    write(tmp_path, "d/README.md", "d/_temporary/0.jsonl", "other/e.jsonl")
    (tmp_path / "d/link").symlink_to(tmp_path / "other")
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    assert names(tmp_path / "d", suffixes=[".jsonl"]) == ["_b.jsonl.gz", "a.JSONL", "e.jsonl"]


@pytest.mark.parametrize("serve", [None, http_server])
def test_a_writers_own_folder_is_skipped_unless_named(tmp_path, serve):
    write(tmp_path, "d/a.txt", "d/_staging/b.txt", "d/_noise_/c.txt")
    with serve(tmp_path) if serve else nullcontext() as server:
        top = f"{server.url if server else tmp_path}/d"
        for pattern in ("/", "/**/*.txt"):
            assert names(top + pattern) == ["c.txt", "a.txt"]
        for pattern in ("/_staging/", "/_staging/b.txt", "/_st*/*.txt"):
            assert names(top + pattern) == ["b.txt"]
        with pytest.raises(DataError, match="under _staging"):
            expand(top + "/*/b.txt")


def test_a_folder_that_a_glob_may_not_read_is_an_error(tmp_path, monkeypatch):
    write(tmp_path, "a/0.txt", "b/1.txt", "lost+found/2")
    allowed = {"b": os.X_OK, "lost+found": 0}
    monkeypatch.setattr(
        os, "access", lambda path, mode: not mode & ~allowed.get(path.split("/")[-2], 7)
    )
    for pattern in ("*/*.txt", "**", "**/*.txt", "**/1.txt", "b/*", "b/*/"):
        with pytest.raises(DataError, match="/b/, which this user may not read"):
            expand(f"{tmp_path}/{pattern}")
    assert names(tmp_path / "[al]*/*.txt") == ["0.txt"]
    assert names(tmp_path / "*/1.txt") == ["1.txt"]


def test_a_second_path_to_a_file_is_left_out_unless_it_is_named(tmp_path):
    write(tmp_path, "d/v1/a", "d/v1/b", "blobs/x", "outside/y")
    links = {"latest": "v1", "last": "v1/b", "x1": "../blobs/x", "x2": "../blobs/x"}
    for name, target in (links | {"o1": "../outside", "o2": "../outside"}).items():
        (tmp_path / "d" / name).symlink_to(target)
    (tmp_path / "top").symlink_to("d")
    for top in (f"{tmp_path}/d/", f"{tmp_path}/top/"):
        for pattern in ("", "*", "**/*"):
            found = [file.url.removeprefix(top) for file in expand(top + pattern)]
            assert found == ["o1/y", "v1/a", "v1/b", "x1", "x2"]
        assert names(top + "latest") == ["a", "b"]
        assert names(top + "{latest,v1}") == ["a", "b", "a", "b"]


def test_a_container_before_the_host(monkeypatch):
    class Azure(MemoryFileSystem):
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return re.sub(r"abfs://(\w+)@[^/]+", r"\1", path).rstrip("/")

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: Azure)
    top = "abfs://box@acct.dfs.core.windows.net"
    Azure().pipe_file("box/train/a.txt", b"a")
    for pattern in ("/train/", "/train/*.txt", "/"):
        assert list(map(str, expand(top + pattern))) == [f"{top}/train/a.txt"]


def test_a_folder_with_only_other_files_names_them(tmp_path):
    write(tmp_path, "part-0")
    with pytest.raises(DataError, match=r"no data files.*part-0"):
        expand(tmp_path, suffixes=[".jsonl"])


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("missing", "no file or folder"),
        ("*.csv", "no file matches"),
        ("s-{0..2}", "no file or folder .*s-2"),
        (["s-0", "s-*"], "s-0 is listed twice"),
        ([], "empty"),
        ("", "empty"),
        ("pipe:cat s-0", "shell command"),
        ("s-{0..99999999999}", "more than 1,000,000"),
        ("broken", "can't read .*broken"),
        ("fifo", "not a regular file"),
        ("nosuch://a/b", "not known"),
        ("simplecache::memory://a", "chained"),
        ("zip://a.txt::memory://a.zip", "chained"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, paths, message):
    write(tmp_path, "s-0", "s-1")
    monkeypatch.chdir(tmp_path)
    os.symlink("nowhere", "broken")
    os.mkfifo("fifo")
    with pytest.raises(DataError, match=message):
        expand(paths)


@pytest.mark.parametrize("paths", [None, 3, b"a", {"a"}, [None]])
def test_wrong_types(paths):
    with pytest.raises(TypeError, match="path"):
        expand(paths)


def test_http_takes_one_head_for_each_file(tmp_path):
    write(tmp_path, *(f"s-{n}.txt" for n in range(20)), "with space.txt")
    with http_server(tmp_path) as server:
        files = expand(f"{server.url}/s-{{0..19}}.txt?token=x")
        assert [(file.name, file.size) for file in files] == [
            (f"s-{n}.txt", len(f"s-{n}.txt")) for n in range(20)
        ]
        assert server.count("HEAD") == len(server.requests) == 20
        assert names(f"{server.url}/with space.txt") == ["with space.txt"]
        server.head = False
        assert expand(f"{server.url}/s-0.txt?token=x") == files[:1]
        with pytest.raises(DataError, match=r"gone\.txt.*404"):
            expand(f"{server.url}/gone.txt")


def test_http_folders_and_globs_read_the_index_page(tmp_path):
    write(tmp_path, "d/b.txt", "d/a.txt", "d/.hidden", "d/sub/c.txt")
    with http_server(tmp_path) as server:
        assert names(f"{server.url}/d/*.txt") == ["a.txt", "b.txt"]
        found = expand(f"{server.url}/d/")
        assert [(file.name, file.size) for file in found] == [
            ("a.txt", 7),
            ("b.txt", 7),
            ("c.txt", 11),
        ]
        assert expand(f"{server.url}/d") == found


@pytest.mark.exhaustive
def test_s3_lists_once(tmp_path):
    shards = [f"s-{n}.txt" for n in range(10)]
    write(tmp_path, *(f"d/{name}" for name in shards), "d/_SUCCESS", "e/a[1].txt", "e/f/b.txt")
    with s3_server(tmp_path) as server:
        for pattern in ("d/s-{0..9}.txt", "d/", "d/*.txt"):
            server.reset()
            files = expand(f"{server.url}/{pattern}", storage_options=server.options)
            assert [file.url for file in files] == [f"{server.url}/d/{name}" for name in shards]
            assert len(server.requests) == 1, pattern
        for pattern in ("d", "d/*", "d/s-?.txt"):
            assert expand(f"{server.url}/{pattern}", storage_options=server.options) == files
        assert expand(files[0].url, storage_options=server.options) == files[:1]
        assert names(f"{server.url}/e/a[1].txt", storage_options=server.options) == ["a[1].txt"]
        assert names(f"{server.url}/e/*", storage_options=server.options) == ["a[1].txt", "b.txt"]
        assert names(f"{server.url}/e/**", storage_options=server.options) == ["a[1].txt", "b.txt"]
        for pattern in ("d/s-{8..10}.txt", "d/*.csv", "nothing", "nothing/"):
            with pytest.raises(DataError, match="s3://bucket/"):
                expand(f"{server.url}/{pattern}", storage_options=server.options)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host/a?sig=1#x", "https://host/a"),
        ("https://me:p@w@host/a@b", "https://host/a@b"),
        ("s3://key:se/cret@bucket/a", "s3://bucket/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("az://box/a?sig=1", "az://box/a"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert redacted(url) == repr(File(url, 0, "")) == shown


@pytest.mark.parametrize(
    "options", [None, {"auth": ("me", "hunter2")}, {"headers": {"Key": "hunter2\n\n"}}]
)
def test_errors_hold_no_credentials(tmp_path, options):
    configure(retry_seconds=0)
    with http_server(tmp_path) as server:
        for base in (server.url, closed_url()):
            url = base.replace("//", "//me:hunter2@") + "/a.txt?token=hunter2"
            with pytest.raises(DataError, match=f"{base}/a.txt") as caught:
                expand(url, storage_options=options)
            assert caught.value.__context__ is None
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_unlike_names_on_s3_cost_no_listing_of_the_folders_beside_them(tmp_path, monkeypatch):
    wanted, listed, version_of = ["train.txt", "dev.txt", "a.txt"], [], filesystems.version_of
    write(tmp_path, *wanted, "images/0.jpg")
    monkeypatch.setattr(
        filesystems, "version_of", lambda info: listed.append(info["name"]) or version_of(info)
    )
    with s3_server(tmp_path) as s3:
        urls = [f"{s3.url}/{name}" for name in wanted]
        together = expand(urls, storage_options=s3.options)
        assert [method for method, _ in s3.requests] == ["LIST"]
        assert together == tuple(expand(url, storage_options=s3.options)[0] for url in urls)
    assert "bucket/images/0.jpg" not in listed
