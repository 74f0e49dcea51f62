"""Recognising an index or a state that an earlier release made from a file that it misread.

Such a release took a CSV's title for its header, skipped the bytes that a tar folder's entry
states, and accepted a file whose end is zeros. Its other indexes are valid, and look the same.
Later indexes have a higher `scan_version`, and are not examined.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardpipes.formats import tar_headers
from shardpipes.formats.csv import Csv
from shardpipes.formats.csv_title import MOST_TITLE_ROWS
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.tar import MOST_PADDING, Tar, split_name
from shardpipes.formats.tar_headers import BLOCK
from shardpipes.index.packs import Rows
from shardpipes.order.keys import Positions

_EXAMINED_GAPS, _GAP_BYTES = 4, 16 * BLOCK
_EXAMINED_FILES = 1000  # if they are local; each remote one would cost a request


def with_title(
    data: RecordFiles, files: Positions, numbers: Positions, rows: Rows
) -> Iterator[int]:
    """Yield the files of those records that are a CSV's title or header, and not its rows."""
    if isinstance(data.format, Csv):
        for position in np.flatnonzero(numbers <= MOST_TITLE_ROWS).tolist():
            if rows["start"][position] < data.layout(file := int(files[position])).start:
                yield file


def in_tar(data: RecordFiles, file: int, rows: Rows) -> str | None:
    """Return the cause, if the gaps between all the `rows` of an archive hide samples."""
    listed = data.files[file]
    starts = np.append(0, -(-(rows["start"] + rows["size"]) // BLOCK) * BLOCK)
    stops = np.append(rows["start"], listed.size)
    if stops[-1] - starts[-1] > MOST_PADDING:  # scanning raises if these are zeros
        next(data.scan(file, int(starts[-1])), None)
    # A writer that gives one folder a size gives one to all, so the first gaps show it.
    for gap in np.flatnonzero(stops - starts > 2 * BLOCK)[:_EXAMINED_GAPS].tolist():
        start = int(starts[gap])
        if _has_sized_folder(
            data.store.fetch(listed, start, min(start + _GAP_BYTES, int(stops[gap])))
        ):
            return "it leaves out the members after a folder's entry that states a size"
    return None


def in_state(data: RecordFiles) -> str | None:
    """Return why a release's state can't be resumed, if the start of a file shows it."""
    if not isinstance(data.format, Csv | Tar):
        return None
    data = replace(data, by_ranges=True)
    for index, file in enumerate(data.files[: 1 if data.remote else _EXAMINED_FILES]):
        if isinstance(data.format, Csv):
            fault = data.layout(index).titled and f"took the title of {file} for its header"
        else:
            with data.reading(index) as read:
                fault = _has_sized_folder(read(_GAP_BYTES)) and (
                    f"left out samples of {file}, after a folder's entry that states a size"
                )
        if fault:
            return (
                f"the state was saved by a release that {fault}, so its position does not fit. "
                "Start without it, and name the epoch with set_epoch"
            )
    return None


def _has_sized_folder(gap: bytes) -> bool:
    """Whether `gap` has the header of a folder that states a size, and then one of a file."""
    sized = False
    for start in range(0, len(gap) - BLOCK + 1, BLOCK):
        header = gap[start : start + BLOCK]
        name, size, member_type, _ = tar_headers.fields(header)
        with suppress(ValueError):  # the block is content, and no header
            if tar_headers.has_right_checksum(header):
                if (
                    sized
                    and member_type in tar_headers.REGULAR
                    and split_name(tar_headers.text(name))
                ):
                    return True
                sized |= member_type in tar_headers.CONTENTLESS and tar_headers.number(size) > 0
    return False
