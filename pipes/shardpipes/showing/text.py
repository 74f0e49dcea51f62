"""Turning users' values into short text, without control characters."""

import reprlib
from itertools import islice
from typing import Any


def printable(text: str) -> str:
    r"""`text` with its control characters escaped, including line ends and direction marks.

    >>> print(printable("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def clipped(text: str, most: int) -> str:
    """Shorten `text` to at most `most` characters, by replacing its middle with dots."""
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


def with_noun(number: int, noun: str) -> str:
    """A number with its noun, such as "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


class Brief(reprlib.Repr):
    """A `reprlib.Repr` that keeps a dict's order, and reads only the ends of long bytes."""

    def __init__(self, characters: int, members: int) -> None:
        super().__init__()
        self.maxstring = self.maxother = characters
        self.maxdict = self.maxlist = self.maxtuple = members
        self.maxlevel = 3

    def repr_bytes(self, value: Any, level: int) -> str:
        return self.repr_str(value, level)

    def repr_dict(self, value: dict[Any, Any], level: int) -> str:
        shown = [
            f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}"
            for key, item in islice(value.items(), self.maxdict if level > 0 else 0)
        ]
        return "{" + ", ".join(shown + ["..."] * (len(shown) < len(value))) + "}"
