"""The stage behind `sp.mix` for a list of pipes, and the base class of all mixes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count
from typing import Any, Literal, TypeAlias

from shardpipes.core.cursor import Cursor, State, tally, unpack
from shardpipes.core.graph import share_number, splits_itself, stopping, walk, written
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.order.keys import derive, draws, span
from shardpipes.order.mix_format2 import ShortRounds
from shardpipes.order.mixing import Interleaving
from shardpipes.stages.cycle import EMPTY_SHARE_REMEDY
from shardpipes.stages.joins import Join, merged, sample_of_input

Stop: TypeAlias = Literal["first", "all", "never"]

_DRAWS_AT_ONCE = 1024
_END = object()


@dataclass(frozen=True, eq=False)
class AnyMix(Join):
    """The base class of the `sp.mix` stages. For `stop="never"`, the parents are endless."""

    seed: int | None
    stop: Stop

    name = "mix"

    def code_on(self, inputs: list[str]) -> str:
        return f"sp.mix([{', '.join(inputs)}], ...)"

    def own_traits(self) -> Traits:
        traits = {Behaviour.VARIES, Behaviour.CUTS_SHORT, Behaviour.PASSES_ON}
        # An endless order can't be cut into lanes, so each consumer mixes its own files instead.
        if self.endless and any(parent.upstream & READ_IN_BULK for parent in self.parents):
            return traits
        return traits | {Behaviour.KEEPS_COUNT}

    def keeps_ranks_even(self, ranks: int) -> bool:
        # Each consumer makes its own draws, so its first input ends after a different count.
        return self.stop != "first"

    def advice(self, run: Run) -> Iterator[str]:
        is_empty = self.counted and self.stop == "first" and not self.view(run).length
        if is_empty and len({bool(view.length) for view in self.views(run)}) > 1:
            raise DataError(
                f"an input of {written(self)} is empty, so with stop='first' the mix would give "
                "none of the other samples. Leave that input out, or give stop='all'."
            )
        return super().advice(run)

    def _key(self, run: Run) -> int:
        return run.key(self.seed, self.name, sum(isinstance(stage, AnyMix) for stage in walk(self)))

    def _interleaving(self, run: Run) -> type[Interleaving]:
        return Interleaving if run.has_new_orders else ShortRounds

    def _share(self, run: Run) -> tuple[int, int]:
        """The number of the share that this consumer mixes, and how many shares there are."""
        return share_number(self, run.consumer) if self.sharded or run.order_format >= 3 else (0, 1)

    def _check_share_not_empty(self, ended: Stage, run: Run) -> None:
        """Raise if an endless input has ended, which means this consumer's share is empty."""
        split = run.consumer.count > 1 and (ended.sharded or splits_itself(ended))
        if ended.endless and not stopping(ended) and split:
            raise DataError(
                f"{run.who} has an empty share of {written(ended)}, so the weights of the mix "
                f"would not hold. {EMPTY_SHARE_REMEDY}"
            )


@dataclass(frozen=True, eq=False)
class Mix(AnyMix):
    """Implements `sp.mix` for a list of pipes: picks the input of each item at random, by weight.

    All the weights are above 0.
    """

    weights: Sequence[float]

    def never_ends(self) -> bool:
        return (all if self.stop == "first" else any)(parent.endless for parent in self.parents)

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "stop": self.stop, "seed": self.seed}

    def open_view(self, run: Run) -> View:
        views, until_first = self.views(run), self.stop == "first" and not self.endless
        lengths = [view.length for view in views]
        kind = self._interleaving(run)
        order = kind(self._key(run), lengths, self.weights, until_first=until_first)
        return merged(views, order.length, order, sum(self.weights) / min(self.weights))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        states, done, ended = unpack(state, inputs=None, drawn=0, spent=())
        cursors, ended, chosen = self.cursors(run, states, self.weights), list(ended), 0
        key = derive(self._key(run), self._share(run)[0])
        blocks = (
            draws(key, span(start, start + _DRAWS_AT_ONCE)) / 2.0**64
            for start in count(done, _DRAWS_AT_ONCE)
        )
        chances, drawn = tally(chain.from_iterable(block.tolist() for block in blocks), done)

        def items() -> Iterator[Any]:
            nonlocal chosen
            while active := [index for index in range(len(cursors)) if index not in ended]:
                if ended and self.stop == "first":
                    return
                edges = list(accumulate(self.weights[index] for index in active))
                for chance in chances:
                    chosen = active[min(bisect_right(edges, chance * edges[-1]), len(active) - 1)]
                    if (item := next(cursors[chosen].items, _END)) is _END:
                        self._check_share_not_empty(self.parents[chosen], run)
                        ended.append(chosen)
                        break
                    yield item

        def current() -> State:
            inputs = [cursor.state() for cursor in cursors]
            return {"inputs": inputs, "drawn": drawn(), "spent": list(ended)}

        return Cursor(items(), current, lambda: sample_of_input(chosen, cursors[chosen]))
