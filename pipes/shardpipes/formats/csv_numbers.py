"""Parsing numbers as spreadsheets write them, with a decimal point or comma and grouped digits."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

MARKS = (".", ",")
# Full-width forms and the typographic minus. Not NFKC, which would make 10² into 102.
_TO_ASCII = {ord(char) + 0xFEE0: char for char in "0123456789.,+-"} | {0x2212: "-"}
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)


def _spelling(mark: str, other: str) -> re.Pattern[str]:
    """Return the pattern of a number with the decimal `mark`, where `other` may group digits."""
    grouped = rf"[1-9]\d?\d?(?P<gap>[{other}{_GROUPING}])\d{{3}}(?:(?P=gap)\d{{3}})*(?![eE])"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{mark}]?\d)(?P<whole>\d*|{grouped})"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?",
        re.ASCII,
    )


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def _readings(text: str) -> dict[str, re.Match[str]]:
    """Return the match of `text` for each decimal mark with which it is a valid number."""
    text = text.translate(_TO_ASCII)
    return {mark: parts for mark in MARKS if (parts := _SPELLINGS[mark].fullmatch(text))}


def _whole_part(parts: re.Match[str]) -> str:
    digits = parts["whole"].replace(parts["gap"], "") if parts["gap"] else parts["whole"]
    return parts["sign"] + (digits or "0")


@dataclass(frozen=True)
class Notation:
    """The decimal mark of one file, with methods that parse that file's numbers.

    The message of their ValueError continues a sentence that starts with the cell's text.
    """

    mark: str | None  # the decimal mark; None if it is unknown
    certain: bool  # whether the user gave the mark, or a number with both marks shows it

    @classmethod
    def shown_by(cls, cells: Iterable[str], others: Iterable[str], delimiter: str) -> "Notation":
        """Infer the mark from the numeric `cells` of the first rows.

        `others` are all the cells of those rows. One such as 1,2 may be a list and not a number, so
        they never choose a mark, and can only leave it unknown.
        """
        unambiguous = {cell: marks for cell in cells if len(marks := _readings(cell.strip())) == 1}
        votes = Counter(mark for marks in unambiguous.values() for mark in marks)
        if votes["."] != votes[","]:
            certain = len(votes) == 1 and any("." in cell and "," in cell for cell in unambiguous)
            return cls(votes.most_common(1)[0][0], certain)
        # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
        doubts = (list(_readings(cell.strip())) == [","] for cell in others if "," in cell)
        return cls(None if delimiter == ";" or votes or any(doubts) else ".", certain=False)

    def integer(self, text: str) -> int:
        if text.isdigit() and text.isascii():
            return int(text)
        parts = self._parts(text, int)
        if parts["exponent"]:
            raise ValueError("has an exponent, and so may have lost digits; read it as a float")
        if (parts["fraction"] or "").strip("0"):
            raise ValueError("is not a whole number; read it as a float")
        return int(_whole_part(parts))

    def real(self, text: str) -> float:
        if self.mark == "." and text.isascii() and "_" not in text:
            try:
                if math.isfinite(number := float(text)):
                    return number
            except ValueError:
                pass
        if _NOT_FINITE.fullmatch(text):
            return float(text)
        parts = self._parts(text, float)
        number = float(f"{_whole_part(parts)}.{parts['fraction'] or ''}{parts['exponent'] or ''}")
        if math.isinf(number):
            raise ValueError("is too large for a float")
        return number

    def _parts(self, text: str, dtype: type) -> re.Match[str]:
        text = text if text.isascii() else text.translate(_TO_ASCII)
        if self.mark and (parts := _SPELLINGS[self.mark].fullmatch(text)):
            # Only a certain mark may decide that 1.000 is a thousand, or the integer 1.
            plain = not parts["gap"] and (dtype is float or parts["fraction"] is None)
            if plain or self.certain:
                return parts
        readings = _readings(text)
        if not readings:
            raise ValueError(
                "is not a number. To read it, leave the column as str and convert it with .map"
            )
        mark, parts = readings.popitem()
        if readings and ("." in text or "," in text):
            raise ValueError(
                "may have a decimal mark or a thousands separator; say which mark the file's "
                "decimals have, with decimal='.' or decimal=','"
            )
        if not readings and self.mark not in (None, mark):
            raise ValueError(
                f"is a number only with decimal={mark!r}, but the file's decimal mark is taken "
                f"to be {self.mark!r}, as decimal= or else its first lines decide"
            )
        return parts
