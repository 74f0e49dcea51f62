"""What a stage says about itself: one `Effect`, and a set of traits.

The planner and the audit know a stage only by these, never by its name or its class.
"""

from collections.abc import Set
from enum import Enum, auto
from typing import TypeAlias


class Effect(Enum):
    """How a stage's outputs relate to its inputs. The audit traces outputs back by it.

    On an uncounted pipe, the planner moves a shuffle and the shard towards the source, as far as
    the effects allow (see `plan/moving.py`). Besides what is noted below, the shard crosses
    `FILTER`, `EXPAND`, `PACK`, `REORDER` and `MERGE` if it reaches files that way. It also crosses
    a named mix unless it pads or drops. A shuffle stays after `EXPAND`, `PACK` and `MERGE`, as a
    buffer, and the sources before them are permuted too. Nothing crosses `GROUP` or `BARRIER`.
    """

    # It has no input.
    SOURCE = auto()
    # It makes one output from each item alone, as `map` does. A shuffle and the shard cross it.
    ONE_TO_ONE = auto()
    # It keeps or drops each item by itself. A shuffle crosses it.
    FILTER = auto()
    # It makes any number of outputs from each item, as `flatmap` does. See `Behaviour.COMBINES`.
    EXPAND = auto()
    # It lays the items end to end, and cuts them into rows.
    PACK = auto()
    # It collects items into batches.
    GROUP = auto()
    # It changes only the order, as a shuffle does.
    REORDER = auto()
    # It passes on the items of several parents or laps, as `concat`, `mix` and `cycle` do.
    MERGE = auto()
    # It depends on the order or the position in any other way.
    BARRIER = auto()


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
    # Its order or its items differ from epoch to epoch.
    VARIES = auto()
    # It changes the content of items at random, as `random_map` does, so a cache after it is
    # useless.
    DRAWS = auto()
    # It has `REGROUPS`, but each output belongs to the last sample that it read, so `random_split`
    # may follow it.
    FOLLOWS_SAMPLES = auto()
    # Its n-th output comes from its n-th input, as in `enumerate` and `header`.
    KEEPS_POSITIONS = auto()
    # It leaves out the first items and nothing else, as `skip` does.
    SKIPS = auto()
    # Each output holds values of neighbouring rows, as in `windows`, so outputs share rows. The
    # audit counts each output as a sample of its own. It must implement `column_types`.
    OVERLAPS = auto()
    # It reorders items within each worker's share, so its order depends on the layout.
    PER_CONSUMER = auto()
    # It selects samples by position, as `random_split(key="place")` does. It selects other
    # samples once its files are counted or more are added.
    SELECTS_BY_POSITION = auto()
    # It selects samples by file name and record number, as `random_split(key="record")` does. It is
    # counted if its files are.
    SELECTS_BY_RECORD = auto()

    # Whether every item comes out once.

    # It may end before an input does, as `header` and `zip` may.
    CUTS_SHORT = auto()
    # A user's code decides when it ends, so it may end even if its input is endless.
    MAY_STOP = auto()
    # It leaves out an incomplete last batch or row. It must have a field `drop_last`, which the
    # audit switches off.
    DROPS_LAST = auto()
    # It removes the items that `on_error="skip"` marked as failed.
    DROPS_FAILURES = auto()
    # It runs through its parent more than once, as `cycle` does.
    REPEATS = auto()
    # It yields each item any number of times, in order, as `sample` does. The planner adds a
    # shuffle after it.
    RESAMPLES = auto()

    # How it combines or splits items.

    # It yields all of one parent and then all of the next, as `concat` does.
    CHAINS = auto()
    # It makes each output from one item of every parent, as `zip` does.
    PAIRS = auto()
    # Even if its effect is `EXPAND`, an output may come from several inputs. Only the audit asks.
    COMBINES = auto()
    # Its effect is `EXPAND`, and its outputs are the members of its inputs, as in `unbatch`. Only
    # the audit asks.
    UNGROUPS = auto()
    # Its inputs are batches, and its outputs are parts of them. Only the audit asks.
    SPLITS_BATCHES = auto()
    # It runs a user's code that may turn files into records, so the ordering rules treat it like
    # `EXPAND`: a second shuffle is allowed after it, for example.
    MAY_EXPAND = auto()

    # What it keeps in memory.

    # It holds at most its latest input, as `pack` does. Its state must have a field "used", which
    # says how much of that input was delivered.
    HOLDS_ONE = auto()
    # It keeps items from one epoch to the next. It must keep them in a dict field `held`, which the
    # audit replaces.
    REMEMBERS = auto()
    # Its state does not say what it holds, so a resume runs it again from the start of the epoch.
    REPLAYS = auto()
    # Its state may be large or slow to get, so later stages should not ask for it often.
    HAS_LARGE_STATE = auto()

    # What it needs from its parent.

    # It yields its input items unchanged and ungrouped, and never looks inside them, so a table's
    # columns need not be turned into rows for it. Only a stage with `Effect.GROUP` may group them.
    PASSES_ON = auto()
    # It can take a batch as columns, without making rows. Only `explain()` asks.
    TAKES_COLUMNS = auto()
    # If uncounted, it calls `Cursor.sample` to identify each item. This sets `Needs.samples`.
    NEEDS_SAMPLES = auto()
    # It also needs an item to have the same identity in every epoch. If the stage is uncounted,
    # this sets `Needs.fixed_streams`.
    NEEDS_FIXED_SAMPLES = auto()
    # Its length or order follows from a value for each row of the source (`RowValues`), which may
    # take a while to read. It must implement `Stage.values_fingerprint`.
    PLANS_FROM_VALUES = auto()


