"""The rule by which `pack`, `sp.pad_collate` and `columns` choose the padding of each field."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch

Pad: TypeAlias = float | Mapping[Any, Any] | None

IGNORED = -100  # the default `ignore_index` of torch's losses

# A field is of one of these kinds if its name ends so.
_LABELS = ("labels", "label", "label_ids")
_ZEROS = ("mask", "masks", "weight", "weights", "token_type_ids", "position_ids", "segment_ids")
_TOKENS = re.compile(
    r"^ids$|(^|_)(token|input|output|source|target|src|tgt|prompt|completion|chosen|rejected)"
    r"(s|_ids)?$"
)


class PaddingError(ValueError):
    """A field can't be padded as asked. Whoever catches this says which field it was."""


def checked_pad(option: str, pad: Any) -> Pad:
    """Validate an argument that is a number to pad with, or a dict of them by field."""
    if isinstance(pad, Mapping):
        return {name: checked_pad(option, value) for name, value in pad.items()}
    if isinstance(pad, bool) or not isinstance(pad, Real):
        raise TypeError(
            f"{option} must be the number to pad with, or a dict of them by field, not "
            + reprlib.repr(pad)
        )
    return pad  # type: ignore[return-value]


def is_labels(name: Any) -> bool:
    return str(name).endswith(_LABELS)


def token_fields(names: Collection[Any]) -> list[Any]:
    """The names that say that a field holds tokens."""
    return [name for name in names if _TOKENS.search(str(name))]


def _fixed_value(name: Any) -> int | None:
    """The padding of labels, masks and weights, or None for any other field.

    If these were padded with the padding token, a model would learn or attend to the padding.
    """
    return IGNORED if is_labels(name) else 0 if str(name).endswith(_ZEROS) else None


@dataclass(frozen=True)
class Padding:
    """The padding of a row, or of one of its fields at any depth."""

    option: str  # the name of the user's argument
    given: Any  # its value for this field: a number, a dict by field, or None if it has none
    name: Any = None
    fixed: int | None = None  # the value that the field's name calls for; it wins over `given`
    tokens: tuple[Any, ...] = ()  # the other fields for which `given` is meant, if there are any

    def by_field(self, names: Collection[Any], *, has_tokens: bool = False) -> dict[Any, "Padding"]:
        """The padding of each field of a record.

        If the record `has_tokens` and no name says where, they are in the first field that may
        hold them.
        """
        named = self.given if isinstance(self.given, Mapping) else {}
        if strays := [name for name in named if name not in names]:
            raise PaddingError(f"{self.option} names {strays}, but the fields are {list(names)}")
        shared = None if isinstance(self.given, Mapping) else self.given
        tokens = token_fields(names)
        if has_tokens and not tokens:
            tokens = [name for name in names if _fixed_value(name) is None][:1]
        paddings = {}
        for name in names:
            if name in named:
                paddings[name] = Padding(self.option, named[name], name)
                continue
            # The fields of a tuple have no names of their own.
            fixed = _fixed_value(name) if isinstance(name, str) else self.fixed
            others = () if name in tokens else tuple(tokens) or self.tokens
            paddings[name] = Padding(self.option, shared, name, fixed, others)
        return paddings

    def filler(self, array: Any) -> Any:
        """The padding for an array or tensor, as one of no dimensions.

        It has the dtype of `array`, or int64 for labels whose dtype has no negative numbers.
        """
        if self.fixed == IGNORED and _kind(array) in "bu":
            return torch.tensor(IGNORED) if isinstance(array, torch.Tensor) else np.array(IGNORED)
        return filler_for(array, self.option, self._value(_kind(array)))

    def _value(self, kind: str) -> Any:
        if self.fixed is not None:
            return self.fixed
        if self.given is None or isinstance(self.given, Mapping):
            raise PaddingError(f"{self.option} has no value for the field {self.name!r}; add one")
        may_be_a_token = isinstance(self.given, Real) and self.given > 0 and self.given % 1 == 0  # type: ignore[operator]
        if not (self.tokens and may_be_a_token):
            return self.given
        if kind not in "iu":
            return 0
        for_tokens = dict.fromkeys(self.tokens, self.given)
        raise PaddingError(
            f"{self.option}={self.given} is the padding token of {self.tokens[0]!r}, and may be "
            f"wrong for {self.name!r}. Write {self.option}={for_tokens | {self.name: 0}}, or "
            f"{self.option}={for_tokens | {self.name: self.given}} if both hold tokens"
        )


def _kind(array: Any) -> str:
    """NumPy's letter for the kind of dtype, for a tensor too."""
    if not isinstance(array, torch.Tensor):
        return str(array.dtype.kind)
    if array.is_floating_point() or array.is_complex():
        return "f"
    return "b" if array.dtype is torch.bool else "i" if array.dtype.is_signed else "u"


def filler_for(array: Any, option: str, value: Any) -> Any:
    """Convert `value` to the dtype of `array`, or raise an error that names `option`."""
    try:
        with np.errstate(all="raise"):
            is_tensor = isinstance(array, torch.Tensor)
            filler = array.new_tensor(value) if is_tensor else np.array(value, array.dtype)
        is_changed = _kind(array) in "biu" and filler.item() != value
        if not (is_changed or isinstance(value, str | bytes)):
            return filler
    except (TypeError, ValueError, ArithmeticError, RuntimeError):
        pass
    raise PaddingError(
        f"{option}={value!r} does not fit its type, {array.dtype}. Give {option} a dict, with a "
        "value for each field that needs one"
    )


def spread(array: Any, mask: Any, filler: Any) -> Any:
    """An array that holds the items of `array` where `mask` is true, and `filler` elsewhere."""
    shape = (*mask.shape, *array.shape[1:])
    if isinstance(array, torch.Tensor):
        result, array = filler.to(array.device).repeat(shape), array.to(filler.dtype)
    else:
        result = np.full(shape, filler)
    result[mask] = array
    return result


def in_rows(flat: Any, lengths: Any, padding: Padding) -> Any:
    """Cut an array or tensor into rows of the given `lengths`, padded to the longest."""
    longest = int(lengths.max(initial=0))
    if lengths.min(initial=longest) == longest:
        return flat.reshape(lengths.size, longest, *flat.shape[1:])
    return spread(flat, np.arange(longest) < lengths[:, None], padding.filler(flat))
