"""Calling the Hub's API through `huggingface_hub`, which also knows the login and the host."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, TypeVar

from shardpipes import checks, late
from shardpipes.errors import DataError
from shardpipes.storage.hub.addresses import Repo
from shardpipes.storage.retries import retried, within_quota

T = TypeVar("T")

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class OfflineError(DataError):
    """Something is not in the cache, and HF_HUB_OFFLINE forbids asking for it."""


class RefusedError(DataError):
    """The Hub has answered that a repository is missing or may not be read."""


class NoRevisionError(RefusedError):
    """The Hub has answered that a repository has no such branch, tag or commit."""


class Client:
    """The Hub, as a reader's `storage_options` and the environment describe it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        constants = _imported("huggingface_hub.constants")
        self.options, self.is_offline = options, bool(constants.HF_HUB_OFFLINE)
        self.endpoint: str = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")

    def authorization(self) -> dict[str, str]:
        """Return the header with the user's token, if there is one."""
        build = _imported("huggingface_hub.utils").build_hf_headers
        token = build(token=self.options.get("token")).get("authorization")
        return {"Authorization": token} if token else {}

    def check_online(self, wanted: str) -> None:
        if self.is_offline:
            raise OfflineError(
                f"can't read {wanted}: HF_HUB_OFFLINE is set, and the cache lacks what is needed. "
                "Run once without it, with the same SHARDPIPES_CACHE."
            )

    def call(self, function: Callable[[Any], T], repo: Repo, rev: str, seconds: float = inf) -> T:
        """Return `function` of an `HfApi`, for a question about `repo` at the revision `rev`."""
        self.check_online(url := f"hf://{repo}@{rev}")
        token = self.options.get("token")
        api = _imported("huggingface_hub.hf_api").HfApi(endpoint=self.endpoint, token=token)

        def attempt() -> T:
            try:
                return within_quota(lambda: function(api), url)
            except Exception as error:
                response = getattr(error, "response", None)
                if response is None:
                    raise
                if not (refused := refusal(response.status_code, response.headers, repo, rev)):
                    raise
            raise refused

        return retried(attempt, url, self.options, seconds=seconds)


def _imported(module: str) -> Any:
    with late.importing():
        return checks.optional_module(module, "hub")


def refusal(status: int, headers: Mapping[str, str], repo: Repo, rev: str) -> RefusedError | None:
    """Return the error for a reply that denies access to `repo` at `rev`, or None for any other."""
    code = headers.get("X-Error-Code")
    if code == "GatedRepo":
        remedy = "ask for access on its page on the Hub" + f", and {_LOG_IN}" * (status == 401)
        return RefusedError(f"{repo.name} is gated; {remedy}")
    if code == "RevisionNotFound":
        return NoRevisionError(
            f"{repo.name} has no revision {rev!r}; name a branch, a tag or a commit"
        )
    if headers.get("X-Error-Message", "").startswith("Invalid credentials"):
        return RefusedError(f"the Hub does not accept the token for {repo.name}; {_LOG_IN} anew")
    if code == "RepoNotFound" or status == 401:
        return RefusedError(
            f"the Hub has no {repo.kind} repository {repo.name}, or it is private. Check the "
            f"name, and if it is private, {_LOG_IN}."
        )
    return None
