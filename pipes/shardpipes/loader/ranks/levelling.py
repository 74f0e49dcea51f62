"""Giving the ranks of an uncounted pipe equally many steps, with every sample once.

A rank delivers its own batches until only its reserve is left, which is its last few samples. From
then on, ranks that have more hand it theirs. When too few of those are left for a step, the last
steps are cut from all that remains. `order/levelling.py` does the arithmetic.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import torch.distributed as dist

from shardpipes.errors import DataError
from shardpipes.loader.deliveries import Delivery
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.rules import Rules
from shardpipes.order.levelling import (
    WHOLE,
    Piece,
    Step,
    batches_to_give,
    closing_step,
    handed_over,
)
from shardpipes.state.lanes import ALL, Advance, HandOver, Take
from shardpipes.state.progress import Change, Repeat
from shardpipes.state.requests import Samples
from shardpipes.workers import portable


class _Offer(NamedTuple):
    """What a rank has left."""

    step: int  # The number of the step in its epoch.
    spare: int  # Its batches before its reserve, as far as it has looked.
    sizes: list[int] | None  # The sizes of all its batches, if it has looked to their end.


class _Queue:
    """The batches that this rank has fetched from its workers, and not yet delivered or sent."""

    def __init__(self, batches: Iterator[Delivery], reserve: int) -> None:
        self._batches, self._reserve = batches, reserve
        self.held: list[Delivery] = []

    def has(self, count: int) -> bool:
        """Fetch until `count` batches are held, and return whether there are so many."""
        if count > len(self.held):
            self.held += islice(self._batches, count - len(self.held))
        return count <= len(self.held)

    def spare(self, most: int) -> int:
        """How many batches come before the reserve, up to `most`."""
        return next((index for index in range(most) if not self._is_spare(index)), most)

    def _is_spare(self, index: int) -> bool:
        if not self.has(index + 1):
            return False
        following, later = 0, index + 1
        # A worker collates a batch only if enough samples follow it in its lane.
        while self.size(index) != WHOLE and following < self._reserve:
            if not self.has(later + 1):
                return False
            following += self.size(later) or self._reserve
            later += 1
        return True

    def size(self, index: int) -> int:
        batch = self.held[index][0]
        return len(batch.pickled) if isinstance(batch, Samples) else WHOLE

    def offer(self, step: int, depth: int) -> _Offer:
        spare = self.spare(depth)
        return _Offer(
            step, spare, list(map(self.size, range(len(self.held)))) if spare < depth else None
        )

    def content(self, piece: Piece) -> Any:
        batch = self.held[piece.batch][0]
        return batch.cut(piece.start, piece.stop) if isinstance(batch, Samples) else batch

    def remove(self, pieces: Sequence[Piece]) -> list[Change]:
        """Remove this rank's `pieces`, and return the changes that delivering them makes."""
        stops: dict[int, int | None] = {}
        for piece in sorted(pieces, key=lambda piece: piece.start):
            stops[piece.batch] = piece.stop
        changes: list[Change] = []
        kept: list[Delivery] = []
        for index, (batch, of_batch) in enumerate(self.held):
            advance, *usage = of_batch
            assert isinstance(advance, Advance)
            if index not in stops:
                kept.append((batch, of_batch))
            elif (stop := stops[index]) is not None:
                kept.append((batch.cut(stop, None), of_batch))
                changes.append(Take(advance.lane, advance.number, batch.start + stop))
            else:  # The rank's turn can pass a batch only if no earlier one is left.
                changes += [Take(advance.lane, advance.number, ALL) if kept else advance, *usage]
        self.held = kept
        return changes


