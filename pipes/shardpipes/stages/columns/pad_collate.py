"""`sp.pad_collate`, which collates sequences of different lengths."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardpipes.errors import DataError
from shardpipes.stages.columns import channels
from shardpipes.stages.columns.records import (
    UNLIKE_VALUES,
    Path,
    collate_error,
    field_error,
    fields_of,
    rebuilt,
)
from shardpipes.stages.columns.values import (
    ARRAYS,
    NUMBERS,
    all_of,
    array_of_numbers,
    flattened,
    narrowed,
    stacked,
    tensors_of,
)
from shardpipes.stages.padding import Padded, Padding, PaddingError, in_rows, with_lengths
from shardpipes.torch_compat.torch_workers import customised_types, default_collate


def pad_collate(
    batch: Sequence[Any], padding_value: float | Mapping[Any, Any] = 0, *, lengths: bool = False
) -> Any:
    """As the default collate, but sequences of numbers are padded at the end to the longest.

    Tuples and dicts are records, whose fields are collated one by one. Lists of str stay lists.
    Arrays may differ in their first dimension, or in their last, as channels x frames do. Lists of
    Python's floats become float32 if that holds each value of the batch exactly, and otherwise
    float64. Call `.float()` on them for a float32 model.

    Args:
        batch: A list of samples.
        padding_value: What fills up the shorter sequences, or a dict of values by key or index.
            Unless named there, labels get -100, and masks and weights 0.
        lengths: Also give each sequence's lengths before padding: in a dict under the key
            `<field>_length`, and elsewhere as a pair `(padded, lengths)`.

    Examples:
        >>> sp.pad_collate([([1, 2, 3], 0), ([4], 1)])
        [tensor([[1, 2, 3],
                [4, 0, 0]]), tensor([0, 1])]
        >>> sp.pad_collate([{"labels": [1, 2]}, {"labels": [3]}], lengths=True)
        {'labels': tensor([[   1,    2],
                [   3, -100]]), 'labels_length': tensor([2, 1])}
    """
    padded = _padded(list(batch), _Field((), Padding("padding_value", padding_value), lengths))
    return tuple(padded) if isinstance(padded, Padded) else padded


class _Field(NamedTuple):
    """Where a field is in the rows, and how it is padded."""

    path: Path
    padding: Padding
    gives_lengths: bool
    has_rate: bool = False  # whether it is a waveform beside its sample rate


def _padded(rows: Sequence[Any], field: _Field) -> Any:
    """Collate the values of one field. A sequence whose lengths are wanted gives a `Padded`."""
    first = rows[0]
    try:
        if isinstance(first, Mapping | tuple):
            return _padded_records(rows, field)
        if isinstance(first, list) or getattr(first, "ndim", 0) > 0:
            return _padded_sequences(rows, field)
        return (default_collate if isinstance(first, customised_types()) else stacked)(list(rows))
    except DataError:
        raise
    except PaddingError as error:
        raise collate_error(field.path, error) from None
    except UNLIKE_VALUES as error:
        raise field_error(field.path, rows, error) from error


def _padded_records(rows: Sequence[Any], field: _Field) -> Any:
    fields = fields_of(rows, field.path)
    paddings, waveform = field.padding.by_field(fields), channels.waveform_field(fields)
    padded = {
        key: _padded(
            values, _Field((*field.path, key), paddings[key], field.gives_lengths, key == waveform)
        )
        for key, values in fields.items()
    }
    if isinstance(rows[0], Mapping):
        return with_lengths(padded)
    pairs = {key: tuple(one) for key, one in padded.items() if isinstance(one, Padded)}
    return rebuilt(rows[0], padded | pairs)


def _padded_sequences(rows: Sequence[Any], field: _Field) -> Any:
    if not isinstance(rows[0], (list, *ARRAYS)):  # another library's arrays, such as pandas's
        rows = list(map(np.asarray, rows))
    values, types, lengths = flattened(rows)
    if all_of(types, NUMBERS):
        array = array_of_numbers(values, types) if types else np.empty(0, np.int64)
        if torch.get_default_dtype() is torch.float32:
            array = narrowed(array, types)
        for sizes in reversed(lengths):
            array = in_rows(array, sizes, field.padding)
        padded = torch.from_numpy(array)
        return Padded(padded, torch.from_numpy(lengths[0])) if field.gives_lengths else padded
    if not _holds_numbers(values):
        return list(rows)
    tensors = tensors_of(rows)
    # A list is always a sequence along its first axis.
    is_audio = not lengths and (
        field.has_rate or channels.are_waveforms(tensors, field.padding.name)
    )
    if not lengths:
        channels.check_channels(tensors, field.padding.name, is_audio=is_audio)
    return _padded_tensors(tensors, field, is_audio=is_audio)


def _holds_numbers(values: Sequence[Any]) -> bool:
    """Whether the first value in these, at any depth of lists, is a number or an array of them."""
    first = next((one for one in values if not (one is None or _is_empty_list(one))), None)
    if isinstance(first, list):
        return _holds_numbers(first)
    if isinstance(first, np.ndarray):
        return first.dtype.kind not in "OSU"
    return first is None or isinstance(first, (*NUMBERS, *ARRAYS))


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _padded_tensors(tensors: Sequence[torch.Tensor], field: _Field, *, is_audio: bool) -> Any:
    # A row with no boxes is often an array of the shape (0,), where the others are n x 4.
    rest = next((one.shape[1:] for one in tensors if one.shape != (0,)), ())
    tensors = [one.reshape(0, *rest) if one.shape == (0,) else one for one in tensors]
    shapes = {one.shape for one in tensors}
    axis = -1 if is_audio or len({shape[1:] for shape in shapes}) > 1 else 0
    if axis and len({shape[:-1] for shape in shapes}) > 1:
        raise ValueError(
            "rows may differ only in their first dimension or only in their last, but have the "
            f"shapes {reprlib.repr(sorted(map(tuple, shapes)))}"
        )
    if axis and field.gives_lengths and not is_audio:
        raise PaddingError(
            "lengths=True counts along the first axis, or a waveform's frames, but these rows "
            "differ in their last axis. Put that axis first in a map, as in tensor.movedim(-1, 0)"
        )
    if len(shapes) == 1:
        padded = torch.stack(tensors)
    else:
        filler = field.padding.filler(tensors[0])
        rows = [one if one.dtype is filler.dtype else one.to(filler.dtype) for one in tensors]
        padded = pad_sequence(
            [row.movedim(-1, 0) for row in rows] if axis else rows, True, filler.item().real
        )
        padded = padded.movedim(1, -1).contiguous() if axis else padded
    if not field.gives_lengths:
        return padded
    return Padded(padded, torch.tensor([one.shape[axis] for one in tensors]))
