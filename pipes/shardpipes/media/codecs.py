"""Decoding the bytes of an image or audio file into a tensor."""

import io
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from shardpipes import checks
from shardpipes.errors import warn
from shardpipes.media import jpeg
from shardpipes.media.crops import Framing

ImageMode: TypeAlias = Literal["L", "RGB", "RGBA", "raw"]

_CHANNEL_MODES = ("L", "LA", "RGB", "RGBA")
_COLOUR_MODES = ("RGB", "RGBA", "CMYK")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")
_JPEGS = ("JPEG", "MPO")  # cameras append previews, which makes a JPEG an MPO
_ORIENTATION_TAG, _BITS_TAG = 0x112, 0x102
_PNG_BITS_OFFSET = 24
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MP3_SYNC, _MAX_UNREAD_FRACTION = b"\xff", 0.01
_REWOUND_FRAMES = 5 * 1152  # how far the decoder steps back when it stops early
_WRONG_LENGTH_HINT = (
    "as when it was written to a pipe or joined from parts; encode it again, to a file"
)


def decode_image(
    data: bytes, mode: str | None = None, exif: bool = False, framing: Framing | None = None
) -> torch.Tensor:
    """Decode an image into a tensor of channels x height x width.

    The tensor is uint8 in the Pillow mode `mode`, by default the file's own; "raw" keeps the stored
    values and dtype. `exif` applies the EXIF orientation, and `framing` crops and resizes.
    """
    pillow = checks.optional_module("PIL.Image", "image")
    try:
        # Pillow would hand EPS to Ghostscript, whatever the file is called.
        image = pillow.open(io.BytesIO(data), formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        known = ", ".join(_FORMATS)
        raise ValueError(f"cannot identify image file as one of {known} {_preview(data)}") from None
    is_jpeg = image.format in _JPEGS
    if framing is not None and is_jpeg and image.mode in jpeg.COLOUR_SPACES:
        orientation = _orientation(image) if exif else 1
        channels = mode if mode in jpeg.COLOUR_SPACES else image.mode
        # On any flaw, fall back to Pillow, which tolerates harmless ones. The same files then fail
        # with and without image_size=.
        with suppress(ValueError):
            return jpeg.decode_scaled(data, image.size, channels, orientation, framing)
    largest = _largest_stored(image, data)
    _check_depth(image, largest, mode)
    image.load()
    if exif:
        image = _upright(pillow, image)
    if mode != "raw":
        image = _to_8_bits(pillow, image, mode)
    if framing is not None:
        # Blending would make up class ids in a mask, and depths in a depth map.
        resample = pillow.NEAREST if mode == "raw" and not is_jpeg else pillow.BILINEAR
        image = image.crop(framing.region(*image.size).box)
        image = image.resize((framing.width, framing.height), resample)
    return _tensor(image, largest if mode == "raw" else None)


def _preview(data: bytes) -> str:
    """Describe the size and first bytes of `data`, for an error message."""
    return f"({len(data)} bytes, starting {data[:16]!r})"


def _orientation(image: Any) -> Any:
    with suppress(SyntaxError):  # invalid EXIF data, which Pillow itself ignores in a JPEG
        return image.getexif().get(_ORIENTATION_TAG)


def _upright(pillow: Any, image: Any) -> Any:
    """Apply the image's EXIF orientation.

    Pillow's `exif_transpose` also rewrites the EXIF data, and so fails on any tag of an odd type.
    """
    swapped, down, across = jpeg.turn_for(_orientation(image))
    image = image.transpose(pillow.TRANSPOSE) if swapped else image
    image = image.transpose(pillow.FLIP_TOP_BOTTOM) if down < 0 else image
    return image.transpose(pillow.FLIP_LEFT_RIGHT) if across < 0 else image


def _check_depth(image: Any, largest: int | None, mode: str | None) -> None:
    """Raise or warn if decoding in `mode` would silently cut values down to 8 bits."""
    deep_colour = image.mode in _COLOUR_MODES and (largest or 0) > 255
    if mode == "raw" and deep_colour:
        raise ValueError(
            "it has several channels of more than 8 bits, of which Pillow keeps 8, so "
            "image_mode='raw' can't give the stored values; decode it in a map of your own"
        )
    if mode is None and (deep_colour or image.mode[0] in "IF"):
        warn(
            "decode reduces an image of more than 8 bits per value to 8. Pass image_mode='raw' "
            "to keep the values of a grey image, or 'L' or 'RGB' if 8 bits are what you want."
        )


def _largest_stored(image: Any, data: bytes) -> int | None:
    """Return the largest value that the file can store, if Pillow may rescale its values."""
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        codec, _, _, arguments = image.tile[0]
        return None if codec == "raw" else int(arguments[-1])
    if image.mode not in ("L", *_COLOUR_MODES):
        return None
    if image.format == "PNG":
        return (1 << data[_PNG_BITS_OFFSET]) - 1
    return (1 << int(max(image.tag_v2[_BITS_TAG]))) - 1 if image.format == "TIFF" else None


def _to_8_bits(pillow: Any, image: Any, mode: str | None) -> Any:
    """Convert an image to 8 bits a channel, in `mode` or the nearest to its own."""
    if image.mode.startswith("I"):
        # Pillow's own conversion of 16-bit grey clips at 255.
        image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if mode is None and image.mode not in _CHANNEL_MODES:
        grey = image.mode in ("1", "F")
        mode = "L" if grey else "RGBA" if image.has_transparency_data else "RGB"
    return image if mode in (None, image.mode) else image.convert(mode)


def _tensor(image: Any, largest: int | None) -> torch.Tensor:
    """Convert an image to a tensor. With `largest`, undo Pillow's rescaling of the values."""
    pixels = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
    if largest and largest < (full := 255 if pixels.dtype == np.uint8 else 65535):
        pixels = np.rint(pixels * (largest / full)).astype(pixels.dtype)
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) > 0  # Pillow's true is 255, and torch's must be 1
    return torch.from_numpy(pixels.astype(pixels.dtype.newbyteorder("="), order="C"))


def decode_audio(data: bytes) -> tuple[torch.Tensor, int]:
    """Decode a clip into a float32 tensor of channels x frames, and its sample rate."""
    soundfile = checks.optional_module("soundfile", "audio")
    try:
        with soundfile.SoundFile(file := io.BytesIO(data)) as clip:
            if clip.frames == _UNKNOWN_FRAMES:
                raise ValueError(f"its header gives no length, {_WRONG_LENGTH_HINT}")
            frames = clip.read(clip.frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{error.error_string} {_preview(data)}") from None
    if not len(frames):
        warn("an audio file gave no frames: it is empty, or cut short, or was written to a pipe")
    elif clip.format == "MP3" and _has_more_audio(data, file.tell(), len(frames)):
        raise ValueError(f"it is longer than its header says, {_WRONG_LENGTH_HINT}")
    return torch.from_numpy(np.ascontiguousarray(frames.T)), clip.samplerate


def _has_more_audio(mp3: bytes, stopped_at: int, frames: int) -> bool:
    """Whether an MP3 has more audio after the byte at which decoding stopped.

    libsndfile stops at the length that the header states, or that the first block suggests.
    """
    unread = 1 - stopped_at / len(mp3)
    return (
        mp3.startswith(_MP3_SYNC, stopped_at)
        and unread > _MAX_UNREAD_FRACTION + _REWOUND_FRAMES / frames
    )
