"""A cut or damaged file gives an error or the right data, as far as its format can tell."""

import io
import struct
import sys
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shardpipes as sp

NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, 24_000)
IMAGES = {
    "JPEG": {"format": "JPEG"},
    "progressive JPEG": {"format": "JPEG", "progressive": True},
    "PNG": {"format": "PNG"},
    "WebP": {"format": "WEBP"},
    "GIF": {"format": "GIF"},
    "BMP": {"format": "BMP"},
    "PPM": {"format": "PPM"},
    "TIFF": {"format": "TIFF"},
    "LZW TIFF": {"format": "TIFF", "compression": "tiff_lzw"},
}
CLIPS = {
    "WAV": {"format": "WAV"},
    "big-endian WAV": {"format": "WAV", "endian": "BIG"},
    "float WAV": {"format": "WAVEX", "subtype": "FLOAT"},
    "RF64": {"format": "RF64"},
    "AIFF": {"format": "AIFF"},
    "FLAC": {"format": "FLAC"},
    "MP3": {"format": "MP3"},
    "Vorbis": {"format": "OGG"},
    "Opus": {"format": "OGG", "subtype": "OPUS"},
}
# The formats with checksums, and where the bytes start that those cover.
CHECKSUMMED = {"PNG": 0, "Vorbis": 0, "Opus": 0, "FLAC": 42}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


@cache
def file_of(kind):
    out = io.BytesIO()
    if kind in IMAGES:
        Image.fromarray(NOISE).save(out, **IMAGES[kind])
    else:
        soundfile.write(out, SOUND, 8000, **CLIPS[kind])
    return out.getvalue()


def decoded(kind, data, **options):
    [row] = sp.source([{"x": data}]).decode(
        **{"image" if kind in IMAGES else "audio": "x"}, **options
    )
    return row["x"] if kind in IMAGES else row["x"][0]


@cache
def whole(kind, **options):
    return decoded(kind, file_of(kind), **options)


def assert_refused_or_right(kind, data):
    for options in [{}, {"image_size": 8}] if "JPEG" in kind else [{}]:
        right = whole(kind, **options)
        with suppress(sp.DataError):
            result = decoded(kind, data, **options)
            assert result.shape == right.shape
            # Pillow, which takes over at a harmless flaw, resizes a little differently.
            assert (result.double() - right).abs().max() <= (8 if options else 0)


def places(data, start=0):
    """Offsets in `data`, many of them near its ends."""
    last = len(data) - 1
    return (
        st.integers(start, last) | st.integers(start, start + 200) | st.integers(last - 200, last)
    )


@pytest.mark.parametrize("kind", [*IMAGES, *CLIPS])
@given(st.data())
def test_a_cut_file_is_refused_or_right(kind, draws):
    data = file_of(kind)
    cut = draws.draw(places(data).filter(lambda place: not data.startswith(b"OggS", place)))
    assert_refused_or_right(kind, data[:cut])


@pytest.mark.parametrize("kind", CHECKSUMMED)
@given(st.data(), st.binary(min_size=1, max_size=4) | st.integers(1, 9000).map(bytes))
def test_an_overwritten_file_with_checksums_is_refused_or_right(kind, draws, junk):
    data = file_of(kind)
    start = draws.draw(places(data, CHECKSUMMED[kind]))
    assert_refused_or_right(kind, (data[:start] + junk + data[start + len(junk) :])[: len(data)])


@pytest.mark.parametrize("kind", [*IMAGES, *CLIPS])
def test_half_a_file_is_refused(kind):
    assert whole(kind).shape == ((3, 48, 64) if kind in IMAGES else (1, len(SOUND)))
    with pytest.raises(sp.DataError, match="can't be decoded"):
        decoded(kind, file_of(kind)[: len(file_of(kind)) // 2])


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"image_size": 8}])
def test_a_jpeg_that_lost_its_middle_is_refused(mode, options):
    Image.fromarray(NOISE).convert(mode).save(out := io.BytesIO(), "JPEG")
    with pytest.raises(sp.DataError, match="premature end"):
        decoded("JPEG", out.getvalue()[:-600] + out.getvalue()[-2:], **options)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpegs_with_the_small_flaws_of_public_data_sets_decode_as_in_pillow(mode):
    Image.fromarray(NOISE).convert(mode).save(out := io.BytesIO(), "JPEG")
    body, end = out.getvalue()[:-2], out.getvalue()[-2:]
    for data in (
        body[:-3] + end,
        body + b"extraneous bytes" + end,
        body.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + end,
        body[:2] + b"\xff\xe1\0\x0cExif\0\0junk" + body[2:] + end,
    ):
        expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        assert np.array_equal(decoded("JPEG", data, image_mode="RGB").permute(1, 2, 0), expected)
        assert decoded("JPEG", data, image_mode="RGB", image_size=8).shape == (3, 8, 8)


def test_pillow_alone_decodes_a_jpeg_and_finds_a_cut(monkeypatch):
    expected = whole("JPEG")
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    assert torch.equal(decoded("JPEG", file_of("JPEG")), expected)
    with pytest.raises(sp.DataError, match="truncated"):
        decoded("JPEG", file_of("JPEG")[:-600])


def test_an_rf64_file_that_was_written_to_a_pipe_is_read_to_its_end():
    data = file_of("RF64")
    assert torch.equal(decoded("RF64", data[:20] + bytes(24) + data[44:]), whole("RF64"))


def test_whole_wav_files_with_odd_headers_are_read():
    wav = file_of("WAV")
    header, samples = wav[:36], wav[36:]
    for data in (
        wav + b"LIST" + struct.pack("<I", 99),  # a tag that is cut
        header + b"odd " + struct.pack("<I", 1) + b"x\0" + samples,
        header + b"data" + struct.pack("<I", len(wav)) + samples[8:],
    ):
        assert torch.equal(decoded("WAV", data), whole("WAV"))
    empty = header + b"data" + bytes(4)
    for data in (empty, empty + b"LIST" + struct.pack("<I", 4) + b"INFO"):
        assert decoded("WAV", data).shape == (1, 0)


def test_an_mp3_is_checked_behind_its_id3_tag():
    tagged = b"ID3\3\0\0\0\0\2\0" + bytes(256) + file_of("MP3")
    assert torch.equal(decoded("MP3", tagged), whole("MP3"))
    with pytest.raises(sp.DataError, match="cut short"):
        decoded("MP3", tagged[:-2000])


@pytest.mark.parametrize("kind", ["Vorbis", "Opus"])
def test_an_ogg_recording_needs_no_last_page_and_joined_ones_are_refused(kind):
    data = file_of(kind)
    recording = decoded(kind, data[: data.rindex(b"OggS")])
    assert recording.shape[1] > 8000
    assert torch.equal(recording, whole(kind)[:, : recording.shape[1]])
    with pytest.raises(sp.DataError, match="several files joined"):
        decoded(kind, data + data)
