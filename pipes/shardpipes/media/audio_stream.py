"""Reading a range of frames from audio that only FFmpeg decodes, such as M4A or a video's track.

FFmpeg decodes blocks of frames, which PyAV calls frames of samples.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes import checks
from shardpipes.media import containers
from shardpipes.media.segments import Segment
from shardpipes.media.walks import WALKS

# A container rounds a block's time, the first block's time, and the encoder's delay.
_ROUNDED_TICKS = 1.5
_FIRST_BLOCKS = 3  # the blocks that are decoded to learn the rate and the blocks' length


class StreamReader:
    """Reads the first audio stream of a file. `stack` closes what it opens."""

    def __init__(self, segment: Segment, stack: ExitStack) -> None:
        self._segment, self._stack = segment, stack
        self._av = checks.optional_module("av", "audio")
        self._open()
        self._blocks = self._decoded(from_start=True)
        # A header can be wrong about the rate and the channels, as HE-AAC's often is.
        self._head = list(islice(self._blocks, _FIRST_BLOCKS))
        if not self._head:
            raise ValueError("it is cut short or damaged: its audio stream is empty")
        self.rate: int = self._head[0].sample_rate
        self._channels: int = self._head[0].layout.nb_channels
        self.end = 0  # the frame at which reading stopped

    def read(self, start: int, stop: int | None) -> NDArray[Any]:
        """Return those frames of the range that exist, as float32 of frames x channels."""
        blocks: Iterator[Any] = chain(self._head, self._blocks)
        # A lossy block depends on those before it, so decoding begins a second early.
        if start > 2 * self.rate and len(self._head) == _FIRST_BLOCKS:
            blocks = self._blocks_from(start - self.rate)
        as_floats, parts = self._av.AudioResampler("flt"), [np.empty((0, self._channels), "f4")]
        for block in blocks:
            if (block.sample_rate, block.layout.nb_channels) != (self.rate, self._channels):
                raise ValueError(f"its rate or its channels change at {self.end / self.rate:.3f} s")
            at, self.end = self.end, self.end + self._frames_of(block)
            if self.end > start:
                [packed] = as_floats.resample(block)
                frames = packed.to_ndarray().reshape(-1, self._channels)[: self.end - at]
                parts.append(frames[max(0, start - at) : None if stop is None else stop - at])
            if stop is not None and self.end >= stop:
                break
        return np.concatenate(parts)

    def _frames_of(self, block: Any) -> int:
        """Return how many frames a block has, without the padding that ends an MP4's last one."""
        stream, frames = self._stream, int(block.samples)
        if "mp4" not in self._container.format.name or block.pts is None or not block.duration:
            return frames
        is_last = block.pts + block.duration - (stream.start_time or 0) == stream.duration
        stated: int = round(block.duration * stream.time_base * self.rate)
        return min(frames, stated) if is_last else frames

    def _open(self) -> None:
        self._container = self._stack.enter_context(containers.opened(self._segment, "audio"))
        if not self._container.streams.audio:
            raise ValueError("it has no audio stream")
        self._stream: Any = self._container.streams.audio[0]
        if self._stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for its audio stream")
        self._stream.codec_context.thread_count = 1

    def _blocks_from(self, frame: int) -> Iterator[Any]:
        """Return the blocks from one at or before `frame`, and set `end` to where that one starts.

        If a seek leaves that place in doubt, they are all the blocks of the file.
        """
        second = self._head[1]
        # The blocks of Vorbis vary in length, by less than a container may round their times.
        if second.pts is not None and self._stream.codec_context.name != "vorbis":
            ticks = (frame - self._head[0].samples) / self.rate / self._stream.time_base
            try:
                self._container.seek(min(second.pts + int(ticks), 2**62), stream=self._stream)
                blocks = self._decoded(from_start=False)
                block = next(blocks, None)
            except self._av.FFmpegError:
                block = None
            if block and (place := self._place_of(block)) is not None and 0 < place <= frame:
                self.end = place
                return chain([block], blocks)
        self._open()
        return self._decoded(from_start=True)

    def _place_of(self, block: Any) -> int | None:
        """Return the frame at which `block` starts, if its time is that of equally long blocks."""
        first, second = self._head[:2]  # The first may have lost the encoder's delay.
        if block.pts is None:
            return None
        tick = float(self._stream.time_base * self.rate)
        after = (block.pts - second.pts) * tick
        exact: int = round(after / second.samples) * second.samples
        is_regular = abs(after - exact) <= _ROUNDED_TICKS * tick
        return int(first.samples) + exact if is_regular else None

    def _decoded(self, from_start: bool) -> Iterator[Any]:
        walk, is_ts, due = None, self._container.format.name == "mpegts", None
        if "matroska" in self._container.format.name:
            walk = WALKS["matroska"](file := self._segment.open(), self._stream.id, from_start)
            self._stack.enter_context(file)
        starts_opus = from_start and self._stream.codec_context.codec.canonical_name == "opus"
        for number, packet in enumerate(self._container.demux(self._stream)):
            # MPEG-TS also marks where two whole files were joined, such as a stream's parts.
            # So there, a loss shows as a gap in the times.
            has_loss = packet.is_corrupt and not is_ts
            if is_ts and packet.pts is not None and packet.duration:
                has_loss = due is not None and packet.pts - due > packet.duration / 2
                due = packet.pts + packet.duration
            if has_loss:
                raise ValueError("it is cut short or damaged: part of its audio is missing")
            if walk:
                walk.past(packet)
            if walk and starts_opus and not number and packet.size:
                yield from self._stream.decode(self._without_delay(packet))
            else:
                yield from packet.decode()
        if walk:
            walk.finish()

    def _without_delay(self, packet: Any) -> Any:
        """Copy a packet without Matroska's delay, so that Opus drops what its own header states.

        FFmpeg 5 writes too short a delay for sound that was encoded at under 48 kHz.
        """
        copy = self._av.Packet(bytes(packet))
        copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
        return copy
