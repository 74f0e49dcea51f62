"""Pairs of files that hold the same sentences in two languages."""

import re
from collections.abc import Callable
from typing import IO
from xml.etree import ElementTree

from shardpipes.datasets.split import Reading, text

_TALK_TAG = re.compile("<(url|keywords|talkid|description|reviewer|translator|title|speaker|/?doc)")


def _paired(
    reading: Reading, names: list[str], parse: Callable[[IO[bytes]], list[str]], nested: str = ""
) -> list[tuple[str, str]]:
    sides = {name: parse(stream) for name, stream in reading.named(names, nested=nested)}
    source, target = (sides[name] for name in names)
    if len(source) != len(target):
        raise ValueError(f"{names[0]} has {len(source)} lines, but {names[1]} has {len(target)}")
    return list(zip(source, target, strict=True))


def parallel(reading: Reading) -> list[tuple[str, str]]:
    split = reading.split
    names = [f"{split.entry.members[split.name]}.{language}" for language in split.languages]
    pairs = _paired(reading, names, lambda file: [line.removesuffix("\n") for line in text(file)])
    return pairs[:-1] if pairs[-1:] == [("", "")] else pairs


def iwslt(reading: Reading) -> list[tuple[str, str]]:
    split = reading.split
    pair, year = "-".join(split.languages), split.dataset[-2:]
    nested = f"{pair}.tgz" if year == "16" else "DeEnItNlRo-DeEnItNlRo.tgz"
    if split.name == "train":
        names = [f"train.tags.{pair}.{language}" for language in split.languages]
        return _paired(reading, names, _spoken, nested)
    stem = f"IWSLT{year}.TED.{split.evaluation_set}.{pair}"
    names = [f"{stem}.{language}.xml" for language in split.languages]
    return _paired(reading, names, _segments, nested)


def _spoken(stream: IO[bytes]) -> list[str]:
    return [f"{line.strip()}\n" for line in text(stream) if not _TALK_TAG.search(line)]


def _segments(stream: IO[bytes]) -> list[str]:
    segments = ElementTree.parse(stream).getroot()[0].iterfind("doc/seg")
    return [f"{(segment.text or '').strip()}\n" for segment in segments]
