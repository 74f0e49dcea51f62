"""Reading a file of a commit over HTTP, with no call to the Hub's API."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

from shardpipes.storage.files import File, HubFile
from shardpipes.storage.hub import links
from shardpipes.storage.hub.addresses import address_of
from shardpipes.storage.hub.api import Client, refusal
from shardpipes.storage.hub.trees import Tree
from shardpipes.storage.responses import FileChangedError, HttpStatusError, Stat
from shardpipes.storage.retries import retried
from shardpipes.storage.web import HttpFile

_EXPIRED = (400, 401, 403, 404, 410)  # what servers answer to a signature that is too old


class HubObject:
    """The backend for `hf://` URLs. `listed` is the file at `url`, if that has been listed."""

    versioned = True  # A commit never changes.

    def __init__(self, url: str, options: Mapping[str, Any], listed: File | None) -> None:
        address = address_of(url)
        assert address is not None
        self._url, self._address, self._listed = url, address, listed
        self._client = Client(options)

    def stat(self) -> Stat:
        file = self._file()
        return Stat(file.size, file.version)

    def chunks(self, start: int, stop: int | None, skip: bool) -> Generator[bytes, None, None]:
        """Yield the bytes from `start` up to `stop`, or to the end if that is None."""
        file = self._file()
        self._client.check_online(self._url)
        key = self._link_key()
        # A whole file takes one request either way, and so is worth no record of its link.
        is_part = file.is_large and (start > 0 or stop not in (None, file.size))
        link = links.known_link(key) if file.is_large else None
        expired = None
        for _ in range(3):
            if is_part:
                link = links.shared_link(key, expired, self._resolve)
            if not link or link == expired:
                break
            try:
                # The status is known before the first byte, so none is ever yielded twice.
                yield from HttpFile(link, {}, file.size, name=file.name).chunks(start, stop, skip)
                return
            except HttpStatusError as error:
                if error.status not in _EXPIRED:
                    raise
                expired = link
        with self._on_hub() as source:
            yield from source.chunks(start, stop, skip)

    def share_link(self) -> None:
        """Get the job's link of a large file, which later reads use even for the whole file."""
        self._client.check_online(self._url)
        share = partial(links.shared_link, self._link_key(), None, self._resolve)
        retried(share, self._url, self._client.options)

    def _link_key(self) -> tuple[str, ...]:
        return self._client.endpoint, str(self._address.repo), self._file().version

    def _file(self) -> HubFile:
        if not isinstance(listed := self._listed, HubFile):
            found = Tree(self._url, self._client.options).file()
            if listed and (listed.size != found.size or listed.version not in ("", found.version)):
                raise FileChangedError
            self._listed = listed = found
        return listed

    def _resolve(self) -> str:
        with self._on_hub() as source:
            return source.redirect()

    @contextmanager
    def _on_hub(self) -> Iterator[HttpFile]:
        """Yield the file at its resolve URL. `HttpFile` takes the token to no other host."""
        file, repo = self._file(), self._address.repo
        url = f"{self._client.endpoint}/{repo}/resolve/{file.commit}/{quote(self._address.path)}"
        try:
            yield HttpFile(
                url, {"headers": self._client.authorization()}, file.size, name=file.name
            )
        except HttpStatusError as error:
            raise refusal(error.status, error.headers, repo, file.commit) or error from None
