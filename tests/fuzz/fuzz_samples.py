"""These are the samples that random pipes carry, and the functions that their stages are given.

A sample is an int, its key, which the model predicts. It may have notes, such as a random draw,
which the model can't predict but which must survive a resume. An item is a sample or a list.
"""

import io
from collections import Counter
from dataclasses import dataclass
from functools import cache, reduce

import av
import numpy as np
import soundfile
from tokenizers import Tokenizer, models

import shardpipes as sp
from shardpipes.core.graph import expands_by_count, sources, walk
from shardpipes.core.run import Run
from shardpipes.datapipes.iter import IterableWrapper, IterDataPipe

CALLS = Counter()
NEAR = [0, -2, 1]
TOKENIZER = Tokenizer(models.BPE({chr(code): code for code in range(128)} | {"<eos>": 128}, []))


@dataclass(frozen=True)
class Noted:
    """A sample that has notes."""

    key: int
    notes: tuple

    def __repr__(self):
        return f"{self.key}{list(self.notes)}"


def sample(key, notes):
    return Noted(key, notes) if notes else key


def tidy(item):
    """Turn whatever a source, a zip or a collate made into samples in nested lists."""
    if isinstance(item, int | Noted):
        return item
    if isinstance(item, list):
        return [tidy(inner) for inner in item]
    if isinstance(item, dict) and "position_ids" in item:  # This is a window, or a batch of them.
        ids, places = item["input_ids"], item["position_ids"]
        assert (ids[..., 0] == ids[..., 1]).all()
        assert (places[..., 1] == 1).all()
        return ids[..., 0].tolist()
    if isinstance(item, dict) and "near" in item:
        assert (
            own_row({"id": item["near"], "id_is_pad": item["near_is_pad"]}) == item["id"].tolist()
        )
    if isinstance(item, dict):
        return tidy(item["id"] if "id" in item else item["cls"])
    if isinstance(item, tuple):
        partners = [tidy(inner) for inner in item]
        return sample(paired(*map(key_of, partners)), sum(map(notes_of, partners), ()))
    return int(item) if isinstance(item, str | bytes) else item.tolist()


def in_episodes(keys):
    ids = np.array(keys, dtype=int)
    return {"id": ids, "near": ids, "episode": ids // 5}


def own_row(window):
    """Check a window over `NEAR` of consecutive keys, or a batch of them, and return its key."""
    ids, is_pad = np.asarray(window["id"]), np.asarray(window["id_is_pad"])
    assert ((ids != ids[..., :1] + NEAR) == is_pad).all()
    return ids[..., 0].tolist()


def first_token(window):
    key = int(window[0])
    assert window.tolist() == [key, key, key + 1]
    return key


def leaves(item):
    return [leaf for inner in item for leaf in leaves(inner)] if isinstance(item, list) else [item]


def key_of(item):
    first = leaves(tidy(item))[0]
    return first.key if isinstance(first, Noted) else first


def notes_of(leaf):
    return leaf.notes if isinstance(leaf, Noted) else ()


def each(fn, item):
    item = tidy(item)
    return [each(fn, inner) for inner in item] if isinstance(item, list) else fn(item)


def noted(item, note):
    return each(lambda leaf: Noted(key_of(leaf), (*notes_of(leaf), note)), item)


def paired(*keys):
    return reduce(lambda left, right: left * 10_000 + right, keys)


def same(item):
    return item


def metered(meter, item):
    CALLS[meter] += 1
    return item


def shifted(item):
    return each(lambda leaf: sample(key_of(leaf) + 100, notes_of(leaf)), item)


def shifted_list(items):
    return [shifted(item) for item in items]


def with_draw(item, rng):
    return noted(item, int(rng.integers(1 << 30)))


def with_image(item):
    return {"id": item, "pgm": b"P5 16 16 255 " + bytes(range(256))}


def with_pixels(row):
    return noted(row["id"], int(row["pgm"].sum()))


@cache
def _sound():
    soundfile.write(file := io.BytesIO(), np.zeros((800, 2)), 8000, format="WAV")
    return file.getvalue()


def with_audio(item):
    """A row with a segment, or for a batch, a list of such rows."""
    clip = {"bytes": _sound(), "offset": 0.05, "duration": 0.01}
    if isinstance(item, list):
        return [{"id": one, "clip": clip} for one in item]
    return {"id": item, "clip": clip}


def without_audio(row):
    if isinstance(row, list):
        return list(map(without_audio, row))
    assert row["clip"][0].shape == (1, 40)
    return row["id"]


@cache
def _video():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, {"threads": "1"}, width=16, height=16)
        for grey in range(0, 240, 30):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), grey, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def with_video(item):
    return {"id": item, "mp4": _video()}


