"""Turning decoded video frames into one tensor: upright, cropped, resized and in RGB."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shardpipes import checks
from shardpipes.media.crops import Region, Size

if TYPE_CHECKING:
    from av import VideoFrame

_MAX_SIDE = 8192
MAX_PIXELS = _MAX_SIDE**2
MAX_CLIP_BYTES = 4 * 2**30


def check_frame_size(width: int, height: int) -> None:
    """Raise if frames of this size are past the limit."""
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"its frames of {width} x {height} have more pixels than the limit of "
            f"{_MAX_SIDE} x {_MAX_SIDE}"
        )


class Clip:
    """The tensor that a video's chosen frames are put into, one by one.

    `region_of` is given the size at which the video is shown, and says what to crop and resize.
    `step` is given if every so many frames are chosen, however many there are.
    """

    def __init__(self, region_of: Callable[[Size], Region | None], step: int | None = None) -> None:
        self._av = checks.optional_module("av", "video")
        self._region_of, self._step = region_of, step
        self._scaler = self._av.video.reformatter.VideoReformatter()

    def check_room(self, count: int, frame: "VideoFrame", pixel_aspect: Fraction | None) -> None:
        """Raise if `count` frames like this one, or more, would give too large a clip."""
        if self._step:
            self._lay_out(count // self._step, frame, pixel_aspect)

    def expect(self, keys: Sequence[int]) -> None:
        """Start a clip of the frames that `keys` name, in that order. A key may be repeated."""
        self._slots: dict[int, list[int]] = {}
        for slot, key in enumerate(keys):
            self._slots.setdefault(key, []).append(slot)
        self._length = len(keys)
        self._pixels: Any = None

    def put(self, key: int, frame: "VideoFrame", pixel_aspect: Fraction | None) -> None:
        """Store a frame in each of the places of its key."""
        if self._pixels is None:
            self._pixels = np.empty(self._lay_out(self._length, frame, pixel_aspect), np.uint8)
        swapped, down, across = self._turn
        planes = self._planes(frame, self._scaled[::-1] if swapped else self._scaled)
        for channel, plane in enumerate(planes):
            upright = (plane.T if swapped else plane)[::down, ::across]
            self._pixels[self._slots[key], channel] = upright[self._rows, self._columns]

    def tensor(self) -> torch.Tensor:
        """Return the clip, as uint8 of frames x channels x height x width."""
        return torch.from_numpy(self._pixels)

    def _planes(self, frame: "VideoFrame", size: Size) -> Sequence[Any]:
        """Return red, green and blue at `size`, by the range and matrix that the frame states."""
        if size == (frame.width, frame.height):
            pixels = self._scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
            return [pixels[..., channel] for channel in range(3)]
        # Scaling to "rgb24" is slower, and gives each pair of pixels one colour.
        green, blue, red = (
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in self._scaler.reformat(frame, *size, "gbrp", threads=1).planes
        )
        return red, green, blue

    def _lay_out(
        self, length: int, frame: "VideoFrame", pixel_aspect: Fraction | None
    ) -> tuple[int, ...]:
        """Fix the turn, the crop and the size for all frames by the first, and return the shape.

        FFmpeg scales only whole frames. So a frame is scaled until the box has the wanted size,
        and the box is cut out afterwards.
        """
        swapped, _, _ = self._turn = self._turn_of(frame)
        stored = frame.width, frame.height
        shown = max(round(frame.width * (pixel_aspect or 1)), 1), frame.height
        if swapped:
            stored, shown = stored[::-1], shown[::-1]
        if (region := self._region_of(shown)) is None:
            region, shown = Region((0, 0, *stored), stored, 1), stored
        (left, top, right, bottom), (width, height) = region.box, region.size
        scaled_width, self._columns = _scaled_side(shown[0], left, right, width)
        scaled_height, self._rows = _scaled_side(shown[1], top, bottom, height)
        self._scaled = scaled_width, scaled_height
        if scaled_width * scaled_height > MAX_PIXELS:
            raise ValueError(
                f"its frames of {shown[0]} x {shown[1]} would be scaled to {scaled_width} x "
                f"{scaled_height}, which is more than the limit of {_MAX_SIDE} x {_MAX_SIDE}"
            )
        if length * 3 * height * width > MAX_CLIP_BYTES:
            raise ValueError(
                f"{length:,} frames of {width} x {height} are more than the limit of "
                f"{MAX_CLIP_BYTES >> 30} GiB a clip. Ask for less with frames=, frame_step= or "
                "image_size=, or give the field a 'duration'"
            )
        return length, 3, height, width

    def _turn_of(self, frame: "VideoFrame") -> tuple[bool, int, int]:
        """Return whether the display matrix swaps the axes, and the step along each: 1 or -1."""
        # `frame.side_data` would tie the frame into a cycle, which keeps its memory for long.
        matrix = self._av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        if matrix is None:
            return False, 1, 1
        # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        swapped = abs(b) > abs(a)
        down, across = (b, c) if swapped else (d, a)
        return swapped, -1 if down < 0 else 1, -1 if across < 0 else 1


def _scaled_side(length: int, start: float, stop: float, wanted: int) -> tuple[int, slice]:
    """Return the length of a side once its span has `wanted` pixels, and where the span then is."""
    scaled = max(round(length * wanted / (stop - start)), wanted)
    first = min(max(round((start + stop) / 2 * scaled / length - wanted / 2), 0), scaled - wanted)
    return scaled, slice(first, first + wanted)
