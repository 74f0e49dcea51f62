"""Converting the values of a Pillow image: to 8 bits a channel, or back to the stored ones."""

from typing import Any, Literal, TypeAlias

import numpy as np
import torch

ImageMode: TypeAlias = Literal["L", "RGB", "RGBA", "raw"]

_CHANNEL_MODES = ("L", "LA", "RGB", "RGBA")
_COLOUR_MODES = ("RGB", "RGBA", "CMYK")
_BITS_TAG = 0x102
_PNG_BITS_OFFSET = 24
_KEEP_VALUES = "To keep its values, name the field in decode's mask=, or pass image_mode='raw'"


def largest_stored(image: Any, data: bytes) -> int | None:
    """Return the largest value that the file can store, if Pillow may rescale its values."""
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        codec, _, _, arguments = image.tile[0]
        return None if codec == "raw" else int(arguments[-1])
    if image.mode not in ("L", *_COLOUR_MODES):
        return None
    if image.format == "PNG":
        return (1 << data[_PNG_BITS_OFFSET]) - 1
    return (1 << int(max(image.tag_v2[_BITS_TAG]))) - 1 if image.format == "TIFF" else None


def check_depth(image: Any, largest: int | None, mode: str | None) -> None:
    """Raise if decoding in `mode` would cut values down to 8 bits without being asked to."""
    if mode in (None, "raw") and image.mode in _COLOUR_MODES and (largest or 0) > 255:
        raise ValueError(
            "it has several channels of more than 8 bits, of which Pillow keeps 8. Pass "
            "image_mode='RGB' if those are enough. mask= and image_mode='raw' can't give the "
            "stored values; for those, decode it in a map of your own"
        )
    if mode is None and _is_deep_grey(image):
        raise ValueError(
            f"it has more than 8 bits a value. {_KEEP_VALUES}. To reduce a picture to 8 bits, pass "
            "image_mode='L' or 'RGB'"
        )


def to_8_bits(pillow: Any, image: Any, mode: str | None) -> Any:
    """Convert an image to 8 bits a channel, in `mode` or the nearest to its own."""
    if _is_deep_grey(image):
        image = pillow.fromarray(_reduced(np.asarray(image)))
    if mode is None and image.mode not in _CHANNEL_MODES:
        mode = "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"
    if mode in ("L", "RGB") and image.has_transparency_data:
        image, drawing = pillow.new("RGB", image.size, "white"), image.convert("RGBA")
        image.paste(drawing, mask=drawing)
    return image if mode in (None, image.mode) else image.convert(mode)


def tensor(image: Any, largest: int | None) -> torch.Tensor:
    """Convert an image to a tensor. With `largest`, undo Pillow's rescaling of the values."""
    pixels = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
    if largest and largest < (full := 255 if pixels.dtype == np.uint8 else 65535):
        pixels = np.rint(pixels * (largest / full)).astype(pixels.dtype)
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) > 0  # Pillow's true is 255, and torch's must be 1
    return torch.from_numpy(pixels.astype(pixels.dtype.newbyteorder("="), order="C"))


def _is_deep_grey(image: Any) -> bool:
    return image.mode[0] in "IF"


def _reduced(values: np.ndarray) -> np.ndarray:
    """Reduce integers of 16 bits, or floats from 0 to 255, to bytes.

    Raise if that would clip the values, or leave nothing of them.
    """
    scale, blank_up_to = (1, 1) if values.dtype.kind == "f" else (256, 255)
    low, high = values.min(), values.max()
    if not (low >= 0 and high < 256 * scale) or 0 < high <= blank_up_to:
        raise ValueError(
            f"its values run from {low} to {high}, and would be lost in 8 bits, which stand for 0 "
            f"to {256 * scale - 1} in such a file. {_KEEP_VALUES}"
        )
    return np.array(values // scale, np.uint8)
