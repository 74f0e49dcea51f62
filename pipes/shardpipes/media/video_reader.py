"""Decoding chosen frames of a video, exactly as a decode from its start would give them.

In a regular stream each packet is one frame and carries its time. The packets then say which
frames there are, and only what the chosen ones depend on is decoded. Any other stream, and one
that belies its packets, is decoded in full around the stretch that is wanted.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, groupby, islice, pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

from shardpipes import checks
from shardpipes.media import mp4
from shardpipes.media.clips import MAX_PIXELS, Clip, check_frame_size
from shardpipes.media.containers import opened
from shardpipes.media.segments import Segment
from shardpipes.media.walks import WALKS

if TYPE_CHECKING:
    from av import VideoFrame

Timed = TypeVar("Timed", bound=Any)  # a packet or a frame
# Given the times of a stretch's frames, in seconds, it returns the positions of those to decode.
Chooser: TypeAlias = Callable[[list[float]], Sequence[int]]

_REGULAR_FORMATS = ("mov", "matroska", "mpegts", "flv", "ivf")
_REGULAR_CODECS = ("h264", "hevc", "vp9", "av1")
_MAX_REORDER = 16  # how many frames may be stored before one that is shown before them
_MAX_KEPT_PIXELS = 2**25  # of an irregular stream's frames, which saves decoding them twice
_FRAMES_BETWEEN_CHECKS = 32  # of whether the clip will be past its limit
_MAX_TICKS = 2**62
_INTRA = 1  # FFmpeg's AV_PICTURE_TYPE_I
_HEVC_LAYERS_AT = 21  # the byte of an MP4's hvcC record that counts the temporal layers


class _Irregular(Exception):
    """A stream's packets turned out not to say which frames it has."""


