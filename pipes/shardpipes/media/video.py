"""Choosing the frames of a video: by `decode`'s options, or by their times."""

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch

from shardpipes import checks
from shardpipes.media.clips import Clip
from shardpipes.media.crops import Region, Size
from shardpipes.media.segments import Segment
from shardpipes.media.video_reader import VideoReader

Place: TypeAlias = Literal["center", "random"]

_ROUNDING = 0.00051  # Matroska rounds times to milliseconds
_MAX_SECONDS_PAST_THE_END = 0.25  # manifests round, and a sound track may last a little longer
_MAX_IDLE_READERS = 16


@dataclass(frozen=True)
class VideoOptions:
    """The arguments of `decode` that choose a video's frames."""

    frames: int | None
    frame_step: int | None
    clip: Place

    @classmethod
    def checked(cls, frames: Any, frame_step: Any, clip: Place) -> "VideoOptions":
        """Validate the arguments of these names."""
        frames = checks.optional_integer("frames", frames)
        frame_step = checks.optional_integer("frame_step", frame_step)
        if checks.choice("clip", clip, get_args(Place)) == "random" and not (frames and frame_step):
            raise ValueError(
                "clip='random' needs the clip's length, as in frames=16, frame_step=2. Without "
                "both, the frames are spread over the whole video"
            )
        return cls(frames, frame_step, clip)

    @property
    def is_random(self) -> bool:
        """Whether each sample needs a random generator."""
        return self.clip == "random"

    def place(self, rng: np.random.Generator | None) -> float | None:
        """Return where one sample's clips lie, from 0 to 1, or None for the center."""
        return rng.random() if rng and self.is_random else None

    def positions(self, count: int, place: float | None) -> Sequence[int]:
        """Return which of `count` frames to decode."""
        if self.frames is None:
            return range(0, count, self.frame_step or 1)
        if self.frame_step is None:
            return [(2 * i + 1) * count // (2 * self.frames) for i in range(self.frames)]
        span = (self.frames - 1) * self.frame_step + 1
        if span > count:
            raise ValueError(
                f"it has {count:,} frames, and frames={self.frames} with "
                f"frame_step={self.frame_step} needs {span:,}"
            )
        first = (count - span) // 2 if place is None else int(place * (count - span + 1))
        return range(first, first + span, self.frame_step)


def decode_video(
    segment: Segment,
    options: VideoOptions,
    place: float | None,
    region_of: Callable[[Size], Region | None],
) -> torch.Tensor:
    """Decode a clip of `segment` into uint8 of frames x channels x height x width."""
    start, end = segment.offset, segment.offset + (segment.duration or math.inf)

    def choose(times: list[float]) -> Sequence[int]:
        if not times:
            until = "on" if end == math.inf else f"to {end:g} s"
            raise ValueError(f"it has no frames from {start:g} s {until}")
        # Not every file states how long its last frame lasts.
        length = max(reader.seconds_seen, 2 * times[-1] - times[-2:][0])
        if length + _MAX_SECONDS_PAST_THE_END < end < math.inf:
            raise ValueError(
                f"the video ends at {length:.3f} s, and the segment with 'offset' {start:.10g} and "
                f"'duration' {segment.duration:.10g} lies past that. Both are in seconds; leave "
                "out the duration to read to the end"
            )
        return options.positions(len(times), place)

    clip = Clip(region_of, None if options.frames else options.frame_step or 1)
    with VideoReader(segment) as reader:
        reader.read(start - _ROUNDING if start else -math.inf, end - _ROUNDING, choose, clip)
    return clip.tensor()


def frames_at(
    path: Path,
    times: Sequence[float],
    tolerance: float,
    region_of: Callable[[Size], Region | None] = lambda size: None,
) -> torch.Tensor:
    """Decode the frame nearest to each of `times`, which are in seconds from the first frame.

    Raise `ValueError` if one is more than `tolerance` away, or if the file is damaged. The file
    stays open for later calls, since opening a long one costs more than decoding a few frames.
    """
    status = path.stat()
    key = (path, status.st_ino, status.st_size, status.st_mtime_ns)
    reader, clip = _idle.take(key) or VideoReader(Segment(path)), Clip(region_of)
    margin = tolerance + _ROUNDING
    with ExitStack() as on_error:
        on_error.enter_context(reader)
        choose = partial(_nearest, times, tolerance)
        reader.read(min(times) - margin, max(times) + margin, choose, clip)
        on_error.pop_all()
    _idle.put(key, reader)
    return clip.tensor()


def _nearest(wanted: Sequence[float], tolerance: float, times: list[float]) -> list[int]:
    """Return the position among `times` of the nearest to each of `wanted`."""
    positions = []
    for time in wanted:
        after = bisect_left(times, time)
        near = [(abs(times[at] - time), at) for at in (after - 1, after) if 0 <= at < len(times)]
        distance, position = min(near, default=(math.inf, 0))
        if distance > tolerance:
            raise ValueError(f"it has no frame within {tolerance:g} s of {time:.4f} s")
        positions.append(position)
    return positions


class _IdleReaders:
    """The readers that `frames_at` used last. A thread takes one out for as long as it uses it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked process must: it shares its parent's positions in the files."""
        self._lock = Lock()
        self._readers: list[tuple[object, VideoReader]] = []

    def take(self, key: object) -> VideoReader | None:
        with self._lock, suppress(ValueError):
            return self._readers.pop([each for each, _ in self._readers].index(key))[1]
        return None

    def put(self, key: object, reader: VideoReader) -> None:
        with self._lock:
            self._readers.append((key, reader))
            if len(self._readers) > _MAX_IDLE_READERS:
                self._readers.pop(0)[1].__exit__(None, None, None)


_idle = _IdleReaders()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.forget)
