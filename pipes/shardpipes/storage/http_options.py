"""The options for HTTP URLs, from a reader's `storage_options` or a DataPipe's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from ssl import CERT_NONE, SSLContext, create_default_context
from typing import Any
from urllib.parse import quote

from shardpipes import checks
from shardpipes.storage.connections import basic_auth

# Options of requests and aiohttp that are accepted if True, because we always behave that way.
_ALWAYS_TRUE = ("allow_redirects", "raise_for_status", "ssl", "stream", "trust_env", "verify")
_REMEDIES = {
    "cookies": "give headers={'Cookie': ...}",
    "params": "put the query in the URL",
    **dict.fromkeys(
        ("proxies", "proxy", "proxy_auth"), "set http_proxy and https_proxy in the environment"
    ),
    **dict.fromkeys(
        ("cert", "ssl", "verify", "verify_ssl"),
        "set SSL_CERT_FILE in the environment to the certificate to trust, "
        "or give an ssl.SSLContext or False as ssl=",
    ),
}


@dataclass(frozen=True, repr=False)
class HttpOptions:
    """Checked options. `headers` and `ssl` may be credentials, so they are for one origin only."""

    headers: Mapping[str, str]
    timeout: float | None  # the seconds to wait for a silent server, and to retry a failing one
    ssl: SSLContext | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "HttpOptions":
        """Check the user's options, and raise for one that can't be honoured."""
        rest = {**(options.get("client_kwargs") or {}), **options, "client_kwargs": None}
        headers = dict(rest.pop("headers", None) or {})
        if (auth := rest.pop("auth", None)) is not None:
            # aiohttp's BasicAuth is a tuple that ends in an encoding.
            if not (isinstance(auth, tuple | list) and len(auth) in (2, 3)):
                raise TypeError("auth must be (user, password); give any other kind in headers=")
            userinfo = ":".join(quote(part, safe="") for part in auth[:2])
            headers["Authorization"] = basic_auth(userinfo)
        timeout = rest.pop("timeout", None)
        timeout = getattr(timeout, "total", timeout)  # of aiohttp's ClientTimeout
        if timeout is not None and not (timeout := checks.number("timeout", timeout)):
            raise ValueError("timeout must be more than 0")
        if rest.get("ssl") is False:
            rest["ssl"] = _unchecked_context()
        context = rest.pop("ssl") if isinstance(rest.get("ssl"), SSLContext) else None
        for name, value in rest.items():
            if not (value is None or (name in _ALWAYS_TRUE and value is True)):
                remedy = _REMEDIES.get(name, "leave it out, or call requests in a map")
                raise TypeError(
                    "HTTP URLs take the options headers=, auth=, timeout= and ssl=; "
                    f"for this {name}=, {remedy}"
                )
        return cls(headers, timeout, context)


@cache
def _unchecked_context() -> SSLContext:
    """Return the context for `ssl=False`, which accepts any certificate."""
    context = create_default_context()
    context.check_hostname, context.verify_mode = False, CERT_NONE
    return context
