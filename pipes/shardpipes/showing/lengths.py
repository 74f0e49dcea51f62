"""Finding a pipe's length where that is quick, without writing an index or changing the pipe."""

from dataclasses import dataclass, replace

from shardpipes.core.graph import rewrite, sources
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.view import View
from shardpipes.formats import arrow_ipc, parquet
from shardpipes.index import counts
from shardpipes.index.record_batches import ArrowFiles
from shardpipes.plan.plan import Plan
from shardpipes.sources.files.arrow import Arrow
from shardpipes.sources.files.parquet import Parquet
from shardpipes.sources.files.source import Files
from shardpipes.sources.files.tokens import Tokens
from shardpipes.sources.memory import Arrays, Indexed

# Local files are read only up to these limits, which take no noticeable time.
_MOST_FILES, _MOST_BYTES = 64, 4 << 20
_MOST_ARROW_BYTES = 1 << 30  # of which only the batches' headers are read


@dataclass(frozen=True, eq=False)
class StandInSource(Source):
    """A stand-in with a source's traits and length. Opening it indexes and downloads nothing."""

    original: Source
    length: int

    name = "source"

    def own_traits(self) -> Traits:
        return self.original.traits

    def open_view(self, run: Run) -> View:
        return View(self.length, iter)  # each item is its position


def quick_length(graph: Stage, world: World) -> int | None:
    """The `len` of a counted pipe that ends, or None if finding it would take real reading."""
    # These need each file's name and count, or a value of each row.
    if graph.upstream & {Behaviour.SELECTS_BY_RECORD, Behaviour.PLANS_FROM_VALUES}:
        return None
    distinct = set(sources(graph))
    stand_ins: dict[Stage, Stage] = {}
    for source in distinct:
        if (length := quick_count(source, 1 / len(distinct))) is None:
            return None
        stand_ins[source] = StandInSource((), source, length)
    plan = Plan(rewrite(graph, stop=stand_ins.get))
    return plan.length(plan.run(world))


def quick_count(source: Source, effort: float = 1) -> int | None:
    """The number of samples in a source, or None if counting them would be slow.

    `effort` is the share of `_MOST_FILES` and `_MOST_BYTES` that this source may use.
    """
    if isinstance(source, Files):
        return _records(source, effort)
    if isinstance(source, Parquet):
        return _rows(source, effort)
    if isinstance(source, Arrow):
        return _arrow_rows(source.data, effort)
    if isinstance(source, Indexed | Arrays | Tokens):
        return source.open_view(Run()).length
    return None


def _records(source: Files, effort: float) -> int | None:
    if (known := vars(source).get("_offsets", source.known)) is not None:
        return int(known.counts.sum())
    files = source.data.files
    if not source.counted or len(files) > _MOST_FILES * effort:
        return None
    if sum(file.size for file in files) > _MOST_BYTES * effort:
        return None
    data = replace(source.data)  # use a copy, as the object caches what it reads
    return sum(counts.count(data, index).records for index in range(len(files)))


def _arrow_rows(data: ArrowFiles, effort: float) -> int | None:
    if data.indexed or "batches" in vars(data):
        return int(data.batches.sizes.sum())
    if len(data.files) > _MOST_FILES * effort or any(file.remote for file in data.files):
        return None
    if sum(file.size for file in data.files) > _MOST_ARROW_BYTES * effort:
        return None
    layouts = (arrow_ipc.layout_of(file, data.store) for file in data.files)
    return sum(part.rows for layout in layouts for part in layout.parts)


def _rows(source: Parquet, effort: float) -> int | None:
    if (groups := vars(source).get("_row_groups")) is not None:
        return int(groups.sizes.sum())
    files = source.files
    if source.filter is not None or len(files) > _MOST_FILES * effort:
        return None
    if any(file.remote for file in files):
        return None
    return sum(parquet.opened(file, source.store).metadata.num_rows for file in files)
