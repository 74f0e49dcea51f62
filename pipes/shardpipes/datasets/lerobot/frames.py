"""Completing a window of a LeRobot table with its camera frames and the text of its task."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardpipes.core.recipes import Memo
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.datasets.lerobot import metadata
from shardpipes.errors import DataError
from shardpipes.media.crops import SampleCrops
from shardpipes.media.images import ImageOptions, decode_image
from shardpipes.media.video import frames_at

# How far a frame may be from its row's time, in frames. Times are float32, so a limit in seconds
# would refuse the end of a long episode.
_TOLERANCE = 0.25


def root_of(source: Source) -> str:
    """Return the folder of a LeRobot source, or the URL of its commit."""
    assert source.description is not None
    return source.description.root


class Frames(Memo):
    """The function that makes a sample of a window. It holds the metadata of one commit.

    A video is no column of the table. So its offsets are added to those of "timestamp", and
    `windows` keeps them inside the episode as it does any others.
    """

    def __init__(
        self,
        source: Source,
        cameras: Mapping[str, metadata.Feature],
        windows: Mapping[str, tuple[int, ...]],
        options: ImageOptions,
    ) -> None:
        self._source, self._cameras, self._windows = source, cameras, windows
        self._options, self._root = options, root_of(source)
        info = metadata.read_info(self._root)
        videos = [name for name, camera in cameras.items() if camera.dtype == "video"]
        self._tolerance = _TOLERANCE / info.fps
        self._episodes = metadata.read_episodes(self._root, info, videos, source.view(Run()).length)
        self._texts = {"task": metadata.read_texts(self._root, "task")}
        if "subtask_index" in info.features:
            self._texts["subtask"] = metadata.read_texts(self._root, "subtask")
        steps: list[int] = []
        self._places: dict[str, slice] = {}  # where each field's offsets are among the timestamps
        for name in ("timestamp", *videos):
            first = len(steps)
            steps += windows.get(name, (0,))
            self._places[name] = slice(first, len(steps))
        self.offsets = {name: own for name, own in windows.items() if name not in videos}
        self.offsets["timestamp"] = tuple(steps)

    def renewed(self, new: Mapping[Source, Source]) -> "Frames":
        if self._source not in new:
            return self
        return Frames(new[self._source], self._cameras, self._windows, self._options)

    def __call__(self, row: dict[str, Any], rng: np.random.Generator | None = None) -> Any:
        sample, crops = self._undecoded(row), self._options.crops(rng)
        episode = int(np.ravel(row["episode_index"])[0])
        if episode not in self._episodes:
            raise DataError(f"{self._root}/meta/episodes lacks episode {episode}")
        for name in self._cameras:
            sample[name] = self._pictures(name, episode, sample[name], crops)
        return sample

    def without_cameras(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of a window's sample that need no decoding."""
        sample = self._undecoded(row)
        return {name: value for name, value in sample.items() if name not in self._cameras}

    def _undecoded(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the sample, but with times in place of a video's frames, and encoded images."""
        sample = dict(row)
        times, is_pad = row["timestamp"], sample.pop("timestamp_is_pad")
        for name, place in self._places.items():
            if name in self._windows:
                sample[name], sample[f"{name}_is_pad"] = times[place], is_pad[place]
            else:
                sample[name] = times[place.start]
        for name in self._texts:
            sample[name] = self._text(name, row[f"{name}_index"])
        return sample

    def _pictures(self, camera: str, episode: int, value: Any, crops: SampleCrops) -> torch.Tensor:
        """Decode a camera's field. `value` has its images, or for a video the rows' times."""
        values, path = value if camera in self._windows else [value], None
        if video := self._episodes[episode].get(camera):
            path = metadata.local_path(video.file)
        try:
            if video and path:
                times = [video.start + float(time) for time in values]
                if not all(video.start <= time + self._tolerance < video.end for time in times):
                    raise ValueError(
                        f"a row's timestamp lies outside the episode's {video.start:g} s to "
                        f"{video.end:g} s"
                    )
                pictures = frames_at(path, times, self._tolerance, crops.of_photo)
            else:
                mode = "raw" if self._cameras[camera].is_depth else None
                files = (image["bytes"] for image in values)
                pictures = torch.stack(
                    [decode_image(file, mode, region_of=crops.of_photo) for file in files]
                )
        except Exception as error:  # Each codec has error types of its own.
            where = video.file if video else self._root
            raise DataError(
                f"{camera!r} of episode {episode} can't be decoded from {where}: {error}"
            ) from error
        return pictures if camera in self._windows else pictures[0]

    def _text(self, name: str, index: Any) -> str | list[Any]:
        if np.ndim(index):
            return [self._text(name, one) for one in index]
        if index not in self._texts[name]:
            raise DataError(f"{self._root}/meta/{name}s.parquet lacks the {name}_index {index}")
        return self._texts[name][index]


class WindowKey(Memo):
    """A user's key for `random_split`, applied to a window before its frames are decoded."""

    def __init__(self, key: Callable[[Any], Any], frames: Frames) -> None:
        self.__wrapped__, self._frames = key, frames  # Errors take the key's name from there.

    def renewed(self, new: Mapping[Source, Source]) -> "WindowKey":
        return WindowKey(self.__wrapped__, self._frames.renewed(new))

    def __call__(self, row: dict[str, Any]) -> Any:
        return self.__wrapped__(self._frames.without_cameras(row))
