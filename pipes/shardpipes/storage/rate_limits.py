"""The `RateLimit` header, by which a server says that its quota is used up, and until when."""

import math
import re
import time
from collections.abc import Mapping

from shardpipes.storage.responses import HttpStatusError

_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
_LONGEST_SECONDS = 900  # A longer wait is left to the user.

_resets: dict[str, float] = {}  # when each origin's quota starts again


def seconds_to_reset(headers: Mapping[str, str]) -> int | None:
    """Return the seconds until a quota that is used up starts again, or None if some is left.

    >>> seconds_to_reset({"ratelimit": '"api";r=0;t=55'})
    55
    """
    found = _USED_UP.search(headers.get("ratelimit", ""))
    return int(found[1]) if found and int(found[1]) <= _LONGEST_SECONDS else None


def note(origin: str, headers: Mapping[str, str]) -> None:
    """Remember it if a response says that the quota is used up."""
    if (seconds := seconds_to_reset(headers)) is not None:
        _resets[origin] = time.monotonic() + seconds


def check(origin: str) -> None:
    """Raise the server's refusal without asking it, if its quota is known to be used up."""
    if (left := _resets.get(origin, -math.inf) - time.monotonic()) > 0:
        raise HttpStatusError(429, "Too Many Requests", {"ratelimit": f";r=0;t={math.ceil(left)}"})
