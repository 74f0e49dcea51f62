"""Encoding the members of a tar sample by their extensions, as `decode` reads them."""

import io
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipes import checks
from shardpipes.storage.compression import compressing
from shardpipes.writing.jsonl import json_of
from shardpipes.writing.values import as_array

_JPEG_QUALITY = 95
_MANY_CHANNELS = 64


def _array(value: Any) -> bytes:
    np.save(file := io.BytesIO(), as_array(value), allow_pickle=False)
    return file.getvalue()


def _image(format: str, value: Any, **options: Any) -> bytes:
    pillow = checks.optional_module("PIL.Image", "image")
    if not isinstance(value, pillow.Image):
        if isinstance(value, Mapping):
            raise ValueError(
                "for a Hugging Face image, a dict of bytes and path, give only the bytes"
            )
        pixels = as_array(value)
        pixels = pixels[None] if pixels.ndim == 2 else pixels
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or len(pixels) > 4:
            raise ValueError(
                "an image must be Pillow's, or uint8 channels x height x width, and this is "
                f"{pixels.dtype} of shape {pixels.shape}"
            )
        value = pillow.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    if value.mode == "RGBA" and format in ("BMP", "PPM"):
        raise ValueError(f"{format} would lose its fourth channel; use png")
    value.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def _audio(format: str, subtype: str, value: Any) -> bytes:
    soundfile = checks.optional_module("soundfile", "audio")
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise ValueError("audio must be (channels x frames, sample rate)")
    frames, rate = as_array(value[0]).T, operator.index(value[1])
    if frames.ndim == 2 and frames.shape[1] > max(len(frames), _MANY_CHANNELS):
        raise ValueError(f"audio must be channels x frames, and this is {frames.shape[::-1]}")
    # libsndfile would store whole numbers as floats without scaling them.
    subtype = {"int16": "PCM_16", "int32": "PCM_24" if format == "FLAC" else "PCM_32"}.get(
        frames.dtype.name, subtype
    )
    soundfile.write(file := io.BytesIO(), frames, rate, subtype, format=format)
    return file.getvalue()


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "json": json_of,
    "npy": _array,
    "cls": lambda value: b"%d" % operator.index(value),
    **dict.fromkeys(("txt", "text"), str.encode),
    **dict.fromkeys(("jpg", "jpeg"), partial(_image, "JPEG", quality=_JPEG_QUALITY)),
    **dict.fromkeys(("ppm", "pgm", "pbm"), partial(_image, "PPM")),
    **dict.fromkeys(("tif", "tiff"), partial(_image, "TIFF")),
    **{name: partial(_image, name.upper()) for name in ("png", "bmp", "gif")},
    "webp": partial(_image, "WEBP", lossless=True, exact=True),
    "wav": partial(_audio, "WAV", "FLOAT"),
    "flac": partial(_audio, "FLAC", "PCM_24"),
}


def encoded(extension: str, value: Any) -> bytes:
    """Encode `value` as the member's extension says. Bytes are taken to be encoded already."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    inner, _, last_suffix = extension.lower().rpartition(".")
    if inner and last_suffix in ("gz", "zst"):
        with compressing(file := io.BytesIO(), extension) as stream:
            stream.write(encoded(inner, value))
        return file.getvalue()
    if last_suffix not in _ENCODERS:
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        suggestion = "npy" if is_array else "txt" if isinstance(value, str) else "json"
        raise ValueError(
            f"that extension has no encoder; name it {f'{extension}.{suggestion}'!r}, or give bytes"
        )
    return _ENCODERS[last_suffix](value)
