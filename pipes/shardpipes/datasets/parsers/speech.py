"""Audio clips. An item is where the undecoded clip was kept, its label, and what else is known."""

import re
from collections.abc import Iterator
from typing import Any

from shardpipes.datasets.split import Reading, text

_LISTS = {"valid": "validation_list.txt", "test": "testing_list.txt"}
_COMMAND = re.compile(r"([a-z]+)/(\w+)_nohash_(\d+)\.wav")
_UTTERANCE = re.compile(r".*/(\d+-\d+-\d+)\.flac")


def speech_commands(reading: Reading) -> Iterator[tuple[Any, ...]]:
    split = reading.split
    lists = {name: text(file).read().split() for name, file in reading.named([*_LISTS.values()])}
    training = split.name == "train"
    order = [] if training else lists[_LISTS[split.name]]
    listed = set(order).union(*lists.values()) if training else set(order)
    clips = {
        name: (reading.keep(stream.read()), found)
        for name, stream in reading.members()
        if (found := _COMMAND.fullmatch(name)) and (name in listed) != training
    }
    for name in sorted(clips) if training else order:
        span, found = clips[name]
        yield span, split.entry.classes.index(found[1]), found[2], int(found[3])


def librispeech(reading: Reading) -> Iterator[tuple[Any, ...]]:
    clips, transcripts = {}, {}
    for name, stream in reading.members():
        if found := _UTTERANCE.fullmatch(name):
            clips[found[1]] = reading.keep(stream.read())
        elif re.fullmatch(r".*/\d+-\d+\.trans\.txt", name):
            for line in filter(None, map(str.strip, text(stream))):
                clip, _, words = line.partition(" ")
                transcripts[clip] = words
    for clip in sorted(clips):
        yield clips[clip], transcripts[clip], *map(int, clip.split("-"))
