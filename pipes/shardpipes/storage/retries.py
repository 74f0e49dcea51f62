"""Retrying failed requests: which failures to retry, for how long, and with what backoff."""

import errno
import random
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from shardpipes import late, settings
from shardpipes.errors import DataError, warn
from shardpipes.storage import rate_limits
from shardpipes.storage.http_options import HttpOptions
from shardpipes.storage.responses import CHANGED, RangeIgnoredError, ReadError
from shardpipes.storage.urls import describe, is_web, origin, redacted

if TYPE_CHECKING:
    import urllib3
else:
    urllib3 = late.Module("urllib3")

T = TypeVar("T")

# How long to retry a failure that may be an outage, but more likely is a user's mistake.
_BRIEF_RETRY_SECONDS = 8
_WARN_SECONDS = 15
_LONGEST_PAUSE = 15
_MOST_QUOTA_WAITS = 12  # in a row, for one request
_PERMANENT_ERRORS = (
    *(ReadError, FileNotFoundError, PermissionError, IsADirectoryError),
    *(ValueError, TypeError, NotImplementedError),
)
# Each library has its own classes for network errors, but their names are alike.
_NETWORK_ERROR_NAME = re.compile(r"Connect|Timeout|Protocol|Payload|Incomplete|Transport|SSLEOF")
_UNREACHABLE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH)

_answered: set[str] = set()  # the origins that this process has reached
_warned: dict[str, float] = {}  # when each origin's outage was last warned of


class Outage(DataError):
    """A server that is known to exist kept failing until the time for retries ran out."""


class Retrier:
    """The retry state of one request: its consecutive failures, and when they began.

    `listed` says that the file was listed, so its host is known to exist. `seconds` can shorten
    `retry_seconds`. `verb` says in messages what the request does.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        *,
        listed: bool = False,
        seconds: float = inf,
        verb: str = "read",
    ) -> None:
        self._url, self._options, self._listed = url, options, listed
        self._origin, self._verb = origin(url), verb
        timeout = HttpOptions.of(options).timeout if is_web(url) else None
        self._seconds = min(seconds, settings.current.retry_seconds, timeout or inf)
        self._failures, self._since = 0, 0.0
        # A request with a limit of its own, such as a prefetch, does not wait for a quota.
        self._is_patient, self._quota_waits = seconds == inf and timeout is None, 0
        self.invalidates = False  # whether the last failure invalidates the bytes received so far

    @property
    def answered(self) -> bool:
        """Whether this process has ever reached the host."""
        return self._origin in _answered

    def record_success(self) -> None:
        """Record a success, which restarts the time for retries."""
        self._failures = self._quota_waits = 0
        _answered.add(self._origin)

    def wait(self, error: Exception) -> Exception | None:
        """Sleep and return None if the request should be retried, or return the error to raise.

        Raise it outside the `except` block, so that the library's error, which may hold
        credentials, is not chained to it.
        """
        if isinstance(error, ImportError | MemoryError | DataError | RangeIgnoredError):
            return error
        if self.waited_for_quota(error):
            return None
        causes = _causes(error)
        status, headers = _status_and_headers(causes)
        retry_after = _retry_after(headers)
        self.invalidates = isinstance(error, ReadError) or status == 416
        if status or not any(map(_is_unreachable, causes)):
            _answered.add(self._origin)
        retry_for = self._seconds_to_retry(causes, status)
        cause = describe(error, self._url, dict(self._options))
        message = f"can't {self._verb} {redacted(self._url)}: {cause}"
        if status == 416 and self._listed:
            message += f"; {CHANGED}"
        now = time.monotonic()
        if not self._failures:
            self._since = now
        waited = now - self._since
        left = min(retry_for, self._seconds) - waited
        # One more try is always made, as a pooled connection may just have been closed.
        if not retry_for or (self._failures and left <= 0):
            if retry_for < inf:
                return DataError(message)
            return Outage(f"{message} (for {waited:.0f} s; see sp.configure(retry_seconds=))")
        backoff = min(0.05 * 2 ** min(self._failures, 10), _LONGEST_PAUSE)
        # SystemRandom leaves the user's seeded generator alone.
        pause = max(
            min(max(retry_after, backoff * random.SystemRandom().uniform(0.75, 1.25)), left), 0
        )
        if self._warns(waited + pause):
            warn(f"{message}; trying for up to {left:.0f} s more, as retry_seconds allows")
        time.sleep(pause)
        self._failures += 1
        return None

    def waited_for_quota(self, error: Exception) -> bool:
        """If `error` says that a quota is used up, sleep until it starts again, and return True.

        That is no outage, so it does not count towards `retry_seconds`.
        """
        status, headers = _status_and_headers(_causes(error))
        seconds = rate_limits.seconds_to_reset(headers) if status == 429 else None
        if seconds is None or not self._is_patient:
            return False
        failed = f"can't {self._verb} {redacted(self._url)}"
        if self._quota_waits == _MOST_QUOTA_WAITS:
            cause = f"the server's rate limit is reached, after each of {_MOST_QUOTA_WAITS} waits"
            raise Outage(f"{failed}: {cause}") from None
        if self._warns(seconds):
            warn(f"{failed}: the server's rate limit is reached; trying again in {seconds} s")
        time.sleep(seconds + random.SystemRandom().uniform(0, 1))
        self._failures, self._quota_waits = 0, self._quota_waits + 1
        return True

    def _warns(self, seconds: float) -> bool:
        """Whether to warn of a wait of `seconds`. That is done once in a while for each host."""
        now = time.monotonic()
        if is_due := seconds >= _WARN_SECONDS and now - _warned.get(self._origin, -inf) > 300:
            _warned[self._origin] = now
        return is_due

    def _seconds_to_retry(self, causes: list[BaseException], status: int | None) -> float:
        """Return for how many seconds a failure with these causes is worth retrying."""
        if status:
            transient = status in (408, 425, 429) or (status >= 500 and status not in (501, 505))
            return inf if transient else 0
        if any(map(_is_tls_mismatch, causes)):
            return 0
        if not self.answered:
            for cause in causes:
                if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
                    return 0
            if not self._listed and any(map(_is_unreachable, causes)):
                return _BRIEF_RETRY_SECONDS
        if any(map(_is_network_error, causes)):
            return inf
        return 0 if isinstance(causes[0], _PERMANENT_ERRORS) else _BRIEF_RETRY_SECONDS


def retried(
    attempt: Callable[[], T],
    url: str,
    options: Mapping[str, Any],
    verb: str = "read",
    seconds: float = inf,
) -> T:
    """Return the result of `attempt`, which is retried after transient failures."""
    retrier = Retrier(url, options, seconds=seconds, verb=verb)
    while True:
        try:
            result = attempt()
        except Exception as error:
            failure = retrier.wait(error)
        else:
            retrier.record_success()
            return result
        if failure:
            raise failure


def within_quota(call: Callable[[], T], url: str) -> T:
    """Return the result of `call`, which is repeated only after a rate limit has stopped it."""
    retrier = Retrier(url, {})
    while True:
        try:
            return call()
        except Exception as error:
            if not retrier.waited_for_quota(error):
                raise


def is_absence(error: Exception) -> bool:
    """Whether `error` means that the file does not exist. Some stores answer 401 or 403 then."""
    causes = _causes(error)
    if status := _status_and_headers(causes)[0]:
        return status in (401, 403, 404, 410)
    # Some file systems report a network error as a missing file too.
    missing = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError)
    return missing and not any(
        _is_network_error(cause) or _is_unreachable(cause) for cause in causes
    )


def _causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the chain of exceptions that caused it, outermost first."""
    causes = [error]
    while len(causes) < 10:
        last = causes[-1]
        # botocore and urllib3 keep some causes among the arguments.
        arguments = (*last.args, *getattr(last, "kwargs", {}).values())
        inner = last.__cause__ or next(
            (value for value in arguments if isinstance(value, BaseException)), None
        )
        if inner is None:
            break
        causes.append(inner)
    return causes


