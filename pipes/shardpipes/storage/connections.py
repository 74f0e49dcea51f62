"""This process's HTTP connection pools, and the proxies that the environment sets."""

import os
import ssl
from base64 import b64encode
from functools import cache, lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

from shardpipes import late

if TYPE_CHECKING:
    import urllib3
else:
    urllib3 = late.Module("urllib3")


_PROXY_VARIABLES = (
    *("http_proxy", "https_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_KEPT_PER_HOST = 96

# A forked child never uses its parent's entries, whose sockets and locks belong to the parent.
_pools: dict[tuple[int, str, ssl.SSLContext | None, str], "urllib3.PoolManager"] = {}


def pool_for(
    origin: str, authorization: str, context: ssl.SSLContext | None
) -> "urllib3.PoolManager":
    """Return the pool that reaches `origin`, directly or through the environment's proxy.

    `authorization` is the Proxy-Authorization header, unless the proxy's URL has credentials.
    `context` replaces the default TLS settings for `origin`.
    """
    proxy = _proxy(origin, tuple(map(os.environ.get, _PROXY_VARIABLES)))
    context = (context or _certificates()) if origin.startswith("https:") else None
    key = os.getpid(), proxy, context, authorization
    return _pools.get(key) or _pools.setdefault(key, _pool(proxy, context, authorization))


def basic_auth(userinfo: str) -> str:
    """Return the HTTP Basic authorization header for a URL's `user:password`."""
    pair = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
    return f"Basic {b64encode(pair).decode()}"


@lru_cache(256)
def _proxy(origin: str, variables: object) -> str:
    """Return the URL of the proxy for `origin`, or "" if there is none.

    The look-up costs a good part of a request, so it is cached. `variables` is only a cache key,
    which makes a change of the environment take effect.
    """
    parts = urlsplit(origin)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _pool(proxy: str, context: ssl.SSLContext | None, authorization: str) -> "urllib3.PoolManager":
    if not proxy:
        return urllib3.PoolManager(32, maxsize=_KEPT_PER_HOST, ssl_context=context)
    scheme, _, rest = proxy.partition("://")
    userinfo, _, host = rest.rpartition("@")  # a password may hold any character
    address, authorization = (
        f"{scheme}://{host}",
        basic_auth(userinfo) if userinfo else authorization,
    )
    headers = {"Proxy-Authorization": authorization} if authorization else {}
    proxy_context = _certificates() if scheme.lower() == "https" else None
    return urllib3.ProxyManager(
        address,
        32,
        proxy_headers=headers,
        proxy_ssl_context=proxy_context,
        maxsize=_KEPT_PER_HOST,
        # For a plain URL, some versions of urllib3 check the proxy with this context.
        ssl_context=context or proxy_context,
    )


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
