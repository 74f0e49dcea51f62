"""Parsers of audio clips. An item is a clip's offsets in the record file, a label and details."""

import re
from collections.abc import Iterator
from typing import Any

from shardpipes.datasets.split import ParserInput, text

_LISTS = {"valid": "validation_list.txt", "test": "testing_list.txt"}
_COMMAND = re.compile(r"([a-z]+)/(\w+)_nohash_(\d+)\.wav")
_UTTERANCE = re.compile(r".*/(\d+-\d+-\d+)\.flac")


def speech_commands(inputs: ParserInput) -> Iterator[tuple[Any, ...]]:
    """Yield (clip offsets, label, speaker, utterance number).

    The training split is all the clips that are in neither the validation nor the test list.
    """
    split = inputs.split
    lists = {name: text(file).read().split() for name, file in inputs.named([*_LISTS.values()])}
    training = split.name == "train"
    order = [] if training else lists[_LISTS[split.name]]
    listed = set(order).union(*lists.values()) if training else set(order)
    clips = {
        name: (inputs.store_blob(stream.read()), match)
        for name, stream in inputs.members()
        if (match := _COMMAND.fullmatch(name)) and (name in listed) != training
    }
    for name in sorted(clips) if training else order:
        span, match = clips[name]
        yield span, split.entry.classes.index(match[1]), match[2], int(match[3])


def librispeech(inputs: ParserInput) -> Iterator[tuple[Any, ...]]:
    """Yield (clip offsets, transcript, speaker, chapter, utterance number)."""
    clips, transcripts = {}, {}
    for name, stream in inputs.members():
        if match := _UTTERANCE.fullmatch(name):
            clips[match[1]] = inputs.store_blob(stream.read())
        elif re.fullmatch(r".*/\d+-\d+\.trans\.txt", name):
            for line in filter(None, map(str.strip, text(stream))):
                clip, _, words = line.partition(" ")
                transcripts[clip] = words
    for clip in sorted(clips):
        yield clips[clip], transcripts[clip], *map(int, clip.split("-"))
