"""Recognises images and waveforms, whose channels and sample rates must not be padded or mixed.

A tensor does not say what its axes are, so these functions go by shapes, dtypes and names.
"""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from shardpipes.stages.padding import PaddingError

_RATES = frozenset(
    {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 176400, 192000}
)
_RATE_NAMES = ("sample_rate", "sampling_rate", "rate", "sr")
_AUDIO_NAME = re.compile(r"(^|[_.])(audio|waveform|wave?|flac|mp3|ogg|speech)s?$")
# Fields with such names hold several of something along their first axis, and no channels.
_STACK_NAME = re.compile(r"mask|segmentation|heatmap|feat|embed|hidden|latent|patch")
_IMAGE_CHANNELS = frozenset({1, 3, 4})
_MOST_AUDIO_CHANNELS = 8
_MOST_FEATURES = 4096  # a longer axis, beside one of 1 or 2, holds the frames of a recording
_LEAST_SIDE = 8  # of an image of floats; a narrower array holds points or the like

_AS_A_LIST = "If that axis does not hold channels, give each row as a list, as in list(tensor)"


def waveform_field(fields: Mapping[Any, Sequence[Any]]) -> Any:
    """The key of the waveform in records such as `(waveform, rate)`, if its frames come last.

    Raises if the rates differ.
    """
    rate = 1 if 1 in fields else next((name for name in _RATE_NAMES if name in fields), None)
    if rate is None or not all(isinstance(one, Integral) and one in _RATES for one in fields[rate]):
        return None
    for key, values in fields.items():
        is_named = key in (0, "array", "clip") or _AUDIO_NAME.search(str(key))
        if is_named and all(map(_may_be_waveform, values)):
            if len(rates := sorted(set(map(int, fields[rate])))) > 1:
                raise PaddingError(
                    f"its waveforms have the sample rates {rates}. Give them one rate, as "
                    f"decode(sample_rate={rates[0]}, mono=True) does, or resample them in a map. "
                    'If those numbers are lengths, give rows such as {"audio": x, "frames": n}'
                )
            has_frames_last = all(one.ndim == 1 or len(one) <= one.shape[1] for one in values)
            return key if has_frames_last else None
    return None


def _may_be_waveform(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor) and _holds_audio(value):
        return value.ndim == 1 or (value.ndim == 2 and min(value.shape) <= _MOST_AUDIO_CHANNELS)
    return False


def _holds_audio(array: Any) -> bool:
    dtype = str(array.dtype).removeprefix("torch.")
    return "float" in dtype or dtype == "int16"


def is_recording(shape: Sequence[int]) -> bool:
    """Whether this is the shape of mono or stereo, as channels x frames."""
    return len(shape) == 2 and shape[0] in (1, 2) and shape[1] > _MOST_FEATURES


def are_waveforms(tensors: Sequence[Any], name: Any) -> bool:
    """Whether tensors that come without a sample rate are mono or stereo, of channels x frames."""
    if not all(one.ndim == 2 and len(one) in (1, 2) and _holds_audio(one) for one in tensors):
        return False
    is_long = any(is_recording(one.shape) for one in tensors)
    return bool(_AUDIO_NAME.search(str(name))) or (is_long and not _STACK_NAME.search(str(name)))


def check_channels(tensors: Sequence[Any], name: Any, *, is_audio: bool) -> None:
    """Raise if these are waveforms or images with different numbers of channels."""
    if is_audio:
        _check_audio_channels({len(one) if one.ndim > 1 else 1 for one in tensors}, axis=0)
    elif _STACK_NAME.search(str(name)):
        return
    elif all(is_recording(one.shape[::-1]) and _holds_audio(one) for one in tensors):
        _check_audio_channels({one.shape[1] for one in tensors}, axis=1)
    elif all(one.ndim == 3 for one in tensors):
        _check_image_channels(tensors)


def _check_audio_channels(counts: set[int], axis: int) -> None:
    if len(counts) > 1:
        raise PaddingError(
            f"its waveforms have {_listed(counts)} channels, and padding would add silent ones. "
            "Make them mono, as decode(sample_rate=..., mono=True) does, or in a map with "
            f"waveform.mean({axis}, keepdims=True). {_AS_A_LIST}"
        )


def _check_image_channels(tensors: Sequence[Any]) -> None:
    for axis, sides in ((0, slice(1, 3)), (2, slice(2))):
        counts, dtype = {one.shape[axis] for one in tensors}, str(tensors[0].dtype)
        if len(counts) == 1 or not counts <= _IMAGE_CHANNELS:
            continue
        is_wide = min(min(one.shape[sides]) for one in tensors) >= _LEAST_SIDE
        if (dtype.endswith("uint8") or (is_wide and "float" in dtype)) and not _are_masks(tensors):
            raise PaddingError(
                f"its images have {_listed(counts)} channels, and padding would change their "
                f'colours. Give decode image_mode="RGB", or "L" for grey. {_AS_A_LIST}'
            )


def _are_masks(tensors: Sequence[Any]) -> bool:
    """Whether these hold nothing but 0 and 1, and some of them both, as an object's mask does."""
    is_binary = all(((one == 0) | (one == 1)).all() for one in tensors)
    return is_binary and any(one.any() and not one.all() for one in tensors)


def _listed(counts: set[int]) -> str:
    return " and ".join(map(str, sorted(counts)))