class Role(Trait):
    """How the planner treats a stage: what it moves, switches, and records in states.

    `plan/roles.py` lists the fields that a stage in each role must have.
    """

    # It is `sharding_filter`.
    SHARD = auto()
    # From here on each worker has only its own share. The shard has this role, and so has a source
    # that absorbed the shard. A user's stream that splits itself does not: see
    # `Source.split_already`.
    SPLITS = auto()
    # It is `unsharded`, which says that every rank is meant to get all the data.
    WHOLE = auto()
    # It is `shuffle`.
    SHUFFLE = auto()
    # It is `local_shuffle`.
    LOCAL_SHUFFLE = auto()
    # It is not a shuffle, but it is switched on and off and seeded together with the shuffles.
    SWITCHED = auto()
    # It is `take`, which is also called `header`.
    TAKE = auto()
    # It is `batch`.
    BATCH = auto()
    # It is the stage of `bucketbatch` that sorts a pool of samples.
    BUCKETS = auto()
    # It is `batch_by`, which does the work of the shuffles before it.
    BY_LENGTH = auto()
    # It is a mix with named inputs, which may therefore change on a resume.
    NAMED_MIX = auto()
    # It is a named mix whose weights follow a schedule.
    SCHEDULED = auto()
    # It is a mix with `per="step"`, which is a named mix too.
    STEP_MIX = auto()
    # It keeps this rank's batch of each step. Before it, all ranks read the same items.
    DEALS = auto()
    # It is the planner's own bookkeeping, so `graph.written` leaves it out of messages.
    UNWRITTEN = auto()
    # Checkpoints leave it out of their description of the pipe, so it may be added or removed
    # before a resume, as `prefetch` may. It must change neither the order nor the count.
    UNRECORDED = auto()
    # It consumes the pipe and saves its parent's state itself, as `sp.write` does.
    SINK = auto()


class SourceTrait(Trait):
    """How a source can be read, which decides how it is shuffled and split."""

    # It is a user's iterable or generator function, which has no length and no random access.
    STREAM = auto()
    # It is made of parts, such as files or row groups, which can be shuffled and split whole.
    HAS_PARTS = auto()
    # Its samples are read from files, or are the paths of files. The shard moves as far as it can
    # towards such a source.
    READS_FILES = auto()
    # Each sample is one record of a file, or one whole file. It must implement `file_names`.
    NAMES_FILES = auto()
    # A part can only be read forward or whole, as a compressed file can.
    FORWARD_ONLY = auto()
    # It can be read anywhere, but one record costs about as much as a run of neighbours.
    PREFERS_RUNS = auto()
    # Its rows are decoded a chunk at a time, and its view's parts are ranges of chunks. The planner
    # treats it as indexed, as states of formats 1 and 2 require; see `Shuffle.running`.
    CHUNKED = auto()
    # It has absorbed a shuffle (see `Source.absorb`).
    SHUFFLES_ITSELF = auto()
    # It can give batches as `Columnar` blocks, and obeys `Needs.references`.
    HOLDS_ARROW = auto()


ANY_SHUFFLE: Traits = frozenset({Role.SHUFFLE, Role.LOCAL_SHUFFLE})
# The sources for which reading scattered records is slow.
READ_IN_BULK: Traits = frozenset({SourceTrait.FORWARD_ONLY, SourceTrait.PREFERS_RUNS})
