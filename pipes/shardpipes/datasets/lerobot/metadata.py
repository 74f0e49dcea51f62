"""The folder `meta` of a LeRobot data set: its features, its episodes and its tasks."""

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from shardpipes.datasets.hub.downloads import local_copy
from shardpipes.errors import DataError
from shardpipes.readers import read_parquet
from shardpipes.sources.files.choosing import files_to_read
from shardpipes.storage.files import File
from shardpipes.storage.sidecar import find_file
from shardpipes.storage.store import Store

T = TypeVar("T")

CONVERT = (
    "Convert it with `python -m lerobot.datasets.v30.convert_dataset_v21_to_v30`, or the "
    "converter of your version of LeRobot"
)
_NEEDED = ("timestamp", "episode_index", "task_index")
_VIDEO_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_PLACEHOLDER = re.compile(r"\{(video_key|chunk_index|file_index)(?::0(\d)d)?\}")


class Feature(msgspec.Struct, frozen=True):
    """An entry under "features" in info.json."""

    dtype: str
    info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_depth(self) -> bool:
        return any(key.endswith("is_depth_map") and on for key, on in (self.info or {}).items())


class Info(msgspec.Struct, frozen=True):
    """The entries of info.json that are needed to read the data."""

    fps: Annotated[float, msgspec.Meta(gt=0)]
    total_frames: int
    features: dict[str, Feature]
    video_path: str | None = None


class Video(NamedTuple):
    """Where one camera's frames of one episode are: a file, and the seconds in it."""

    file: File
    start: float
    end: float


def read_json(root: str, name: str, kind: type[T]) -> T:
    """Parse the file `name` of the folder `meta`."""
    with Store().open(file := _file(root, f"meta/{name}")) as stream:
        data = stream.read().removeprefix(b"\xef\xbb\xbf")
    try:
        # msgspec's own parser refuses the NaN that Python's writes into statistics.
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise DataError(f"{file} is damaged: {error}") from None


def read_info(root: str) -> Info:
    """Return info.json, or raise unless it is of a data set that can be read."""
    if find_file(f"{root}/meta/info.json", {}) is None:
        raise DataError(f"{root} is not a LeRobot v3 data set: it has no meta/info.json")
    stated = read_json(root, "info.json", dict)
    if not (version := str(stated.get("codebase_version"))).startswith("v3."):
        remedy = f". {CONVERT}" if version.startswith("v2.") else ""
        raise DataError(f"{root} has the codebase_version {version}, and only v3 is read{remedy}")
    if stated.get("storage_format") == "lance":
        raise DataError(f"{root} is stored in Lance, and only Parquet with videos is read")
    info = read_json(root, "info.json", Info)
    if lacking := [name for name in _NEEDED if name not in info.features]:
        raise DataError(f"{root}/meta/info.json is damaged: it lacks the features {lacking}")
    return info


def read_texts(root: str, name: str) -> dict[int, str]:
    """Return the text of each "task" or "subtask", by its index."""
    texts = {}
    for row in read_parquet(_file(root, f"meta/{name}s.parquet").url):
        # The text is the index of a pandas table, so its column may have no name of its own.
        index, text = row.get(f"{name}_index"), row.get(name, row.get("__index_level_0__"))
        if index is None or not isinstance(text, str):
            raise DataError(f"{root}/meta/{name}s.parquet is damaged: it has the row {row}")
        texts[index] = text
    return texts


def read_episodes(
    root: str, info: Info, cameras: Iterable[str], rows: int
) -> dict[int, dict[str, Video]]:
    """Return each episode's videos of `cameras`, or raise unless the episodes have `rows` rows."""
    by_camera = {name: [f"videos/{name}/{part}" for part in _VIDEO_COLUMNS] for name in cameras}
    columns = ["episode_index", "length", *(name for own in by_camera.values() for name in own)]

    @cache
    def video_file(camera: str, chunk: int, number: int) -> File:
        # The template comes from a file, so it is not given to `str.format`.
        values = {"video_key": camera, "chunk_index": chunk, "file_index": number}
        path = _PLACEHOLDER.sub(
            lambda found: str(values[found[1]]).zfill(int(found[2] or 0)), info.video_path or ""
        )
        if not path or ".." in re.split(r"[/\\]", path):
            raise DataError(f"{root}/meta/info.json is damaged: its video_path gives {path!r}")
        return _file(root, path)

    episodes, frames = {}, 0
    # Remote tables are copied whole, as their columns would take requests for every ten episodes.
    tables = files_to_read([f"{root}/meta/episodes"], (".parquet",), Store())
    for row in read_parquet(list(map(local_path, tables)), columns=columns, partitioning=None):
        if None in row.values():
            raise DataError(f"{root}/meta/episodes is damaged: it has the row {row}")
        videos = episodes[row["episode_index"]] = dict[str, Video]()
        for camera, own in by_camera.items():
            chunk, number, start, end = map(row.__getitem__, own)
            videos[camera] = Video(video_file(camera, chunk, number), start, end)
        frames += row["length"]
    if not rows == frames == info.total_frames:
        raise DataError(
            f"{root} is incomplete or damaged: meta/info.json counts {info.total_frames:,} frames, "
            f"meta/episodes {frames:,}, and the files under data {rows:,}. A download may have "
            "been cut short, or a recording not ended with finalize()"
        )
    return episodes


def local_path(file: File) -> Path:
    """Return the path of a file, or of this machine's copy of it."""
    return local_copy(file) if file.remote else Path(file.url)


def _file(root: str, path: str) -> File:
    if (file := find_file(f"{root}/{path}", {})) is None:
        raise DataError(f"{root} is incomplete: it lacks {path}")
    return file
