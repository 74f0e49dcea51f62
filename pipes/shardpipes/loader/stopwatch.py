"""How long a loader's caller waits for batches, and how long it works between them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stopwatch:
    """The seconds that the caller has spent inside `next()`, and between its calls."""

    waited: float = 0.0
    # These two leave out each pass's first batch, whose wait includes starting the workers.
    waited_between: float = 0.0
    worked: float = 0.0

    def note(self, last_returned: float | None, asked: float, returned: float) -> None:
        """Record one `next()` call, from its start and end, and the end of the call before."""
        self.waited += returned - asked
        if last_returned is not None:
            self.waited_between += returned - asked
            self.worked += asked - last_returned

    @property
    def waiting_share(self) -> float | None:
        """The fraction of its time that the caller waits, or None before the second batch."""
        return self.waited_between / (self.waited_between + self.worked) if self.worked else None
