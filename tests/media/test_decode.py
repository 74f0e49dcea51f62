import gzip
import io
import pickle
import struct
import sys
import zlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

import shardpipes as sp
from file_helpers import tar_bytes
from helpers import flat, simulate
from shardpipes.media.crops import Framing, SampleCrops

PORTRAIT = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
PIXELS = np.arange(96, dtype=np.uint8).reshape(4, 8, 3)


def encoded(image, kind="PNG", orientation=None, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def decoded(data, **options):
    [sample] = sp.source([{"x": data}]).decode(image="x", **options)
    return sample["x"]


def distance(tensor, image):
    """The mean difference in levels of 255."""
    wanted = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    assert (tensor.shape, tensor.dtype) == (wanted.shape, torch.uint8)
    return np.abs(tensor.numpy() - wanted.astype(float)).mean()


def test_a_named_field_holds_bytes_a_path_or_the_hubs_dict(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := encoded(PIXELS))
    cells = [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}, None]
    table = {"hub": cells, "path": [str(path)] * 3, "many": [[data, data]] * 3, "blob": [data] * 3}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    rows = list(sp.read_parquet(tmp_path / "a.parquet").decode(image=["hub", "path", "many"]))
    assert rows.pop()["hub"] is None
    for row in rows:
        images = (row["hub"], row["path"], *row["many"], decoded(path))
        assert [distance(one, PIXELS) for one in images] == [0] * 5
        assert row["blob"] == data


