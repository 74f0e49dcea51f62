"""`Stage` and `Source`, the base classes of every step of a pipe."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.draws import narrowed
from shardpipes.core.reading import Revisit, movable, read_share
from shardpipes.core.recipes import Recipe
from shardpipes.core.run import Consumer, Run
from shardpipes.core.traits import READ_IN_BULK, Behaviour, Effect, Role, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.order.keys import span
from shardpipes.order.steps import Steps
from shardpipes.storage.files import File
from shardpipes.storage.store import Store

if TYPE_CHECKING:
    from shardpipes.datasets.hub.description import Description

# More than any file holds. See `Source.file_names`.
RECORDS_PER_FILE = 1 << 40


@dataclass(frozen=True, eq=False)
class Stage:
    """An immutable description of one step of a pipe, such as a `map` or a `shuffle`.

    A pipe is a graph of stages. All pipes that are chained on a stage share it, so it holds no
    position. To be read, a stage is opened for a `Run`, and whatever changes lives in the result:

    - A counted stage, whose length is known without reading, opens a `View`, which can be read at
      any position.
    - Any other stage opens a `Cursor`, which is an iterator with a state.

    A subclass is a `@dataclass(frozen=True, eq=False)` whose fields are its arguments. It defines
    `name`, `effect`, `own_traits`, `arguments` and `open_cursor`. If it has the trait
    `KEEPS_COUNT`, it defines `open_view` too, as its parents may or may not be counted.
    `stages/positional.py` has short examples.
    """

    # The stages that it reads: none for a source, and several for a join such as `concat`.
    parents: tuple["Stage", ...] = field(repr=False)

    # These are computed when the stage is made, so that reading them never walks the graph.
    endless: bool = field(init=False)  # the result of `never_ends`
    sharded: bool = field(init=False)  # it, or a stage before it, has `Role.SPLITS`
    counted: bool = field(init=False)  # it has `KEEPS_COUNT`, and all its parents are counted
    traits: Traits = field(init=False)  # the result of `own_traits`
    upstream: Traits = field(init=False)  # the traits of this stage and of all before it

    # The method that adds the stage to a pipe. Messages show this name and checkpoints store it.
    name: ClassVar[str]

    def __post_init__(self) -> None:
        parents, fields = self.parents, vars(self)
        fields.update(endless=self.never_ends(), sharded=any(parent.sharded for parent in parents))
        upstream = traits = frozenset(self.own_traits())
        for parent in parents:
            upstream |= parent.upstream
        counted = Behaviour.KEEPS_COUNT in traits and all(parent.counted for parent in parents)
        sharded = Role.SPLITS in upstream
        fields.update(traits=traits, upstream=upstream, counted=counted, sharded=sharded)

    # What a subclass implements. The defaults are safe: the planner moves nothing across the stage.

    @property
    def effect(self) -> Effect:
        """How the outputs relate to the inputs, which decides what the planner moves across it.

        If a shuffle or the shard may cross an `Effect` (see there), the stage must make the same
        outputs whether that comes before or after it. If in doubt, keep the default.
        """
        return Effect.BARRIER

    def own_traits(self) -> Traits:
        """Return the traits of this stage alone, without those of its parents.

        It is called once, while the stage is made. It may use the subclass's fields, the parents,
        `endless` and `sharded`, but not `counted`, `traits` or `upstream`.
        """
        return {Behaviour.REGROUPS}

    def open_view(self, run: Run) -> View:
        """Return the stage's whole output for `run`. It is called only if the stage is counted.

        Get the input from `self.parent.view(run)`, and derive the result from that view. The result
        covers all ranks and workers, even after the shard; the caller picks its share. This method
        is called for `len()` too, and several times in a pass, so it must read no samples and
        return the same order each time. Randomness must come from `run.key`.
        """
        raise NotImplementedError

    def open_cursor(self, run: Run, state: State) -> Cursor:
        """Start this worker's output from `state`. It is called only if the stage is not counted.

        `state` is None at the start of a pass, and otherwise a result of `Cursor.state`. The cursor
        must then yield exactly the items that the saved cursor had left. Get the input from
        `self.parent.cursor(run, ...)`, and keep the parent's state inside the stage's own.
        Randomness must come from `run.key`.
        """
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that decide the order or the number of items, by name.

        A checkpoint stores them as text, and is refused if they differ. So the keys must never
        change, and a value must print alike in every process. A value of None is left out, which
        lets an argument be added without breaking earlier checkpoints. The first "seed" in a pipe
        also seeds the stages that have none.
        """
        return {}

    def values_fingerprint(self) -> str:
        """Read and check the values of a stage with `PLANS_FROM_VALUES`, and return their hash.

        A checkpoint is refused if it differs. The main process calls this before it starts workers,
        so they share what it caches.
        """
        raise NotImplementedError

    def never_ends(self) -> bool:
        """Whether the output is endless. It is called once, to set `endless`."""
        return any(parent.endless for parent in self.parents)

    def keeps_ranks_even(self, ranks: int) -> bool:
        """Whether `ranks` ranks with equally many inputs also have equally many outputs.

        It is asked of uncounted stages after the shard, to see if they undo `remainder=`.
        """
        return Behaviour.KEEPS_COUNT in self.traits

    def check(self) -> None:
        """Raise if the stage can't work where the planner has put it."""

    def advice(self, run: Run) -> Iterator[str]:
        """Yield the text of each warning about running this stage in `run`."""
        return iter(())

    def stability(self) -> str | None:
        """If the stage yields a subset, say for `explain()` when its members stay the same."""
        return None

    def resume_cost(self) -> str | None:
        """If a resume may read much of the epoch again for this stage, say what for `explain()`."""
        return f"{self.name} replays the epoch" if Behaviour.REPLAYS in self.traits else None

    # What the planner and other stages call.

    @property
    def parent(self) -> "Stage":
        """The first parent, which for most stages is the only one."""
        return self.parents[0]

    def on(self, *parents: "Stage") -> Self:
        """Return a copy of this stage that reads from `parents`."""
        return replace(self, parents=parents)

    def view(self, run: Run) -> View:
        """Open a counted stage. Call this and not `open_view`, so that the audit sees the stage."""
        run = narrowed(self, run)
        view = run.watcher.view(self, run) if run.watcher else self.open_view(run)
        return replace(view, origin=(self, run))

    def cursor(self, run: Run, state: State) -> Cursor:
        """Open any stage as a cursor. Call this and not `open_cursor`.

        A counted stage is read through its view: this worker's share if the stage is sharded, and
        all of it if not. Its state is the number of items taken.
        """
        if run.reopening:
            return run.reopening.cursor(self, run, state, lambda: self._new_cursor(run, state))
        return self._new_cursor(run, state)

    def _new_cursor(self, run: Run, state: State) -> Cursor:
        if not self.counted:
            run, watcher = narrowed(self, run), run.watcher
            return watcher.cursor(self, run, state) if watcher else self.open_cursor(run, state)
        view = self.view(run if self.sharded else run.needing(whole=True)).interleaved(run)
        if not self.sharded:
            run = replace(run, consumer=Consumer(), remainder="keep")
        steps = Steps(view.length, run.consumer.ranks, remainder=run.remainder)
        cursor, consumer = read_share(view, run, steps, state or 0), run.consumer
        if run.laps is not None and view.arrangement.lap_samples:
            count, number = consumer.count, consumer.number
            run.laps.read = lambda: view.lap_of(max(cursor.state() - 1, 0) * count + number)
        if run.reopening and not isinstance(state, Revisit):
            return movable(cursor, view, run.reopening, in_bulk=bool(self.upstream & READ_IN_BULK))
        return cursor

    def shown_arguments(self) -> dict[str, Any]:
        """Return those `arguments` that are not None, under the names that a user types."""
        # In a checkpoint, "seed" is the run's seed, so that of `random_split` has another name.
        given = ((key, value) for key, value in self.arguments().items() if value is not None)
        return {"seed" if key == "split_seed" else key: value for key, value in given}

    def call(self) -> str:
        """Return the stage as a call, such as `header(limit=5)`, for messages."""
        arguments = (f"{key}={value!r}" for key, value in self.shown_arguments().items())
        return f"{self.name}({', '.join(arguments)})"

    def code(self) -> str:
        """Return the call that a user types for this stage, or "" if they type none.

        `...` stands for the arguments that they gave. Override this only to spell out all of them.
        """
        return "" if Role.UNWRITTEN in self.traits else f"{self.name}(...)"

    def code_on(self, inputs: list[str]) -> str:
        """Return `code` chained on the code of the parents."""
        call = f"{self.name}({', '.join(inputs[1:])})" if len(inputs) > 1 else self.code()
        return ".".join(filter(None, [*inputs[:1], call]))