@dataclass
class Levelling:
    """Turns one rank's own batches into those that it delivers."""

    # It returns the exchange, or None if this iterator no longer takes part in it.
    current_exchange: Callable[[], Exchange | None]
    rules: Rules
    rank: int
    first_step: int  # The steps of the epoch that were made before this pass.
    finish: Callable[[Samples], Any]
    pin: Callable[[Any], Any]
    # It is called if this rank runs out of batches in a step that is not levelled.
    on_uneven_end: Callable[[], None]
    _depth: int = 2  # How many batches ahead each rank looks for its offer.

    def deliveries(self, batches: Iterator[Delivery], start: int) -> Iterator[Delivery]:
        """Yield the batches for the steps of the pass from `start` on."""
        queue = _Queue(batches, self.rules.rank_reserve)
        for step in count(start):
            exchange = self.current_exchange()
            if exchange is None or (offers := self._first_offers(exchange, queue, step)) is None:
                if not queue.has(1):
                    self.on_uneven_end()
                    return
                batch, changes = queue.held.pop(0)
                yield self.finish(batch) if isinstance(batch, Samples) else batch, changes
                continue
            plan, is_last = self._plan(exchange, queue, step, offers)
            delivery = self._exchanged(exchange, queue, step, plan)
            exchange.end_step(step)
            if delivery is not None:
                yield delivery
            if is_last:
                return

    def _first_offers(self, exchange: Exchange, queue: _Queue, step: int) -> list[_Offer] | None:
        """Vote, and return the ranks' offers if this step is levelled."""
        is_short = [queue.spare(ahead) < ahead for ahead in (1, 2)]
        try:
            exchange.vote(step, is_short=is_short[0])
            exchange.vote(step + 1, is_short=is_short[1])
            if not exchange.is_any_short(step):
                return None
            if self.rules.needs_collectives and not exchange.steps_with_collectives:
                exchange.decide(step, level=False)
                return None
            return self._offers(exchange, queue, step, 0)
        except dist.DistError:  # The process that held the store has exited.
            exchange.close()
            return None

    def _offers(
        self, exchange: Exchange, queue: _Queue, step: int, round_: int
    ) -> list[_Offer] | None:
        offer = queue.offer(self.first_step + step, self._depth)
        offers = exchange.offers(step, round_, offer, has_batch=queue.has(1))
        return offers and [_Offer(*fields) for fields in offers]

    def _plan(
        self, exchange: Exchange, queue: _Queue, step: int, offers: list[_Offer]
    ) -> tuple[Step, bool]:
        """What each rank delivers in this step, and whether nothing is left after it."""
        ranks, number = len(offers), max(offer.step for offer in offers)
        for round_ in count(1):
            # A rank that has not seen its end may have any number of batches.
            given = batches_to_give(
                [ranks if offer.sizes is None else offer.spare for offer in offers], number
            )
            if all(own <= offer.spare for own, offer in zip(given, offers, strict=True)):
                break
            self._depth = max(given) + 1
            offers = self._offers(exchange, queue, step, round_) or []
        if sum(given) == ranks:
            return handed_over(given), False
        sizes = [offer.sizes or [] for offer in offers]
        plan = closing_step(sizes, number, self.rules.batch_size, self.rules.remainder)
        ended = {piece[:2] for batch in plan.batches for piece in batch if piece.stop is None}
        return plan, len(ended) == sum(map(len, sizes)) or not all(plan.batches)

    def _exchanged(
        self, exchange: Exchange, queue: _Queue, step: int, plan: Step
    ) -> Delivery | None:
        """Send and receive what `plan` says. Returns this rank's batch, if it gets one."""
        own: dict[int, list[Piece]] = defaultdict(list)  # This rank's pieces, by who delivers them.
        for taker, batch in enumerate(plan.batches):
            for piece in batch:
                if piece.owner == self.rank:
                    own[taker].append(piece)
        for taker in own.keys() - {self.rank}:
            exchange.send(step, taker, _pickled(list(map(queue.content, own[taker]))))
        if not (pieces := plan.batches[self.rank]):
            return None
        contents = {
            owner: map(queue.content, own[owner])
            if owner == self.rank
            else map(self.pin, pickle.loads(exchange.receive(step, owner)))
            for owner in {piece.owner for piece in pieces}
        }
        parts = [next(contents[piece.owner]) for piece in pieces]
        if isinstance(first := parts[0], Samples):
            joined = [sample for part in parts for sample in part.pickled]
            first = self.finish(Samples(joined, first.identity))
        changes = queue.remove([piece for sent in own.values() for piece in sent])
        changes += [HandOver(), Repeat()] if self.rank in plan.repeating else [HandOver()]
        return first, changes


def _pickled(contents: list[Any]) -> bytes:
    try:
        return portable.dumps(contents)
    except Exception as error:
        raise DataError(
            "another rank has run out of batches, and this rank's can't be sent to it, because "
            f"they can't be pickled: {error}. Make the batches of plain data, such as tensors."
        ) from error