def test_mp3_and_ogg_are_decoded_only_where_audio_names_them(tmp_path):
    tone = np.sin(np.arange(8000) / 5) / 2
    members = []
    for kind in ("mp3", "ogg"):
        soundfile.write(out := io.BytesIO(), tone, 16000, format=kind)
        members += [(f"{kind}.{kind}", out.getvalue()), (f"{kind}.cls", b"1")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    pipe = sp.read_tar(tmp_path / "a.tar")
    assert [one[one["__key__"]] for one in pipe.decode()] == [members[0][1], members[2][1]]
    samples = list(pipe.decode(audio=["mp3", "ogg"]))
    assert [(one["__key__"], one["cls"]) for one in samples] == [("mp3", 1), ("ogg", 1)]
    for waveform, rate in (one[one["__key__"]] for one in samples):
        assert (waveform.shape, waveform.dtype, rate) == ((1, 8000), torch.float32, 16000)
        assert np.abs(waveform.numpy() - tone).mean() < 0.02
    with pytest.raises(sp.DataError, match=r"'mp3', but the sample 'ogg' has only .*'ogg', 'cls'"):
        list(pipe.decode(audio="mp3"))


def clip_of(data):
    [sample] = sp.source([{"x": data}]).decode(audio="x")
    return sample["x"][0]


def sound(kind):
    """Noise and then silence, so that an MP3's first frames are its largest."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000)
    soundfile.write(out := io.BytesIO(), np.pad(noise, (0, 64_000)), 16_000, format=kind)
    return out.getvalue()


def test_an_mp3_is_never_cut_to_a_length_that_it_misstates():
    data = sound("MP3")
    for tag in (b"", b"TAG" + bytes(125), b"APETAGEX" + bytes(9000)):
        assert clip_of(data + tag).shape == (1, 80_000)
    without_length = data[data.index(data[:2], 100) :]  # the first frame states it
    # At a constant bit rate, the guess from a padded block is only a little short.
    options = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5}
    soundfile.write(out := io.BytesIO(), np.zeros(30_000), 44_100, **options)
    constant = out.getvalue()
    assert clip_of(constant[constant.index(b"\xff\xfb\xa2") :]).shape[1] > 29_000
    for misstated in (without_length, data + data):
        with pytest.raises(sp.DataError, match="longer than its header says"):
            clip_of(misstated)


def test_audio_whose_length_was_never_filled_in():
    flac, wav = bytearray(sound("FLAC")), bytearray(sound("WAV"))
    flac[22:26] = wav[40:44] = bytes(4)
    with pytest.raises(sp.DataError, match="gives no length, as when it was written to a pipe"):
        clip_of(flac)
    for unknown in (0, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF):
        wav[40:44] = struct.pack("<I", unknown)
        assert clip_of(wav).shape == (1, 80_000)
        assert clip_of(wav[:4] + wav[40:44] + wav[8:]).shape == (1, 80_000)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("missing.png", r"field 'x' \(missing.png\).*No such file"),
        ({"bytes": b"junk", "path": "cat.jpg"}, r"field 'x' \(cat.jpg\).*cannot identify"),
        ("s3://bucket/a.png", "only local files"),
        (7, "holds a int"),
        (PORTRAIT, "holds a JpegImageFile.*decode=False"),
        ({"array": [0.5], "sampling_rate": 8000, "path": None}, "decoded already"),
        ({"bytes": [b"a", b"b"], "path": [None, None]}, "decode before batch"),
    ],
)
def test_a_bad_field_is_named(value, message):
    with pytest.raises(sp.DataError, match=message):
        decoded(value)


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_bytes_of_no_known_format_are_shown(kind):
    with pytest.raises(sp.DataError, match=r"\(15 bytes, starting b'<html>404") as raised:
        list(sp.source([{"x": b"<html>404</html"}]).decode(**{kind: "x"}))
    assert "BytesIO" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "center"}, "give image_size="),
        ({"image_size": 8, "crop": "middle"}, "'center', 'random'"),
        ({"image_size": (3, 8, 8)}, r"\(height, width\)"),
        ({"image_size": 0}, "at least 1"),
        ({"image": True}, "a field's name"),
        ({"image": "x", "audio": ["x"]}, "both name 'x'"),
        ({"image": "x", "mask": ["x"]}, "image= and mask= both name 'x'"),
        ({"root": "photos"}, "name them in image="),
        ({"image": "x", "root": "s3://bucket"}, "local folder"),
    ],
)
def test_bad_options_fail_at_the_call(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sp.source([]).decode(**options)


def test_a_missing_library_is_not_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match=r"shardpipes\[image\]"):
        sp.source([]).decode(image_size=8, on_error="skip")


def palette_mask(ids):
    mask = Image.fromarray(np.array(ids, np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return encoded(mask)


@pytest.mark.parametrize(
    ("values", "dtype", "kind"),
    [
        ([0, 200, 1500, 4000], "uint16", "PNG"),
        ([0, 200, 1500, 65535], ">u2", "TIFF"),
        ([-5, 1 << 20], "int32", "TIFF"),
        ([-0.5, 1000.25], "float32", "TIFF"),
    ],
)
def test_raw_keeps_deep_values_and_the_default_raises(values, dtype, kind):
    data = encoded(np.array([values], dtype), kind)
    raw = decoded(data, image_mode="raw")
    assert (raw.tolist(), raw.numpy().dtype.name) == ([[values]], np.dtype(dtype).name)
    wider = decoded(data, image_mode="raw", image_size=(1, 2 * len(values)))
    assert wider.tolist() == [[np.repeat(values, 2).tolist()]]
    [row] = sp.source([{"x": data}]).decode(mask="x", image_mode="RGB")
    assert row["x"].tolist() == [[values]]
    with pytest.raises(sp.DataError, match=r"mask=.*image_mode='raw'"):
        decoded(data)


@pytest.mark.parametrize(
    ("values", "dtype", "reduced"),
    [
        ([0, 1500, 65535], "uint16", [0, 5, 255]),
        ([0, 2.5, 255], "float32", [0, 2, 255]),
        ([0, 0], "float32", [0, 0]),
        ([0, 7, 200], "uint16", None),
        ([0, 0.5, 1], "float32", None),
        ([0, 1000], "float32", None),
        ([3, np.nan], "float32", None),
        ([-5, 1000], "int32", None),
    ],
)
def test_8_bits_are_given_on_request_unless_the_picture_would_be_lost(values, dtype, reduced):
    data = encoded(np.array([values], dtype), "TIFF")
    if reduced is None:
        with pytest.raises(sp.DataError, match=r"would be lost.*mask=.*image_mode='raw'"):
            decoded(data, image_mode="RGB")
    else:
        assert decoded(data, image_mode="RGB").tolist() == [[reduced]] * 3


def test_what_is_transparent_becomes_white():
    # Black, hidden red, and black that is half transparent.
    drawing = np.array([[[0, 0, 0, 255], [255, 0, 0, 0], [0, 0, 0, 128]]], np.uint8)
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette(drawing[..., :3].tobytes())
    files = [
        encoded(drawing),
        encoded(drawing, "WEBP", lossless=True, exact=True),
        encoded(Image.fromarray(drawing).convert("LA")),
        encoded(palette, transparency=drawing[..., 3].tobytes()),
    ]
    for data in files:
        assert decoded(data, image_mode="RGB").tolist() == [[[0, 255, 127]]] * 3
        assert decoded(data, image_mode="L").tolist() == [[[0, 255, 127]]]
        assert decoded(data)[-1].tolist() == [[255, 0, 128]]
    keyed = encoded(drawing[..., :3], transparency=(255, 0, 0))
    assert decoded(keyed, image_mode="RGB").tolist() == [[[0, 255, 0]]] * 3


def test_raw_keeps_palette_ids_and_bits():
    assert decoded(palette_mask([[0, 1, 2]]), image_mode="raw").tolist() == [[[0, 1, 2]]]
    assert decoded(palette_mask([[0, 1, 2]])).shape == (3, 1, 3)
    bits = decoded(encoded(np.array([[True, False]])), image_mode="raw")
    assert (bits.dtype, bits.view(torch.uint8).tolist()) == (torch.bool, [[[1, 0]]])


def png_row(width, bits, colour_type, row):
    """Pillow writes few of PNG's depths."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">2I5B", width, 1, bits, colour_type, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (png_row(4, 2, 0, b"\x1b"), [0, 1, 2, 3]),
        (png_row(2, 4, 0, b"\x1e"), [1, 14]),
        (b"P5 3 1 20 \0\7\24", [0, 7, 20]),
        (b"P2 3 1 1023 1 700 1023", [1, 700, 1023]),
        (b"P5 2 1 4095 " + struct.pack(">2H", 1, 4000), [1, 4000]),
    ],
    ids=["2 bits", "4 bits", "up to 20", "10 bits as text", "12 bits"],
)
def test_raw_keeps_values_that_pillow_would_stretch(data, values):
    assert decoded(data, image_mode="raw").tolist() == [[values]]


