"""The frames of a clip are those of a plain decode from the start, at a fraction of its work."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, cycle, islice

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from video_files import copied, edited, encoded, moving, plainly_decoded

import shardpipes as sp
from shardpipes.media.segments import Segment
from shardpipes.media.video import frames_at
from shardpipes.media.video_reader import VideoReader

PICTURES = moving(90)
UNEVEN = list(accumulate(islice(cycle([1, 1, 4, 2, 1, 9]), 90)))
B_FRAMES = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"


def h264(format="mp4", params="", **settings):
    options = {"x264-params": f"{B_FRAMES}:{params}"}
    return encoded(PICTURES, "libx264", format, options=options, **settings)


def hevc(format="mp4", params=""):
    return encoded(PICTURES, "libx265", format, options={"x265-params": f"{B_FRAMES}:{params}"})


def other(codec, format, **options):
    return encoded(PICTURES, codec, format, options={"g": "12"} | options)


def stored_as(pixels):
    return lambda stream: setattr(stream, "pix_fmt", pixels)


REGULAR = {
    "Motion JPEG": lambda: encoded(PICTURES, "mjpeg", "mov", prepare=stored_as("yuvj420p")),
    "H.264": h264,
    "H.264 with open GOPs": lambda: h264(params="open-gop=1"),
    "H.264 with open GOPs in Matroska": lambda: h264("matroska", "open-gop=1"),
    "H.264 with open GOPs in MPEG-TS": lambda: h264("mpegts", "open-gop=1"),
    "H.264 in FLV": lambda: h264("flv"),
    "with sound": lambda: h264(sound="aac"),
    "with sound in Matroska": lambda: h264("matroska", sound="aac"),
    "with sound in MPEG-TS": lambda: h264("mpegts", sound="aac"),
    "one keyframe": lambda: h264(params="keyint=999"),
    "a variable rate": lambda: h264(times=UNEVEN),
    "a variable rate in Matroska": lambda: h264("matroska", times=UNEVEN),
    "a late start": lambda: h264(times=range(100, 190)),
    "a late start in Matroska": lambda: h264("matroska", times=range(100, 190)),
    "trimmed by an edit list": lambda: copied(h264(), "mp4", shift=17),
    "trimmed at both ends": lambda: edited(h264(), [(None, 15), (15, 69)]),
    "fragments": lambda: h264(muxing={"movflags": "frag_keyframe+empty_moov"}),
    "live, without an index or a length": lambda: h264("matroska", muxing={"live": "1"}),
    "begun between keyframes": lambda: copied(h264("mpegts"), "mpegts", first=5),
    "HEVC": lambda: hevc(params="open-gop=0"),
    "HEVC with open GOPs": lambda: hevc(params="open-gop=1"),
    "HEVC with open GOPs in MPEG-TS": lambda: hevc("mpegts", "open-gop=1"),
    "HEVC with temporal layers": lambda: hevc(params="temporal-layers=3"),
    "VP9": lambda: other("libvpx-vp9", "webm"),
    "VP9 with hidden frames": lambda: other("libvpx-vp9", "mp4", deadline="good", g="40"),
    "VP9 in IVF": lambda: other("libvpx-vp9", "ivf"),
    "AV1": lambda: other("libsvtav1", "mp4"),
    "AV1 with a keyframe every 2 frames": lambda: other("libsvtav1", "mp4", g="2"),
}
IRREGULAR = {
    "begun at an open GOP": lambda: copied(h264(params="open-gop=1:keyint=14"), "matroska", 13),
    "spliced between two keyframes": lambda: edited(h264(), [(3, 3), (9, 75)]),
    "spliced out of order": lambda: edited(h264(), [(45, 39), (3, 39)]),
    "intra refresh": lambda: h264(params="intra-refresh=1:bframes=0"),
    "interlaced": lambda: h264(params="interlaced=1"),
    "H.264 in AVI": lambda: h264("avi"),
    "MPEG-4 in AVI": lambda: other("mpeg4", "avi", bf="2"),
    "MPEG-2": lambda: other("mpeg2video", "mpeg", bf="2"),
    "VP8": lambda: other("libvpx", "webm"),
    "VP8 in Ogg": lambda: other("libvpx", "ogg"),
    "WMV": lambda: other("wmv2", "asf"),
    "GIF": lambda: encoded(PICTURES, "gif", "gif", prepare=stored_as("rgb8")),
}


@cache
def video(kind):
    data = (REGULAR | IRREGULAR)[kind]()
    return data, *plainly_decoded(data)


def clip(value, **options):
    [sample] = sp.source([{"clip": value}]).decode(video="clip", **options)
    return sample["clip"].numpy()


@pytest.fixture
def decoded(monkeypatch):
    """The times of the frames that any reader has decoded."""
    times, decode = [], VideoReader._decoded

    def recording(*given):
        for frame in decode(*given):
            times.append(frame.pts)
            yield frame

    monkeypatch.setattr(VideoReader, "_decoded", recording)
    return times


@pytest.mark.parametrize("kind", REGULAR | IRREGULAR)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(first=st.integers(0, 65), length=st.integers(1, 40), count=st.integers(1, 9))
def test_any_frames_of_any_segment_equal_a_plain_decode(kind, first, length, count):
    data, frames, times = video(kind)
    after = times[min(first + length, len(times) - 1)]
    segment = {"bytes": data, "offset": times[first], "duration": after - times[first]}
    inside = frames[(times[first] <= times) & (times < after)]
    middles = ((np.arange(count) + 0.5) * len(inside) // count).astype(int)
    np.testing.assert_array_equal(clip(segment, frames=count), inside[middles])


@pytest.mark.parametrize("kind", REGULAR | IRREGULAR)
def test_a_whole_video_equals_a_plain_decode(kind, decoded, monkeypatch):
    data, frames, _ = video(kind)
    if kind in REGULAR:
        monkeypatch.delattr(VideoReader, "_read_irregular")
    start = (len(frames) - 7) // 2
    np.testing.assert_array_equal(clip(data, frames=3, frame_step=3), frames[start : start + 7 : 3])
    assert kind in IRREGULAR or len(decoded) <= 50
    np.testing.assert_array_equal(clip(data), frames)
    np.testing.assert_array_equal(clip(data, frame_step=7), frames[::7])


@pytest.mark.parametrize("kind", ["H.264", "HEVC"])
def test_only_what_a_frame_depends_on_is_decoded(kind, decoded):
    clip({"bytes": video(kind)[0], "offset": 34 / 30, "duration": 1 / 30})
    assert len(decoded) < 9  # Frames 24 to 35 share a keyframe, and 4 or more are no reference.


def test_an_irregular_video_that_is_too_large_to_keep_is_decoded_again(monkeypatch):
    monkeypatch.setattr("shardpipes.media.video_reader._MAX_KEPT_PIXELS", 64 * 64 * 5)
    data, frames, _ = video("H.264 in AVI")
    np.testing.assert_array_equal(clip({"bytes": data, "offset": 2}, frames=3), frames[65::10])


def test_offsets_allow_for_times_that_are_rounded_to_milliseconds():
    data, frames, _ = video("VP9")
    for first in (10, 11, 12):
        segment = {"bytes": data, "offset": first / 30, "duration": 10 / 30}
        np.testing.assert_array_equal(clip(segment), frames[first : first + 10])


@pytest.mark.parametrize("kind", ["H.264", "H.264 in FLV", "VP9", "MPEG-4 in AVI", "GIF"])
def test_a_segment_may_pass_the_end_only_by_a_rounding(kind):
    data, frames, _ = video(kind)
    np.testing.assert_array_equal(clip({"bytes": data, "offset": 2, "duration": 1.2}), frames[60:])
    with pytest.raises(sp.DataError, match=r"ends at (3\.0|2\.9).*'offset' 2 and 'duration' 1\.3"):
        clip({"bytes": data, "offset": 2, "duration": 1.3})


def repeated(data, format, times):
    """Return a video of 3 seconds, played so many times over."""
    with av.open(file := io.BytesIO(), "w", format) as target:
        stream = target.add_stream_from_template(av.open(io.BytesIO(data)).streams.video[0])
        for turn in range(times):
            with av.open(io.BytesIO(data)) as source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    ticks = int(3 * turn / packet.time_base)
                    packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                    packet.stream = stream
                    target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_segment_of_a_long_file_reads_little_of_it(format, monkeypatch, decoded):
    data, frames, _ = video("H.264")
    long, sizes = repeated(data, format, 200), []

    class Counting(io.BytesIO):
        def read(self, size):
            sizes.append(size)
            return super().read(size)

    monkeypatch.setattr(Segment, "open", lambda segment: Counting(segment.file))
    np.testing.assert_array_equal(
        clip({"bytes": long, "offset": 451, "duration": 1}), frames[30:60]
    )
    assert sum(sizes) < len(long) / 4
    assert len(decoded) < 40


@pytest.fixture
def episodes(tmp_path):
    data, frames, _ = video("AV1 with a keyframe every 2 frames")
    (path := tmp_path / "episodes.mp4").write_bytes(data)
    return path, frames


def assert_frames_at(path, frames, positions):
    found = frames_at(path, [position / 30 + 5e-5 for position in positions], 1e-4)
    np.testing.assert_array_equal(found.numpy(), frames[positions])


def test_frames_at_given_times_come_from_a_file_that_is_opened_once(episodes, decoded, monkeypatch):
    assert_frames_at(*episodes, [71, 0, 71, 89])
    assert len(decoded) == 5
    monkeypatch.setattr(Segment, "open", None)
    assert_frames_at(*episodes, [0, 30])
    with pytest.raises(ValueError, match=r"no frame within 0\.0001 s of 1\.0100 s"):
        frames_at(episodes[0], [1, 1.01], 1e-4)


def test_frames_at_notices_a_replaced_file(episodes):
    assert_frames_at(*episodes, [3])
    data, frames, _ = video("H.264")
    episodes[0].write_bytes(data)
    assert_frames_at(episodes[0], frames, [3])


def test_threads_and_forked_processes_share_no_open_file(episodes):
    def walk(step=1):
        for position in range(0, 90, step):
            assert_frames_at(*episodes, [position, 89 - position])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(walk, [3, 4, 5]))
    (child := multiprocessing.get_context("fork").Process(target=walk, args=[2])).start()
    walk(2)
    child.join()
    assert child.exitcode == 0
