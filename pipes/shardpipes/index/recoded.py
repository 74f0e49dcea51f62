"""Cached UTF-8 copies of text files in other encodings. An index's offsets refer to the copy."""

from pathlib import Path

from shardpipes.formats.base import CHUNK_BYTES
from shardpipes.formats.files import RecordFiles, status_of
from shardpipes.order.keys import derive
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.files import File


def recoded_copy(data: RecordFiles, index: int, min_size: int) -> File:
    """Return the UTF-8 copy of file `index`, which is rebuilt if below `min_size` bytes."""

    def recode(target: Path) -> None:
        with data.reading(index) as read, target.open("wb") as copy:
            copy.writelines(iter(lambda: read(CHUNK_BYTES), b""))
        data.check_unchanged(index)

    file, status = data.files[index], status_of(data.files[index].url)
    identity = derive(
        ascii(file.url), str(data.format.options()), status.st_ino, status.st_ctime_ns
    )
    target = cache_root() / "index" / "recoded" / f"{identity:016x}.utf8"
    if build_once(target, recode).stat().st_size < min_size:
        target.unlink(missing_ok=True)
    build_once(target, recode).touch()  # record its use, for eviction
    return File(str(target), target.stat().st_size, "")
