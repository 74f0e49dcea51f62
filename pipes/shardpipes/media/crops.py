"""Choosing the region of an image that `decode(image_size=)` keeps, alike for all formats."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from shardpipes import checks

Crop: TypeAlias = Literal["center", "random"]

# The defaults of torchvision's RandomResizedCrop.
_MIN_AREA = 0.08
_WIDEST_ASPECT = 4 / 3
_TRIES = 10
# The factors by which libjpeg-turbo can shrink an image while decoding, which is faster.
_REDUCTIONS = (8, 4, 2)


class Region(NamedTuple):
    """A crop box, and the factor by which a JPEG may be shrunk while it is decoded.

    The box's edges fall between the pixels of the shrunken image.
    """

    box: tuple[int, int, int, int]  # left, top, right and bottom, in the full image
    reduction: int


@dataclass(frozen=True)
class Framing:
    """The output size and the kind of crop: `decode`'s `image_size` and `crop`."""

    height: int
    width: int
    crop: Crop | None
    # For a random crop, numbers from 0 to 1: an area, an aspect, a left and a top for each try.
    tries: tuple[list[float], ...] = ()

    @classmethod
    def checked(cls, size: Any, crop: Crop | None) -> "Framing | None":
        """Validate `image_size` and `crop`. Return None if there is no size."""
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
        """Return a copy with one sample's random numbers.

        That sample's images of equal size then all get the same crop.
        """
        return Framing(self.height, self.width, self.crop, tuple(rng.random((_TRIES, 4)).tolist()))

    def region(self, image_width: int, image_height: int) -> Region:
        """Return the region to keep of an image of this size."""
        left, top, width, height = self._crop_box(image_width, image_height)
        max_reduction = min(width / self.width, height / self.height)
        step = next((factor for factor in _REDUCTIONS if factor <= max_reduction), 1)
        edges = (left, top, left + width, top + height)
        left, top, right, bottom = ((edge + step // 2) // step * step for edge in edges)
        return Region((left, top, min(right, image_width), min(bottom, image_height)), step)

    def _crop_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return the left, top, width and height of the crop, before it is aligned."""
        if self.crop is None:
            return 0, 0, width, height
        if self.crop == "center":
            return _centred(width, height, self.width / self.height)
        for area, aspect, left, top in self.tries:
            pixels = width * height * (_MIN_AREA + area * (1 - _MIN_AREA))
            ratio = _WIDEST_ASPECT ** (2 * aspect - 1)
            crop_width, crop_height = (
                round(math.sqrt(pixels * ratio)),
                round(math.sqrt(pixels / ratio)),
            )
            if 0 < crop_width <= width and 0 < crop_height <= height:
                return (
                    int(left * (width - crop_width + 1)),
                    int(top * (height - crop_height + 1)),
                    crop_width,
                    crop_height,
                )
        return _centred(width, height, min(max(width / height, 1 / _WIDEST_ASPECT), _WIDEST_ASPECT))


def _centred(width: int, height: int, aspect: float) -> tuple[int, int, int, int]:
    """The largest box in the middle that is `aspect` times as wide as it is high."""
    crop_width = min(max(round(height * aspect), 1), width)
    crop_height = min(max(round(width / aspect), 1), height)
    return (width - crop_width) // 2, (height - crop_height) // 2, crop_width, crop_height