def with_frames(row):
    return noted(row["id"], int(row["mp4"].sum()))


def weight_at(place):
    return (place + 1) % 3


def sampled(pipe, count):
    try:
        size = len(pipe)
    except TypeError:
        size = 1  # The pipe has no length, and `sample` is left to refuse it.
    return pipe.sample(list(map(weight_at, range(size))), count)


def batched_by(pipe, budget, max_size):
    """The lengths are made up, as the model only follows which samples come."""
    size = sum(source.view(Run()).length for source in sources(pipe._graph))
    for expand in filter(expands_by_count, walk(pipe._graph)):
        size += int(expand.counts.numbers.sum()) - expand.counts.size
    return pipe.batch_by([1 + place * place % 5 / 2 for place in range(size)], budget, max_size)


def clashing(item):
    """The two keys of an item for `batch(unique=)`."""
    key = key_of(tidy(item))
    return {key % 11, key // 3}


def checked_distinct(batch):
    keys = [key for item in batch for key in clashing(item)]
    assert len(keys) == len(set(keys)), batch
    return batch


def count_at(place):
    return (place + 2) % 4


def piece(item, k):
    return sample(key_of(item) * 10 + k, notes_of(tidy(item)))


def expanded_by_counts(pipe):
    size = sources(pipe._graph)[0].view(Run()).length
    return pipe.expand(list(map(count_at, range(size))), piece)


def first_two_pieces(item):
    return pieces(item)[:2]


def at_most_two_pieces(item):
    return pieces(item) if length(item) <= 2 else []


def as_text(item):
    return {"text": str(key_of(item)), "id": item}


def as_text_or_none(item):
    return {"text": str(key_of(item)) if most(item) else None, "id": item}


def checked_tokens(row):
    assert row["input_ids"] == [*str(key_of(row["id"])).encode(), 128]
    return row["id"]


def with_number(pair):
    return noted(pair[1], pair[0])


def only_number(pair):
    return pair[0]


def as_row(item):
    return {"id": item}


def ids(columns):
    return columns["id"].tolist()


def parity(item):
    return key_of(item) % 2


def most(item):
    return key_of(item) % 5 != 0


def late(item):
    """As a filter, this empties whole files, and with them whole shares."""
    return key_of(item) % 100 >= 6


def most_or_raise(item):
    if not most(item):
        raise KeyError(item)
    return item


def length(item):
    return key_of(item) % 3 + 1


def length_or_rare(item):
    """As a key of `groupby`, this leaves a few items in the buffer until the epoch ends."""
    return 0 if key_of(item) % 100 == 1 else length(item)


def pieces(item):
    return [key_of(item) * 10 + piece for piece in range(length(item))]


def pieces_or_none(item):
    return pieces(item)[1:]


def as_fields(item):
    return {"input_ids": pieces(item), "labels": pieces(item)}


def unpadded(row):
    learned = row["labels"] != -100
    assert (row["labels"] == row["input_ids"])[learned].all()
    assert (learned | (row["input_ids"] == -1) | (row.get("position_ids") == 0)).all()
    return without_filler(row["input_ids"])


def without_filler(tokens):
    return tokens[tokens != -1].tolist()


def overlapping(pipe, size, overlap):
    """Pack with an overlap, and then cut the overlap off, so that each piece comes once.

    Each document starts with filler, so a consumer's first row loses no piece to the cut. The rows
    are long enough that none is only filler.
    """
    documents = pipe.map(lambda item: [-1] * overlap + pieces(item))
    rows = documents.pack(2 * overlap + size, overlap=overlap)
    return rows.map(lambda row: without_filler(row[overlap:]))


def by_length(items):
    return sorted(items, key=length)


def swapping_neighbours(items):
    for first in items:
        yield from [item for item in (next(items, None), first) if item is not None]


class Tally(sp.ResumableStage):
    """A stage that notes on each item how many it has seen, and keeps that in its state."""

    def process(self, items, state):
        for item in items:
            state["seen"] = state.get("seen", 0) + 1
            yield noted(item, state["seen"])


def rejoined(pipes):
    return pipes[0].concat(*pipes[1:])


dialect, FileLister = IterableWrapper, sp.datapipes.iter.FileLister


def class_of(sample):
    return sample[".cls"]


class Replaying(IterDataPipe):
    """A DataPipe with no state of its own, which a resume must replay."""

    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        yield from self.keys


class Swapping(IterDataPipe):
    """A DataPipe that swaps neighbours, and holds items in an attribute as users' often do."""

    def __init__(self, source):
        self.source, self.held = source, []

    def __iter__(self):
        for item in self.source:
            self.held.append(item)
            if len(self.held) == 2:
                yield self.held.pop()
                yield self.held.pop()
        while self.held:
            yield self.held.pop()
