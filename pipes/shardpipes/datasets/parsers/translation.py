"""Parsers of pairs of files that hold the same sentences in two languages."""

import re
from collections.abc import Callable
from typing import IO
from xml.etree import ElementTree

from shardpipes.datasets.split import ParserInput, text

_TALK_TAG = re.compile("<(url|keywords|talkid|description|reviewer|translator|title|speaker|/?doc)")


def _paired(
    inputs: ParserInput, names: list[str], parse: Callable[[IO[bytes]], list[str]], nested: str = ""
) -> list[tuple[str, str]]:
    """Parse the source and the target member in `names`, and pair their sentences."""
    sides = {name: parse(stream) for name, stream in inputs.named(names, nested=nested)}
    source, target = (sides[name] for name in names)
    if len(source) != len(target):
        raise ValueError(f"{names[0]} has {len(source)} lines, but {names[1]} has {len(target)}")
    return list(zip(source, target, strict=True))


def parallel(inputs: ParserInput) -> list[tuple[str, str]]:
    """Return the pairs of lines of two plain text files."""
    split = inputs.split
    names = [f"{split.entry.members[split.name]}.{language}" for language in split.languages]
    pairs = _paired(inputs, names, lambda file: [line.removesuffix("\n") for line in text(file)])
    return pairs[:-1] if pairs[-1:] == [("", "")] else pairs


def iwslt(inputs: ParserInput) -> list[tuple[str, str]]:
    """Return the sentence pairs of a split of IWSLT 2016 or 2017, from its nested archive."""
    split = inputs.split
    pair, year = "-".join(split.languages), split.dataset[-2:]
    nested = f"{pair}.tgz" if year == "16" else "DeEnItNlRo-DeEnItNlRo.tgz"
    if split.name == "train":
        names = [f"train.tags.{pair}.{language}" for language in split.languages]
        return _paired(inputs, names, _spoken, nested)
    stem = f"IWSLT{year}.TED.{split.evaluation_set}.{pair}"
    names = [f"{stem}.{language}.xml" for language in split.languages]
    return _paired(inputs, names, _segments, nested)


def _spoken(stream: IO[bytes]) -> list[str]:
    """Return the lines of a training file, without those that hold a talk's metadata."""
    return [f"{line.strip()}\n" for line in text(stream) if not _TALK_TAG.search(line)]


def _segments(stream: IO[bytes]) -> list[str]:
    """Return the sentences of an evaluation set's XML file."""
    segments = ElementTree.parse(stream).getroot()[0].iterfind("doc/seg")
    return [f"{(segment.text or '').strip()}\n" for segment in segments]
