"""Reading an object from S3."""

from collections.abc import Generator
from typing import Any

from shardpipes.storage.filesystems import FsspecFile, connect, same_version
from shardpipes.storage.responses import FileChangedError, RangeIgnoredError, ReadError

_CHUNK_BYTES = 1 << 20


class S3Object(FsspecFile):
    """An S3 object that is read with GetObject directly.

    s3fs's own reads neither stream nor say which version of the object they returned.
    """

    def chunks(self, start: int, stop: int | None, skip: bool) -> Generator[bytes, None, None]:
        system, path = connect(self._url, self._options)
        from fsspec.asyn import sync

        bucket, key, version_id = system.split_path(path)
        request = {"Bucket": bucket, "Key": key, **system.req_kw}
        if version_id:
            request["VersionId"] = version_id
        if start or stop not in (None, self._size):
            request["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        response = system.call_s3("get_object", **request)
        try:
            if "Range" in request and "ContentRange" not in response:
                raise (
                    RangeIgnoredError
                    if not skip
                    else ReadError("the server ignores range requests")
                )
            size = int(
                response.get("ContentRange", "").rpartition("/")[2] or response["ContentLength"]
            )
            tag = response.get("ETag", "")
            changed = tag and self._version and not same_version(self._version, tag)
            if self._size not in (None, size) or changed:
                raise FileChangedError
            self._version = tag
            left = response["ContentLength"]
            while left and (chunk := sync(system.loop, _read, response["Body"], left)):
                left -= len(chunk)
                yield chunk
            if left:
                raise ConnectionError(f"the response was cut off {left} bytes before its end")
        finally:
            system.loop.call_soon_threadsafe(response["Body"].close)


async def _read(body: Any, left: int) -> bytes:
    """Read about a chunk from `body`, as each trip to the event loop costs a thread switch."""
    data = bytearray()
    while len(data) < min(left, _CHUNK_BYTES) and (part := await body.read(_CHUNK_BYTES)):
        data += part
    return bytes(data)
