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
_AUDIO_NAME = re.compile(r"(^|[_.])(audio|waveform|wave?|flac|mp3|ogg|clip|speech)s?$")
_IMAGE_CHANNELS = frozenset({1, 3, 4})
_MOST_AUDIO_CHANNELS = 8
_MOST_FEATURES = 4096  # a longer last axis of one or two rows holds the frames of a recording
_LEAST_SIDE = 8  # of an image of floats; a narrower array holds points or the like

_AS_A_LIST = "If that axis does not hold channels, give each row as a list, as in list(tensor)"


def waveform_field(fields: Mapping[Any, Sequence[Any]]) -> Any:
    """The key of the waveform in records such as `(waveform, rate)`, or None if there is none.

    Raises if the rates differ.
    """
    rate = 1 if 1 in fields else next((name for name in _RATE_NAMES if name in fields), None)
    if rate is None or not all(isinstance(one, Integral) and one in _RATES for one in fields[rate]):
        return None
    for key, values in fields.items():
        is_named = key in (0, "array") or _AUDIO_NAME.search(str(key))
        if is_named and all(map(_may_be_waveform, values)):
            if len(rates := sorted(set(map(int, fields[rate])))) > 1:
                raise PaddingError(
                    f"its waveforms have the sample rates {rates}. Resample them in a map, as in "
                    f"(torchaudio.functional.resample(waveform, rate, {rates[0]}), {rates[0]})"
                )
            return key
    return None


def _may_be_waveform(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor) and _is_float(value):
        return value.ndim == 1 or (value.ndim == 2 and 0 < len(value) <= _MOST_AUDIO_CHANNELS)
    return False


def _is_float(array: Any) -> bool:
    return "float" in str(array.dtype)


def are_waveforms(tensors: Sequence[Any], name: Any) -> bool:
    """Whether tensors that come without a sample rate are mono or stereo, of channels x frames."""
    if not all(one.ndim == 2 and len(one) in (1, 2) and _is_float(one) for one in tensors):
        return False
    is_long = max(one.shape[1] for one in tensors) > _MOST_FEATURES
    return is_long or bool(_AUDIO_NAME.search(str(name)))


def check_channels(tensors: Sequence[Any], name: Any, *, is_audio: bool) -> None:
    """Raise if these are waveforms or images with different numbers of channels."""
    if is_audio and len(counts := {len(one) if one.ndim > 1 else 1 for one in tensors}) > 1:
        raise PaddingError(
            f"its waveforms have {_listed(counts)} channels, and padding would add silent ones. "
            f"Make them mono in a map, as in waveform.mean(0, keepdim=True). {_AS_A_LIST}"
        )
    if "mask" in str(name) or any(one.ndim != 3 for one in tensors):
        return
    for axis, sides in ((0, slice(1, 3)), (2, slice(2))):
        counts = {one.shape[axis] for one in tensors}
        if len(counts) == 1 or not counts <= _IMAGE_CHANNELS:
            continue
        is_wide = min(min(one.shape[sides]) for one in tensors) >= _LEAST_SIDE
        if str(tensors[0].dtype).endswith("uint8") or (is_wide and _is_float(tensors[0])):
            raise PaddingError(
                f"its images have {_listed(counts)} channels, and padding would change their "
                f'colours. Give decode image_mode="RGB", or "L" for grey. {_AS_A_LIST}'
            )


def _listed(counts: set[int]) -> str:
    return " and ".join(map(str, sorted(counts)))
