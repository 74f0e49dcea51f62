"""INT96 timestamps, as Spark, Hive and Impala write them: any day, and the nanoseconds within it.

No Arrow type holds them all. Nanoseconds wrap around outside the years 1678 to 2261, and
microseconds lose digits. So such a column is decoded in both units, and the exact one is kept.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpipes.core.arrow import arrow_module
from shardpipes.errors import DataError

_REACH = 2**63 // 1000  # the microseconds on each side of 1970 that nanoseconds can hold


def columns_of(parquet: Any) -> set[str]:
    """Return the top-level columns of a `ParquetFile` that have INT96 timestamps, at any depth."""
    leaves = zip(parquet.reader.column_paths, parquet.schema, strict=True)
    return {path[0] for path, leaf in leaves if leaf.physical_type == "INT96"}


def exact(in_us: Any, in_ns: Any, file: Any) -> Any:
    """Return the table `in_us`, but with those columns of `in_ns` that differ from it in value.

    The nanoseconds of a far date are dropped, as it is a mark such as the last moment of 9999.
    """
    for name in in_ns.column_names:
        needs_ns = needs_us = False
        both = (_timestamps(table[name].combine_chunks()) for table in (in_us, in_ns))
        for us, ns in zip(*both, strict=True):
            differ = ns != us * 1000
            # Some writers give a day before 1970 a negative time, which wraps around in `us`.
            within = (us > -_REACH) & (us < np.where(differ, 2 * _REACH, _REACH))
            needs_ns |= bool(differ[within].any())
            needs_us |= not within.all()
        if needs_ns and needs_us:
            raise DataError(
                f"{file}: the column {name!r} has both nanoseconds and years outside 1678 to 2261, "
                "and no type holds both. Leave it out with columns=, or store it in microseconds"
            )
        if needs_ns:
            in_us = in_us.set_column(in_us.schema.get_field_index(name), name, in_ns[name])
    return in_us


def _timestamps(array: Any) -> Iterator[Any]:
    """Yield the timestamps in an array, at any depth, as arrays of int64."""
    arrow = arrow_module()
    if arrow.types.is_timestamp(array.type):
        yield array.drop_null().cast(arrow.int64()).to_numpy()
    elif arrow.types.is_struct(array.type):
        for child in array.flatten():
            yield from _timestamps(child)
    elif arrow.types.is_map(array.type):
        entries = arrow.struct([array.type.key_field, array.type.item_field])
        yield from _timestamps(array.cast(arrow.list_(entries)))
    elif arrow.types.is_nested(array.type):
        yield from _timestamps(array.flatten())
