"""Loopback HTTP and S3 servers that count what they are asked for."""

import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from shardpipes.storage import filesystems

_SESSION = b"""<CreateSessionResult><Credentials>
<AccessKeyId>dummy-key</AccessKeyId><SecretAccessKey>dummy-secret</SecretAccessKey>
<SessionToken>dummy-token</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>
</Credentials></CreateSessionResult>"""


@dataclass
class Served:
    """A server's address and log. The faults can be changed while it runs."""

    url: str = ""
    requests: list = field(default_factory=list)  # (method, path without its query)
    headers: list = field(default_factory=list)  # of each request
    sent: int = 0  # bytes of file content
    latency: float = 0  # seconds before each reply
    bytes_per_second: float | None = None
    cut_off: int = 0  # how many of the next GET replies end halfway
    failures: int = 0  # how many of the next requests fail
    failure: int = 503  # their status; 0 resets the connection
    failing: str = ""  # only paths that hold this fail
    retry_after: str | None = None
    connections: int = 0
    edit: Callable | None = (
        None  # is given the method and a file's headers to change; may return a body
    )
    ranges: bool = True
    head: bool = True
    redirects: dict = field(default_factory=dict)  # path -> URL
    hold_at: int | None = None  # replies wait at this byte of the file while it is set
    options: dict = field(default_factory=dict)  # storage_options, for S3

    def count(self, method="GET", path=None):
        return sum(verb == method and path in (None, where) for verb, where in self.requests)

    def reset(self):
        self.requests.clear()
        self.headers.clear()
        self.sent = self.connections = 0


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.served.connections += 1
            self.server.open.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.open.discard(self.connection)

    def translate_path(self, path):
        return super().translate_path(urlsplit(path).path)  # a proxy is given whole URLs

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self._reply(self.server.served)

    do_HEAD = do_GET

    def _spend(self, fault):
        with self.server.lock:
            left = getattr(self.server.served, fault)
            setattr(self.server.served, fault, max(left - 1, 0))
        return left > 0

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def _reply(self, served):
        where, path = unquote(urlsplit(self.path).path), Path(self.translate_path(self.path))
        served.requests.append((self.command, where))
        served.headers.append(dict(self.headers))
        time.sleep(served.latency)
        if served.failing in where and self._spend("failures"):
            if not served.failure:
                self.close_connection = True
                return None
            return self._start(
                served.failure, {"Content-Length": 0, "Retry-After": served.retry_after}
            )
        if self.command == "HEAD" and not served.head:
            return self.send_error(403)
        if where in served.redirects:
            return self._start(302, {"Content-Length": 0, "Location": served.redirects[where]})
        return self._serve(served, path)

    def _serve(self, served, path):
        if not path.is_file():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        status = path.stat()
        start, stop = 0, status.st_size
        wanted = served.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted:
            start, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            if start >= stop:
                return self.send_error(416)
        headers = {"Content-Length": stop - start, "ETag": f'"{status.st_mtime_ns:x}"'}
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        body = served.edit and served.edit(self.command, headers)
        self._start(206 if wanted else 200, headers)
        if self.command == "GET" and body:
            self.wfile.write(body)
        elif self.command == "GET":
            self.close_connection |= (cut := self._spend("cut_off"))
            self._send(served, path, start, (start + stop) // 2 if cut else stop)

    def _send(self, served, path, start, stop):
        step = 1 << 16 if served.bytes_per_second or served.hold_at is not None else 1 << 20
        with path.open("rb") as file:
            file.seek(start)
            for at in range(start, stop, step):
                while served.hold_at is not None and at >= served.hold_at:
                    time.sleep(0.01)
                chunk = file.read(min(step, stop - at))
                # If the file has shrunk, hang up, or the client waits until its timeout.
                self.close_connection |= len(chunk) < min(step, stop - at)
                with self.server.lock:
                    served.sent += len(chunk)
                self.wfile.write(chunk)
                if served.bytes_per_second:
                    time.sleep(len(chunk) / served.bytes_per_second)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextmanager
def http_server(folder, handler=_Handler, **faults):
    """Serve `folder`. `faults` are fields of `Served`, which this yields."""
    server = Server(("127.0.0.1", 0), lambda *args: handler(*args, directory=folder))
    server.served, server.lock, server.open = Served(**faults), threading.Lock(), set()
    with running(server) as server.served.url:
        try:
            yield server.served
        finally:
            server.served.hold_at = None
            for connection in list(server.open):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def closed_url():
    """A loopback address where nothing listens."""
    from helpers import free_port  # it needs pytest, which the benchmarks lack

    return f"http://127.0.0.1:{free_port()}"


@contextmanager
def s3_server(folder, bucket="bucket"):
    """A moto server with the files of `folder` under `.url`; pass `.options` as storage_options.

    Listings are logged as the method "LIST". A bucket whose name ends in "--x-s3" stands in for S3
    Express, which has sessions, and lists only by a prefix that ends in "/".
    """
    import boto3
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    served, moto, lock = Served(url=f"s3://{bucket}"), create_backend_app("s3"), threading.Lock()

    def counted(request, respond):
        method = "LIST" if "list-type" in request["QUERY_STRING"] else request["REQUEST_METHOD"]
        served.requests.append((method, request["PATH_INFO"].removeprefix(f"/{bucket}")))
        time.sleep(served.latency)
        query = parse_qs(request["QUERY_STRING"], keep_blank_values=True)
        if "session" in query:
            respond("200 OK", [])
            return [_SESSION]
        if bucket.endswith("--x-s3") and query.get("prefix", [""])[0].rpartition("/")[2]:
            respond("400 Bad Request", [])
            return [b"<Error><Code>InvalidRequest</Code><Message>prefix</Message></Error>"]
        with lock:
            asked = unquote(f"{request['PATH_INFO']}?{request['QUERY_STRING']}")
            if served.failures and served.failing in asked:
                served.failures -= 1
                code = "AccessDenied" if served.failure == 403 else "ServiceUnavailable"
                respond(f"{served.failure} Failed", [])
                return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
            body = b"".join(moto(request, respond))
            served.sent += len(body) * (method == "GET")
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with (
        running(make_server("127.0.0.1", 0, counted, threaded=True)) as endpoint,
        mock.patch.dict(os.environ, environment | {"AWS_ENDPOINT_URL": endpoint}),
    ):
        served.options = {"endpoint_url": endpoint, "key": "dummy-key", "secret": "dummy-secret"}
        client = boto3.Session().client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket=bucket)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                key = path.relative_to(folder).as_posix()
                client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        served.reset()
        try:
            yield served
        finally:
            s3_backends.reset()
            filesystems._instances.clear()  # one made without options keeps this endpoint