@dataclass(frozen=True, eq=False)
class Source(Stage):
    """A stage with no parents, which reads the data.

    By default a source is counted, and implements `open_view`. One that does not know its length
    leaves `KEEPS_COUNT` out of `own_traits`, and implements `open_cursor`. Every source implements
    `outline`, by which a checkpoint recognises its data. The other methods are optional.
    """

    # How to build it again, if it reads from the Hugging Face Hub.
    recipe: Recipe | None = field(default=None, kw_only=True, repr=False)
    # Of a data set in the Hub's layout. It says where that is, and has its media and classes.
    description: "Description | None" = field(default=None, kw_only=True, repr=False)

    @property
    def effect(self) -> Effect:
        return Effect.SOURCE

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT}

    def code(self) -> str:
        is_factory = self.name in ("source", "from_arrays") or self.name.startswith("read_")
        return "sp." * is_factory + super().code()

    @property
    def split_already(self) -> str:
        """What the user's stream splits itself over, as `presharded=` says.

        It is "none", "workers", "all" (ranks and workers), or "unknown" for an `IterableDataset`
        without `presharded=`.
        """
        return "none"

    def outline(self) -> str:
        """Describe the data's size and names, in a text that does not depend on where it lies.

        Checkpoints of format 1 store this text, and later ones do through `fingerprint`, so it must
        never change.
        """
        raise NotImplementedError

    def fingerprint(self, *, sampled: bool) -> str:
        """Return a short text that identifies the data. A checkpoint is refused if it differs.

        If `sampled`, the text may also depend on a sample of the content.
        """
        return self.outline()

    def chunks_fingerprint(self, *, sampled: bool, format: int) -> str:
        """Return what a checkpoint of this `format` adds to `fingerprint` for arrays in files."""
        return ""

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store] | None:
        """Return the files whose content decides the samples, for a state to check.

        `expanded` says that a later stage may make several samples of an item, such as a path.
        """
        return None

    def file_names(self) -> Sequence[str]:
        """Return each file's name, in source order, if the source has the trait `NAMES_FILES`.

        `random_split(key="record")` hashes these names, so they must not depend on where the data
        lies or on which other files there are, and must never change. The files are those of
        `View.files_of_parts`; if the view has no parts, each sample is a file. An uncounted source
        must identify a sample as `file * RECORDS_PER_FILE + record`.
        """
        raise NotImplementedError

    def column_types(self) -> dict[Any, Any] | None:
        """Return each column's type by its name, or None if the source has only rows.

        A source with columns must offer `Shortcuts.gather`. Batches can be gathered across sources
        only if their results here are equal.
        """
        return None

    def named_arrays(self) -> dict[str, Any] | None:
        """Return the arrays or lists whose values are the fields of the rows, if there are such."""
        return None

    def field_chunks(self, name: str) -> Iterator[Any]:
        """Yield a field of all rows of a counted source, in order, as lists or arrays.

        By default every row is read. A source with columns reads that column alone.
        """
        view = self.view(Run())
        for start in range(0, view.length, size := view.pacing.request_size):
            rows = view.take(span(start, min(start + size, view.length)))
            yield [self._field_of(row, name, number) for number, row in enumerate(rows, start)]

    def _field_of(self, row: Any, name: str, number: int) -> Any:
        is_mapping = type(row) is dict or isinstance(row, Mapping)
        try:
            return row[name] if is_mapping else getattr(row, name)
        except (KeyError, AttributeError):
            found = f"has {reprlib.repr(list(row))}" if is_mapping else f"is a {type(row).__name__}"
            raise DataError(
                f"{self.row_place(number)} has no field {name!r}; it {found}. Name a field of the "
                "source's own rows, before any map, or give a sequence in source order."
            ) from None

    def row_place(self, row: int) -> str:
        """Name the sample at a position of a counted source, for a message."""
        return f"index {row} of {self.name}"

    def in_equal_shares(self, *, keep_neighbours: bool) -> "Source":
        """Return a source that gives all workers equally much, even if that splits a file.

        The planner asks this of sources that are cycled for ever. With `keep_neighbours`, a later
        stage may rely on getting the consecutive records of a file together.
        """
        return self

    def has_unequal_shares(self, run: Run) -> bool:
        """Whether a worker of this rank gets much more or less data than the average worker."""
        return False

    def for_one_lane(self) -> "Source":
        """Return a source that can be read at the same time as this one, in the same process.

        A source whose data keeps its own position must return a copy.
        """
        return self

    def absorb(self, stage: Stage) -> Stage | None:
        """Take over the work of `stage`, a shuffle or the shard that follows this source.

        The planner offers this to uncounted sources, which may be able to shuffle or split whole
        files. Return the stage that replaces the two, or None to decline.
        """
        return None
