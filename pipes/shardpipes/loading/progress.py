"""How much of an epoch a loader has delivered."""

from dataclasses import dataclass, field, replace

from shardpipes.core.cursor import State
from shardpipes.core.run import Run
from shardpipes.order.lanes import Lanes


@dataclass
class Progress:
    epoch: int
    steps: int = 0
    loaded: bool = False  # whether it comes from a state
    # Counted pipes: where this loader took the epoch up, after how many steps, and in whose lanes.
    start: int = 0
    steps_before: int = 0
    lanes: Lanes | None = None
    # Other pipes: each worker's state, and whose turn it is. With `replay`, only `steps` is known.
    workers: dict[int, State] = field(default_factory=dict)
    turn: int = 0
    replay: bool = False
    # Whether the epoch was begun under format 1, where a pipe inside a stream kept one order.
    fixed_streams: bool = False
    # The progress before the last batch, while a trainer holds that batch in reserve.
    before_reserve: "Progress | None" = None

    def rest_of(self, run: Run) -> Run:
        """`run`, made to go on from here."""
        run = replace(run.seeded(epoch=self.epoch), start=self.start, lanes=self.lanes or run.lanes)
        return run.needing(fixed_streams=True) if self.fixed_streams else run

    def hold_in_reserve(self) -> None:
        self.before_reserve = replace(self, workers=dict(self.workers), before_reserve=None)
