"""Decoding a JPEG to a small tensor: libjpeg-turbo shrinks as it decodes, and torch resizes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from shardpipes import checks
from shardpipes.media.crops import Framing

# simplejpeg's name for each Pillow mode that the fast path supports.
COLOUR_SPACES = {"L": "GRAY", "RGB": "RGB", "RGBA": "RGBA"}
# By EXIF orientation: whether to swap rows and columns, and then the direction of each.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def turn_for(orientation: int) -> tuple[bool, int, int]:
    """Return whether an EXIF orientation swaps the axes, and the step along each: 1 or -1."""
    return _TURNS.get(orientation, (False, 1, 1))


def decode_scaled(
    data: bytes, size: tuple[int, int], mode: str, orientation: int, framing: Framing
) -> torch.Tensor:
    """Decode, crop and resize a JPEG whose stored (width, height) is `size`.

    Any flaw in the file, even a harmless one, raises `ValueError`.
    """
    swapped, down, across = turn_for(orientation)
    box, reduction = framing.region(*(size[::-1] if swapped else size))
    left, top, right, bottom = (-(-edge // reduction) for edge in box)
    pixels = _reduced(data, size, mode, reduction)
    upright = (pixels.swapaxes(0, 1) if swapped else pixels)[::down, ::across]
    # torch's vectorised kernel is for bytes that are contiguous with their channels last.
    kept = torch.from_numpy(np.array(upright[top:bottom, left:right], order="C"))
    wanted = (framing.height, framing.width)
    resized = interpolate(kept[None].permute(0, 3, 1, 2), wanted, mode="bilinear", antialias=True)
    return resized[0].contiguous()


def _reduced(data: bytes, size: tuple[int, int], mode: str, reduction: int) -> NDArray[Any]:
    """Decode a JPEG at 1/`reduction` of its size, as height x width x channels."""
    simplejpeg = checks.optional_module("simplejpeg", "image")
    width, height = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    pixels: NDArray[Any] = simplejpeg.decode_jpeg(
        data, COLOUR_SPACES[mode], min_height=height, min_width=width, min_factor=reduction
    )
    return pixels
