"""The base of the sources whose rows are in Arrow tables: Parquet and Arrow IPC files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, repeat
from typing import Any, Protocol

from shardpipes.core.places import in_files, part_of
from shardpipes.core.run import Run
from shardpipes.core.stage import Source
from shardpipes.core.traits import Behaviour, SourceTrait, Traits
from shardpipes.core.view import REQUEST_SIZE, Shortcuts, View
from shardpipes.formats.arrow_block import Table
from shardpipes.formats.files import fingerprint
from shardpipes.order.keys import Positions, span
from shardpipes.sources.files.forward import ForwardReader, Parts, blockwise_view
from shardpipes.sources.files.requests import Request
from shardpipes.storage.paths import File
from shardpipes.storage.store import Store

_REFERENCES_AT_ONCE, _BYTES_AT_ONCE = 1024, 4 << 20
_VALUES_AT_ONCE = 1 << 18


class Counted(Protocol):
    """The parts of a source's files, such as row groups."""

    files: Positions  # the file of each part
    sizes: Positions  # the rows of each part
    data_bytes: int


@dataclass(frozen=True, eq=False)
class Tables(Source):
    """A source of files whose parts are decoded into Arrow tables."""

    files: tuple[File, ...]
    store: Store
    columns: tuple[str, ...] | None

    @property
    def schema(self) -> Any:
        """The Arrow schema of the rows."""
        raise NotImplementedError

    @property
    def counts(self) -> Counted:
        raise NotImplementedError

    def parts(self, run: Run) -> Parts:
        """Return the parts for one reader. Their blocks are `Table`s."""
        raise NotImplementedError

    def own_traits(self) -> Traits:
        reading = {SourceTrait.HAS_PARTS, SourceTrait.READS_FILES, SourceTrait.FORWARD_ONLY}
        return {Behaviour.KEEPS_COUNT, SourceTrait.HOLDS_ARROW, SourceTrait.NAMES_FILES} | reading

    def outline(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.files)

    def column_types(self) -> dict[Any, Any]:
        return {field.name: field.type for field in self.schema}

    def files_read(self, *, expanded: bool) -> tuple[Sequence[File], Store]:
        return self.files, self.store

    def file_names(self) -> Sequence[str]:
        return [file.name for file in self.files]

    def open_view(self, run: Run) -> View:
        counts, take = self.counts, ForwardReader(self.parts(run)).take

        def gather(positions: Positions, sizes: list[int]) -> Iterator[Any]:
            return take(positions, lambda request: _cut(request, [0, *accumulate(sizes)]))

        items = partial(_items, Table.rows, REQUEST_SIZE)
        if run.needs.references:
            items = partial(_items, _references, _REFERENCES_AT_ONCE)
        view = blockwise_view(run, partial(take, items=items), counts.sizes, counts.data_bytes)
        view = in_files(view, self._row_place)
        shortcuts = Shortcuts(gather, in_blocks=True)
        return replace(view, shortcuts=shortcuts).arranged(files=counts.files)

    def field_chunks(self, name: str) -> Iterator[Any]:
        view = replace(self, columns=(name,)).view(Run())
        assert view.shortcuts.gather is not None
        for start in range(0, view.length, _VALUES_AT_ONCE):
            rows = span(start, min(start + _VALUES_AT_ONCE, view.length))
            for block in view.shortcuts.gather(rows, [rows.size]):
                yield block.arrow().column(name).to_numpy()

    def row_place(self, row: int) -> str:
        return self._row_place(*part_of(self.view(Run()), row))

    def _row_place(self, part: int, row: int) -> str:
        counts = self.counts
        file = counts.files[part]
        row += int(counts.sizes[:part][counts.files[:part] == file].sum())
        return f"row {row} of {self.files[file]}"


def _cut(request: Request, edges: list[int]) -> Iterator[Table]:
    """Return the request's rows as one table between each pair of `edges`."""
    return request.block().cut(edges) if request.blocks else iter(())


def _items(
    of_block: Callable[[Table], Iterator[Any]], most: int, request: Request
) -> Iterator[Any]:
    """Apply `of_block` to a few MiB or `most` of the request's rows at a time, and chain that."""
    size, data_bytes = request.positions.size, sum(block.nbytes for _, block in request.blocks)
    step = min(_BYTES_AT_ONCE * size // max(data_bytes, 1) + 1, most)
    return chain.from_iterable(map(of_block, _cut(request, [*range(0, size, step), size])))


def _references(block: Table) -> Iterator[tuple[Table, int]]:
    """Return each row as (block, row number), for `Needs.references`."""
    return zip(repeat(block), range(len(block)))
