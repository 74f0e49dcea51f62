"""Working out a CSV file's delimiter and columns from its first lines."""

import csv
from collections import Counter
from collections.abc import Callable
from itertools import dropwhile
from typing import Any, NamedTuple

from shardpipes.formats.base import Malformed

TITLE_HINT = "If the file begins with a title or other lines above its header, pass skip_lines="
CANDIDATES = ",;\t|"
_SAMPLED_CHARACTERS = 100_000


class Layout(NamedTuple):
    """What the top of one CSV file says about how to parse its rows."""

    delimiter: str
    start: int  # the offset after the skipped lines and the header
    names: tuple[str, ...] | None = None
    spaced: bool = False  # whether a space follows each delimiter, as in "a, b, c"
    make_row: Callable[[list[str]], Any] | None = None  # applies columns= and dtypes=
    titled: bool = False  # whether a title above the header was left out


def sniff(lines: list[str], quoting: bool, header: bool) -> str:
    """Return the delimiter that fits the first lines. Raise if two fit equally well."""
    widths = {
        delimiter: list(map(len, first_rows(lines, delimiter, quoting))) for delimiter in CANDIDATES
    }
    in_first = [delimiter for delimiter, rows in widths.items() if rows and rows[0] > 1]
    regular = [delimiter for delimiter in in_first if len(set(widths[delimiter])) == 1]
    if len(regular) > 1:
        options = " or ".join(f"delimiter={delimiter!r}" for delimiter in regular)
        raise Malformed(f"more than one delimiter fits the first lines; pass {options}")
    if regular:
        return regular[0]
    if in_first and (header or any(min(widths[delimiter]) > 1 for delimiter in in_first)):
        return max(
            in_first, key=lambda delimiter: (min(widths[delimiter]) > 1, widths[delimiter][0])
        )
    for candidate, rows in widths.items():
        table = list(dropwhile(lambda width: width == 1, rows))
        if not in_first and len(table) > max(len(rows) // 2, 1) and len(set(table)) == 1:
            raise Malformed(
                f"the first line has one field, but the later ones have {table[0]}, split at "
                f"{candidate!r}. {TITLE_HINT}; if it has one column, name a delimiter="
            )
    return ","


def first_rows(
    lines: list[str], delimiter: str, quoting: bool, spaced: bool = False
) -> list[list[str]]:
    """Parse `lines` into rows. Leave out the empty rows, and stop at the first bad one."""
    rows = csv.reader(
        (line[:_SAMPLED_CHARACTERS] + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    parsed: list[list[str]] = []
    try:
        for row in rows:
            if sum(map(len, row)) + len(row) > _SAMPLED_CHARACTERS and parsed:
                break
            if any(field.strip() for field in row):
                parsed.append(row)
    except csv.Error:
        pass
    return parsed


def column_names(fields: list[str]) -> tuple[str, ...]:
    """Return the header's names, without the unnamed columns that spreadsheets add at the right."""
    fields = [field.strip() for field in fields]
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    name, uses = Counter(fields).most_common(1)[0]
    if uses > 1:
        raise ValueError(
            f"the header has {uses} columns named {name!r}. {TITLE_HINT}; "
            "otherwise rename them, or pass header=False"
        )
    return tuple(fields)