def test_raw_refuses_colour_that_it_would_cut():
    pixel = struct.pack(">3H", 200, 1500, 4000)
    for data in (png_row(1, 16, 2, pixel), b"P6 1 1 65535 " + pixel):
        with pytest.raises(sp.DataError, match="more than 8 bits"):
            decoded(data, image_mode="raw")
        with pytest.raises(sp.DataError, match="image_mode='RGB'"):
            decoded(data)
        assert distance(decoded(data, image_mode="RGB"), [[[0, 5, 15]]]) <= 1
    for kind in ("PNG", "PPM", "TIFF", "BMP"):
        assert distance(decoded(encoded(PIXELS, kind), image_mode="raw"), PIXELS) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_images_are_upright_unless_raw_or_asked_not_to_be(kind, orientation):
    data = encoded(PIXELS, kind, orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    stored = Image.open(io.BytesIO(encoded(PIXELS, kind)))
    for options in ({}, {"image_mode": "RGB"}, {"image_mode": "raw", "exif": True}):
        assert distance(decoded(data, **options), upright) == 0
    for options in ({"exif": False}, {"image_mode": "raw"}):
        assert distance(decoded(data, **options), stored) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_flawed_exif_costs_no_photo(kind):
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack(">HHIH2x", 0x112, 3, 1, 6) + struct.pack(">HHI4s", 0x11A, 2, 3, b"72")
    odd = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    assert decoded(encoded(PIXELS, kind, exif=odd), exif=True).shape == (3, 8, 4)
    junk = encoded(PIXELS, kind, exif=b"Exif\0\0no tags in here", dpi=(72, 72))
    assert decoded(junk, exif=True).shape == (3, 4, 8)
    assert decoded(junk, exif=True, image_size=2).shape == (3, 2, 2)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("size", "most"), [((64, 48), 0.5), ((256, 320), 4), ((249, 313), 8)])
def test_a_scaled_jpeg_is_turned_before_it_is_cropped(orientation, size, most, monkeypatch):
    data = encoded(PORTRAIT.resize(size), "JPEG", orientation)
    upright = encoded(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "BMP")
    monkeypatch.setattr(JpegImageFile, "load", None)  # Pillow must not be the one to decode it.
    assert torch.equal(decoded(data), decoded(upright))
    for crop in (None, "center", "random"):
        rows = sp.source([{"jpg": data, "bmp": upright}] * (4 if crop == "random" else 1))
        for row in rows.decode(image_size=(30, 36), crop=crop):
            assert distance(row["jpg"], row["bmp"].permute(1, 2, 0)) < most


