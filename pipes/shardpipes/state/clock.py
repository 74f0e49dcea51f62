"""Which epoch a pass is. Everything that counts epochs has one of these."""


class EpochClock:
    """Counts passes from 0, or from the last epoch that was named."""

    def __init__(self, named: int | None = None) -> None:
        self.named = named
        self.upcoming = named or 0
        # Whether `upcoming` was named, and no pass has answered to that name yet.
        self.pending = False
        self.namings = 0
        self._followed: dict[EpochClock, int] = {}

    def name(self, epoch: int) -> None:
        self.named = self.upcoming = epoch
        self.pending, self.namings = True, self.namings + 1

    def take(self) -> int:
        """Count a pass, and return its epoch."""
        epoch = self.upcoming
        self.count(epoch)
        return epoch

    def count(self, epoch: int) -> None:
        """Count a pass over `epoch`, unless another epoch is next by now."""
        if self.upcoming == epoch:
            self.upcoming, self.pending = epoch + 1, False

    def resume(self, epoch: int, *, due: int) -> None:
        """Count a pass over `epoch`, made when `due` was next. A later `due` stays next."""
        self.upcoming, self.pending = max(due, epoch + 1), False

    def follow(self, other: "EpochClock") -> None:
        self._followed[other] = other.namings

    def news(self) -> list[int]:
        """The epochs that followed clocks were given since the last call."""
        named = [one for one, namings in self._followed.items() if one.namings != namings]
        for clock in named:
            self.follow(clock)
        return [clock.named for clock in named if clock.named is not None]
