"""How long a loader's caller waits for batches, and how long it works between them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stopwatch:
    waited: float = 0.0
    # Without each pass's first batch, which includes starting the workers.
    waited_between: float = 0.0
    worked: float = 0.0

    def note(self, last_returned: float | None, asked: float, returned: float) -> None:
        self.waited += returned - asked
        if last_returned is not None:
            self.waited_between += returned - asked
            self.worked += asked - last_returned

    @property
    def waiting_share(self) -> float | None:
        return self.waited_between / (self.waited_between + self.worked) if self.worked else None
