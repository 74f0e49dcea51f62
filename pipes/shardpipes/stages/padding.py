"""The rule by which `pack`, `sp.pad_collate` and `columns` choose the padding of each field."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardpipes.core.arrow import arrow_module

Pad: TypeAlias = float | Mapping[Any, Any] | None

IGNORED = -100  # the default `ignore_index` of torch's losses

# A field is of one of these kinds if its name ends so.
_LABELS = ("labels", "label", "label_ids")
_ZEROS = ("mask", "masks", "weight", "weights", "token_type_ids", "position_ids", "segment_ids")
_TOKENS = re.compile(
    r"^ids$|(^|_)(token|input|output|source|target|src|tgt|trg|prompt|completion|chosen|rejected)"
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
    if name == "special_tokens_mask":  # A masked language model leaves out where this is 1.
        return 1
    return IGNORED if is_labels(name) else 0 if str(name).endswith(_ZEROS) else None


@dataclass(frozen=True)
class Padding:
    """The padding of a row, or of one of its fields at any depth."""

    option: str  # the name of the user's argument
    given: Any  # its value for this field: a number, a dict by field, or None if it has none
    name: Any = None
    fixed: int | None = None  # the value that the field's name calls for; it wins over `given`
    tokens: tuple[Any, ...] = ()  # the other fields for which `given` is meant, if there are any

    @property
    def may_be_a_token(self) -> bool:
        return isinstance(self.given, Integral) and int(self.given) > 0

    def by_field(self, fields: Mapping[Any, Any], *, packed: bool = False) -> dict[Any, "Padding"]:
        """The padding of each field of some records. `fields` has the values of all the records.

        If no name says which fields hold the tokens, all sequences of whole numbers do. In a
        `packed` document only the first of them does, as the others describe its tokens.
        """
        named = self.given if isinstance(self.given, Mapping) else {}
        if strays := [name for name in named if name not in fields]:
            raise PaddingError(f"{self.option} names {strays}, but the fields are {list(fields)}")
        shared = None if isinstance(self.given, Mapping) else self.given
        tokens: list[Any] = []
        if self.may_be_a_token:
            unfixed = (name for name in fields if _fixed_value(name) is None)
            whole = [name for name in unfixed if _holds_whole_numbers(fields[name])]
            tokens = token_fields(whole) or (whole[:1] if packed else whole)
        paddings = {}
        for name in fields:
            if name in named:
                paddings[name] = Padding(self.option, named[name], name)
            else:
                # The fields of a tuple have no names of their own.
                fixed = _fixed_value(name) if isinstance(name, str) else self.fixed
                others = () if name in tokens else tuple(tokens)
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
        if not self.tokens:
            return self.given
        if kind not in "iu":
            return 0
        for_tokens = dict.fromkeys(self.tokens, self.given)
        raise PaddingError(
            f"{self.option}={self.given} is the padding token of {self.tokens[0]!r}, and may be "
            f"wrong for {self.name!r}. Write {self.option}={for_tokens | {self.name: 0}}, or "
            f"{self.option}={for_tokens | {self.name: self.given}} if both hold tokens"
        )


def _holds_whole_numbers(column: Any) -> bool:
    """Whether each row has a sequence of whole numbers, in a list of rows or an Arrow column."""
    if hasattr(column, "null_count"):
        outer = inner = column.type
        while hasattr(inner, "value_type"):
            inner = inner.value_type
        return inner is not outer and bool(arrow_module().types.is_integer(inner))
    for row in column:
        if isinstance(row, np.ndarray | torch.Tensor) and row.ndim and len(row):
            return _kind(row) in "iu"
        if isinstance(row, list) and row:
            return all(isinstance(one, Integral) for one in row) or _holds_whole_numbers(row)
    return False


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
            convert: Any = torch.as_tensor if isinstance(array, torch.Tensor) else np.array
            filler = convert(value, dtype=array.dtype)
        is_changed = _kind(array) in "biu" and filler.item() != value
        if not (is_changed or isinstance(value, str | bytes)):
            return filler
    except (TypeError, ValueError, ArithmeticError, RuntimeError):
        pass
    raise PaddingError(
        f"{option}={value!r} does not fit its type, {array.dtype}. Give {option} a dict, with a "
        "value for each field that needs one"
    )


class Padded(NamedTuple):
    """A field of sequences, and their lengths before they were padded."""

    values: Any
    lengths: Any


def with_lengths(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Replace each `Padded` field by its values, and put its lengths under `<field>_length`."""
    result = {}
    for name, field in fields.items():
        if not isinstance(field, Padded):
            result[name] = field
        elif (key := f"{name}_length") in fields:
            raise PaddingError(f"lengths=True would replace the field {key!r}; rename that field")
        else:
            result[name], result[key] = field
    return result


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
