"""HTTPS on loopback, with a certificate that is made here."""

import select
import socket
import ssl
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from storage_helpers import check, content, settle, started, succeed

import shardpipes as sp
from servers import _Handler, closed_url, http_server
from shardpipes.storage import connections
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


def key_and_certificate(address="127.0.0.1"):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={x509.random_serial_number()}"), timedelta(1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(addresses, False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)


class Proxy(_Handler):
    """It opens tunnels to loopback, and answers plain requests from its own folder."""

    def do_CONNECT(self):
        self.server.served.requests.append(("CONNECT", self.path))
        self.server.served.headers.append(dict(self.headers))
        self.close_connection = True
        address = "127.0.0.1", int(self.path.rpartition(":")[2])
        with socket.create_connection(address) as far, suppress(OSError):
            self._start(200, {})
            other = {far: self.connection, self.connection: far}
            while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)


@pytest.fixture
def serve(folder, monkeypatch):
    """A function that starts a server with a new certificate, which is at `.pem`."""

    def start(handler=_Handler, *, trusted=True, address="127.0.0.1"):
        (pem := folder / f"{len(list(folder.iterdir()))}.pem").write_bytes(
            key_and_certificate(address)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        roots.write_bytes(roots.read_bytes() + pem.read_bytes() * trusted)

        class Secure(handler):
            def __init__(self, request, *arguments, **options):
                with suppress(OSError), context.wrap_socket(request, server_side=True) as wrapped:
                    super().__init__(wrapped, *arguments, **options)

        served = stack.enter_context(http_server(folder, Secure))
        served.url, served.pem = served.url.replace("http:", "https:"), pem
        return served

    (roots := folder / "roots.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(roots))
    monkeypatch.setattr(connections, "_pools", {})
    monkeypatch.setattr(connections, "_certificates", cache(connections._certificates.__wrapped__))
    with ExitStack() as stack:
        yield start
    settle()


@pytest.fixture
def secure(serve):
    return serve()


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("shardpipes.storage.retries.random", None)  # so none can be drawn


def use_proxy(monkeypatch, url):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, url.replace("//", "//me:hunter2@"))


def test_a_connection_is_kept_also_past_a_fork_and_a_cut_reply_is_resumed(secure):
    (file,) = expand(f"{secure.url}/0.bin")
    succeed(started(check, file, Store(cache_limit=0)))
    assert [Store().fetch(file, at, at + 5) for at in (0, 99)] == [
        content(0)[:5],
        content(0)[99:104],
    ]
    assert secure.connections == 2  # this process's, and the child's
    secure.cut_off = 2
    check(file)
    assert not secure.cut_off


@pytest.mark.parametrize("path", ["0.bin", "*.bin"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"trusted": False}, "self.signed"), ({"address": "127.0.0.2"}, "address mismatch")],
)
def test_a_bad_certificate_fails_at_once(serve, no_pauses, fault, cause, path):
    server = serve(**fault)
    with pytest.raises(sp.DataError, match=f"CERTIFICATE_VERIFY_FAILED.*{cause}"):
        expand(f"{server.url}/{path}")
    assert not server.requests


def test_an_ssl_context_is_for_its_own_origin(serve, no_pauses):
    server, other = serve(trusted=False), serve(trusted=False)
    context = ssl.create_default_context(cafile=server.pem)
    context.load_verify_locations(other.pem)
    store = Store({"ssl": context})
    check(*expand(f"{server.url}/0*.bin", storage_options=store.storage_options), store)
    server.redirects = {"/1.bin": f"{other.url}/1.bin"}
    with pytest.raises(sp.DataError, match="CERTIFICATE_VERIFY_FAILED"):
        expand(f"{server.url}/1.bin", storage_options=store.storage_options)


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_ssl_false_trusts_its_own_origin_and_no_other(serve, no_pauses, monkeypatch):
    server, other, proxy = serve(trusted=False), serve(trusted=False), serve(Proxy, trusted=False)
    store = Store({"ssl": False})
    server.redirects = {"/1.bin": f"{other.url}/1.bin"}
    check(*expand(f"{server.url}/0*.bin", storage_options=store.storage_options), store)
    with pytest.raises(sp.DataError, match="CERTIFICATE_VERIFY_FAILED"):
        expand(f"{server.url}/1.bin", storage_options=store.storage_options)
    use_proxy(monkeypatch, proxy.url)
    with pytest.raises(sp.DataError, match="CERT"):
        expand(f"{server.url}/2.bin", storage_options=store.storage_options)
    assert not proxy.requests


@pytest.mark.parametrize("proxy_has_tls", [False, True])
def test_through_a_proxy(serve, secure, folder, monkeypatch, proxy_has_tls):
    with http_server(folder, Proxy) as plain:
        proxy = serve(Proxy) if proxy_has_tls else plain
        use_proxy(monkeypatch, proxy.url)
        store = Store({"headers": {"X-Key": "1"}})
        (file,) = expand(f"{secure.url}/0*.bin", storage_options=store.storage_options)
        secure.cut_off = 1
        check(file, store)
        assert {method for method, _ in proxy.requests} == {"CONNECT"}
        assert not any("X-Key" in sent for sent in proxy.headers)
        assert not any("Proxy-Authorization" in sent for sent in secure.headers)
        check(*expand(f"{closed_url()}/1*.bin"))
        assert {sent["Proxy-Authorization"] for sent in proxy.headers} == {"Basic bWU6aHVudGVyMg=="}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("has_tls", [False, True])
def test_an_https_proxy_gets_no_password_without_a_trusted_certificate(
    serve, secure, folder, monkeypatch, no_pauses, has_tls, scheme
):
    class Plain(Proxy):
        def handle(self):
            received.append(self.connection.recv(1 << 16))
            self.connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    received = []
    with http_server(folder, Plain) as plain:
        proxy = serve(Proxy, trusted=False) if has_tls else plain
        use_proxy(monkeypatch, proxy.url.replace("http:", "https:"))
        cause = "CERTIFICATE_VERIFY_FAILED" if has_tls else "changing your proxy URL to be HTTP"
        with pytest.raises(sp.DataError, match=cause) as caught:
            expand(f"{secure.url.replace('https', scheme)}/0.bin")
    assert not proxy.requests
    assert b"Authorization" not in b"".join(received)
    assert "hunter2" not in str(caught.value)


def test_a_bad_certificate_behind_a_proxy(serve, monkeypatch, no_pauses):
    server, proxy = serve(trusted=False), serve(Proxy)
    use_proxy(monkeypatch, proxy.url)
    with pytest.raises(sp.DataError, match="CERTIFICATE_VERIFY_FAILED"):
        expand(f"{server.url}/0.bin")
    assert (proxy.count("CONNECT"), server.requests) == (1, [])
