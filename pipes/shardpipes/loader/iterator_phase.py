"""The phases of a loader's iterator, and the events that move it between them.

Trainers call `set_epoch` before `iter()`, after it, or after the first batch. The phase decides
which epoch such a call refers to.
"""

from enum import Enum, auto


class Phase(Enum):
    """Where an iterator of `sp.DataLoader` stands."""

    CREATED = auto()  # It has not been asked for a batch, so `set_epoch` can still change it.
    # The last `set_epoch` applies to it. Until it yields, a new `iter()` reuses that epoch.
    EPOCH_SET = auto()
    RUNNING = auto()  # It has been asked for a batch, so `set_epoch` refers to the next iterator.
    # It is running, but a trainer said that the last `set_epoch` was meant for it.
    RUNNING_EPOCH_SET = auto()
    DETACHED = auto()  # The loader's position no longer follows it: it ended, or was replaced.
    OUTDATED = auto()  # It is detached because a state was loaded, so using it raises.

    @property
    def is_attached(self) -> bool:
        return self not in (Phase.DETACHED, Phase.OUTDATED)

    @property
    def is_running(self) -> bool:
        return self in (Phase.RUNNING, Phase.RUNNING_EPOCH_SET)

    @property
    def has_epoch_set(self) -> bool:
        return self in (Phase.EPOCH_SET, Phase.RUNNING_EPOCH_SET)


class Event(Enum):
    """What can happen to an iterator."""

    NEXT = auto()  # It is asked for a batch.
    SET_EPOCH = auto()  # `set_epoch` is called on the loader.
    APPLY_EPOCH = auto()  # The last `set_epoch` turns out to be meant for this iterator.
    SKIP = auto()  # `skip` moves it within its epoch, so it must start its workers again.
    MOVE = auto()  # The loader goes to another epoch, or makes a new iterator.
    LOAD = auto()  # `load_state_dict` is called on the loader.


_FROM_ANY_ATTACHED = {
    Event.NEXT: Phase.RUNNING,
    Event.SKIP: Phase.CREATED,
    Event.MOVE: Phase.DETACHED,
    Event.LOAD: Phase.OUTDATED,
}
_BEFORE_FIRST_BATCH = {
    Event.SET_EPOCH: Phase.EPOCH_SET,
    Event.APPLY_EPOCH: Phase.EPOCH_SET,
    # It continues from the loaded state, as a new iterator would.
    Event.LOAD: Phase.EPOCH_SET,
}
_AFTER_FIRST_BATCH = {Event.SET_EPOCH: Phase.RUNNING, Event.APPLY_EPOCH: Phase.RUNNING_EPOCH_SET}
# An event that is not listed for a phase leaves it as it is.
_TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.CREATED: _FROM_ANY_ATTACHED | _BEFORE_FIRST_BATCH,
    Phase.EPOCH_SET: _FROM_ANY_ATTACHED | _BEFORE_FIRST_BATCH,
    Phase.RUNNING: _FROM_ANY_ATTACHED | _AFTER_FIRST_BATCH,
    Phase.RUNNING_EPOCH_SET: _FROM_ANY_ATTACHED | _AFTER_FIRST_BATCH,
    Phase.DETACHED: {},
    Phase.OUTDATED: {},
}


class IteratorStatus:
    """One iterator's phase. The loader shares it, and still reads it once the iterator is gone."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase

    def record(self, event: Event) -> None:
        self.phase = _TRANSITIONS[self.phase].get(event, self.phase)
