"""Finding a title that an empty row sets apart from the header of a CSV file.

Lines are a title only if the first of them can't be the header of the rows below, so a file that
merely has an empty row keeps all its rows.
"""

import re

from shardpipes.formats.csv_layout import CANDIDATES, first_rows

MOST_TITLE_ROWS = 5
_is_number = re.compile(r"\s*[+-]?\d[\d.,]*\s*").fullmatch


def title_lines(lines: list[str], delimiter: str | None, quoting: bool) -> int:
    """Return how many of a file's first `lines` are a title and empty rows, or 0 for no title."""
    candidates = delimiter or CANDIDATES
    filled = [number for number, line in enumerate(lines) if line.strip(f' \t"{candidates}')]
    for number in filled[1 : MOST_TITLE_ROWS + 1]:
        if number - 1 in filled:
            continue
        above, empty_row = lines[filled[0] : number], lines[number - 1]
        readings = [
            (one, first_rows(above, one, quoting), first_rows(lines[number:], one, quoting))
            for one in candidates
        ]
        for _, title, table in readings:
            if title and table and _width(title[0]) > 1 and _fits(table[0], _width(title[0])):
                return 0
        for candidate, title, table in readings:
            # A delimiter may be plain text in a file of one column. A comma seldom is, unless
            # there is only one line to show it.
            certain = candidate == delimiter or candidate in empty_row
            certain |= candidate == "," and len(table) > 1
            if table and _is_title(title, table[0]) and _is_table(table, certain):
                return number
    return 0


def _width(row: list[str]) -> int:
    """Count the cells of a row, without the empty ones at its right."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)


def _fits(row: list[str], columns: int) -> bool:
    return _width(row) <= columns <= len(row)


def _is_title(rows: list[list[str]], header: list[str]) -> bool:
    """Whether `rows` are text that is narrower than `header`, and not a table of their own."""
    names = [name for name in header if name.strip()]
    numbers = sum(bool(_is_number(name)) for name in names)
    if (
        len(names) < 2
        or numbers == len(names)
        or any(_width(row) >= _width(header) for row in rows)
    ):
        return False
    # One line may be cut at a delimiter, as "Sales, 2024" is. That could also be a header above
    # rows that are too long, so the line below must then have no number.
    cut = sum(sum(bool(cell.strip()) for cell in row) > 1 for row in rows)
    return cut == 0 or (cut == 1 and not numbers)


def _is_table(table: list[list[str]], certain: bool) -> bool:
    """Whether the rows fit their header: most if the delimiter is `certain`, and otherwise all."""
    header, *rows = table
    fitting = sum(_fits(row, _width(header)) for row in rows)
    return 2 * fitting >= len(rows) if certain else 0 < fitting == len(rows)
