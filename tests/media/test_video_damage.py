"""Damage that FFmpeg passes over, leaving frames out, is an error."""

import io
from functools import cache

import av
import pytest
from video_files import encoded, moving, plainly_decoded

import shardpipes as sp

KINDS = {
    "AVI": ("mpeg4", "avi", {}),
    "FLV": ("libx264", "flv", {}),
    "MPEG-TS": ("libx264", "mpegts", {}),
    "M2TS": ("libx264", "mpegts", {"muxing": {"mpegts_m2ts_mode": "1"}}),
    "Ogg": ("libvpx", "ogg", {}),
    "ASF": ("wmv2", "asf", {}),
    "GIF": ("gif", "gif", {"prepare": lambda stream: setattr(stream, "pix_fmt", "rgb8")}),
    "fragments": ("libx264", "mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
    "AV1": ("libsvtav1", "mp4", {}),
}


@cache
def video(kind):
    """Return a file of 40 frames with a keyframe every 10, and its packets."""
    codec, format, settings = KINDS[kind]
    data = encoded(moving(40), codec, format, options={"g": "10"}, **settings)
    with av.open(io.BytesIO(data)) as container:
        return data, [packet for packet in container.demux() if packet.size]


def count(data, **span):
    [sample] = sp.source([{"clip": {"bytes": data, **span}}]).decode(video="clip")
    return len(sample["clip"])


def zeroed(data, start, stop):
    return data[:start] + bytes(stop - start) + data[stop:]


def assert_refused(damaged, **span):
    assert len(plainly_decoded(damaged)[0]) < 40
    with pytest.raises(sp.DataError, match="damaged"):
        count(damaged, **span)


@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize(
    ("kind", "start", "stop"),
    [("AVI", -8, 0), ("FLV", 0, 11), ("MPEG-TS", 0, 188), ("M2TS", 0, 192), ("Ogg", 40, 50)],
)
def test_a_break_in_the_container(kind, start, stop, offset):
    data, packets = video(kind)
    assert count(data, offset=offset) == 40 - 30 * offset
    at = packets[29].pos
    assert_refused(zeroed(data, at + start, at + stop), offset=offset)


def test_a_broken_fragment():
    data, _ = video("fragments")
    at = data.rindex(b"moof")
    assert_refused(zeroed(data, at - 4, at + 4))


def test_a_garbled_frame_of_av1():
    data, packets = video("AV1")
    assert_refused(zeroed(data, packets[29].pos, packets[29].pos + packets[29].size))


@pytest.mark.parametrize("kind", ["MPEG-TS", "M2TS"])
def test_lost_packets_of_a_transport_stream(kind):
    data, packets = video(kind)
    assert_refused(data[: packets[27].pos] + data[packets[29].pos :])
    assert count(data + data) == 80


@pytest.mark.parametrize("kind", ["FLV", "M2TS", "Ogg", "ASF", "GIF"])
def test_a_cut(kind):
    data, packets = video(kind)
    assert count(data) == 40
    assert_refused(data[: packets[35].pos + (50 if kind == "GIF" else 5)])
