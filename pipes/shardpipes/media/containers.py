"""Opening a media file with PyAV, so that FFmpeg reads that file and nothing else.

FFmpeg takes a name as a URL or a pattern, and follows playlists and lists of files, whatever they
are called. So it is given an open file without a name, only the formats that hold their own data,
and no protocol with which to open another file.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardpipes import checks
from shardpipes.media import damage
from shardpipes.media.segments import Segment

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg's names for them. "mov" is also MP4, M4A and 3GP, "matroska" WebM, and "asf" WMV and WMA.
_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,gif"
_AUDIO_FORMATS = "aac,ac3,eac3,aiff,amr,ape,au,caf,flac,mp3,nistsphere,w64,wav,wv"
_LIMITS = {"format_whitelist": f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}", "protocol_whitelist": "none"}
_EXAMPLES = {"audio": "WAV, FLAC, MP3 or M4A", "video": "MP4, WebM or AVI"}


@contextmanager
def opened(segment: Segment, extra: str, **options: str) -> Iterator["InputContainer"]:
    """Open the whole file of `segment`. FFmpeg's errors, in the block too, become `ValueError`.

    It raises for a file that is shorter than it states. `extra` is the one to name if PyAV is
    missing, and `options` go to FFmpeg.
    """
    av = checks.optional_module("av", extra)
    with segment.open() as file:
        if isinstance(file, io.FileIO):
            file.name = ""
        damage.check_length(file)
        try:
            container = av.open(file, "r", options=options | _LIMITS, metadata_errors="replace")
        except (av.FFmpegError, OSError):
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            raise ValueError(
                f"it is cut short or damaged, or not in a known format such as {_EXAMPLES[extra]} "
                f"{damage.preview(file.read(16), size)}. Playlists and lists of files are not read"
            ) from None
        try:
            with container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(f"it is cut short or damaged ({error.strerror})") from None
