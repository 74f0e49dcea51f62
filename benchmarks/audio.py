"""10 s of 44.1 kHz stereo FLAC to mono at 16 kHz, and the same 10 s within half an hour."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from scipy.signal import resample_poly

import shardpipes as sp
from benchmarks.harness import one_core, race, table

RATE, NEW_RATE, SECONDS, CLIPS = 44_100, 16_000, 10, 20


def recording(path: Path, repeats: int) -> Path:
    """Tones that swell and fade, over noise that differs between the channels."""
    times = np.arange(RATE * SECONDS)[:, None] / RATE
    tones = sum(np.sin(2 * np.pi * 140 * k * times) / k for k in range(1, 9))
    noise = np.random.default_rng(0).normal(0, 0.003, (len(times), 2))
    frames = 0.2 * tones * np.sin(4 * times) + noise
    with soundfile.SoundFile(path, "w", RATE, 2, "PCM_16") as file:
        for _ in range(repeats):
            file.write(frames)
    return path


def with_scipy(path: Path) -> torch.Tensor:
    frames, rate = soundfile.read(path, dtype="float32")
    return torch.from_numpy(resample_poly(frames.mean(1), NEW_RATE, rate))


def with_scipy_adding(path: Path) -> torch.Tensor:
    """NumPy's mean over two channels is slow, so this shows what is owed to scipy alone."""
    frames, rate = soundfile.read(path, dtype="float32")
    return torch.from_numpy(resample_poly((frames[:, 0] + frames[:, 1]) / 2, NEW_RATE, rate))


def by_hand(path: Path) -> torch.Tensor:
    frames, rate = soundfile.read(path, dtype="int16")
    mono = np.add(frames[:, 0], frames[:, 1], dtype=np.float32)
    mono *= 2**-16
    return torch.from_numpy(soxr.resample(mono, rate, NEW_RATE))


def looped(read: Callable[[Path], torch.Tensor], path: Path) -> int:
    return sum(len(read(path)) for _ in range(CLIPS))


def pipe_of(path: Path, **span: float) -> sp.Pipe:
    rows = sp.source([{"clip": {"path": path, **span}}] * CLIPS)
    return rows.decode(audio="clip", sample_rate=NEW_RATE, mono=True)


def with_shardpipes(path: Path, **span: float) -> int:
    return sum(row["clip"][0].numel() for row in pipe_of(path, **span))


def run(folder: Path) -> None:
    path, frames = recording(folder / "short.flac", 1), CLIPS * SECONDS * NEW_RATE
    if not torch.equal(next(iter(pipe_of(path)))["clip"][0][0], by_hand(path)):
        raise AssertionError("shardpipes and the loop by hand gave different waveforms")
    long = recording(folder / "long.flac", 180)
    contenders = {
        "soundfile and scipy": partial(looped, with_scipy, path),
        "the same, adding the channels": partial(looped, with_scipy_adding, path),
        "by hand": partial(looped, by_hand, path),
        "shardpipes": partial(with_shardpipes, path),
        "shardpipes, from half an hour": partial(with_shardpipes, long, offset=1500, duration=10),
    }
    with one_core():
        taken = race(contenders, frames, clock=time.process_time)
    scipy, hand = taken["soundfile and scipy"], taken["by hand"]
    rows = [
        [name, f"{CLIPS / seconds:.0f}", f"{scipy / seconds:.2f}", f"{hand / seconds:.2f}"]
        for name, seconds in taken.items()
    ]
    header = ["", "clips per CPU second", "of scipy (target 1.6)", "of by hand (target 0.85)"]
    table("10 s of 44.1 kHz stereo FLAC to mono at 16 kHz", header, rows)
