"""Writing tiny videos, and decoding them the plain way."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np

os.environ.setdefault("SVT_LOG", "0")  # the AV1 encoder's banner
QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast"},
    "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
}


def moving(count, width=64, height=64):
    """Return RGB pictures of a drifting pattern, no two alike."""
    y, x = np.mgrid[:height, :width]
    waves = [(x + t, y + 2 * t, x + y - t / 3) for t in range(count)]
    return (128 + 100 * np.sin(np.array(waves).transpose(0, 2, 3, 1) / 7)).astype(np.uint8)


def encoded(pictures, codec="libx264", format="mp4", *, options=(), times=None, **settings):
    """Return a video of 30 frames a second, or with these `times` in thirtieths of a second.

    `settings` are `muxing`, the muxer's options; `file`; `prepare`, which is given the stream;
    `convert`, which is given each frame; and `sound`, the codec of a silent track.
    """
    file = settings.get("file") or io.BytesIO()
    with av.open(file, "w", format, container_options=settings.get("muxing", {})) as container:
        options = QUICK.get(codec, {}) | dict(options)
        if codec == "libx265":
            quiet = "log-level=none:pools=none:frame-threads=1:"
            options["x265-params"] = quiet + options.get("x265-params", "")
        stream = container.add_stream(codec, 30, options)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.codec_context.thread_count = 1
        settings.get("prepare", id)(stream)
        sound = "sound" in settings and container.add_stream(settings["sound"], 48000)
        for picture, time in zip(pictures, times or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame = settings.get("convert", lambda frame: frame)(frame)
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((2, 1600), np.float32), "fltp")
                silence.sample_rate, silence.pts = 48000, time * 1600
                container.mux(sound.encode(silence))
        container.mux(stream.encode())
    return file.getvalue() if isinstance(file, io.BytesIO) else file.read_bytes()


def copied(data, format, first=0, shift=0):
    """Return a video's packets from the `first` on in a new file, `shift` frames earlier."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][first:]:
            ticks = int(Fraction(shift, 30) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            target.mux(packet)
    return file.getvalue()


def edited(data, edits):
    """Return an MP4 that shows these (first frame, count) in turn. A first of None is a pause."""
    data = bytearray(data)
    movie = data.rindex(b"moov")
    at = data.index(b"elst", movie) - 4
    length, delay = struct.unpack_from(">I16xi", data, at)
    box = struct.pack(">I4s4xI", 16 + 12 * len(edits), b"elst", len(edits))
    for first, count in edits:
        start = -1 if first is None else delay + 512 * first
        box += struct.pack(">IiI", count * 1000 // 30, start, 1 << 16)
    for name in (b"moov", b"trak", b"edts"):
        outer = slice(data.index(name, movie) - 4, data.index(name, movie))
        data[outer] = (int.from_bytes(data[outer]) + len(box) - length).to_bytes(4)
    return bytes(data[:at] + box + data[at + length :])


def plainly_decoded(data):
    """Return every frame as channels x height x width, and the seconds from the first to each."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        frames = list(container.decode(video=0))
    pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
    times = np.sort([frame.time for frame in frames])
    return pixels.transpose(0, 3, 1, 2), times - times[0]
