"""Reading a file from an HTTP server, with urllib3."""

import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin

from shardpipes import late
from shardpipes.storage import rate_limits
from shardpipes.storage.compression import compressed
from shardpipes.storage.connections import basic_auth, pool_for
from shardpipes.storage.http_options import HttpOptions
from shardpipes.storage.responses import (
    FileChangedError,
    HttpStatusError,
    RangeIgnoredError,
    ReadError,
    Stat,
    UnknownSizeError,
)
from shardpipes.storage.urls import is_web, without_query, without_userinfo

if TYPE_CHECKING:
    import urllib3
    from urllib3 import BaseHTTPResponse
else:
    urllib3 = late.Module("urllib3")

_CONNECT_SECONDS, _READ_SECONDS = 20, 60
_CHUNK_BYTES = 1 << 20
_DRAINED_BYTES = 1 << 14
_REDIRECTS = 10
_UNQUOTED = "%/:=&?~#+!$,;'@()*[]"


class HttpFile:
    """A file on an HTTP server.

    Once `size` and `version` are known, a read raises if a response does not match them.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        size: int | None = None,
        version: str = "",
        name: str = "",
    ) -> None:
        self._options = HttpOptions.of(options)
        self._stored_compressed = compressed(name or without_query(url))
        self._url, userinfo = without_userinfo(url)
        self._user_headers = urllib3.HTTPHeaderDict(self._options.headers)
        self._proxy_authorization = self._user_headers.pop("Proxy-Authorization", "")
        if userinfo:
            self._user_headers["Authorization"] = basic_auth(userinfo)
        self._size, self._version = size, version
        self.versioned = False  # whether the last response would have shown a change of version

    def html(self) -> tuple[str, str] | None:
        """Return the text and the final URL of a web page, or None if this is another file."""
        with self._request("GET") as (response, url):
            if "html" not in response.headers.get("Content-Type", "html").lower():
                return None
            content = response.read(decode_content=True)
            if response.length_remaining:
                raise ConnectionError("the page was cut off")
            return content.decode(errors="replace"), url

    def redirect(self) -> str:
        """Return the URL on another origin that the server sends requests on to, or else ""."""
        with self._request("HEAD", stay=True) as (response, url):
            return url if response.get_redirect_location() else ""

    def stat(self) -> Stat:
        size = None
        try:
            with self._request("HEAD") as (response, url):
                size = _total_size(response)
        except HttpStatusError as error:
            # A signed URL may be valid only for GET.
            if error.status not in (400, 403, 405, 501):
                raise
        # Some servers answer HEAD with a Content-Length of 0.
        if not size:
            with self._request("GET", "bytes=0-0", allowed_status=416) as (response, url):
                size = 0 if response.status == 416 else _total_size(response)
                if size is None and not response.read1(1):
                    size = 0
        if without_query(url).endswith("/") and "html" in response.headers.get("Content-Type", ""):
            raise IsADirectoryError
        if size is None:
            raise UnknownSizeError
        return Stat(size, _version(response), _encoding(response))

    def chunks(self, start: int, stop: int | None, skip: bool) -> Generator[bytes, None, None]:
        """Yield the bytes from `start` up to `stop`, or to the end if that is None.

        If the server ignores the range, `skip` allows dropping the bytes before `start`.
        """
        whole = start == 0 and stop in (None, self._size)
        last = "" if stop is None or stop == self._size else stop - 1
        with self._request("GET", None if whole else f"bytes={start}-{last}") as (response, _):
            total = _total_size(response)
            if decode := self._compressed_in_transit(response, total):
                total = None
            self._check_unchanged(response, total)
            offset = 0
            if response.status == 206:
                if _encoding(response) and self._size is not None and not self._stored_compressed:
                    raise ReadError("the server compressed a range, though it was asked not to")
                match = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                if not match or (offset := int(match[1])) > start:
                    raise ReadError("the server sent a different byte range than was requested")
            elif start and not skip:
                raise RangeIgnoredError
            end = total if stop is None else stop
            # Read past the expected end of the file, which reveals whether it has grown.
            upto = None if stop == self._size else stop
            while (upto is None or offset < upto) and (
                chunk := response.read1(_CHUNK_BYTES, decode)
            ):
                if offset + len(chunk) > start:
                    yield chunk[max(start - offset, 0) : None if upto is None else upto - offset]
                offset += len(chunk)
            if end is not None and offset < end:
                raise ConnectionError(f"the response was cut off at byte {offset} of {end}")

    def _compressed_in_transit(self, response: "BaseHTTPResponse", total: int | None) -> bool:
        """Whether the server compressed this response on the fly; the listed file is not."""
        if not _encoding(response) or response.status != 200 or self._size in (None, total):
            return False
        return total is not None or not self._stored_compressed

    def _check_unchanged(self, response: "BaseHTTPResponse", total: int | None) -> None:
        """Raise if the response shows that the file has changed, and remember its version."""
        if None not in (self._size, total) and self._size != total:
            raise FileChangedError(f"it has {total} bytes, where {self._size} were expected")
        if known := self._version:
            # The known version is an ETag or a date. Raise only if that header is present.
            received = [
                _bare_tag(response.headers.get(name, "")) for name in ("ETag", "Last-Modified")
            ]
            if _bare_tag(known) not in received and received[known.endswith("GMT")]:
                raise FileChangedError
        if response.headers.get("ETag") or not known:
            self._version = _version(response)
        header = "Last-Modified" if self._version.endswith("GMT") else "ETag"
        self.versioned = bool(response.headers.get(header))

    @contextmanager
    def _request(
        self,
        method: str,
        range_header: str | None = None,
        allowed_status: int = 200,
        *,
        stay: bool = False,
    ) -> Iterator[tuple["BaseHTTPResponse", str]]:
        """Send a request, and yield the response and its final URL.

        Redirects are followed here, as each hop may have another proxy, and the user's credentials
        must not be sent once a redirect has left the origin. With `stay`, such a redirect is itself
        yielded, with its target.
        """
        url = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", self._url), safe=_UNQUOTED)
        first_origin, left_origin = _origin(url), False
        for _ in range(_REDIRECTS + 1):
            hop_origin = _origin(url)
            left_origin = left_origin or hop_origin != first_origin
            # Some hosts refuse a library's own User-Agent.
            headers = urllib3.HTTPHeaderDict({"User-Agent": "shardpipes"})
            headers.update({} if left_origin else self._user_headers)
            headers["Accept-Encoding"] = "identity"
            if range_header:
                headers["Range"] = range_header
            context = None if left_origin else self._options.ssl
            rate_limits.check(hop_origin)
            response = pool_for(hop_origin, self._proxy_authorization, context).urlopen(
                method,
                url,
                headers=headers,
                redirect=False,
                retries=False,
                timeout=self._options.timeout
                or urllib3.Timeout(connect=_CONNECT_SECONDS, read=_READ_SECONDS),
                preload_content=False,
                decode_content=False,
                enforce_content_length=False,
            )
            rate_limits.note(hop_origin, response.headers)
            try:
                if not (location := response.get_redirect_location()):
                    if response.status >= 300 and response.status != allowed_status:
                        raise HttpStatusError(response.status, response.reason, response.headers)
                    yield response, url
                    return
                url = urljoin(url, quote(location, safe=_UNQUOTED, encoding="latin-1"))
                if not is_web(url):
                    raise ReadError("it redirects to a URL that is not HTTP")
                if stay and _origin(url) != first_origin:
                    yield response, url
                    return
            finally:
                _release(response)
        raise ReadError(f"it redirects more than {_REDIRECTS} times")


def _origin(url: str) -> str:
    """Return the scheme, host and port that urllib3 connects to for `url`."""
    parts = urllib3.util.parse_url(url)
    port = "" if parts.port in (None, 443 if parts.scheme == "https" else 80) else f":{parts.port}"
    return f"{parts.scheme}://{parts.host}{port}"


def _release(response: "BaseHTTPResponse") -> None:
    """Return the connection to the pool, or close it if much of the response is unread."""
    if (left := response.length_remaining) is not None and left <= _DRAINED_BYTES:
        with suppress(RuntimeError):  # urllib3 refuses if the response was being decoded
            response.drain_conn()
    response.close()
    response.release_conn()


def _total_size(response: "BaseHTTPResponse") -> int | None:
    """Return the size of the whole file, if the response gives it."""
    header = "Content-Range" if response.status == 206 else "Content-Length"
    total = response.headers.get(header, "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def _version(response: "BaseHTTPResponse") -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""


def _bare_tag(tag: str) -> str:
    """Normalise an ETag, which servers weaken or mark when they might compress the response."""
    return tag.removeprefix("W/").strip('"').removesuffix("-gzip")


def _encoding(response: "BaseHTTPResponse") -> str:
    encoding = response.headers.get("Content-Encoding", "").lower().removeprefix("x-")
    return encoding if encoding in ("gzip", "zstd") else ""