def _is_network_error(error: BaseException) -> bool:
    """Whether `error` is a failed, dropped or timed-out connection, in any library."""
    return any(_NETWORK_ERROR_NAME.search(cls.__name__) for cls in type(error).__mro__)


def _is_tls_mismatch(error: BaseException) -> bool:
    """Whether `error` is a bad certificate, or comes from a proxy that does not speak TLS."""
    return isinstance(error, ssl.SSLCertVerificationError) or (
        isinstance(error, urllib3.exceptions.ProxyError) and "only use HTTP" in str(error)
    )


def _is_unreachable(error: BaseException) -> bool:
    """Whether `error` means that no connection to the host could be made."""
    return (
        isinstance(error, socket.gaierror)
        or getattr(error, "errno", None) in _UNREACHABLE
        or re.search("Connect(ion)?Timeout|NewConnection", type(error).__name__) is not None
    )


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds for which a response asks to be left alone."""
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers.get("retry-after", "0"))
    return 0


def _status_and_headers(causes: list[BaseException]) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status, or None, and the response's headers, from any library's error."""
    for cause in causes:
        if tunnel := re.match(r"Tunnel connection failed: (\d{3})", str(cause)):
            return int(tunnel[1]), {}
    # Under s3fs, aiohttp reports a truncated response as status 400.
    for cause in takewhile(lambda cause: not _is_network_error(cause), causes):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            metadata = response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        else:
            holder = cause if response is None else response
            codes = (getattr(holder, name, None) for name in ("status", "status_code", "code"))
            status, headers = next(filter(None, codes), None), getattr(holder, "headers", None)
        if isinstance(status, int) and 300 <= status < 600:
            return status, headers or {}
    return None, {}
