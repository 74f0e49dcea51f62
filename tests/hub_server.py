"""A loopback Hugging Face Hub for data sets, which keeps to the documented protocol and limits.

    with hub_server() as hub:
        commit = hub.commit("me/data", {"train.jsonl": b'{"a": 1}\\n'})
        ...
        assert hub.count("api") <= 20

While it runs, `huggingface_hub` and `datasets` talk to it alone, in this process and in those that
it starts, with empty caches and no login. Large and binary files are sent on to a second server,
the CDN, by signed URLs that expire. A request that breaks the protocol fails the test at the end.
"""

import hashlib
import hmac
import json
import math
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from servers import Server, running
from shardpipes.storage.hub import commits, trees

TOKEN = "hf_dummyTokenOfAReaderWithAccess"  # it may read gated and private repositories
STRANGER = "hf_dummyTokenOfAReaderWithout"  # it is valid, and may not

_TEXT = (".md", ".yaml", ".json", ".jsonl", ".csv", ".tsv", ".txt", ".py", ".gitattributes")
_API = re.compile(
    r"/api/datasets/([^/]+/[^/]+)"
    r"(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+)(?:/(.*))?)?)?"
)
_RESOLVE = re.compile(r"/(api/resolve-cache/)?datasets/([^/]+/[^/]+)/(?:resolve/)?([^/]+)/(.+)")


class Call(NamedTuple):
    """One request. Its kind is "api" or "resolve", which have quotas, or "cdn"."""

    kind: str
    method: str
    path: str
    status: int
    token: str | None


class Blob:
    """The content of a file, and the hashes that the Hub knows it by."""

    def __init__(self, content, lfs):
        self.content, self.lfs = content, lfs
        self.sha256 = hashlib.sha256(content).hexdigest()
        stored = f"oid sha256:{self.sha256}\n".encode() if lfs else content
        self.oid = hashlib.sha1(b"blob %d\0%b" % (len(stored), stored)).hexdigest()


@dataclass
class Repo:
    """A repository. Its fields can be changed while the server runs."""

    commits: dict = field(default_factory=dict)  # commit -> {path: Blob}
    refs: dict = field(default_factory=dict)  # branch or tag -> commit
    gated: bool = False  # anyone may list it, and only TOKEN may read its files
    private: bool = False  # it is missing for all but TOKEN


