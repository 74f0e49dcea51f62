"""`read_csv`'s `columns=` and `dtypes=`: selecting a row's cells and converting their types."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeAlias

from shardpipes import checks
from shardpipes.formats.base import Malformed
from shardpipes.formats.csv_layout import TITLE_HINT, Layout
from shardpipes.formats.csv_numbers import MARKS, Notation

Column: TypeAlias = str | int  # a name, or a position where there is no header

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_runs_into_a_delimiter = re.compile(r"\d+[;\t|]").match
_follows_a_delimiter = re.compile(r"[;\t|] *[+-]?[\d.]+$").search


@dataclass(frozen=True)
class Selection:
    """The checked `columns`, `dtypes` and `decimal` arguments of `read_csv`.

    They don't change where records are, so counts and indexes are valid for any selection.
    """

    columns: tuple[Column, ...] | None
    dtypes: tuple[tuple[Column, type], ...]
    decimal: str | None

    @classmethod
    def of(cls, columns: Any, dtypes: Any, decimal: Any, header: bool) -> "Selection | None":
        """Check the arguments. Return None if they select and convert nothing."""
        checks.choice("decimal", decimal, (None, *MARKS))
        if dtypes is not None and not isinstance(dtypes, Mapping):
            raise TypeError(f"dtypes must be a dict, as in {{'age': int}}, not {dtypes!r}")
        if columns is not None:
            columns = _checked_columns(columns, header)
        typed = {_checked("dtypes", key, header): dtype for key, dtype in (dtypes or {}).items()}
        for column, dtype in typed.items():
            if not any(dtype is known for known in (int, float, bool, str)):
                raise TypeError(
                    f"dtypes[{column!r}] must be int, float, bool or str, not {dtype!r}; "
                    "convert to other types with .map"
                )
            if columns is not None and column not in columns:
                raise ValueError(f"dtypes names {column!r}, which columns= leaves out")
        if decimal is not None and not {int, float} & {*typed.values()}:
            raise ValueError("decimal= is for the columns that dtypes= makes int or float")
        return cls(columns, tuple(typed.items()), decimal) if columns or typed else None

    def row_maker(self, layout: Layout, top: list[list[str]]) -> "RowMaker":
        """Return the `RowMaker` for a file. `top` has its first rows, including any header."""
        wanted = self.columns or tuple(dict(self.dtypes))
        names = layout.names and _respelled(layout.names, wanted)
        rows = top[1:] if names else top
        positions = {column: _position(column, names) for column in wanted}
        numeric = [positions[column] for column, dtype in self.dtypes if dtype in (int, float)]
        cells = (row[position] for row in rows for position in numeric if position < len(row))
        notation = (
            Notation(self.decimal, certain=True)
            if self.decimal
            else Notation.shown_by(cells, chain.from_iterable(rows), layout.delimiter)
        )
        usual_fields = None
        if top and numeric and layout.delimiter == ",":
            if names:
                usual_fields = max(map(len, top[: 2 if self.decimal == "." else 1]))
            elif self.decimal != ".":
                _check_commas_are_quoted(rows, numeric, self.decimal)
                usual_fields = min(map(len, rows))
        readers = {int: notation.integer, float: notation.real, bool: _truth, str: None}
        return RowMaker(
            tuple((positions[column], column, readers[dtype]) for column, dtype in self.dtypes),
            None if self.columns is None else tuple(positions[column] for column in self.columns),
            names if names is None or self.columns is None else self.columns,
            max(positions.values()) + 1,
            usual_fields,
        )


@dataclass(frozen=True)
class RowMaker:
    """A function that turns the fields of one file's rows into samples."""

    # The position, name and parser of each column in `dtypes`. The parser of str is None.
    typed: tuple[tuple[int, Column, Callable[[str], Any] | None], ...]
    kept: tuple[int, ...] | None  # the positions of `columns`; None keeps all
    keys: Sequence[Column] | None  # the keys of the row's dict; None makes a list
    least_fields: int
    # The normal row width, if an unquoted comma in a number could be mistaken for a delimiter.
    usual_fields: int | None

    def __call__(self, fields: list[Any]) -> Any:
        if len(fields) < self.least_fields:
            raise ValueError(
                f"the row has {len(fields)} fields, and so no column {self.least_fields - 1}"
            )
        if self.usual_fields and len(fields) > self.usual_fields:
            self._check_no_number_is_split(fields)
        for position, column, read in self.typed:
            if read is None:
                fields[position] = fields[position] or None
                continue
            try:
                fields[position] = read(text) if (text := fields[position].strip()) else None
            except ValueError as error:
                raise ValueError(f"column {column!r}: {reprlib.repr(text)} {error}") from None
        if self.kept is not None:
            fields = [fields[position] for position in self.kept]
        return fields if self.keys is None else dict(zip(self.keys, fields, strict=False))

    def _check_no_number_is_split(self, fields: list[str]) -> None:
        if number := _split_number(fields):
            unless = "all rows just end in a comma" if self.keys else "rows just differ in length"
            raise ValueError(
                f"the row has {len(fields)} fields, and an early one has {self.usual_fields}, so "
                f"{number} may be one number that lacks its quotes. If {unless}, pass decimal='.'"
            )


