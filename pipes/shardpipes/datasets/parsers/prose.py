"""Lines, tagged sentences, reviews, questions and news stories."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from shardpipes.datasets.split import Reading, text

_SENTENCE_ENDS = (*".!?'\")`", "\N{RIGHT SINGLE QUOTATION MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}")
_HIGHLIGHT = "@highlight"


def lines(reading: Reading) -> Iterator[str]:
    return (line.removesuffix("\n") for line in reading.lines())


def stripped_lines(reading: Reading) -> Iterator[str]:
    return map(str.strip, reading.lines())


def conll(reading: Reading, separator: str = " ") -> Iterator[list[list[str]]]:
    for filled, sentence in groupby(stripped_lines(reading), bool):
        if filled:
            yield list(map(list, zip(*(row.split(separator) for row in sentence), strict=True)))


def imdb(reading: Reading) -> list[tuple[int, str]]:
    path = re.compile(rf"aclImdb/{reading.split.name}/(neg|pos)/\d+_\d+\.txt")
    reviews = [
        (1 if found[1] == "neg" else 2, stream.read().decode(errors="ignore").rstrip("\r\n"))
        for name, stream in reading.members()
        if (found := path.fullmatch(name))
    ]
    return sorted(reviews, key=lambda review: review[0])


def squad(reading: Reading) -> Iterator[tuple[Any, ...]]:
    for article in json.loads("".join(reading.lines()))["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                answers = question["answers"] or [{"text": "", "answer_start": -1}]
                yield (
                    paragraph["context"],
                    question["question"],
                    [answer["text"] for answer in answers],
                    [answer["answer_start"] for answer in answers],
                )


def stories(reading: Reading) -> Iterator[tuple[str, str]]:
    wanted = {
        f"{hashlib.sha1(url.strip().encode(), usedforsecurity=False).hexdigest()}.story"
        for url in reading.lines("list")
    }
    for role in ("cnn", "dailymail"):
        for name, stream in reading.members(role):
            if name.rpartition("/")[2] in wanted:
                yield _story(text(stream))


def _story(lines: Iterable[str]) -> tuple[str, str]:
    article: list[str] = []
    abstract: list[str] = []
    current = article
    for line in filter(None, map(str.strip, lines)):
        if line.startswith(_HIGHLIGHT):
            current = abstract
        else:
            current.append(
                line if _HIGHLIGHT in line or line.endswith(_SENTENCE_ENDS) else f"{line} ."
            )
    return " ".join(article), " ".join(abstract)
