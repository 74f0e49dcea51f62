"""Decoding a JPEG with libjpeg-turbo, which reports damage, and can shrink as it decodes."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from shardpipes import checks
from shardpipes.media.crops import Region, Size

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
# libjpeg's words for flaws that cost pixels. Pillow would fill those in, and say nothing.
_LOST_PIXELS = (
    "premature end of data segment",
    "bad Huffman code",
    "bad arithmetic code",
    "instead of RST",
)
# The value that libjpeg fills in, and how much of an image may have it after such a flaw. Public
# data sets hold files that lack only their last few bytes.
_FILL, _MAX_FILLED_FRACTION = 128, 0.02


def turn_for(orientation: Any) -> tuple[bool, int, int]:
    """Return whether an EXIF orientation swaps the axes, and the step along each: 1 or -1."""
    return _TURNS.get(orientation, (False, 1, 1))


def decode(
    data: bytes, size: Size, mode: str, orientation: Any, region: Region | None
) -> torch.Tensor | None:
    """Decode and turn a JPEG whose stored size is `size`, and crop and resize it to `region`.

    Return None to leave it to Pillow: at a flaw that may be harmless, or without simplejpeg.
    """
    pixels = _reduced(data, size, COLOUR_SPACES[mode], region.reduction if region else 1)
    if pixels is None:
        return None
    swapped, down, across = turn_for(orientation)
    if region is not None:
        # The turn comes last, when there are the fewest pixels to move.
        width, height = size[::-1] if swapped else size
        left, top, right, bottom = region.box
        rows = _stored_span(top, bottom, height, down, region.reduction)
        columns = _stored_span(left, right, width, across, region.reduction)
        # torch's vectorised kernel is for bytes that are contiguous with their channels last.
        kept = np.array(pixels[(columns, rows) if swapped else (rows, columns)], order="C")
        batch = torch.from_numpy(kept)[None].permute(0, 3, 1, 2)
        wanted = region.size if swapped else region.size[::-1]
        planes = interpolate(batch, wanted, mode="bilinear", antialias=True)[0].numpy()
    else:
        planes = pixels.transpose(2, 0, 1)
    upright = (planes.swapaxes(1, 2) if swapped else planes)[:, ::down, ::across]
    return torch.from_numpy(np.array(upright, order="C"))


def check(data: bytes, mode: str) -> None:
    """Raise if a JPEG in the Pillow mode `mode` has lost data, for one that Pillow decodes."""
    _reduced(data, (1, 1), COLOUR_SPACES.get(mode, mode), 8)


def _stored_span(start: float, stop: float, length: int, step: int, reduction: int) -> slice:
    """Return the shrunken, stored pixels that are nearest to a span of the upright image."""
    if step < 0:
        start, stop = length - stop, length - start
    first, last = (int(edge / reduction + 0.5) for edge in (start, stop))
    return slice(max(min(first, last - 1), 0), max(last, 1))


def _reduced(data: bytes, size: Size, colour_space: str, reduction: int) -> NDArray[Any] | None:
    """Decode a JPEG at 1/`reduction` of its size, as height x width x channels."""
    if find_spec("simplejpeg") is None:
        return None
    simplejpeg = checks.optional_module("simplejpeg", "image")
    width, height = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(
            data, colour_space, min_height=height, min_width=width, min_factor=reduction
        )
    except ValueError as flaw:
        if any(words in str(flaw) for words in _LOST_PIXELS):
            filled = _filled_fraction(simplejpeg, data, colour_space)
            if filled > _MAX_FILLED_FRACTION:
                raise ValueError(f"it lacks about {filled:.0%} of its pixels ({flaw})") from None
        return None
    return pixels


def _filled_fraction(simplejpeg: Any, data: bytes, colour_space: str) -> float:
    """Return how much of a flawed JPEG is filled in. A lone grey block is part of the picture."""
    blocks = simplejpeg.decode_jpeg(
        data, colour_space, min_height=1, min_width=1, min_factor=8, strict=False
    )
    grey = (blocks[..., :3] == _FILL).all(axis=2).ravel()
    return float(np.sum(grey[1:] & grey[:-1]) / grey.size)
