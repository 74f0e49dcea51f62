"""Eight frames of 224 x 224 from 10 s of 360p H.264, and the same 10 s within an hour."""

import time
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path

import av
import decord
import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

import shardpipes as sp
from benchmarks.harness import one_core, race, table

FRAMES, SIDE, CLIPS = 8, 224, 4
WIDTH, HEIGHT, RATE, SECONDS = 640, 360, 30, 10
KEYFRAME_INTERVALS = (250, 60)  # x264's default, and the two seconds that streaming sites use


def film(path: Path, keyframe_interval: int) -> Path:
    """A pan over matplotlib's sample photograph, with a second one that moves against it."""
    photo = np.asarray(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    rng = np.random.default_rng(0)
    with av.open(path, "w") as container:
        options = {"x264-params": f"keyint={keyframe_interval}:scenecut=0"}
        stream = container.add_stream("libx264", RATE, options, width=WIDTH, height=HEIGHT)
        for step in range(RATE * SECONDS):
            pixels = photo.take(np.arange(HEIGHT) + step, 0, mode="wrap")
            pixels = pixels.take(np.arange(WIDTH) + 2 * step, 1, mode="wrap")
            pixels[80:280, step : step + 170] = photo[::3, :510:3]
            noisy = (pixels + rng.integers(-4, 5, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy, "rgb24")))
        container.mux(stream.encode())
    return path


def an_hour_of(short: Path) -> Path:
    with av.open(path := short.with_name("hour.mp4"), "w") as hour, av.open(short) as template:
        stream = hour.add_stream_from_template(template.streams.video[0])
        for start in range(0, 3600, SECONDS):
            with av.open(short) as source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    ticks = int(start / packet.time_base)
                    packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                    packet.stream = stream
                    hour.mux(packet)
    return path


def middles(count: int) -> list[int]:
    return [(2 * i + 1) * count // (2 * FRAMES) for i in range(FRAMES)]


def with_decord(path: Path) -> torch.Tensor:
    reader = decord.VideoReader(str(path), width=SIDE, height=SIDE, num_threads=1)
    return torch.from_numpy(reader.get_batch(middles(len(reader))).asnumpy()).permute(0, 3, 1, 2)


def stacked(frames: list[av.VideoFrame]) -> torch.Tensor:
    scaler = av.video.reformatter.VideoReformatter()
    scaled = [scaler.reformat(each, SIDE, SIDE, "gbrp", threads=1).to_ndarray() for each in frames]
    return torch.from_numpy(np.stack(scaled)).permute(0, 3, 1, 2)


def decoding_everything(path: Path) -> torch.Tensor:
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count, wanted = 1, middles(stream.frames)
        return stacked([each for at, each in enumerate(container.decode(stream)) if at in wanted])


def by_hand(path: Path) -> torch.Tensor:
    """Demux once, and decode from each needed keyframe, without the unwanted non-references."""
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        codec.thread_count = 1
        packets = [packet for packet in container.demux(video=0) if packet.size]
        shown = sorted(range(len(packets)), key=lambda at: packets[at].pts)
        wanted = sorted(shown[at] for at in middles(len(shown)))
        times = {packets[at].pts for at in wanted}
        keyframes = [at for at, packet in enumerate(packets) if packet.is_keyframe]
        frames = []
        for after, group in groupby(wanted, partial(bisect_right, keyframes)):
            for packet in [*packets[keyframes[after - 1] : max(group) + 1], None]:
                codec.skip_frame = "NONREF" if packet and packet.pts not in times else "DEFAULT"
                frames += [frame for frame in codec.decode(packet) if frame.pts in times]
            codec.flush_buffers()
        return stacked(frames)


def looped(read: Callable[[Path], torch.Tensor], path: Path) -> int:
    return sum(len(read(path)) for _ in range(CLIPS))


def pipe_of(path: Path, **span: float) -> sp.Pipe:
    rows = sp.source([{"clip": {"path": path, **span}}] * CLIPS)
    return rows.decode(video="clip", frames=FRAMES, image_size=SIDE)


def with_shardpipes(path: Path, **span: float) -> int:
    return sum(len(row["clip"]) for row in pipe_of(path, **span))


def run(folder: Path) -> None:
    peers = {"decord": with_decord, "all frames": decoding_everything, "by hand": by_hand}
    rows = []
    for interval in KEYFRAME_INTERVALS:
        path = film(folder / f"film-{interval}.mp4", interval)
        if not torch.equal(next(iter(pipe_of(path)))["clip"], by_hand(path)):
            raise AssertionError("shardpipes and the loop by hand gave different frames")
        contenders = {name: partial(looped, read, path) for name, read in peers.items()}
        contenders["shardpipes"] = partial(with_shardpipes, path)
        with one_core():
            taken = race(contenders, CLIPS * FRAMES, clock=time.process_time)
        rates = (f"{CLIPS / seconds:.1f}" for seconds in taken.values())
        ratios = (f"{taken[peer] / taken['shardpipes']:.2f}" for peer in ("decord", "by hand"))
        rows.append([interval, *rates, *ratios])
    header = ["keyframe every", *contenders, "of decord (target 1.4)", "of by hand (target 0.85)"]
    table("8 frames of 224 x 224 from 10 s of 360p H.264, clips per CPU second", header, rows)

    hour = an_hour_of(path)
    contenders = {
        "a file of 10 s": partial(with_shardpipes, path),
        "10 s of an hour": partial(with_shardpipes, hour, offset=3000, duration=SECONDS),
    }
    with one_core():
        taken = race(contenders, CLIPS * FRAMES, clock=time.process_time)
    rows = [[name, f"{seconds / CLIPS * 1000:.0f}"] for name, seconds in taken.items()]
    table("The same clip from a short file and a long one", ["", "CPU ms a clip"], rows)
