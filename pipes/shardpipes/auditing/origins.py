"""Which source samples an item stands for.

This goes by the objects that really pass, not by what the stages believe, so it can catch a stage
that is wrong.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from hashlib import blake2b
from itertools import chain, count
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import torch

from shardpipes.core.graph import walk
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect
from shardpipes.stages.packing.documents import is_empty


class Origin(NamedTuple):
    identity: tuple[Any, ...]
    position: tuple[int, int]  # the source's number, and the place in it
    label: Any = None


Origins: TypeAlias = list[Origin]
# What one consumer's caches have yielded: by the object's id, the object and its origins under
# each sample that it was given out as.
Memory: TypeAlias = dict[int, tuple[Any, dict[Hashable, Origins]]]

_NOTHING = object()


class Tracer:
    """Matches one stage's outputs with its inputs. Inputs may arrive from another thread."""

    def __init__(self, stage: Stage, memory: Memory) -> None:
        self._stage, self._memory = stage, memory
        self._lock = threading.Lock()
        # The inputs that no output has accounted for yet, oldest first.
        self._waiting: dict[int, tuple[Any, Origins]] = {}
        self._by_object: defaultdict[int, list[int]] = defaultdict(list)
        self._tickets = count()
        self._last: tuple[Any, Origins] = (_NOTHING, [])
        self._outputs = 0
        self._outputs_of: Counter[int] = Counter()

    @cached_property
    def _ungroups(self) -> bool:
        grouped = any(one.effect is Effect.GROUP for one in walk(self._stage))
        return grouped or Behaviour.UNGROUPS in self._stage.traits

    def took(self, item: Any, origins: Origins) -> None:
        if self._stage.effect is Effect.PACK and is_empty(item):
            origins = []  # it is in no row, so it can't be lost
        with self._lock:
            self._waiting[ticket := next(self._tickets)] = (item, origins)
            self._by_object[id(item)].append(ticket)

    def gave(self, item: Any, sample: Hashable = None) -> Origins:
        """`sample` is which one a cache takes the item for."""
        with self._lock:
            traits = self._stage.traits
            if Behaviour.REMEMBERS in traits:
                return self._remembered(item, sample)
            if self._stage.effect is Effect.EXPAND and Behaviour.COMBINES not in traits:
                return self._expanded()
            self._last = (item, origins := self._traced(item))
            return origins

    def joined(self, inputs: list[int]) -> Origins:
        """The origins of an output that copies these inputs, while later ones wait."""
        with self._lock:
            if self._stage.effect is not Effect.EXPAND:
                return list(chain(*map(self._remove, inputs)))
            self._outputs_of.update(inputs)
            return self._nth(self._waiting[inputs[0]][1], self._outputs_of[inputs[0]])

    def passed_on(self, batch: Any) -> Origins:
        """The origins of a batch that a source has gathered, and this stage only hands on."""
        with self._lock:
            return list(chain(*self._all()))

    def _traced(self, item: Any) -> Origins:
        effect = self._stage.effect
        if effect in (Effect.ONE_TO_ONE, Effect.FILTER):
            if not self._waiting:
                return self._last[1]  # an output with no input is a repeat
            return self._all()[-1] if effect is Effect.FILTER else self._oldest()
        if effect not in (Effect.PACK, Effect.GROUP) and self._holds(item):
            return self._take(item)
        is_group = effect is not Effect.PACK and isinstance(item, list) and item
        if is_group and all(map(self._holds, item)):
            return [origin for one in item if self._holds(one) for origin in self._take(one)]
        if item is self._last[0] and not self._waiting:
            return self._last[1]  # the same object again
        return list(chain(*self._all()))

    def _remembered(self, item: Any, sample: Hashable) -> Origins:
        # A cursor's cache runs the maps before it by itself, so its input is another object.
        is_fresh = self._holds(item) or not self._stage.counted
        fresh = self._all()
        _, known = self._memory.setdefault(id(item), (item, {}))
        if sample not in known:
            known[sample] = fresh[-1] if fresh and is_fresh else next(iter(known.values()), [])
        return known[sample]

    def _expanded(self) -> Origins:
        if inputs := self._all():
            self._last, self._outputs = (_NOTHING, inputs[-1]), 0
        self._outputs += 1
        return self._nth(self._last[1], self._outputs)

    def _nth(self, origins: Origins, n: int) -> Origins:
        """A sample's n-th output is a sample of its own; a batch's is its n-th member."""
        if self._ungroups:
            return origins[n - 1 : n]
        return [one._replace(identity=(*one.identity, n)) for one in origins]

    def _holds(self, item: Any) -> bool:
        return id(item) in self._by_object

    def _take(self, item: Any) -> Origins:
        return self._remove(self._by_object[id(item)][-1])

    def _oldest(self) -> Origins:
        return self._remove(next(iter(self._waiting)))

    def _all(self) -> list[Origins]:
        return [self._remove(ticket) for ticket in list(self._waiting)]

    def _remove(self, ticket: int) -> Origins:
        item, origins = self._waiting.pop(ticket)
        self._by_object[id(item)].remove(ticket)
        if not self._by_object[id(item)]:
            del self._by_object[id(item)]
        return origins


def digest(item: Any) -> bytes:
    return blake2b(_plain(item), digest_size=12).digest()


def _plain(item: Any) -> bytes:
    if isinstance(item, torch.Tensor):
        values = item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return f"{item.dtype}{tuple(item.shape)}".encode() + values
    if isinstance(item, Mapping):
        item = list(item.items())
    if isinstance(item, list | tuple):
        return b"".join(map(digest, item))
    data: bytes = cloudpickle.dumps(item)
    return data
