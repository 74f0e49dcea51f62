"""Reading a range of frames from an audio file: by libsndfile, or else by FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy.typing import NDArray

from shardpipes import checks
from shardpipes.media import damage
from shardpipes.media.audio_stream import StreamReader
from shardpipes.media.segments import Segment

_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_UNKNOWN_FORMAT = ("not recognised", "unimplemented format", "unsupported encoding")
_MP3_SYNC, _MAX_UNREAD_FRACTION = b"\xff", 0.01
_REWOUND_FRAMES = 5 * 1152  # how far the decoder steps back when it stops early
_MOST_FRAMES_OF_A_VORBIS_PAGE = 255 * 2048
_WRONG_LENGTH_HINT = (
    "as when it was written to a pipe or joined from parts; encode it again, to a file"
)


@contextmanager
def opened_audio(segment: Segment) -> Iterator["SoundReader | StreamReader"]:
    """Open the file of `segment`, for one call of the reader's `read`."""
    soundfile = checks.optional_module("soundfile", "audio")
    with ExitStack() as stack:
        data: damage.Bytes
        if segment.is_whole or isinstance(segment.file, bytes):
            data = segment.read()
        else:
            stack.enter_context(sliced := segment.open())
            data = damage.FileBytes(sliced)
        checked = damage.checked_wave(data)
        file: Any
        if isinstance(checked, bytes):
            file = io.BytesIO(checked)
        else:
            file = stack.enter_context(io.BufferedReader(unbuffered := segment.open()))
            unbuffered.name = ""  # soundfile takes a name that ends in .raw for the format
        try:
            try:
                sound = stack.enter_context(soundfile.SoundFile(file))
            except soundfile.LibsndfileError as error:
                if data[:4] == b"OggS":  # An intact one has another codec, such as FLAC.
                    damage.check_ogg(data)
                elif not any(words in error.error_string for words in _UNKNOWN_FORMAT):
                    raise
                yield _stream_reader(segment, data, stack)
            else:
                yield SoundReader(sound, file, data)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{error.error_string} {damage.preview(data)}") from None


def _stream_reader(segment: Segment, data: damage.Bytes, stack: ExitStack) -> StreamReader:
    try:
        return StreamReader(segment, stack)
    except ImportError as error:  # The file may as well be junk, which on_error="skip" covers.
        raise ValueError(
            f"libsndfile does not know its format {damage.preview(data)}. For others, such as "
            f"M4A, {error}"
        ) from None


class SoundReader:
    """Reads a file that libsndfile has opened, and finds the damage that libsndfile passes over."""

    def __init__(self, sound: Any, file: io.IOBase, data: damage.Bytes) -> None:
        if sound.frames == _UNKNOWN_FRAMES:
            damage.check_ogg(data)
            raise ValueError(f"its header gives no length, {_WRONG_LENGTH_HINT}")
        self._sound, self._file, self._data = sound, file, data
        self.rate: int = sound.samplerate
        self.end = 0  # the frame at which reading stopped

    def read(self, start: int, stop: int | None) -> NDArray[Any]:
        """Return those frames of the range that exist, as int16 or float32 of frames x channels."""
        sound, data = self._sound, self._data
        stop = sound.frames if stop is None else min(stop, sound.frames)
        if begin := self._place_to_seek(min(start, stop - 1)):
            sound.seek(begin)
        first_byte = self._file.tell() if begin else 0
        dtype = "int16" if sound.subtype == "PCM_16" else "float32"
        # It takes one call, as soundfile seeks after each, which disturbs the MP3 decoder.
        frames: NDArray[Any] = sound.read(stop - begin, dtype, always_2d=True)
        self.end = begin + len(frames)
        damage.check_ogg(data, first_byte, self._file.tell() if stop < sound.frames else None)
        if self.end < stop and damage.has_lost_frames(data, sound.format, sound.frames - self.end):
            raise ValueError(
                f"it is cut short or damaged: it has {self.end:,} of {sound.frames:,} frames"
            )
        if sound.format == "MP3" and stop == sound.frames and self._has_more_mp3():
            raise ValueError(f"it is longer than its header says, {_WRONG_LENGTH_HINT}")
        return frames[start - begin :]

    def _place_to_seek(self, start: int) -> int:
        """Return a frame from which decoding gives the right values at `start`."""
        sound = self._sound
        if not sound.seekable():
            return 0
        if sound.format in ("MP3", "OGG"):
            start -= self.rate  # A lossy block depends on those before it.
        if sound.subtype == "VORBIS":  # libsndfile 1.2 lands beside a frame of the last page.
            start = min(start, sound.frames - _MOST_FRAMES_OF_A_VORBIS_PAGE)
        return max(0, start)

    def _has_more_mp3(self) -> bool:
        """Whether an MP3 has more audio after the byte at which decoding stopped.

        libsndfile stops at the length that the header states, or that the first block suggests.
        """
        stopped_at = self._file.tell()
        unread = 1 - stopped_at / len(self._data)
        allowed = _MAX_UNREAD_FRACTION + _REWOUND_FRAMES / max(self.end, 1)
        return self._data[stopped_at : stopped_at + 1] == _MP3_SYNC and unread > allowed
