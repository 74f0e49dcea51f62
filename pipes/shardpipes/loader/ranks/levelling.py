"""Giving the ranks of an uncounted pipe equally many steps, with every sample once.

A rank delivers its own batches until only its reserve is left, which is its last few samples. From
then on, ranks that have more hand it theirs. When too few of those are left for a step, the last
steps are cut from all that remains. `order/levelling.py` does the arithmetic.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

from shardpipes.errors import DataError
from shardpipes.loader.deliveries import Delivery
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.rules import Rules
from shardpipes.loader.ranks.store import StoreGone
from shardpipes.order.levelling import (
    WHOLE,
    Piece,
    Step,
    batches_to_give,
    closing_step,
    handed_over,
)
from shardpipes.state.lanes import Advance, HandOver, Take
from shardpipes.state.progress import Change, Repeat
from shardpipes.state.requests import ALL, Samples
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


class LevelledStep(NamedTuple):
    """All that a rank has learnt from the others for one step."""

    plan: Step
    is_last: bool  # Whether nothing is left after it.
    received: dict[int, bytes]  # by the rank that sent it


class Pass(Protocol):
    """What levelling needs of a `SharedPass`. Steps count from the start of the epoch."""

    rank: int
    # The steps that were levelled in a peek at this pass. They are made again from this record,
    # since the other ranks may not go back to them.
    peeked_steps: dict[int, LevelledStep]

    @property
    def may_level(self) -> bool: ...

    def exchange_for(self, step: int) -> tuple[Exchange, int] | None:
        """The exchange with the step's number in it, or None if this rank goes on by itself."""

    def note_levelled(self, step: int, levelled: LevelledStep) -> None: ...

    def note_uneven_end(self) -> None:
        """Is called if this rank runs out of batches in a step that is not levelled."""


@dataclass
class Levelling:
    """Turns one rank's own batches into those that it delivers."""

    shared: Pass
    rules: Rules
    finish: Callable[[Samples], Any]
    pin: Callable[[Any], Any]
    _depth: int = 2  # How many batches ahead each rank looks for its offer.

    def deliveries(self, batches: Iterator[Delivery], first_step: int) -> Iterator[Delivery]:
        """Yield the batches for the steps of the epoch from `first_step` on."""
        queue = _Queue(batches, self.rules.rank_reserve)
        for step in count(first_step):
            levelled = self.shared.peeked_steps.get(step) or self._levelled(queue, step)
            if levelled is not None:
                self.shared.note_levelled(step, levelled)
                if levelled.plan.batches[self.shared.rank]:
                    yield self._delivery(queue, levelled)
                if levelled.is_last:
                    return
            elif queue.has(1):
                batch, changes = queue.held.pop(0)
                yield self.finish(batch) if isinstance(batch, Samples) else batch, changes
            else:
                self.shared.note_uneven_end()
                return

    def _levelled(self, queue: _Queue, step: int) -> LevelledStep | None:
        """Agree on a step with the other ranks. Returns None if each delivers its own batch."""
        while found := self.shared.exchange_for(step):
            exchange, number = found
            offer = partial(self._offers, exchange, number, queue, step)
            try:
                offers = offer(0) if self._needs_offers(exchange, number, queue) else None
            except StoreGone:
                return None
            if offers is not None:
                plan, is_last = self._plan(offers, offer)
                received = self._exchanged(exchange, number, queue, plan)
                exchange.end_step(number)
                return LevelledStep(plan, is_last, received)
            if exchange.is_open:  # Otherwise the pass may have a successor.
                break
        return None

    def _needs_offers(self, exchange: Exchange, number: int, queue: _Queue) -> bool:
        for ahead in (0, 1):
            exchange.vote(number + ahead, is_short=queue.spare(ahead + 1) <= ahead)
        if not exchange.is_any_short(number):
            return False
        if not self.shared.may_level:
            exchange.decide(number, level=False)
        return self.shared.may_level

    def _offers(
        self, exchange: Exchange, number: int, queue: _Queue, step: int, round_: int
    ) -> list[_Offer] | None:
        offers = exchange.offers(
            number, round_, queue.offer(step, self._depth), has_batch=queue.has(1)
        )
        return offers and [_Offer(*fields) for fields in offers]

    def _plan(
        self, offers: list[_Offer], offer_again: Callable[[int], list[_Offer] | None]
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
            offers = offer_again(round_) or []
        if sum(given) == ranks:
            return handed_over(given), False
        sizes = [offer.sizes or [] for offer in offers]
        plan = closing_step(sizes, number, self.rules.batch_size, self.rules.remainder)
        ended = {piece[:2] for batch in plan.batches for piece in batch if piece.stop is None}
        return plan, len(ended) == sum(map(len, sizes)) or not all(plan.batches)

    def _exchanged(
        self, exchange: Exchange, number: int, queue: _Queue, plan: Step
    ) -> dict[int, bytes]:
        """Send what `plan` says, and return what this rank receives."""
        rank = self.shared.rank
        for taker, batch in enumerate(plan.batches):
            if taker != rank and (own := [piece for piece in batch if piece.owner == rank]):
                exchange.send(number, taker, _pickled(list(map(queue.content, own))))
        givers = {piece.owner for piece in plan.batches[rank]} - {rank}
        return {giver: exchange.receive(number, giver) for giver in givers}

    def _delivery(self, queue: _Queue, levelled: LevelledStep) -> Delivery:
        """Put this rank's batch together, and remove from `queue` all that it gave to the step."""
        rank, plan = self.shared.rank, levelled.plan
        own = [piece for batch in plan.batches for piece in batch if piece.owner == rank]
        # A step that is made again after a peek has fetched nothing yet.
        queue.has(max((piece.batch + 1 for piece in own), default=1))
        received = {giver: iter(pickle.loads(data)) for giver, data in levelled.received.items()}
        parts = [
            queue.content(piece) if piece.owner == rank else self.pin(next(received[piece.owner]))
            for piece in plan.batches[rank]
        ]
        if isinstance(batch := parts[0], Samples):
            joined = [sample for part in parts for sample in part.pickled]
            batch = self.finish(Samples(joined, batch.identity))
        padding = [Repeat()] if rank in plan.repeating else []
        return batch, [*queue.remove(own), HandOver(), *padding]


def _pickled(contents: list[Any]) -> bytes:
    try:
        return portable.dumps(contents)
    except Exception as error:
        raise DataError(
            "another rank has run out of batches, and this rank's can't be sent to it, because "
            f"they can't be pickled: {error}. Make the batches of plain data, such as tensors."
        ) from error