@dataclass
class Hub:
    """The server's content, limits and log. All of them can be changed while it runs."""

    url: str = ""
    cdn: str = ""
    repos: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    quotas: dict = field(default_factory=lambda: {"api": 1000, "resolve": 5000})
    window: float = 300  # the seconds after which the quotas start again
    page: int = 1000  # the entries in one page of a tree
    lifetime: int = 3600  # the seconds for which a signed URL works
    lfs_from: int = 10 << 20  # text files of this size go to the CDN, as all other files do
    down: bool = False  # whether the Hub and the CDN hang up on every request
    after: Callable | None = None  # is given each Call, before its reply is sent
    violations: list = field(default_factory=list)
    _blobs: dict = field(default_factory=dict)
    _spent: dict = field(default_factory=dict)
    _window_start: float = -math.inf
    _key: bytes = b"0"
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def commit(self, name, files, *, ref="main", replace=False):
        """Make a commit on the branch `ref`, and return its hash.

        `files` is a folder, or a dict of bytes or text by path, in which None deletes a file. They
        are added to the branch's files, unless `replace` is set.
        """
        if not isinstance(files, dict):
            paths = (path for path in Path(files).rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        with self._lock:
            repo = self.repos.setdefault(name, Repo())
            parent = repo.refs.get(ref)
            tree = {} if replace else dict(repo.commits.get(parent, {}))
            for path, content in files.items():
                if content is None:
                    del tree[path]
                    continue
                content = content.encode() if isinstance(content, str) else content
                blob = Blob(content, not path.endswith(_TEXT) or len(content) >= self.lfs_from)
                tree[path] = self._blobs[blob.sha256] = blob
            summary = [name, parent, sorted((path, blob.oid) for path, blob in tree.items())]
            commit = hashlib.sha1(json.dumps(summary).encode()).hexdigest()
            repo.commits[commit], repo.refs[ref] = tree, commit
        return commit

    def count(self, kind=None, status=None):
        """How many requests there were of this kind, and with this status."""
        return sum(kind in (None, c.kind) and status in (None, c.status) for c in self.calls)

    def reset(self):
        """Forget the requests so far, and start the quotas again."""
        self.calls.clear()
        self.restart_quotas()

    def restart_quotas(self):
        self._window_start = -math.inf

    def expire(self):
        """Make all the URLs that were signed so far stop working."""
        self._key += b"0"

    def _spend(self, kind):
        """Count a request against its quota. Return whether it is allowed, and its headers."""
        with self._lock:
            now = time.monotonic()
            if now >= self._window_start + self.window:
                self._window_start, self._spent = now, {}
            self._spent[kind] = self._spent.get(kind, 0) + 1
            left = self.quotas[kind] - self._spent[kind]
            seconds = math.ceil(self._window_start + self.window - now)
        name = {"api": "api", "resolve": "resolvers"}[kind]
        policy = f'"fixed window";"{name}";q={self.quotas[kind]};w={math.ceil(self.window)}'
        headers = {"RateLimit": f'"{name}";r={max(left, 0)};t={seconds}'}
        return left >= 0, headers | {"RateLimit-Policy": policy}

    def _signature(self, sha256, expires):
        return hmac.new(self._key, f"{sha256} {expires}".encode(), "sha256").hexdigest()


class _Refusal(Exception):
    """An error reply: its status, its X-Error-Code and its message."""


class _Handler(BaseHTTPRequestHandler):
    """What the Hub and the CDN share. A route returns a status, headers and a body."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.server.open.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.open.discard(self.connection)

    def do_GET(self):
        self.hub, parts = self.server.hub, urlsplit(self.path)
        if self.hub.down:
            self.close_connection = True
            return
        self.where, self.query = parts.path, {k: v[0] for k, v in parse_qs(parts.query).items()}
        self.form = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ") or None
        self.limits = {}
        try:
            status, headers, body = self.route()
        except _Refusal as refusal:
            status, code, message = refusal.args
            headers = {"X-Error-Code": code, "X-Error-Message": message}
            body = {"error": message}
        if not isinstance(body, bytes):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        call = Call(self.kind, self.command, unquote(self.where), status, self.token)
        self.hub.calls.append(call)
        if self.hub.after:
            self.hub.after(call)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | self.limits | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def content(self, content, headers):
        """The reply with a file, or with the range of it that was asked for."""
        headers = headers | {"Accept-Ranges": "bytes"}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not wanted:
            return 200, headers, content
        start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
        if start >= stop:
            return 416, {"Content-Range": f"bytes */{len(content)}"}, b""
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return 206, headers, content[start:stop]


class _CdnHandler(_Handler):
    """Serves files by their hash, to those who have a signed URL."""

    kind = "cdn"

    def route(self):
        if self.token:
            self.hub.violations.append(f"The CDN got a token, with {self.where}.")
            raise _Refusal(400, None, "Only one auth mechanism allowed")
        sha256, expires = self.where.rpartition("/")[2], int(self.query.get("Expires", 0))
        signed = self.query.get("Signature") == self.hub._signature(sha256, expires)
        if not signed or time.time() > expires:
            raise _Refusal(403, None, "Request has expired")
        # The CDN has tags of its own, which are none of the hashes in a tree.
        return self.content(self.hub._blobs[sha256].content, {"ETag": f'"{sha256[::-1]}"'})


class _HubHandler(_Handler):
    """The routes of the API, and those that resolve a file."""

    def route(self):
        resolving = _RESOLVE.fullmatch(self.where)
        self.kind = "resolve" if resolving else "api"
        allowed, self.limits = self.hub._spend(self.kind)
        if not allowed:
            raise _Refusal(429, None, "We had to rate limit you.")
        if self.token not in (None, TOKEN, STRANGER):
            raise _Refusal(401, None, "Invalid credentials in Authorization header")
        if resolving:
            return self.resolve(*resolving.groups())
        if not (found := _API.fullmatch(self.where)):
            raise _Refusal(404, None, "Sorry, we can't find the page you are looking for.")
        name, action, revision, path = found.groups()
        repo = self.repo(name, reading=action == "auth-check")
        commit = self.commit(repo, revision)
        if action == "tree":
            return self.tree(repo.commits[commit], unquote(path or "").strip("/"))
        if action == "paths-info":
            form = json.loads(self.form) if self.form.startswith("{") else parse_qs(self.form)
            entries = _entries(repo.commits[commit])
            return 200, {}, [entries[path] for path in form["paths"] if path in entries]
        about = {"id": name, "sha": commit, "private": repo.private, "gated": repo.gated and "auto"}
        if "expand" not in self.query:
            about["siblings"] = [{"rfilename": path} for path in sorted(repo.commits[commit])]
        return 200, {}, about

    def repo(self, name, reading):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and self.token != TOKEN):
            if self.token is None:
                raise _Refusal(401, None, "Invalid username or password.")
            raise _Refusal(404, "RepoNotFound", "Repository not found")
        if reading and repo.gated and self.token != TOKEN:
            message = f"Access to dataset {name} is restricted."
            raise _Refusal(403 if self.token else 401, "GatedRepo", message)
        return repo

    def commit(self, repo, revision):
        revision = unquote(revision or "main")
        if revision in repo.refs:
            return repo.refs[revision]
        begun = [commit for commit in repo.commits if commit.startswith(revision)]
        if len(revision) < 5 or len(begun) != 1:
            raise _Refusal(404, "RevisionNotFound", f"Invalid rev id: {quote(revision)}")
        return begun[0]

    def tree(self, files, folder):
        recursive, expand = (
            self.query.get(name, "").lower() in ("true", "1") for name in ("recursive", "expand")
        )
        prefix = folder and folder + "/"
        below = [entry for path, entry in _entries(files).items() if path.startswith(prefix)]
        if folder and not below:
            raise _Refusal(404, "EntryNotFound", f"{quote(folder)} does not exist")
        if not recursive:
            below = [entry for entry in below if "/" not in entry["path"][len(prefix) :]]
        start = int(self.query.get("cursor", 0))
        stop = start + (min(50, self.hub.page) if expand else self.hub.page)
        following = f"{self.hub.url}{self.where}?{urlencode(self.query | {'cursor': stop})}"
        link = f'<{following}>; rel="next"' if stop < len(below) else None
        return 200, {"Link": link}, below[start:stop]

    def resolve(self, cached, name, revision, path):
        repo = self.repo(name, reading=True)
        commit = self.commit(repo, revision)
        self.limits["X-Repo-Commit"] = commit
        if (blob := repo.commits[commit].get(unquote(path))) is None:
            raise _Refusal(404, "EntryNotFound", "Entry not found")
        if blob.lfs:
            expires = int(time.time()) + self.hub.lifetime
            signed = {"Expires": expires, "Signature": self.hub._signature(blob.sha256, expires)}
            headers = {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.content)}
            location = f"{self.hub.cdn}/repos/{blob.sha256}?{urlencode(signed)}"
            return 302, headers | {"Location": location}, b""
        if not cached and revision != commit:
            return 307, {"Location": f"/api/resolve-cache/datasets/{name}/{commit}/{path}"}, b""
        return self.content(blob.content, {"ETag": f'"{blob.oid}"'})


def _entries(files):
    """The entries of a whole tree by their paths: the folders, and then the files."""
    folders = {path[:end] for path in files for end, mark in enumerate(path) if mark == "/"}
    entries = {
        path: {"type": "directory", "oid": "0" * 40, "size": 0, "path": path}
        for path in sorted(folders)
    }
    for path, blob in sorted(files.items()):
        entries[path] = {"type": "file", "oid": blob.oid, "size": len(blob.content), "path": path}
        if blob.lfs:
            entries[path]["lfs"] = {"oid": blob.sha256, "size": len(blob.content), "pointerSize": 9}
    return entries


class _HubServer(Server):
    """Also ends the connections that clients keep open."""

    def __init__(self, hub, handler):
        self.hub, self.open = hub, set()
        super().__init__(("127.0.0.1", 0), handler)

    def server_close(self):
        for connection in list(self.open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()


@contextmanager
def _clients_at(url, home):
    """Point both clients at `url`, with `home` for their caches.

    They read the environment when they are imported, so what they keep of it is replaced too.
    """
    environment = {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_TOKEN": "",
        "HF_HUB_OFFLINE": "0",
        "HF_DATASETS_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets reports each load to another host
    }
    # They are imported first, so that they keep nothing of this server after it has gone.
    from huggingface_hub import HfFileSystem, constants, hf_api

    from datasets import config

    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(hf_api.api, "endpoint", url),
        mock.patch.multiple(
            constants,
            ENDPOINT=url,
            HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(home / "hub"),
            HF_TOKEN_PATH=str(home / "token"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_XET=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        ),
        mock.patch.multiple(
            config,
            HF_ENDPOINT=url,
            HUB_DATASETS_URL=url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            HF_DATASETS_CACHE=home / "datasets",
            DOWNLOADED_DATASETS_PATH=home / "datasets" / "downloads",
            EXTRACTED_DATASETS_PATH=home / "datasets" / "extracted",
            HF_HUB_OFFLINE=False,
            HF_UPDATE_DOWNLOAD_COUNTS=False,
            USE_PARQUET_EXPORT=False,  # that service is on another host
        ),
    ):
        try:
            yield
        finally:
            HfFileSystem.clear_instance_cache()


def next_run():
    """Make this process forget what the Hub has told it, as a new job would. The caches stay."""
    from huggingface_hub import HfFileSystem

    HfFileSystem.clear_instance_cache()
    commits._commits.clear()
    trees._listings.clear()
    commits._started = time.time()


@contextmanager
def offline(is_set=True):
    """Inside `hub_server`, act as if HF_HUB_OFFLINE was set."""
    with (
        mock.patch.dict(os.environ, HF_HUB_OFFLINE=str(int(is_set))),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", is_set),
        mock.patch("datasets.config.HF_HUB_OFFLINE", is_set),
    ):
        yield


@contextmanager
def hub_server(**limits):
    """Run an empty Hub, and yield its `Hub`. `limits` are fields of that.

    To log in, set HF_TOKEN to `TOKEN` or `STRANGER`. In another process, give `datasets` a commit
    as its `revision`, or it also asks the service for Parquet conversions, which is not here.
    """
    hub = Hub(**limits)
    with ExitStack() as stack:
        hub.url = stack.enter_context(running(_HubServer(hub, _HubHandler)))
        hub.cdn = stack.enter_context(running(_HubServer(hub, _CdnHandler)))
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(_clients_at(hub.url, home))
        yield hub
    assert not hub.violations, hub.violations[:3]
