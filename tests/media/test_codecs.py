import bz2
import gzip
import importlib
import io
import lzma
import random

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from shardpipes.media.audio import decode_audio
from shardpipes.media.images import decode_image
from shardpipes.media.segments import Segment
from shardpipes.storage import compression
from shardpipes.storage.compression import compression_of, damage_errors, decompressed

TEXT = random.Random(0).randbytes(20_000).hex().encode()
ZSTD = importlib.import_module(compression._ZSTD)
LIBRARIES = pytest.mark.parametrize(
    ("name", "library"), [("a.GZ", gzip), ("a.bz2", bz2), ("a.xz", lzma), ("a.zst", ZSTD)]
)


@LIBRARIES
def test_joined_members_and_seeking(name, library):
    stream = decompressed(io.BytesIO(library.compress(TEXT) * 2), name)
    stream.seek(100)
    assert stream.read() == TEXT[100:] + TEXT


@LIBRARIES
def test_damage_raises(name, library):
    whole = library.compress(TEXT)
    later = [whole + whole[:100], whole + whole[:30] + bytes(1000) + whole[1030:]]
    for data in (b"", whole[:-1], whole[:100], TEXT, whole[:2] + bytes(50) + whole[52:], *later):
        stream = decompressed(io.BytesIO(data), name)
        if library is ZSTD and data is later[1]:
            continue  # zstd writes no checksum by default
        with pytest.raises(damage_errors()):
            stream.read()


@LIBRARIES
def test_zeros_after_the_end_are_padding(name, library):
    whole = library.compress(TEXT)
    stream = decompressed(io.BytesIO(whole + bytes(100_000)), name)
    assert (stream.read(), stream.seek(5), stream.read()) == (TEXT, 5, TEXT[5:])
    stream = decompressed(io.BytesIO(whole + bytes(512) + whole), name)
    if library in (gzip, lzma):
        assert stream.read() == TEXT * 2
    else:
        with pytest.raises(damage_errors(), match="zeros"):
            stream.read()


@LIBRARIES
def test_the_first_bytes_name_the_compression(name, library):
    whole = library.compress(TEXT)
    kinds = {gzip: "gzip", bz2: "bzip2", lzma: "xz", ZSTD: "zstd"}
    assert (compression_of(whole[:10]), compression_of(TEXT)) == (kinds[library], None)
    assert decompressed(io.BytesIO(whole), "misnamed.gz").read() == TEXT


def test_zstd_with_a_long_window():
    # One raw block in a frame that asks for a window of 2 GiB, as `zstd --long=31` writes.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + b"\x19\x00\x00abc"
    assert decompressed(io.BytesIO(frame), "a.zst").read() == b"abc"


def test_a_plain_name_gives_the_stream_itself():
    stream = io.BytesIO()
    assert decompressed(stream, "gz") is stream


def encoded(image, kind="PNG"):
    out = io.BytesIO()
    image.save(out, kind)
    return out.getvalue()


def test_images_are_uint8_with_channels_first():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    image = Image.fromarray(pixels)
    assert decode_image(encoded(image)).permute(1, 2, 0).tolist() == pixels.tolist()
    for mode, channels in {"1": 1, "L": 1, "P": 3, "RGBA": 4, "CMYK": 3}.items():
        data = encoded(image.convert(mode), "TIFF")
        assert (decode_image(data).shape, decode_image(data).dtype) == (
            (channels, 2, 4),
            torch.uint8,
        )
        assert decode_image(data, "RGB").shape == (3, 2, 4)
    deep = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], dtype=np.uint16))
    assert decode_image(encoded(deep), "L").tolist() == [[[0, 128, 255]]]


def test_audio_is_float32_with_channels_first():
    out = io.BytesIO()
    soundfile.write(out, np.array([[0.5, -0.5]] * 3), 8000, format="WAV")
    waveform, rate = decode_audio(Segment(out.getvalue()))
    assert (waveform.tolist(), waveform.dtype, rate) == (
        [[0.5] * 3, [-0.5] * 3],
        torch.float32,
        8000,
    )