class VideoReader:
    """An open video, for one thread of one process. It starts no threads of its own.

    Public methods take seconds from the first frame; the others take the stream's own ticks.
    """

    def __init__(self, segment: Segment) -> None:
        self._av = checks.optional_module("av", "video")
        self._segment, self._files = segment, ExitStack()
        self._is_regular = True
        self._origin: int | None = None  # the time of the first frame
        self._end = 0  # of the latest frame that the last call of `read` came upon

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._files.__exit__(*error)

    @property
    def seconds_seen(self) -> float:
        """How far `read` has looked. That is the video's length, if it is less than its `end`."""
        return self._seconds([self._end])[0]

    def read(self, start: float, end: float, choose: Chooser, clip: Clip) -> None:
        """Fill `clip` with frames that `choose` picks among those from `start` to before `end`."""
        if self._is_regular:
            # An error may come of skipping frames, so the full decode has the last word.
            with suppress(_Irregular, self._av.FFmpegError):
                return self._read_regular(start, end, choose, clip)
            self._is_regular, self._origin = False, None
        return self._read_irregular(start, end, choose, clip)

    def _read_regular(self, start: float, end: float, choose: Chooser, clip: Clip) -> None:
        if self._origin is None:
            self._origin = self._regular_origin()
        first, last = self._ticks(start), self._ticks(end)
        times, keyframes = [], []
        self._end = self._origin
        for packet in _up_to(last, _with_times(self._packets(max(first, self._origin)))):
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:
                self._end = max(self._end, packet.pts + (packet.duration or 0))
                if first <= packet.pts < last:
                    times.append(packet.pts)
        times.sort()
        if not (_is_rising(times) and _is_rising(keyframes)) or (times and times[0] < keyframes[0]):
            raise _Irregular
        chosen = [times[position] for position in choose(self._seconds(times))]
        clip.expect(chosen)
        for after, wanted in groupby(sorted({*chosen}), lambda at: bisect_right(keyframes, at)):
            self._decode_from(keyframes[after - 1], {*wanted}, clip)

    def _regular_origin(self) -> int:
        """Open the file, and return the time of its first frame if it starts as a regular one."""
        self._open()
        codec = self._codec.codec
        has_regular_codec = codec.canonical_name in _REGULAR_CODECS or codec.intra_only
        if self._format not in _REGULAR_FORMATS or not has_regular_codec or self._is_spliced:
            raise _Irregular
        packets = _with_times(self._demuxed(from_start=True))
        if (keyframe := next(packets, None)) is None:
            raise _Irregular
        shown = (packet.pts for packet in chain([keyframe], packets) if not packet.is_discard)
        origin: int | None = min(islice(shown, _MAX_REORDER + 1), default=None)
        # A frame that is shown before the first keyframe may depend on one that was cut off.
        if origin is None or origin < keyframe.pts:
            raise _Irregular
        return origin

    def _decode_from(self, keyframe: int, wanted: set[int], clip: Clip) -> None:
        """Decode from the keyframe at this time, until the frames at the `wanted` times are out."""
        previous, has_keyframe = None, False
        for frame in self._decoded(self._needed_packets(keyframe, {*wanted})):
            # An interlaced frame may be stored as two packets.
            if frame.is_corrupt or frame.interlaced_frame or frame.pts is None:
                raise _Irregular
            has_keyframe = has_keyframe or (frame.pts == keyframe and _stands_alone(frame))
            if previous is not None and frame.pts <= previous:
                raise _Irregular
            if (previous := frame.pts) in wanted:
                wanted.remove(frame.pts)
                clip.put(frame.pts, frame, self._pixel_aspect)
        if wanted or not has_keyframe:
            raise _Irregular

    def _needed_packets(self, keyframe: int, wanted: set[int]) -> Iterator[Any]:
        """Yield the packets up to the last wanted one. The decoder is told which it may skip."""
        has_begun, skips = False, self._can_skip()
        for packet in self._packets(keyframe):
            has_begun = has_begun or packet.pts == keyframe
            if has_begun:
                if skips:
                    self._codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                is_hidden_keyframe = packet.is_discard and packet.pts == keyframe
                yield self._shown(packet) if is_hidden_keyframe else packet
                wanted.discard(packet.pts)
                if not wanted:
                    return

    def _shown(self, packet: Any) -> Any:
        """Copy a packet that an edit list hides, so that its frame comes out to be checked."""
        copy = self._av.Packet(bytes(packet))
        copy.pts, copy.dts, copy.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
        for side_data in packet.iter_sidedata():
            copy.set_sidedata(side_data)
        return copy

    def _can_skip(self) -> bool:
        """Whether the frames that the stream marks as no reference are of no use to any other.

        In HEVC the mark holds only within a temporal layer.
        """
        name, header = self._codec.name, self._codec.extradata or b""
        if name == "hevc" and header.startswith(b"\1") and len(header) > _HEVC_LAYERS_AT:
            return header[_HEVC_LAYERS_AT] >> 3 & 7 == 1
        return bool(name == "h264")

    def _read_irregular(self, start: float, end: float, choose: Chooser, clip: Clip) -> None:
        if self._origin is None:
            self._origin = next((frame.pts for frame in self._frames(None)), 0)
        first, last = self._ticks(start), self._ticks(end)
        begin = self._early_enough(first)
        times: list[int] = []
        kept: list[VideoFrame] = []
        self._end, found = self._origin, 0
        for frame in _up_to(last, self._frames(begin)):
            times.append(frame.pts)
            self._end = max(self._end, frame.pts + (frame.duration or 0))
            found += first <= frame.pts < last
            if found % _FRAMES_BETWEEN_CHECKS == 1:
                clip.check_room(found, frame, self._pixel_aspect)
            if len(times) * frame.width * frame.height <= _MAX_KEPT_PIXELS:
                kept.append(frame)
        frames = kept if len(kept) == len(times) else self._frames(begin)
        # Frames come in the order in which they are shown, but AVI times them as they are stored.
        times.sort()
        inside = range(bisect_right(times, first - 1), bisect_right(times, last - 1))
        chosen = [inside[at] for at in choose(self._seconds(times[inside.start : inside.stop]))]
        clip.expect(chosen)
        wanted, count = {*chosen}, max(chosen) + 1
        for position, frame in zip(range(count), islice(frames, count), strict=True):
            if position in wanted:
                clip.put(position, frame, self._pixel_aspect)

    def _early_enough(self, time: int) -> int | None:
        """Return a time to seek to that loses no frame from `time` on, or None for the start."""
        margin = self._second
        while time - margin > (self._origin or 0) and not self._is_spliced:
            frame = next(self._decoded(self._packets(time - margin)), None)
            if frame and _stands_alone(frame) and frame.pts is not None and frame.pts < time:
                return time - margin
            margin *= 2
        return None

    def _frames(self, time: int | None) -> Iterator[Any]:
        """Yield every frame from a keyframe at or before `time`. Each has a time."""
        following = time or 0
        for frame in self._decoded(self._packets(time)):
            if frame.is_corrupt:
                raise ValueError("it is damaged: the decoder found errors in a frame")
            check_frame_size(frame.width, frame.height)
            frame.pts = following if frame.pts is None else frame.pts
            following = frame.pts + (frame.duration or 1)
            yield frame

    def _decoded(self, packets: Iterable[Any]) -> Iterator["VideoFrame"]:
        missing = 0
        for packet in chain(packets, [None]):  # None draws out the frames that are held back
            try:
                frames = self._codec.decode(packet)
            except self._av.FFmpegError:
                check_frame_size(self._codec.width, self._codec.height)
                raise
            missing += (packet is not None and not packet.is_discard) - len(frames)
            yield from frames
        # Each packet of AV1 has a frame, and its decoder passes over one that is garbled.
        if missing > 0 and self._codec.codec.canonical_name == "av1":
            raise ValueError("it is damaged: the decoder left out a frame")

    def _packets(self, time: int | None) -> Iterator[Any]:
        """Return the packets from a keyframe that is shown at or before `time`, or from the start.

        Some formats seek only roughly, so it steps further back until it finds such a keyframe.
        """
        margin = 0
        while time is not None and time - margin >= (self._origin or 0):
            with suppress(self._av.FFmpegError):
                self._container.seek(time - margin, stream=self._stream)
                packets = self._demuxed(from_start=False)
                keyframe = next(packets, None)
                if keyframe is not None and keyframe.pts is not None and keyframe.pts <= time:
                    return chain([keyframe], packets)
            margin = 2 * margin or self._second
        self._open()
        return self._demuxed(from_start=True)

    def _demuxed(self, from_start: bool) -> Iterator[Any]:
        """Yield the packets from the next keyframe on."""
        kind = WALKS.get(self._format)
        walk = kind(self._file, self._stream.id, from_start) if kind else None
        has_begun = False
        for packet in self._container.demux(self._stream):
            has_begun = has_begun or packet.is_keyframe
            if has_begun and packet.size:
                # MPEG-TS also marks where two whole files were joined, such as a stream's parts.
                if packet.is_corrupt and self._format != "mpegts":
                    raise ValueError("it is cut short or damaged: part of a frame is missing")
                if walk:
                    walk.past(packet)
                yield packet
        if walk:
            walk.finish()

    def _open(self) -> None:
        """Open the file at its start."""
        self._files.close()
        options = {"max_pixels": str(MAX_PIXELS)}
        # FFmpeg decodes some frames to learn about a stream, unless it is allowed no decoder.
        probing = {"codec_whitelist": "none"} if self._is_regular else options
        self._container = self._files.enter_context(opened(self._segment, "video", **probing))
        self._format = self._container.format.name.split(",")[0]
        self._file = cast(mp4.File, self._files.enter_context(self._segment.open()))
        self._is_spliced = self._format == "mov" and mp4.is_spliced(self._file)
        if self._format == "mov":
            mp4.check_fragments(self._file)
        cover = self._av.stream.Disposition.attached_pic
        videos = [each for each in self._container.streams.video if not each.disposition & cover]
        if not videos:
            raise ValueError("it has no video stream")
        self._stream = cast(Any, videos[0])
        self._codec: Any = self._stream.codec_context
        if self._codec is None:
            raise ValueError("PyAV has no decoder for its codec")
        check_frame_size(self._codec.width, self._codec.height)
        for stream in self._container.streams:
            if stream is not self._stream:
                stream.discard = self._av.stream.Discard.all
        # Unlike the others, HEVC's decoder does not mark a frame in which it passed over errors.
        strictness = {"err_detect": "explode"} if self._codec.name == "hevc" else {}
        self._codec.options, self._codec.thread_count = options | strictness, 1
        self._tick = float(self._stream.time_base)
        self._second = math.ceil(1 / self._tick)

    @property
    def _pixel_aspect(self) -> Any:
        """The container's word holds over the codec's, which is known once a frame is decoded."""
        return self._stream.sample_aspect_ratio or self._codec.sample_aspect_ratio

    def _ticks(self, seconds: float) -> int:
        ticks = min(max(seconds / self._tick, -_MAX_TICKS), _MAX_TICKS)
        return (self._origin or 0) + math.ceil(ticks)

    def _seconds(self, times: list[int]) -> list[float]:
        origin = self._origin or 0
        return [(time - origin) * self._tick for time in times]


def _with_times(packets: Iterable[Timed]) -> Iterator[Timed]:
    for packet in packets:
        if packet.pts is None:
            raise _Irregular
        yield packet


def _up_to(end: int, items: Iterable[Timed]) -> Iterator[Timed]:
    """Yield packets or frames, until no later one can be shown before `end`."""
    beyond = 0
    for item in items:
        yield item
        beyond = beyond + 1 if item.pts >= end else 0
        if beyond > _MAX_REORDER:
            return


def _stands_alone(frame: "VideoFrame") -> bool:
    """Whether a frame depends on no other. With intra refresh, even a keyframe does."""
    return frame.pict_type == _INTRA


def _is_rising(times: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(times))
