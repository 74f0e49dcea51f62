"""`read_parquet(filters=)`: choosing rows, and skipping files and row groups that can't match."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np

from shardpipes.core.arrow import arrow_module
from shardpipes.errors import DataError
from shardpipes.order.keys import Positions


def expression_of(filters: Any) -> Any:
    """Check the `filters` argument, and return it as a pyarrow expression."""
    try:
        expression = arrow_module("parquet").filters_to_expression(filters)
        if expression is not filters:
            choices = [filters] if isinstance(filters[0][0], str) else filters
            expression = reduce(or_, (reduce(and_, map(_term, terms)) for terms in choices))
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            "filters must be a pyarrow expression, a list of tuples such as "
            f"[('score', '>', 0.5)], or a list of such lists, not {filters!r} ({error})"
        ) from None
    if re.search(r"FieldPath\(\d", str(expression)):  # filters see only the columns they name
        raise ValueError(f"filters must name its columns, not number them: {expression}")
    return expression


def _term(term: Sequence[Any]) -> Any:
    """Return the expression for one `(name, operator, value)` tuple.

    "in" and "not in" need care: pyarrow treats a string as a list of characters, and can't infer
    the type of an empty list.
    """
    name, operator, value = term
    if operator in ("in", "not in"):
        if isinstance(value, str | bytes):
            raise ValueError(f"{operator!r} takes a list, as in [{value!r}]")
        if isinstance(value, Iterator):  # `filters_to_expression` has already exhausted it
            raise ValueError(f"{operator!r} takes a list, not an iterator")
        if isinstance(value, Sized) and not len(value):
            column = arrow_module("compute").field(name)
            never = column.is_null() & column.is_valid()
            return never if operator == "in" else ~never
    return arrow_module("parquet").filters_to_expression([term])


def can_match(expression: Any, schema: Any, constants: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the indexes of the files whose partition values, in `constants`, allow a match."""
    dataset, names = arrow_module("dataset"), list(map(str, range(len(constants))))
    files = dataset.FileSystemDataset.from_paths(
        names,
        schema,
        dataset.ParquetFileFormat(),
        arrow_module("fs").LocalFileSystem(),  # never accessed, so the names need not exist
        list(map(_guarantee, constants)),
    )
    try:
        return sorted(int(fragment.path) for fragment in files.get_fragments(expression))
    except arrow_module().ArrowException:
        return list(range(len(constants)))  # rule out no file; its rows are filtered later


def _guarantee(constants: Mapping[str, Any]) -> Any:
    """Return an expression that says that each partition column has its value in `constants`."""
    compute = arrow_module("compute")
    terms = (
        compute.field(name) == value if value.is_valid else compute.field(name).is_null()
        for name, value in constants.items()
    )
    return reduce(and_, terms, compute.scalar(True))


def _passing(expression: Any, table: Any) -> Any:
    """Evaluate `expression` for each row of `table`, and return the column of results."""
    acero = arrow_module("acero")
    steps = (
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    )
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _problem(expression: Any, fields: Sequence[Any]) -> str | None:
    """Return why `expression` can't filter a table with these fields, or None if it can."""
    arrow = arrow_module()
    try:
        result_type = _passing(expression, arrow.schema(fields).empty_table()).type
    except arrow.ArrowException as error:
        return str(error).partition("\n")[0]
    return (
        None
        if arrow.types.is_boolean(result_type)
        else f"it gives {result_type}, not true or false"
    )


def columns_of(expression: Any, fields: Sequence[Any]) -> list[str] | None:
    """Return the columns that `expression` needs, or None if it doesn't fit `fields`.

    pyarrow does not list them, so this tries the expression without each column in turn.
    """
    text = str(expression)
    named = [field for field in fields if field.name in text]
    if _problem(expression, named):
        return None
    return [
        candidate.name
        for candidate in named
        if _problem(expression, [other for other in named if other is not candidate])
    ]


def mismatch_error(expression: Any, fields: Sequence[Any], file: Any) -> DataError:
    """Return the error for an expression that doesn't fit the columns of `file`."""
    columns = ", ".join(f"{field.name}: {field.type}" for field in fields)
    return DataError(
        f"filters={expression} does not fit {file}: {_problem(expression, fields)}. "
        f"The columns are {columns}"
    )


def _statistics_mislead(expression: Any, schema: Any, field: Any) -> bool:
    """Whether the min and max statistics of `field` could wrongly rule out a row group.

    Statistics leave out NaN, and treat -0.0 as 0.0, which `is_in` does not.
    """
    arrow = arrow_module()
    if not arrow.types.is_floating(field.type):
        return bool(re.search("float|double", str(field.type)))  # inside a struct
    nan = {field.name: arrow.scalar(math.nan)}
    return f"is_in({field.name}," in str(expression) or bool(can_match(expression, schema, [nan]))


class RowFilter:
    """A filter expression, with the `schema` of just the columns that it reads."""

    def __init__(self, expression: Any, schema: Any) -> None:
        self._expression, self.schema = expression, schema
        self._trusts_statistics = not any(
            _statistics_mislead(expression, schema, field) for field in schema
        )

    def kept(self, table: Any) -> Positions:
        """Return the positions of the rows of `table` that pass."""
        arrow = arrow_module()
        try:
            passing = _passing(self._expression, table.select(self.schema.names))
        except arrow.ArrowException as error:
            raise DataError(f"filters={self._expression} failed: {error}") from None
        return np.flatnonzero(passing.fill_null(False).to_numpy())

    def row_groups(self, stream: Any, count: int, constants: Mapping[str, Any]) -> list[int]:
        """Return which of a file's `count` row groups may match, according to their statistics."""
        if self._trusts_statistics:
            format = arrow_module("dataset").ParquetFileFormat()
            fragment = format.make_fragment(stream, partition_expression=_guarantee(constants))
            # A value may fit a column and not its statistics, as a time in another zone does.
            with suppress(arrow_module().ArrowException):
                subset = fragment.subset(self._expression, self.schema)
                return [group.id for group in subset.row_groups]
        return list(range(count))
