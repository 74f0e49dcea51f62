"""Images and audio, from the bytes of a file to tensors."""

import io

import numpy as np
import torch

from shardpipes import checks

_CHANNEL_MODES = ("L", "LA", "RGB", "RGBA")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")


def decode_image(data: bytes, mode: str | None = None) -> torch.Tensor:
    """A uint8 tensor of channels x height x width, in Pillow's `mode` or the file's channels."""
    pillow = checks.optional_module("PIL.Image", "image")
    # Pillow would hand EPS to Ghostscript, whatever the file is called.
    image = pillow.open(io.BytesIO(data), formats=_FORMATS)
    if image.mode.startswith("I"):
        # Pillow's own conversion of 16-bit grey clips at 255.
        image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if mode is None and image.mode not in _CHANNEL_MODES:
        grey = image.mode in ("1", "F")
        mode = "L" if grey else "RGBA" if image.has_transparency_data else "RGB"
    if mode not in (None, image.mode):
        image = image.convert(mode)
    pixels = np.asarray(image, dtype=np.uint8).reshape(image.height, image.width, -1)
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def decode_audio(data: bytes) -> tuple[torch.Tensor, int]:
    """A float32 tensor of channels x frames, and the sample rate."""
    soundfile = checks.optional_module("soundfile", "audio")
    frames, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    return torch.from_numpy(np.ascontiguousarray(frames.T)), rate
