"""What a stage says about itself. The planner and the audit go by these, never by its name."""

from collections.abc import Set
from enum import Enum, auto
from typing import TypeAlias


class Effect(Enum):
    """What a stage does to its input, which decides what may move across it."""

    SOURCE = auto()
    ONE_TO_ONE = auto()  # an output for each item, from that item alone
    FILTER = auto()  # keeps or drops each item by itself
    EXPAND = auto()  # any number of outputs from each item alone
    PACK = auto()  # lays the items end to end, in rows
    GROUP = auto()  # gathers neighbours into batches
    REORDER = auto()
    MERGE = auto()  # passes on the items of several parents, or of several laps
    BARRIER = auto()  # depends on the order or the position; nothing crosses it


class Trait(Enum):
    """A fact that a stage states about itself in `own_traits`. There are three sets of them."""


Traits: TypeAlias = Set[Trait]


class Behaviour(Trait):
    """What a stage does with its items. A new stage needs these, and usually just the first few."""

    # What its output depends on.

    # Its length follows from its parents' lengths, without reading any data.
    KEEPS_COUNT = auto()
    # An output depends on neighbouring items, and so on the order and on the split over workers.
    REGROUPS = auto()
    # It gives another order or other items in each epoch.
    VARIES = auto()
    # It changes the items at random, and not only their order, as `random_map` does.
    DRAWS = auto()
    # It regroups, but each output still stands for the sample that it read last.
    FOLLOWS_SAMPLES = auto()
    # Its n-th output stands for its n-th input.
    KEEPS_PLACES = auto()
    # It reorders the items within each worker's share.
    PER_CONSUMER = auto()
    # It selects samples by position, so it keeps others once its files are counted or added to.
    SELECTS_BY_PLACE = auto()

    # Whether every item comes out once.

    # It may end before an input does, as `header` and `zip` may.
    CUTS_SHORT = auto()
    # A user's code decides when it ends, so it may end even if its input is endless.
    MAY_STOP = auto()
    # It leaves out an incomplete last group. It must have a field `drop_last`.
    DROPS_LAST = auto()
    # It removes the items that `on_error="skip"` marked as failed.
    DROPS_FAILURES = auto()
    # It runs through its parent more than once, as `cycle` does.
    REPEATS = auto()
    # It gives each item any number of times, in order, so the planner adds a shuffle after it.
    RESAMPLES = auto()

    # How it combines or splits items.

    # It gives all of one parent and then all of the next, as `concat` does.
    CHAINS = auto()
    # It makes each output from one item of every parent, as `zip` does.
    PAIRS = auto()
    # The planner may move work across it, although an output is made of several inputs.
    COMBINES = auto()
    # It takes batches apart.
    UNGROUPS = auto()
    # A user's code may turn files into records, so a second shuffle is allowed after it.
    MAY_EXPAND = auto()

    # What it keeps in memory.

    # It holds at most its latest input, and its state's "used" says how much of that is used up.
    HOLDS_ONE = auto()
    # It keeps items from one epoch to the next. It must keep them in a field `held`.
    REMEMBERS = auto()

    # What it needs from its parent.

    # It never looks inside an item, so a table's columns need not be turned into rows for it.
    PASSES_ON = auto()
    # It takes a batch as columns, without making rows.
    TAKES_COLUMNS = auto()
    # It calls `Cursor.sample` to identify each item.
    NEEDS_SAMPLES = auto()
    # It also relies on an item having the same identity in every epoch.
    NEEDS_FIXED_SAMPLES = auto()


class Role(Trait):
    """How the planner treats a stage: what it moves, switches, and records in states.

    `plan/roles.py` has the fields that a stage in each role must have.
    """

    # It is `sharding_filter`.
    SHARD = auto()
    # From here on each worker has only its own share. A source may split itself.
    SPLITS = auto()
    # It is `unsharded`, which says that every rank is meant to get all the data.
    WHOLE = auto()
    # It is `shuffle`.
    SHUFFLE = auto()
    # It is `local_shuffle`.
    LOCAL_SHUFFLE = auto()
    # It is not a shuffle stage, but `set_shuffle` sets its fields `enabled` and `seed`.
    SWITCHED = auto()
    # It is `batch`.
    BATCH = auto()
    # It is the part of `bucketbatch` that sorts the batches, and it obeys `Run.resizes`.
    BUCKETS = auto()
    # It is a mix with named inputs, which may therefore change on a resume.
    NAMED_MIX = auto()
    # It is a named mix whose weights follow a schedule.
    SCHEDULED = auto()
    # The planner inserted it, so messages do not mention it.
    UNWRITTEN = auto()
    # It changes neither the order nor the count, so states do not record it.
    UNRECORDED = auto()


class SourceTrait(Trait):
    """How a source can be read, which decides how it is shuffled and split."""

    # It can only be iterated from its start.
    STREAM = auto()
    # It is made of parts, such as files or row groups, which can be shuffled and split whole.
    HAS_PARTS = auto()
    # Its samples come from files.
    READS_FILES = auto()
    # A part can only be read forward or whole, as a compressed file can.
    FORWARD_ONLY = auto()
    # It can be read anywhere, but one record costs about as much as a run of neighbours.
    PREFERS_RUNS = auto()
    # It has taken over the work of a shuffle that was chained after it.
    SHUFFLES_ITSELF = auto()
    # It can give batches as `Columnar` blocks, and obeys `Needs.references`.
    HOLDS_ARROW = auto()


ANY_SHUFFLE: Traits = frozenset({Role.SHUFFLE, Role.LOCAL_SHUFFLE})
# The sources for which reading scattered records is slow.
READ_IN_BULK: Traits = frozenset({SourceTrait.FORWARD_ONLY, SourceTrait.PREFERS_RUNS})