@pytest.mark.parametrize(
    ("size", "wanted", "most"),
    [
        ((375, 500), 224, 0.3),  # decoded whole
        ((512, 600), 112, 2.5),
        ((1200, 1600), 224, 2.5),
        ((509, 597), 50, 6),  # the edges move by a part of a pixel
    ],
)
def test_a_scaled_jpeg_is_close_to_pillows_result(size, wanted, most):
    data = encoded(PORTRAIT.resize(size), "JPEG", quality=90)
    full, (width, height) = Image.open(io.BytesIO(data)), size
    square = full.crop((0, (height - width) // 2, width, (height - width) // 2 + width))
    for crop, image in ((None, full), ("center", square)):
        pillows = image.resize((wanted, wanted), Image.BILINEAR)
        assert distance(decoded(data, image_size=wanted, crop=crop), pillows) < most
    # Any other format goes through Pillow's crop and resize, with the same box.
    rows = sp.source([{"jpg": data, "bmp": encoded(full, "BMP")}] * 5)
    for row in rows.decode(image_size=wanted, crop="random"):
        assert distance(row["jpg"], row["bmp"].permute(1, 2, 0)) < most


def test_scaling_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (600, 300))
    for kind in ("JPEG", "PNG"):
        for size in (70, 190, 290):
            inner = decoded(encoded(stripes, kind), image_size=size)[..., 1:-1]
            assert (inner.float() - 127.5).abs().max() < 20


@pytest.mark.parametrize("stored", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("mode", [None, "L", "RGB", "RGBA", "raw"])
def test_a_scaled_jpeg_has_the_channels_of_a_whole_one(stored, mode):
    data = encoded(PORTRAIT.resize((64, 64)).convert(stored), "JPEG")
    whole = decoded(data, image_mode=mode).numpy()
    channels = [Image.fromarray(one).resize((40, 40), Image.BILINEAR) for one in whole]
    assert distance(decoded(data, image_mode=mode, image_size=40), np.dstack(channels)) < 1


def test_the_same_jpegs_fail_at_any_size():
    data = encoded(PORTRAIT, "JPEG")
    padded = data[:-2] + b"stray bytes" * 3 + data[-2:]
    rows = sp.source([{"jpg": one, "n": n} for n, one in enumerate([data, data[:9000], padded])])
    for options in ({}, {"image_size": 32}, {"image_size": 32, "crop": "random"}):
        with pytest.raises(sp.DataError, match="truncated"):
            list(rows.decode(**options))
        with pytest.warns(sp.ShardpipesWarning, match="skipped.*truncated"):
            assert [row["n"] for row in rows.decode(on_error="skip", **options)] == [0, 2]


@given(
    *[st.integers(1, 70)] * 2, *[st.integers(1, 9)] * 2, st.sampled_from([None, "center", "random"])
)
def test_any_image_comes_to_any_size(width, height, across, down, crop):
    image = Image.new("RGB", (width, height), (90, 90, 90))
    for kind in ("JPEG", "PNG"):
        tensor = decoded(encoded(image, kind), image_size=(down, across), crop=crop)
        assert distance(tensor, np.full((down, across, 3), 90)) <= 1
        assert tensor.is_contiguous()


def test_random_crops_have_torchvisions_areas_and_aspects():
    rng, framing = np.random.default_rng(0), Framing(1000, 1000, "random")
    boxes = np.array([framing.drawn(rng).region(1000, 1000).box for _ in range(4000)])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    areas, aspects = widths * heights / 1e6, np.log(widths / heights) / np.log(4 / 3)
    assert np.quantile(areas, [0, 0.5, 1]) == pytest.approx([0.08, 0.477, 1], abs=0.02)
    assert np.quantile(aspects, [0, 0.5, 1]) == pytest.approx([-1, 0, 1], abs=0.05)
    assert boxes.reshape(-1, 2).mean(axis=0) == pytest.approx([500, 500], abs=10)
    assert framing.drawn(rng).region(3000, 30).box == (1480, 0, 1520, 30)


def test_a_mask_gets_its_photos_crop():
    ids = np.kron(np.random.default_rng(0).integers(2, size=(6, 8)) * 2, np.ones((32, 32), int))
    row = {"jpg": encoded((ids * 127).astype(np.uint8), "JPEG"), "png": palette_mask(ids)}
    for one in sp.source([row] * 6).decode(image_mode="raw", image_size=48, crop="random"):
        assert set(flat(one["png"])) == {0, 2}
        assert ((one["jpg"] > 127) == (one["png"] > 0)).float().mean() > 0.96


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("scale", [(1, 1), (2, 2), (4, 2)])
def test_mask_keeps_its_ids_and_shows_what_its_photo_shows(scale, orientation):
    ids = np.kron(np.random.default_rng(0).integers(2, size=(6, 8)), np.ones((32, 32), int))
    photo = np.rot90(ids * 255, orientation == 6).astype(np.uint8)
    row = {
        "seg.png": encoded(ids[:: scale[0], :: scale[1]].astype(np.uint16) * 1000),
        "jpg": encoded(photo, "JPEG", orientation),
    }
    options = {"mask": "seg.png", "image_mode": "RGB", "image_size": 48, "crop": "random"}
    for one in sp.source([row] * 6).decode(**options):
        assert (list(one), one["jpg"].shape) == (list(row), (3, 48, 48))
        assert set(flat(one["seg.png"].int())) == {0, 1000}
        assert ((one["jpg"] > 127) == (one["seg.png"].int() > 0)).float().mean() > 0.96


def test_a_jpeg_as_a_mask_is_not_blended():
    data = encoded(np.kron([[0, 200]], np.ones((8, 8))).astype(np.uint8), "JPEG", quality=100)
    [row] = sp.source([{"x": data}]).decode(mask="x", image_size=5)
    assert set(flat(row["x"])) == {0, 200}


def test_a_mask_that_lies_across_its_photo_is_refused():
    rows = sp.source([{"jpg": encoded(PIXELS, "JPEG", 6), "png": encoded(PIXELS[..., 0])}])
    with pytest.raises(sp.DataError, match=r"8 x 4 and its photo 4 x 8.*exif=False"):
        list(rows.decode(mask="png", image_size=4))
    [row] = rows.decode(mask="png", exif=False)
    assert (row["jpg"].shape, row["png"].shape) == ((3, 4, 8), (1, 4, 8))


@pytest.mark.parametrize(("photo", "half"), [((640, 480), (320, 240)), ((501, 375), (250, 188))])
def test_an_image_of_half_the_size_gets_the_same_box(photo, half):
    rng, framing = np.random.default_rng(0), Framing(64, 64, "random")
    for _ in range(3000):
        crops = SampleCrops(framing.drawn(rng))
        first, second = (np.divide(crops.of_photo(size).box, size * 2) for size in (photo, half))
        assert np.abs(first - second).max() < 1e-9


def test_photos_of_different_shapes_are_cropped_separately():
    crops = SampleCrops(Framing(64, 64, "center"))
    boxes = [crops.of_photo(size).box for size in ((96, 64), (64, 96))]
    assert boxes == [(16, 0, 80, 64), (0, 16, 64, 80)]
    assert crops.of_mask((32, 48)).box == (0, 8, 32, 40)


def test_relative_paths_start_at_root(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/a.png").write_bytes(encoded(PIXELS))
    monkeypatch.chdir(tmp_path)
    rows = sp.source([{"x": ["a.png", str(path)], "y": {"path": "a.png"}}])
    pipe = rows.decode(image="x", mask="y", root="data")
    monkeypatch.chdir("data")
    [row] = pipe
    assert [distance(image, PIXELS) for image in (*row["x"], row["y"])] == [0, 0, 0]


@pytest.mark.parametrize("options", [{"image_size": 4}, {"image_mode": "RGB"}])
def test_options_for_images_need_an_image(options):
    data = encoded(PIXELS)
    for row, field in [
        ({"photo": {"bytes": data, "path": None}, "label": 1}, "photo"),
        ({"jfif": data, "cls": b"1"}, "jfif"),
        ({"file": "cat.png"}, "..."),
    ]:
        with pytest.raises(sp.DataError, match=rf"no image to apply to.*decode\(image='{field}'"):
            list(sp.source([row]).decode(**options))
    mixed = [{"png": data}, {"txt": b"no photo"}, {"png": None}]
    assert list(sp.source(mixed).decode(**options))[1:] == [{"txt": "no photo"}, {"png": None}]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_random_crops_go_by_the_sample_and_the_epoch(name, tmp_path):
    data = encoded(PORTRAIT.resize((96, 96)), "JPEG")
    archive = tar_bytes((f"{n}.jpg", data) for n in range(12))
    (tmp_path / name).write_bytes(gzip.compress(archive) if name.endswith("gz") else archive)

    def make():
        pipe = sp.read_tar(tmp_path / name).shuffle().sharding_filter()
        pipe = pipe.decode(image_size=48, crop="random")
        return pipe.map(lambda one: (one["__key__"], zlib.crc32(one["jpg"].numpy().tobytes())))

    first, second = (Counter(flat(simulate(make(), epoch=epoch))) for epoch in (0, 1))
    assert len({crop for _, crop in first + second}) == 24
    assert Counter(flat(simulate(pickle.loads(pickle.dumps(make())), 3, 2))) == first
    assert Counter(map(tuple, sp.DataLoader(make(), batch_size=None, num_workers=2))) == first
    sp.testing.assert_resumable(make)
    assert "decode(crop='random')" in make().explain()
    assert sp.audit(make(), world_size=1, num_workers=2).ok
