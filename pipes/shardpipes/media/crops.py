"""Which part of an image `decode(image_size=)` keeps. It does not depend on the file's format."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from shardpipes import checks

Crop: TypeAlias = Literal["center", "random"]

# The defaults of torchvision's RandomResizedCrop.
_LEAST_AREA = 0.08
_WIDEST_ASPECT = 4 / 3
_TRIES = 10
# By how much libjpeg-turbo can shrink an image and be faster for it.
_REDUCTIONS = (8, 4, 2)


class Region(NamedTuple):
    """A box whose edges fall between the pixels of the image shrunk by `reduction`."""

    box: tuple[int, int, int, int]  # left, top, right and bottom, in the full image
    reduction: int


@dataclass(frozen=True)
class Framing:
    """The size to decode to, and the crop."""

    height: int
    width: int
    crop: Crop | None
    # For a random crop, numbers from 0 to 1: an area, an aspect, a left and a top for each try.
    tries: tuple[list[float], ...] = ()

    @classmethod
    def checked(cls, size: Any, crop: Crop | None) -> "Framing | None":
        checks.choice("crop", crop, (None, *get_args(Crop)))
        if size is None:
            if crop is not None:
                raise ValueError(f"crop={crop!r} needs the size to crop to; give image_size=")
            return None
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"image_size must be a number or (height, width), not {size!r}")
        height, width = (checks.integer("image_size", side) for side in sides)
        return cls(height, width, crop)

    def drawn(self, rng: np.random.Generator) -> "Framing":
        """For one sample, so that its images of one size all get the same crop."""
        return Framing(self.height, self.width, self.crop, tuple(rng.random((_TRIES, 4)).tolist()))

    def region(self, image_width: int, image_height: int) -> Region:
        left, top, width, height = self._wanted(image_width, image_height)
        spare = min(width / self.width, height / self.height)
        step = next((one for one in _REDUCTIONS if one <= spare), 1)
        edges = (left, top, left + width, top + height)
        left, top, right, bottom = ((edge + step // 2) // step * step for edge in edges)
        return Region((left, top, min(right, image_width), min(bottom, image_height)), step)

    def _wanted(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The left, top, width and height of the crop."""
        if self.crop is None:
            return 0, 0, width, height
        if self.crop == "center":
            return _centred(width, height, self.width / self.height)
        for area, aspect, left, top in self.tries:
            pixels = width * height * (_LEAST_AREA + area * (1 - _LEAST_AREA))
            ratio = _WIDEST_ASPECT ** (2 * aspect - 1)
            across, down = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
            if 0 < across <= width and 0 < down <= height:
                return (
                    int(left * (width - across + 1)),
                    int(top * (height - down + 1)),
                    across,
                    down,
                )
        return _centred(width, height, min(max(width / height, 1 / _WIDEST_ASPECT), _WIDEST_ASPECT))


def _centred(width: int, height: int, aspect: float) -> tuple[int, int, int, int]:
    """The largest box in the middle that is `aspect` times as wide as it is high."""
    across = min(max(round(height * aspect), 1), width)
    down = min(max(round(width / aspect), 1), height)
    return (width - across) // 2, (height - down) // 2, across, down