def _split_number(fields: list[str]) -> str | None:
    """Return the first two adjacent fields that may be one number cut at its comma, quoted."""
    for before, after in pairwise(fields):
        if before[-1:].isdigit() and after[:1].isdigit():
            return reprlib.repr(f"{before},{after}")
    return None


def _check_commas_are_quoted(rows: list[list[str]], numeric: list[int], mark: str | None) -> None:
    """Raise if a numeric cell of a file without a header may have been split at a decimal comma.

    With no header to give the row width, only quotes tell that comma from a delimiter.
    """
    cells = [(row, position) for row in rows for position in numeric if position < len(row)]
    if any("," in row[position] for row, position in cells):
        return
    for row, position in cells:
        before, after = row[max(position - 1, 0) : position + 1], row[position : position + 2]
        number = _split_number(after)
        if not (number and (mark or _runs_into_a_delimiter(after[1]))):
            number = _split_number(before) if _follows_a_delimiter(before[0]) else None
        if number:
            raise Malformed(
                f"{number} may be one number or two cells. If commas are decimal marks, name "
                "another delimiter, as with delimiter=';'; if they separate cells, pass decimal='.'"
            )


def _truth(text: str) -> bool:
    if (truth := _TRUTHS.get(text.lower())) is None:
        raise ValueError(f"is not a bool, which is one of {', '.join(_TRUTHS)}")
    return truth


def _respelled(names: tuple[str, ...], wanted: tuple[Column, ...]) -> tuple[str, ...]:
    """Return the header in the user's spelling: AGE becomes age, if no other column matches age."""
    uses = Counter(name.casefold() for name in names)
    asked = {key: str(column) for column in wanted if uses[key := str(column).casefold()] == 1}
    return tuple(name if name in wanted else asked.get(name.casefold(), name) for name in names)


def _position(column: Column, names: tuple[str, ...] | None) -> int:
    if names is None:
        return int(column)
    if column not in names:
        listed = ", ".join(map(repr, names[:40])) + ", ..." * (len(names) > 40)
        raise ValueError(f"there is no column {column!r}; the header has {listed}. {TITLE_HINT}")
    return names.index(column)


def _checked_columns(columns: Any, header: bool) -> tuple[Column, ...]:
    # A set would give each process its own order.
    if isinstance(columns, str | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"columns must be a list, as in ['age'], not {reprlib.repr(columns)}")
    checked = tuple(_checked("columns", column, header) for column in columns)
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"columns must name some columns, each once, not {list(checked)}")
    return checked


def _checked(argument: str, column: Any, header: bool) -> Column:
    if not header:
        return checks.integer(f"with header=False, a column in {argument}", column, 0)
    if not isinstance(column, str):
        raise TypeError(
            f"{argument} takes the header's names, not {column!r}; positions need header=False"
        )
    return str(column)
