"""Decoding the bytes of an audio file into a tensor."""

import io

import numpy as np
import torch

from shardpipes import checks
from shardpipes.media import damage

_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MP3_SYNC, _MAX_UNREAD_FRACTION = b"\xff", 0.01
_REWOUND_FRAMES = 5 * 1152  # how far the decoder steps back when it stops early
_WRONG_LENGTH_HINT = (
    "as when it was written to a pipe or joined from parts; encode it again, to a file"
)


def decode_audio(data: bytes) -> tuple[torch.Tensor, int]:
    """Decode a clip into a float32 tensor of channels x frames, and its sample rate."""
    soundfile = checks.optional_module("soundfile", "audio")
    damage.check_ogg(data)
    try:
        with soundfile.SoundFile(file := io.BytesIO(damage.checked_wave(data))) as clip:
            if clip.frames == _UNKNOWN_FRAMES:
                raise ValueError(f"its header gives no length, {_WRONG_LENGTH_HINT}")
            frames = clip.read(clip.frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{error.error_string} {damage.preview(data)}") from None
    missing = clip.frames - len(frames)
    if missing and damage.has_lost_frames(data, clip.format, missing):
        raise ValueError(
            f"it is cut short or damaged: it has {len(frames):,} of {clip.frames:,} frames"
        )
    if clip.format == "MP3" and _has_more_audio(data, file.tell(), len(frames)):
        raise ValueError(f"it is longer than its header says, {_WRONG_LENGTH_HINT}")
    return torch.from_numpy(np.ascontiguousarray(frames.T)), clip.samplerate


def _has_more_audio(mp3: bytes, stopped_at: int, frames: int) -> bool:
    """Whether an MP3 has more audio after the byte at which decoding stopped.

    libsndfile stops at the length that the header states, or that the first block suggests.
    """
    unread = 1 - stopped_at / len(mp3)
    return mp3.startswith(
        _MP3_SYNC, stopped_at
    ) and unread > _MAX_UNREAD_FRACTION + _REWOUND_FRAMES / max(frames, 1)
