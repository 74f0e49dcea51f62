"""Working out which source samples each item was made from.

This follows the objects that really go into and come out of each stage, and does not rely on a
stage's own bookkeeping. So it can catch a stage that is wrong.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from hashlib import blake2b
from itertools import chain, count, pairwise
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import torch

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.stages.packing.documents import is_empty


class Origin(NamedTuple):
    """One source sample that an item was made from."""

    # The source's number, and the sample's position or, in a stream, its digest. A stage that makes
    # several outputs from one sample appends the output's number.
    identity: tuple[Any, ...]
    position: tuple[int, int]  # the source's number, and the sample's position in that source
    label: Any = None


Origins: TypeAlias = list[Origin]
# What one lane's caches have yielded. The key is an object's id. The value is that object, and its
# origins for each sample that it was yielded as.
Memory: TypeAlias = dict[int, tuple[Any, dict[Hashable, Origins]]]

_NOTHING = object()


class Tracer:
    """Matches one stage's outputs with its inputs. Inputs may arrive from another thread."""

    def __init__(self, stage: Stage, memory: Memory) -> None:
        self._stage, self._memory = stage, memory
        self._lock = threading.Lock()
        # The inputs that no output has accounted for yet, oldest first.
        self._waiting: dict[int, tuple[Any, Origins]] = {}
        # The keys in `_waiting` of each object, by its id. One object may arrive several times.
        self._by_object: defaultdict[int, list[int]] = defaultdict(list)
        self._input_numbers = count()
        self._last: tuple[Any, Origins] = (_NOTHING, [])  # the latest output and its origins
        # For a stage that expands items: the outputs so far of its latest input, and of each input.
        self._outputs = 0
        self._outputs_of: Counter[int] = Counter()

    @cached_property
    def _ungroups(self) -> bool:
        """Whether a stage that expands items is taking batches apart."""
        grouped = any(stage.effect is Effect.GROUP for stage in walk(self._stage))
        return grouped or Behaviour.UNGROUPS in self._stage.traits

    def took(self, item: Any, origins: Origins) -> None:
        """Record an input of the stage."""
        if self._stage.effect is Effect.PACK and is_empty(item):
            origins = []  # an empty document is in no packed row, so it can't be lost
        inputs = [(item, origins)]
        if self._stage.traits & {Role.BUCKETS, Behaviour.SPLITS_BATCHES}:
            # A worker may deliver only some batches of a pool, so each row is followed by itself.
            edges = (len(origins) * row // len(item) for row in range(len(item) + 1))
            inputs = list(zip(item, (origins[a:b] for a, b in pairwise(edges)), strict=True))
        with self._lock:
            for entry in inputs:
                self._waiting[number := next(self._input_numbers)] = entry
                self._by_object[id(entry[0])].append(number)

    def gave(self, item: Any, sample: Hashable = None) -> Origins:
        """The origins of an output. For a cache, `sample` is the sample it was yielded as."""
        with self._lock:
            traits = self._stage.traits
            if Behaviour.REMEMBERS in traits:
                return self._remembered(item, sample)
            if self._stage.effect is Effect.EXPAND and Behaviour.COMBINES not in traits:
                return self._expanded()
            self._last = (item, origins := self._traced(item))
            return origins

    def joined(self, inputs: list[int]) -> Origins:
        """The origins of an output made of the inputs with these numbers. Others keep waiting."""
        with self._lock:
            if self._stage.effect is not Effect.EXPAND:
                return list(chain(*map(self._pop, inputs)))
            self._outputs_of.update(inputs)
            return self._nth(self._waiting[inputs[0]][1], self._outputs_of[inputs[0]])

    def passed_on(self, batch: Any) -> Origins:
        """The origins of a batch that a source has gathered, and this stage only passes on."""
        with self._lock:
            return list(chain(*self._pop_all()))

    def _traced(self, item: Any) -> Origins:
        """The origins of an output: by the stage's effect, by object identity, or all inputs."""
        effect = self._stage.effect
        if effect in (Effect.ONE_TO_ONE, Effect.FILTER):
            if not self._waiting:
                return self._last[1]  # an output with no input is a repeat
            return self._pop_all()[-1] if effect is Effect.FILTER else self._pop_oldest()
        if effect not in (Effect.PACK, Effect.GROUP) and self._is_waiting(item):
            return self._pop_object(item)
        is_group = effect is not Effect.PACK and isinstance(item, list) and item
        if is_group and all(map(self._is_waiting, item)):
            return [
                origin for row in item if self._is_waiting(row) for origin in self._pop_object(row)
            ]
        if item is self._last[0] and not self._waiting:
            return self._last[1]  # the same object again
        return list(chain(*self._pop_all()))

    def _remembered(self, item: Any, sample: Hashable) -> Origins:
        """The origins of a cache's output, which may have gone in during an earlier epoch."""
        # The cache of an uncounted pipe runs the preceding maps itself, so the object that it
        # yields is not the object that it took.
        is_fresh = self._is_waiting(item) or not self._stage.counted
        fresh = self._pop_all()
        _, known = self._memory.setdefault(id(item), (item, {}))
        if sample not in known:
            known[sample] = fresh[-1] if fresh and is_fresh else next(iter(known.values()), [])
        return known[sample]

    def _expanded(self) -> Origins:
        """The origins of the next output that is made from the latest input."""
        if inputs := self._pop_all():
            self._last, self._outputs = (_NOTHING, inputs[-1]), 0
        self._outputs += 1
        return self._nth(self._last[1], self._outputs)

    def _nth(self, origins: Origins, n: int) -> Origins:
        """The origins of an input's n-th output: a batch's n-th row, or else a new sample."""
        if self._ungroups:
            return origins[n - 1 : n]
        return [origin._replace(identity=(*origin.identity, n)) for origin in origins]

    def _is_waiting(self, item: Any) -> bool:
        return id(item) in self._by_object

    def _pop_object(self, item: Any) -> Origins:
        return self._pop(self._by_object[id(item)][-1])

    def _pop_oldest(self) -> Origins:
        return self._pop(next(iter(self._waiting)))

    def _pop_all(self) -> list[Origins]:
        return [self._pop(number) for number in list(self._waiting)]

    def _pop(self, number: int) -> Origins:
        item, origins = self._waiting.pop(number)
        self._by_object[id(item)].remove(number)
        if not self._by_object[id(item)]:
            del self._by_object[id(item)]
        return origins


def digest(item: Any) -> bytes:
    """A hash of an item's content."""
    return blake2b(_as_bytes(item), digest_size=12).digest()


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, torch.Tensor):
        values = item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return f"{item.dtype}{tuple(item.shape)}".encode() + values
    if isinstance(item, Mapping):
        item = list(item.items())
    if isinstance(item, list | tuple):
        return b"".join(map(digest, item))
    data: bytes = cloudpickle.dumps(item)
    return data
