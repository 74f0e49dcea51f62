"""Parsers of lines, tagged sentences, reviews, questions and news stories."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from shardpipes.datasets.split import ParserInput, text

_SENTENCE_ENDS = (*".!?'\")`", "\N{RIGHT SINGLE QUOTATION MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}")
_HIGHLIGHT = "@highlight"


def lines(inputs: ParserInput) -> Iterator[str]:
    return (line.removesuffix("\n") for line in inputs.lines())


def stripped_lines(inputs: ParserInput) -> Iterator[str]:
    return map(str.strip, inputs.lines())


def conll(inputs: ParserInput, separator: str = " ") -> Iterator[list[list[str]]]:
    """Yield each sentence as a list of its columns, such as its words and their tags."""
    for filled, sentence in groupby(stripped_lines(inputs), bool):
        if filled:
            yield list(map(list, zip(*(row.split(separator) for row in sentence), strict=True)))


def imdb(inputs: ParserInput) -> list[tuple[int, str]]:
    """Return (label, review), with the negative reviews (1) before the positive (2)."""
    path = re.compile(rf"aclImdb/{inputs.split.name}/(neg|pos)/\d+_\d+\.txt")
    reviews = [
        (1 if match[1] == "neg" else 2, stream.read().decode(errors="ignore").rstrip("\r\n"))
        for name, stream in inputs.members()
        if (match := path.fullmatch(name))
    ]
    return sorted(reviews, key=lambda review: review[0])


def squad(inputs: ParserInput) -> Iterator[tuple[Any, ...]]:
    """Yield (context, question, answers, answer offsets). No answer is [""] and [-1]."""
    for article in json.loads("".join(inputs.lines()))["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                answers = question["answers"] or [{"text": "", "answer_start": -1}]
                yield (
                    paragraph["context"],
                    question["question"],
                    [answer["text"] for answer in answers],
                    [answer["answer_start"] for answer in answers],
                )


def stories(inputs: ParserInput) -> Iterator[tuple[str, str]]:
    """Yield (article, abstract) for the CNN and Daily Mail stories in the split's URL list."""
    wanted = {
        f"{hashlib.sha1(url.strip().encode(), usedforsecurity=False).hexdigest()}.story"
        for url in inputs.lines("list")
    }
    for role in ("cnn", "dailymail"):
        for name, stream in inputs.members(role):
            if name.rpartition("/")[2] in wanted:
                yield _story(text(stream))


def _story(lines: Iterable[str]) -> tuple[str, str]:
    """Split a story into its article and its highlights, and end each line as a sentence."""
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
