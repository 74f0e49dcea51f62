"""Counting epochs. Every pipe and loader that counts them has an `EpochClock`."""


class EpochClock:
    """Says which epoch the next pass is. It counts from 0, or from the last `set_epoch`."""

    def __init__(self, epoch: int | None = None) -> None:
        self.last_set = epoch  # The epoch that was last set, or None if none ever was.
        self.upcoming = epoch or 0
        # Whether `upcoming` comes from `set_epoch`, and no pass has used that epoch yet.
        self.pending = False
        self.times_set = 0
        # Each followed clock's `times_set` when it was last looked at.
        self._followed: dict[EpochClock, int] = {}

    def set_epoch(self, epoch: int) -> None:
        self.last_set = self.upcoming = epoch
        self.pending, self.times_set = True, self.times_set + 1

    def take(self) -> int:
        """Count a pass, and return its epoch."""
        epoch = self.upcoming
        self.count(epoch)
        return epoch

    def count(self, epoch: int) -> None:
        """Count a pass over `epoch`, unless another epoch has become the next one meanwhile."""
        if self.upcoming == epoch:
            self.upcoming, self.pending = epoch + 1, False

    def resume(self, epoch: int, *, due: int) -> None:
        """Count a pass over `epoch`, made in place of epoch `due`. A later `due` stays next."""
        self.upcoming, self.pending = max(due, epoch + 1), False

    def follow(self, other: "EpochClock") -> None:
        """Make `poll_followed` report the epochs that are set on `other` from here on."""
        self._followed[other] = other.times_set

    def poll_followed(self) -> list[int]:
        """The latest epoch of each followed clock that has been set since the last call."""
        changed = [clock for clock, times in self._followed.items() if clock.times_set != times]
        for clock in changed:
            self.follow(clock)
        return [clock.last_set for clock in changed if clock.last_set is not None]
