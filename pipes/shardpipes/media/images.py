"""Decoding the bytes of an image file into a tensor."""

import io
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from shardpipes import checks, late
from shardpipes.media import damage, jpeg, pixels
from shardpipes.media.crops import Crop, Framing, Region, SampleCrops, Size

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")
# Pillow imports these when it first opens an image.
_PLUGINS = [f"PIL.{name}ImagePlugin" for name in ("Bmp", "Gif", "Jpeg", "Png", "Ppm")]
_JPEGS = ("JPEG", "MPO")  # cameras append previews, which makes a JPEG an MPO
_ORIENTATION_TAG = 0x112
# The quarter turns undo each other. Every other orientation undoes itself.
_OPPOSITE_ORIENTATION = {6: 8, 8: 6}


@dataclass(frozen=True)
class ImageOptions:
    """The arguments about images that `decode` and `ImageFolder` share."""

    mode: str | None
    exif: bool
    framing: Framing | None

    @classmethod
    def checked(
        cls, image_mode: str | None, exif: bool | None, image_size: Any, crop: Crop | None
    ) -> "ImageOptions":
        """Validate the arguments of these names."""
        mode = checks.choice("image_mode", image_mode, (None, *get_args(pixels.ImageMode)))
        turns = mode != "raw" if exif is None else checks.flag("exif", exif)
        late.before_workers(*_PLUGINS, "simplejpeg")
        return cls(mode, turns, Framing.checked(image_size, crop))

    @property
    def is_random(self) -> bool:
        """Whether each sample needs a random generator."""
        return self.framing is not None and self.framing.crop == "random"

    def require_libraries(self) -> None:
        """Raise for a missing library, which `on_error="skip"` would mistake for bad samples."""
        checks.optional_module("PIL.Image", "image")
        if self.framing:
            checks.optional_module("simplejpeg", "image")

    def crops(self, rng: np.random.Generator | None) -> SampleCrops:
        """Return the crops for the images of one sample."""
        return SampleCrops(self.framing and (self.framing.drawn(rng) if rng else self.framing))


def decode_image(
    data: bytes,
    mode: str | None = None,
    exif: bool = False,
    region_of: Callable[[Size], Region | None] = lambda size: None,
    nearest: bool = False,
) -> torch.Tensor:
    """Decode an image into a tensor of channels x height x width.

    The tensor is uint8 in the Pillow mode `mode`, by default the file's own; "raw" keeps the stored
    values and dtype. `exif` applies the EXIF orientation. `region_of` is given the turned image's
    size, and says what to crop and resize. `nearest` forbids blending, even for a JPEG.
    """
    pillow = checks.optional_module("PIL.Image", "image")
    try:
        # Pillow would hand EPS to Ghostscript, whatever the file is called.
        image = pillow.open(io.BytesIO(data), formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        known = ", ".join(_FORMATS)
        raise ValueError(
            f"cannot identify image file as one of {known} {damage.preview(data)}"
        ) from None
    is_jpeg = image.format in _JPEGS
    if is_jpeg:
        orientation = _orientation(image) if exif else 1
        region = region_of(image.size[::-1] if jpeg.turn_for(orientation)[0] else image.size)
        channels = image.mode if mode in (None, "raw") else mode
        if image.mode not in jpeg.COLOUR_SPACES or (nearest and region):
            jpeg.check(data, image.mode)
        elif (fast := jpeg.decode(data, image.size, channels, orientation, region)) is not None:
            return fast
    elif image.format == "PNG":
        damage.check_png(data)
    largest = pixels.largest_stored(image, data)
    pixels.check_depth(image, largest, mode)
    image = _loaded(pillow, image, exif)
    if mode != "raw":
        image = pixels.to_8_bits(pillow, image, mode)
    if region := region_of(image.size):
        # Blending would make up class ids in a mask, and depths in a depth map.
        blends = not nearest and (is_jpeg or mode != "raw")
        image = _resized(image, region, pillow.BILINEAR if blends else pillow.NEAREST)
    return pixels.tensor(image, largest if mode == "raw" else None)


def _loaded(pillow: Any, image: Any, exif: bool) -> Any:
    """Load the pixels: upright if `exif` is set, and otherwise as they are stored."""
    if image.format == "TIFF":  # Pillow turns a TIFF as it loads it.
        applied = _orientation(image)
        image.load()
        undoing = _OPPOSITE_ORIENTATION.get(applied, applied)
        return image if exif else _turned(pillow, image, undoing)
    image.load()
    return _turned(pillow, image, _orientation(image)) if exif else image


def _orientation(image: Any) -> Any:
    with suppress(Exception):  # Flawed EXIF data raises many types of error, and harms no pixel.
        return image.getexif().get(_ORIENTATION_TAG)


def _turned(pillow: Any, image: Any, orientation: Any) -> Any:
    """Apply an EXIF orientation.

    Pillow's `exif_transpose` also rewrites the EXIF data, and so fails on any tag of an odd type.
    """
    swapped, down, across = jpeg.turn_for(orientation)
    image = image.transpose(pillow.TRANSPOSE) if swapped else image
    image = image.transpose(pillow.FLIP_TOP_BOTTOM) if down < 0 else image
    return image.transpose(pillow.FLIP_LEFT_RIGHT) if across < 0 else image


def _resized(image: Any, region: Region, resample: int) -> Any:
    """Crop and resize. Cropping first keeps the pixels around the box out of the blend."""
    left, top, right, bottom = region.box
    x, y = math.floor(left), math.floor(top)
    image = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
    return image.resize(region.size, resample, (left - x, top - y, right - x, bottom - y))
