"""Choosing the region of an image that `decode(image_size=)` keeps, alike for all formats."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from shardpipes import checks

Crop: TypeAlias = Literal["center", "random"]
Size: TypeAlias = tuple[int, int]  # width and height, as in Pillow

# The defaults of torchvision's RandomResizedCrop.
_MIN_AREA = 0.08
_WIDEST_ASPECT = 4 / 3
_TRIES = 10
# The factors by which libjpeg-turbo can shrink an image while decoding, which is faster.
_REDUCTIONS = (8, 4, 2)


class Region(NamedTuple):
    """A crop box, the size to resize it to, and by how much a JPEG may shrink as it is decoded."""

    box: tuple[float, ...]  # left, top, right and bottom, in the full image
    size: Size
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
        """Return a copy with one sample's random numbers."""
        return Framing(self.height, self.width, self.crop, tuple(rng.random((_TRIES, 4)).tolist()))

    def region(self, image_width: int, image_height: int) -> Region:
        """Return the region to keep of an image of this size.

        The box's edges fall between the pixels of a shrunken JPEG.
        """
        left, top, width, height = self._crop_box(image_width, image_height)
        step = self._reduction(width, height)
        edges = (left, top, left + width, top + height)
        left, top, right, bottom = ((edge + step // 2) // step * step for edge in edges)
        box = left, top, min(right, image_width), min(bottom, image_height)
        return Region(box, (self.width, self.height), step)

    def scaled(self, region: Region, original: Size, size: Size) -> Region:
        """Return the part of an image of `size` that `region` is of one of the `original` size."""
        if size == original:
            return region
        sides = zip(region.box, size * 2, original * 2, strict=True)
        left, top, right, bottom = box = tuple(edge * new / old for edge, new, old in sides)
        return Region(box, region.size, self._reduction(right - left, bottom - top))

    def _reduction(self, width: float, height: float) -> int:
        """Return the largest factor that leaves a box of this size no smaller than the output."""
        largest = min(width / self.width, height / self.height)
        return next((factor for factor in _REDUCTIONS if factor <= largest), 1)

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


class SampleCrops:
    """Chooses the regions of one sample's images, so that they show the same part of the scene."""

    def __init__(self, framing: Framing | None) -> None:
        self._framing = framing
        self._photos: list[Size] = []  # the size of the first photo of each shape

    @property
    def has_photo(self) -> bool:
        return bool(self._photos)

    def of_photo(self, size: Size) -> Region | None:
        """Return the region of a photo. It follows an earlier one that has the same shape."""
        if (first := self._shaped_like(size)) is None:
            self._photos.append(first := size)
        return self._following(first, size)

    def of_mask(self, size: Size) -> Region | None:
        """Return the region of a mask. It follows the photo of its shape, or else the first."""
        photo = self._shaped_like(size)
        if photo is None and (turned := self._shaped_like(size[::-1])):
            raise ValueError(
                f"it is {size[0]} x {size[1]} and its photo {turned[0]} x {turned[1]}, so one lies "
                "on its side. Pass exif=False if masks were drawn on the photos as they are "
                "stored, or exif=True if on the upright photos"
            )
        return self._following(photo or next(iter(self._photos), size), size)

    def _shaped_like(self, size: Size) -> Size | None:
        """Return the photo that can be scaled to `size`, to within a pixel of rounding."""
        for photo in self._photos:
            if abs(photo[0] * size[1] - photo[1] * size[0]) < max(*photo, *size):
                return photo
        return None

    def _following(self, photo: Size, size: Size) -> Region | None:
        if self._framing is None:
            return None
        return self._framing.scaled(self._framing.region(*photo), photo, size)


def _centred(width: int, height: int, aspect: float) -> tuple[int, int, int, int]:
    """The largest box in the middle that is `aspect` times as wide as it is high."""
    crop_width = min(max(round(height * aspect), 1), width)
    crop_height = min(max(round(width / aspect), 1), height)
    return (width - crop_width) // 2, (height - crop_height) // 2, crop_width, crop_height
