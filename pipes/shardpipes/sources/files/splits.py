"""Recognising a folder that holds several splits, such as `train-*` and `test-*`."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shardpipes.errors import DataError
from shardpipes.storage.compression import strip_compression
from shardpipes.storage.files import File, Folder, shared_suffix

# The words for each split, in the order in which an error prefers to show them.
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "dev",
    "test": "test",
    "testing": "test",
    "eval": "eval",
    "evaluation": "eval",
}
_STEMS = ("train", "val", "dev", "test")  # each of those words contains one
_HASH = re.compile(r"(?<![a-zA-Z0-9])(?=[a-f]*\d)[0-9a-f]{8,}(?![a-zA-Z0-9])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBERING = ("of", "part", "shard", "chunk")


class _Mention(NamedTuple):
    """A split's word in the name of a file or folder, with the other words around it."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    start: str  # the name up to the word's end


class SeveralSplits(DataError):
    """A folder that a reader was given holds more than one split."""


def check_one_split(folder: Folder) -> None:
    """Raise if two names at one depth below `folder` differ only in their split and their numbers.

    So `mnist_train.csv` and `mnist_test.csv` are two splits, and `train_times.csv` and
    `test_scores.csv` are not. Nor are partitions such as `split=train`.
    """
    text = "\n".join(file.url[len(folder.url) :] for file in folder.data).lower()
    if sum(stem in text for stem in _STEMS) < 2 and "eval" not in text:
        return
    mentions = cache(lambda name, is_file: list(_mentions(name, is_file)))
    groups: dict[tuple[int, tuple[str, ...]], dict[_Mention, list[File]]] = defaultdict(dict)
    for file in folder.data:
        # Without their numbers, the names of many shards are equal, and are examined once.
        names = re.sub(r"\d+", "0", _HASH.sub("0", folder.path_of(file))).split("/")
        for depth, name in enumerate(names):
            if "=" in name and mentions(name.partition("=")[2], False):
                break
            for mention in mentions(name, depth == len(names) - 1):
                groups[depth, mention.before].setdefault(mention, []).append(file)
    for (depth, _), files in sorted(groups.items()):
        if pair := _two_splits(list(files)):
            one, other = sorted(pair, key=lambda mention: list(SPLIT_WORDS).index(mention.split))
            raise _error(folder, depth, one.start, files[one], files[other][0])


def _two_splits(mentions: list[_Mention]) -> tuple[_Mention, _Mention] | None:
    """Find two splits with the same words after them, or with none after one of them."""
    by_ending: dict[tuple[str, ...], dict[str, _Mention]] = defaultdict(dict)
    for mention in mentions:
        by_ending[mention.after].setdefault(mention.split, mention)
    for mention in mentions:
        for other in (*by_ending[mention.after].values(), *by_ending[()].values()):
            if other.split != mention.split:
                return mention, other
    return None


def _mentions(name: str, is_file: bool) -> Iterator[_Mention]:
    if is_file:
        stem, suffix = os.path.splitext(name := strip_compression(name))
        name = name if suffix[1:].lower() in SPLIT_WORDS else stem  # as in `reviews.train`
    matches = [
        match
        for match in _WORD.finditer(name)
        if len(match[0]) > 1 and match[0].lower() not in _NUMBERING
    ]
    words = tuple(match[0].lower() for match in matches)
    for index, (word, match) in enumerate(zip(words, matches, strict=True)):
        if word in SPLIT_WORDS:
            yield _Mention(
                SPLIT_WORDS[word], words[:index], words[index + 1 :], name[: match.end()]
            )


def _error(folder: Folder, depth: int, start: str, files: list[File], other: File) -> DataError:
    """Return the error for a split's `files`, whose names at `depth` begin with `start`."""
    paths = [folder.path_of(file).split("/") for file in files]
    levels = [{path[level] for path in paths} for level in range(depth + 1)]
    parts = [glob.escape(min(names)) if len(names) == 1 else "*" for names in levels[:-1]]
    # The numbers in `start` are all 0. Show the real ones if the names share them.
    shared = os.path.commonprefix(list(levels[-1]))  # noqa: RUF071
    literal = re.match(re.escape(start).replace("0", r"\d+") + "[-_]?", shared)
    start = glob.escape(literal[0]) if literal else glob.escape(start).replace("0", "*")
    if len(paths[0]) == depth + 1:
        parts.append(f"{start}*{shared_suffix(files)}")
    else:
        parts.append(glob.escape(min(levels[-1])) if len(levels[-1]) == 1 else f"{start}*")
        parts.append(folder.pattern_of(files, depth + 1))
    return SeveralSplits(
        f"the folder {folder} holds several splits, as in {folder.path_of(files[0])} and "
        f"{folder.path_of(other)}, so held-out samples could be trained on. Read one with a glob "
        f"such as {folder.glob('/'.join(parts))}, or all as one with "
        f"{folder.glob(folder.pattern_of(folder.data))}. For a folder in the layout of the Hugging "
        "Face Hub, sp.datasets.load(folder, split=...) finds the files of a split."
    )
