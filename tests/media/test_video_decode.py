"""`decode(video=)`: its forms, its pictures, its random clips, and what it refuses."""

import gzip
import io
import json
import socket
import sys

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from video_files import copied, encoded, moving, plainly_decoded

import shardpipes as sp
from file_helpers import tar_bytes
from helpers import flat, simulate

PICTURES = moving(30, 64, 48)
VIDEO = encoded(PICTURES, options={"g": "10"})
FRAMES, _ = plainly_decoded(VIDEO)
GREY = PICTURES[0][..., [2, 2, 2]] // 2 + PICTURES[0][..., [0, 0, 0]] // 2  # loses no colour in YUV
# Frame k is grey, of the value 8 k.
COUNTER = encoded(np.arange(30, dtype=np.uint8).repeat(768).reshape(30, 16, 16, 3) * 8)


def clip(value, **options):
    [sample] = sp.source([{"clip": value}]).decode(video="clip", **options)
    return sample["clip"].numpy()


def numbers(frames):
    return np.rint(np.asarray(frames).mean(axis=(1, 2, 3)) / 8).astype(int).tolist()


def distance(frames, wanted):
    assert frames.shape == wanted.shape
    return np.abs(frames - wanted.astype(float)).mean()


def test_a_field_holds_bytes_a_path_a_dict_or_a_list(tmp_path):
    (tmp_path / "a%d:1.mp4").write_bytes(VIDEO)
    cells = [{"bytes": VIDEO, "path": "gone.mp4"}, {"bytes": None, "path": "a%d:1.mp4"}, None]
    table = {"hub": cells, "path": ["a%d:1.mp4"] * 3, "many": [[VIDEO, VIDEO]] * 3}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    rows = list(sp.read_parquet(tmp_path / "a.parquet").decode(video=[*table], root=tmp_path))
    assert rows.pop()["hub"] is None
    for row in rows:
        for frames in (row["hub"], row["path"], *row["many"]):
            assert (frames.dtype, frames.is_contiguous()) == (torch.uint8, True)
            np.testing.assert_array_equal(frames, FRAMES)


def test_a_tar_member_stays_bytes_until_it_is_named(tmp_path):
    members = {"a.mp4": VIDEO, "a.cls": b"7", "b.mp4.gz": gzip.compress(VIDEO), "c.mp4": b"no"}
    (tmp_path / "a.tar").write_bytes(tar_bytes(members.items()))
    samples = sp.read_tar(tmp_path / "a.tar")
    assert next(iter(samples.decode()))["mp4"] == VIDEO
    clips = iter(samples.decode(video=["mp4", "mp4.gz"], frames=3))
    np.testing.assert_array_equal(next(clips)["mp4"], FRAMES[5::10])
    np.testing.assert_array_equal(next(clips)["mp4.gz"], FRAMES[5::10])
    with pytest.raises(sp.DataError, match=r"a\.tar, member 'c\.mp4' can't be decoded"):
        next(clips)


