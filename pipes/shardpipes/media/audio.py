"""Decoding an audio file, or a segment of it, into a tensor at the wanted rate."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes import checks
from shardpipes.media.audio_reader import opened_audio
from shardpipes.media.segments import ROUNDED_SECONDS, Segment

_MAX_RATE_RATIO = 100
_FILTER_REACH = 512  # soxr's filter reaches fewer frames to each side, at the lower of two rates


@dataclass(frozen=True)
class AudioOptions:
    """The arguments of `decode` that convert audio."""

    sample_rate: int | None = None
    mono: bool = False

    @classmethod
    def checked(cls, sample_rate: Any, mono: Any) -> "AudioOptions":
        """Validate the arguments of these names."""
        options = cls(
            checks.optional_integer("sample_rate", sample_rate), checks.flag("mono", mono)
        )
        if options.sample_rate:
            checks.optional_module("soxr", "audio")
        return options

    @property
    def argument(self) -> str | None:
        """The name of an argument that was given, for an error message."""
        return "sample_rate" if self.sample_rate else "mono" if self.mono else None


def decode_audio(segment: Segment, options: AudioOptions | None = None) -> tuple[torch.Tensor, int]:
    """Decode `segment` into a float32 tensor of channels x frames, and its sample rate."""
    options = options or AudioOptions()
    with opened_audio(segment) as reader:
        rate, new_rate = reader.rate, options.sample_rate or reader.rate
        if max(rate, new_rate) > _MAX_RATE_RATIO * min(rate, new_rate):
            raise ValueError(
                f"it has {rate:,} frames a second, and sample_rate={new_rate} is not within a "
                f"factor of {_MAX_RATE_RATIO} of that"
            )
        first = round(segment.offset * new_rate)
        count = None if segment.duration is None else round(segment.duration * new_rate)
        start, stop = _frames_to_read(first, count, rate, new_rate)
        frames = reader.read(start, stop)
    waveform = _waveform(frames, options.mono)
    if new_rate != rate:
        soxr = checks.optional_module("soxr", "audio")
        waveform = soxr.resample(waveform.T, rate, new_rate).T
    if not segment.is_whole:
        waveform = waveform[:, first - start * new_rate // rate :][:, :count].copy()
        _check_length(segment, waveform.shape[1], new_rate, reader.end / rate)
    return torch.from_numpy(np.ascontiguousarray(waveform)), new_rate


def _frames_to_read(
    first: int, count: int | None, rate: int, new_rate: int
) -> tuple[int, int | None]:
    """Return the range of a file's frames that gives `count` frames from `first` at `new_rate`.

    For those to equal a stretch of the whole file's, the range covers the reach of the filter, and
    starts at a time at which both rates have a frame.
    """
    reach = 0 if rate == new_rate else _FILTER_REACH * rate // min(rate, new_rate)
    start = max(0, first * rate // new_rate - reach)
    start -= start % (rate // math.gcd(rate, new_rate))
    return start, None if count is None else (first + count) * rate // new_rate + reach


def _waveform(frames: NDArray[Any], mono: bool) -> NDArray[np.float32]:
    """Turn int16 or float32 of frames x channels into float32 of channels x frames."""
    full_scale = 2**15 if frames.dtype == np.int16 else 1
    waveform = np.ascontiguousarray(frames.T[:1] if mono else frames.T, np.float32)
    if mono:
        # NumPy's mean over such a short axis is many times slower than this loop.
        for channel in frames.T[1:]:
            waveform += channel
        full_scale *= frames.shape[1]
    if full_scale != 1:
        waveform *= 1 / full_scale
    return waveform


def _check_length(segment: Segment, frames: int, rate: int, end: float) -> None:
    """Raise if the `frames` that a segment gave are none, or too few to blame on rounding."""
    duration = segment.duration or 0
    if frames and duration - frames / rate <= ROUNDED_SECONDS:
        return
    if duration and not round(duration * rate):
        raise ValueError(f"its 'duration' of {duration:g} s is shorter than one frame")
    span = f"'offset' {segment.offset:.10g}" + (f" and 'duration' {duration:.10g}" * bool(duration))
    raise ValueError(
        f"the recording ends at {end:.3f} s, and the segment with {span} lies past that. "
        "Both are in seconds, and the duration counts from the offset"
    )
