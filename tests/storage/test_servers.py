"""Servers that fail, or that answer in rare ways."""

import gzip
import socket
import threading
import time

import pytest
from storage_helpers import (
    check,
    content,
    read,
)

import shardpipes as sp
from servers import closed_url, http_server, s3_server
from shardpipes import DataError
from shardpipes.storage import retries
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store
from shardpipes.storage.transfer import download


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which pass on a clock of their own."""

    earlier = set(threading.enumerate()) - {threading.current_thread()}

    class Clock(list):
        def sleep(self, seconds):
            if threading.current_thread() in earlier:  # still trying another test's server
                return time.sleep(seconds)
            return self.append(seconds)

        def monotonic(self):
            return sum(self)

    sp.configure(retry_seconds=300)
    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(retries, "_answered", set())
    monkeypatch.setattr(retries, "_warned", {})
    return clock


def names(*arguments, **options):
    return [file.name for file in expand(*arguments, **options)]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize("status", [429, 503, 0])
def test_an_outage_is_waited_out(server, pauses, status):
    server.failure, server.failures = status, 4
    (file,) = expand(f"{server.url}/0.bin")
    server.failures = 4
    check(file)
    assert pauses


def test_retry_after_is_obeyed_with_one_warning_until_the_time_is_up(server, files, pauses):
    server.failures, server.retry_after = 2, "30"
    with pytest.warns(sp.ShardpipesWarning, match=r"0\.bin.*503.*retry_seconds") as caught:
        assert Store().fetch(files[0], 1, 5) == content(0)[1:5]
    assert (pauses, len(caught)) == ([30, 30], 1)
    server.failures, server.retry_after = 1000, "soon"
    sp.configure(retry_seconds=100)
    with pytest.raises(DataError, match=r"503.*for 100 s.*retry_seconds"):
        expand(files[0].url)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_or_a_wrong_name_fails_at_once(server, files, pauses, status):
    server.failure, server.failures = status, 1000
    cause = rf"0\.bin: HTTP Error {status}"
    with pytest.raises(DataError, match=cause):
        expand(files[0].url)
    with pytest.raises(DataError, match=cause):
        read(files[0])
    assert not pauses


def test_an_unknown_host_fails_at_once(pauses, monkeypatch):
    def unknown(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(DataError, match="not known"):
        expand(closed_url().replace("127.0.0.1", "localhost") + "/a")
    assert not pauses


def test_only_a_host_that_has_answered_is_waited_for(folder, pauses):
    with pytest.raises(DataError, match=r"refused"):
        expand(f"{closed_url()}/0.bin")
    assert sum(pauses) == pytest.approx(8)
    with http_server(folder) as server:
        (file,) = expand(f"{server.url}/0.bin")
    with pytest.warns(sp.ShardpipesWarning), pytest.raises(DataError, match="for 300 s"):
        expand(file.url)


DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def no_length_on_head(method, headers):
    if method == "HEAD":
        headers["Content-Length"] = 0


def weak_tag_on_get(method, headers):
    if method == "GET":
        headers["ETag"] = f"W/{headers['ETag']}"


def tag_on_get_only(method, headers):
    headers["Last-Modified"] = DATE
    if method == "HEAD":
        del headers["ETag"]


def tag_on_head_only(method, headers):
    tag_on_get_only("HEAD" if method == "GET" else "GET", headers)


def compressed_unasked(method, headers):
    if method == "GET":
        body = gzip.compress(content(0), 1)
        headers.update({"Content-Encoding": "gzip", "Content-Length": len(body)})
        return body


@pytest.mark.parametrize(
    "edit",
    [no_length_on_head, weak_tag_on_get, tag_on_get_only, tag_on_head_only, compressed_unasked],
)
def test_what_http_allows(server, edit):
    server.edit = edit
    check(*expand(f"{server.url}/0.bin"))


def test_a_changed_date_is_seen_beside_a_tag(server):
    server.edit = tag_on_get_only
    (file,) = expand(f"{server.url}/0.bin")
    server.edit = lambda _, headers: headers.update({"Last-Modified": DATE.replace("24", "25")})
    with pytest.raises(DataError, match="changed"):
        read(file)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_file_that_is_kept_with_a_content_encoding(folder, server, name):
    (folder / name).write_bytes(gzip.compress(b"1\n2\n"))
    server.edit = lambda _, headers: headers.update({"Content-Encoding": "gzip"})
    assert list(sp.read_jsonl(f"{server.url}/{name}")) == [1, 2]


def test_an_empty_presigned_object(folder, server):
    (folder / "empty").touch()
    server.head = False
    assert read(*expand(f"{server.url}/empty?signature=1")) == b""


def test_a_redirect_behind_a_proxy_keeps_its_credentials(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//proxy:word@"))
    server.redirects = {"/old/0.bin": "/0.bin"}
    url = closed_url().replace("//", "//me:hunter2@") + "/old/0.bin"
    check(*expand(url))
    assert {(sent["Authorization"], sent["Proxy-Authorization"]) for sent in server.headers} == {
        ("Basic bWU6aHVudGVyMg==", "Basic cHJveHk6d29yZA==")
    }
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(DataError, match="refused"):
        expand(url)


def test_a_redirect_loop(server):
    server.redirects = {"/a": "/a"}
    with pytest.raises(DataError, match="redirects more than"):
        expand(f"{server.url}/a")


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:shardpipes.*trying for up to")
@pytest.mark.parametrize(
    ("serve", "status"), [(http_server, 0), (http_server, 503), (s3_server, 503), (s3_server, 403)]
)
def test_a_listing_that_fails_in_part(tmp_path, pauses, monkeypatch, serve, status):
    write(tmp_path, *(f"train/{folder}/{name}" for folder in "abc" for name in ("0.txt", "1.txt")))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    sp.configure(retry_seconds=1)
    with serve(tmp_path) as server:
        server.failing, server.failure, server.failures = "train/b", status, 1000
        with pytest.raises(DataError, match="can't read"):
            expand(f"{server.url}/train/*/*.txt", storage_options=server.options)
        assert bool(pauses) == (status != 403)
        if status == 403:
            assert len(expand(f"{server.url}/train/[ac]/*", storage_options=server.options)) == 4
        else:
            server.failures = 3
            assert len(expand(f"{server.url}/train/*/*.txt", storage_options=server.options)) == 6


def test_a_pattern_that_reaches_a_file_twice_is_an_error(tmp_path):
    write(tmp_path, "sub/a.txt")
    with pytest.raises(DataError, match="listed twice"):
        expand(f"{tmp_path}/**/")


def test_a_range_that_is_compressed_unasked_is_refused(server, files):
    server.edit = lambda method, headers: headers.update({"Content-Encoding": "gzip"})
    with pytest.raises(DataError, match="compressed a range"):
        Store().fetch(files[0], 100, 200)


@pytest.mark.filterwarnings("ignore:shardpipes.*trying for up to")
@pytest.mark.parametrize(("status", "seconds"), [(503, 300), (407, 0)])
@pytest.mark.parametrize("proxy", ["http://me:hunter2#?@", "http://"])
def test_a_proxy_that_gives_no_tunnel(server, pauses, monkeypatch, status, seconds, proxy):
    sent = set()

    def refuse(handler):
        sent.add(handler.headers["Proxy-Authorization"])
        handler.send_error(status)

    monkeypatch.setattr("servers._Handler.do_CONNECT", refuse, raising=False)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", server.url.replace("http://", proxy))
    options = {"headers": {"Proxy-Authorization": "Mine"}}
    with pytest.raises(DataError, match=str(status)) as caught:
        expand(closed_url().replace("http", "https") + "/a", storage_options=options)
    assert sent == {"Basic bWU6aHVudGVyMiM/" if "@" in proxy else "Mine"}
    assert (sum(pauses), "hunter2" in str(caught.value)) == (pytest.approx(seconds), False)


def test_a_refusal_leaves_a_partial_download_for_another_host(server, tmp_path):
    (partial := tmp_path / "partial").write_bytes(b"abc")
    with pytest.raises(DataError, match="404"):
        download(f"{server.url}/missing", partial, int, 1)
    assert partial.read_bytes() == b"abc"


def no_version(method, headers):
    del headers["ETag"]


def version_on_head_only(method, headers):
    if method == "GET":
        del headers["ETag"]


@pytest.mark.parametrize("edit", [no_version, version_on_head_only])
@pytest.mark.parametrize("limit", [None, 0])
def test_a_cut_transfer_with_no_version_never_joins_two_files(server, folder, limit, edit):
    def change_after_the_cut(method, headers):
        edit(method, headers)
        if server.count() == 2:
            # The bytes around the cut stay as they were.
            (folder / "1.bin").write_bytes(b"new" + content(1)[3:-3] + b"new")

    server.edit, server.cut_off, store = edit, 2, Store(cache_limit=limit)
    same, changing = expand(f"{server.url}/{{0,1}}.bin")
    check(same, store)
    server.reset()
    server.edit, server.cut_off = change_after_the_cut, 1
    with pytest.raises(DataError, match=r"1\.bin: it has changed"):
        read(changing, store)
    if edit is no_version:
        assert read(changing, store) == (folder / "1.bin").read_bytes()


def test_a_name_with_a_percent_sign(server, folder):
    write(folder, "100% a.txt")
    assert read(*expand(f"{server.url}/100% a.txt")) == b"100% a.txt"