def test_a_loaded_data_sets_video_columns_need_no_name(tmp_path):
    table = pa.table({"film": [{"bytes": COUNTER, "path": "a.mp4"}]})
    features = {"info": {"features": {"film": {"_type": "Video"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pq.write_table(table, tmp_path / "train.parquet")
    rows = sp.datasets.load(tmp_path, split="train")
    [row] = rows.map(lambda row: {"film": row["film"] | {"offset": 0.9}}).decode()
    assert numbers(row["film"]) == [27, 28, 29]
    [row] = rows.decode(frames=3, image_size=8)
    assert (numbers(row["film"]), row["film"].shape) == ([5, 15, 25], (3, 3, 8, 8))


def test_a_loaded_folder_of_videos_is_decoded(tmp_path):
    for name, data in {"cat/a.mp4": COUNTER, "dog/b.mkv": copied(COUNTER, "matroska")}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(data)
    rows = sp.datasets.load(tmp_path, split="train").decode(frames=3)
    found = [(row["label"], numbers(row["video"])) for row in rows]
    assert found == [(0, [5, 15, 25]), (1, [5, 15, 25])]


@pytest.mark.parametrize(
    ("span", "options", "wanted"),
    [
        ({}, {"frames": 1}, [15]),
        ({}, {"frames": 4}, [3, 11, 18, 26]),
        ({}, {"frames": 4, "frame_step": 2}, [11, 13, 15, 17]),
        ({}, {"frames": 2, "frame_step": 29}, [0, 29]),
        ({}, {"frame_step": 12}, [0, 12, 24]),
        ({"offset": 0.5, "duration": 0.1}, {"frames": 6}, [15, 15, 16, 16, 17, 17]),
        ({"offset": 0.9, "duration": None}, {}, [27, 28, 29]),
        ({"offset": np.float32(0.9), "duration": 0.3}, {}, [27, 28, 29]),
        ({"duration": 0.1}, {}, [0, 1, 2]),
    ],
)
def test_which_frames_are_chosen(span, options, wanted):
    assert numbers(clip({"bytes": COUNTER, **span}, **options)) == wanted


def random_clips(count):
    rows = sp.source([{"id": id, "a": COUNTER, "b": COUNTER} for id in range(count)])
    options = {"frames": 3, "frame_step": 13, "clip": "random"}
    return rows.shuffle().sharding_filter().decode(video=["a", "b"], **options)


def starts(rows):
    return {int(row["id"]): numbers(row["a"])[0] for row in rows}


def test_a_random_clip_goes_by_the_sample_and_the_epoch():
    pipe = random_clips(24)
    rows = flat(simulate(pipe))
    assert {tuple(numbers(row["a"])) for row in rows} == {(k, k + 13, k + 26) for k in range(4)}
    assert all(torch.equal(row["a"], row["b"]) for row in rows)
    assert (
        starts(flat(simulate(pipe, 2, 3))) == starts(rows) != starts(flat(simulate(pipe, epoch=1)))
    )
    assert "decode(clip='random')" in pipe.explain()


def test_an_audit_finds_nothing_wrong_with_random_clips():
    assert sp.audit(random_clips(8), world_size=2, num_workers=2).ok


def test_forked_workers_resume_to_the_same_clips():
    def loader(workers):
        return sp.DataLoader(random_clips(8), batch_size=None, num_workers=workers)

    wanted, stopped, resumed = starts(loader(0)), loader(0), loader(2)
    first = starts([next(iter(stopped))])
    resumed.load_state_dict(stopped.state_dict())
    rest = starts(resumed)
    assert (len(rest), first | rest) == (7, wanted)


@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_all_frames_get_the_box_of_the_samples_photo(crop):
    Image.fromarray(GREY).save(png := io.BytesIO(), "png")
    still = encoded([GREY] * 3, options={"qp": "0"})
    rows = sp.source([{"clip": still, "png": png.getvalue()}] * 5)
    for row in rows.decode(video="clip", image_size=(30, 20), crop=crop):
        # The pattern changes by up to 14 levels from one pixel to the next.
        assert distance(row["clip"].numpy(), np.stack([row["png"]] * 3)) < 8


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied_before_the_crop(turns, mirrored):
    def turned(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    data = encoded([GREY] * 2, prepare=turned, options={"qp": "0"})
    upright = np.rot90(plainly_decoded(data)[0], turns, (2, 3))[..., :: -1 if mirrored else 1]
    np.testing.assert_array_equal(clip(data), upright)
    stored_upright = encoded(upright.transpose(0, 2, 3, 1), options={"qp": "0"})
    options = {"image_size": (30, 20), "crop": "random"}
    assert distance(clip(data, **options), clip(stored_upright, **options)) < 2


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_crop_goes_by_the_shape_at_which_wide_pixels_are_shown(format):
    def widened(stream):
        stream.codec_context.sample_aspect_ratio = 2

    picture = np.zeros((32, 32, 3), np.uint8)
    picture[:, 8:24] = 255  # shown as a square in the middle
    data = encoded([picture], format=format, prepare=widened)
    assert clip(data).shape == (1, 3, 32, 32)
    assert clip(data, image_size=16, crop="center").mean() > 240


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
@pytest.mark.parametrize(("matrix", "code"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
def test_colours_follow_the_stated_range_and_matrix(matrix, code, levels, pixels):
    levels = av.video.reformatter.ColorRange[levels]

    def tagged(stream):
        stream.pix_fmt = pixels
        stream.codec_context.colorspace, stream.codec_context.color_range = code, levels

    def converted(frame):
        return frame.reformat(format=pixels, dst_colorspace=matrix, dst_color_range=levels)

    colours = np.array([[200, 30, 40], [20, 180, 60], [240, 240, 240], [15, 15, 15]], np.uint8)
    pictures = [np.broadcast_to(colour, (32, 32, 3)) for colour in colours]
    data = encoded(pictures, options={"qp": "0"}, prepare=tagged, convert=converted)
    for size in (None, 12):
        assert np.abs(clip(data, image_size=size)[..., 5, 5] - colours.astype(int)).max() <= 4


def test_frames_that_change_their_size_get_that_of_the_first():
    parts = [(moving(3, 32, 16), range(3)), (moving(3, 64, 32), range(9, 12))]
    data = b"".join(
        encoded(part, format="mpegts", times=times, options={"bf": "0"}) for part, times in parts
    )
    assert clip(data).shape == (6, 3, 16, 32)


@pytest.mark.parametrize("format", ["mp4", "faststart", "matroska", "avi", "mpegts"])
def test_a_cut_file_is_an_error_even_where_the_clip_is_whole(format, tmp_path):
    if format == "faststart":
        data = encoded(PICTURES, file=tmp_path / "a.mp4", muxing={"movflags": "faststart"})
    else:
        data = encoded(PICTURES, format=format)
    assert len(clip(data)) == 30
    for size in (0, 10, len(data) // 2 | 1, len(data) - 99):
        with pytest.raises(sp.DataError, match="cut short"):
            clip({"bytes": data[:size], "duration": 0.03})


def test_what_a_phone_appends_to_a_file_does_no_harm():
    np.testing.assert_array_equal(clip(VIDEO + b"\x7f" * 50 + b"SEFT"), FRAMES)


@pytest.mark.parametrize(
    ("codec", "format"),
    [("libx264", "mp4"), ("libx265", "mp4"), ("libvpx-vp9", "webm"), ("libsvtav1", "mp4")],
)
def test_a_damaged_frame_is_an_error(codec, format):
    data = bytearray(encoded(moving(30), codec, format, options={"g": "10"}))
    with av.open(io.BytesIO(data)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][1]
    start, end = packet.pos + 8, packet.pos + packet.size + 12
    data[start:end] = b"\xff" * (end - start)
    with pytest.raises(sp.DataError, match="damaged"):
        clip(data, frames=3)


def test_a_break_in_a_matroska_file_is_not_skipped_over():
    data = bytearray(copied(VIDEO, "matroska"))
    with av.open(io.BytesIO(data)) as container:
        body = list(container.demux())[15].pos
    data[body - 3 : body] = bytes(3)
    assert len(plainly_decoded(data)[0]) < 30
    for offset in (0, 0.4):
        with pytest.raises(sp.DataError, match="damaged, near byte"):
            clip({"bytes": data, "offset": offset}, frames=1)


def sound():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            {"bytes": VIDEO, "duration": 0.2},
            "it has 6 frames, and frames=4 with frame_step=2 needs 7",
        ),
        ({"bytes": VIDEO, "offset": 1}, "no frames from 1 s on"),
        ({"bytes": VIDEO, "offset": 0.5, "duration": 0.8}, r"the video ends at 1\.000 s"),
        ({"bytes": VIDEO, "offset": 1e300}, "no frames from"),
        (
            {"bytes": VIDEO, "offset": -1},
            "'offset' must be a finite number of seconds of at least 0",
        ),
        ({"bytes": VIDEO, "duration": float("nan")}, "'duration' must be a finite number"),
        ({"bytes": VIDEO, "duration": "3"}, "'duration' must be a number of seconds, not '3'"),
        (sound(), "no video stream"),
        (b"<html>Not Found</html>", "not in a known format.*<html>"),
        ("missing.mp4", "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gives_no_clip_is_an_error_that_can_be_skipped(value, message):
    rows = sp.source([{"clip": value}, {"clip": VIDEO}])
    with pytest.raises(sp.DataError, match=message):
        list(rows.decode(video="clip", frames=4, frame_step=2))
    with pytest.warns(UserWarning, match="skip"):
        assert len([*rows.decode(video="clip", frames=4, frame_step=2, on_error="skip")]) == 1


def test_frames_past_the_limit_are_refused_before_any_is_decoded(monkeypatch):
    at = VIDEO.index(b"avc1", VIDEO.index(b"stsd")) + 28
    huge = VIDEO[:at] + (9000).to_bytes(2) * 2 + VIDEO[at + 4 :]
    monkeypatch.setattr("shardpipes.media.video_reader.VideoReader._decoded", None)
    with pytest.raises(sp.DataError, match="9000 x 9000 have more pixels than the limit of 8192"):
        clip(huge)


def test_a_clip_past_the_limit_is_refused():
    with pytest.raises(sp.DataError, match="30 frames of 8000 x 8000 are more than the limit of 4"):
        clip(VIDEO, image_size=8000)


def test_a_clip_past_the_limit_is_refused_before_all_its_frames_are_counted():
    with pytest.raises(sp.DataError, match="33 frames of 8000 x 8000 are more than the limit of 4"):
        clip(encoded(moving(60, 16, 16), "mpeg4", "avi"), image_size=8000)


def test_a_sliver_is_not_scaled_past_the_limit():
    with pytest.raises(sp.DataError, match="4096 x 2 would be scaled to 458752 x 224"):
        clip(encoded(moving(1, 4096, 2)), image_size=224, crop="center")


def test_a_file_makes_ffmpeg_open_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(copied(VIDEO, "mpegts"))
    Image.fromarray(PICTURES[0]).save("1.png")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        lists = {
            "local.m3u8": playlist.format("a.ts"),
            "remote.m3u8": playlist.format(url),
            "list.mp4": "ffconcat version 1.0\nfile a.ts\n",
            "%d.png": "",
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            for value in (name, text.encode()):
                with pytest.raises(sp.DataError, match="Playlists and lists of files are not read"):
                    clip(value)
        for name in (url, "concat:a.ts|a.ts", "file:a.ts", "*.ts"):
            with pytest.raises(sp.DataError, match=r"a URL|No such file"):
                clip(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 8}, "name the field, as in decode.video='mp4'"),
        ({"video": "a", "frames": 0}, "frames must be"),
        ({"video": "a", "frames": 8, "clip": "random"}, "needs the clip's length"),
        ({"video": "a", "clip": "first"}, "clip must be"),
        ({"video": "a", "image": "a"}, "both name 'a'"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        sp.source([]).decode(**options)


def test_video_needs_pyav_and_no_image_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    assert clip(VIDEO, frames=1, image_size=8).shape == (1, 3, 8, 8)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"shardpipes\[video\]"):
        sp.source([]).decode(video="clip", on_error="skip")
