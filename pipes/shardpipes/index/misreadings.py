"""Recognising an index or a state that an earlier release made from a file that it misread.

Such a release took a CSV's title for its header, skipped the bytes that a tar folder's entry
states, and accepted a file whose end is zeros. Its other indexes are valid, and look the same.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardpipes.formats import tar_headers
from shardpipes.formats.csv import Csv
from shardpipes.formats.csv_title import MOST_TITLE_ROWS
from shardpipes.formats.files import RecordFiles
from shardpipes.formats.lines import Lines
from shardpipes.formats.tar import MOST_PADDING, split_name
from shardpipes.formats.tar_headers import BLOCK
from shardpipes.index.packs import Rows
from shardpipes.order.keys import Positions

_EXAMINED_GAPS, _GAP_BYTES = 4, 16 * BLOCK


def in_text(
    data: RecordFiles, counts: Positions, files: Positions, numbers: Positions, rows: Rows
) -> tuple[int, str] | None:
    """Return a file and the cause, if one of these records is a title, a header or zeros."""
    if isinstance(data.format, Csv):
        for position in np.flatnonzero(numbers <= MOST_TITLE_ROWS).tolist():
            if rows["start"][position] < data.layout(file := int(files[position])).start:
                return file, "it takes the file's title for its header"
    if isinstance(data.format, Lines) and not data.format.recodes:
        for position in np.flatnonzero(numbers == counts[files] - 1).tolist():
            listed = data.files[file := int(files[position])]
            unended = rows["start"][position] + rows["size"][position] == listed.size
            if unended and data.store.fetch(listed, listed.size - 1, listed.size) == b"\0":
                return file, "the file ends in zeros, as after a broken download, so fetch it again"
    return None


def in_tar(data: RecordFiles, file: int, rows: Rows) -> str | None:
    """Return the cause, if the gaps between all the `rows` of an archive hide samples."""
    listed = data.files[file]
    starts = np.append(0, -(-(rows["start"] + rows["size"]) // BLOCK) * BLOCK)
    stops = np.append(rows["start"], listed.size)
    if stops[-1] - starts[-1] > MOST_PADDING:  # scanning raises if these are zeros
        next(replace(data, by_ranges=True).scan(file, int(starts[-1])), None)
    # A writer that gives one folder a size gives one to all, so the first gaps show it.
    for gap in np.flatnonzero(stops - starts > 2 * BLOCK)[:_EXAMINED_GAPS].tolist():
        start = int(starts[gap])
        if _has_sized_folder(
            data.store.fetch(listed, start, min(start + _GAP_BYTES, int(stops[gap])))
        ):
            return "it leaves out the members after a folder's entry that states a size"
    return None


def in_state(data: RecordFiles) -> str | None:
    """Return why a release's state can't be resumed, if the start of a local archive shows it."""
    for index, file in enumerate(data.files if data.format.padded else ()):
        if not file.remote:
            with data.reading(index) as read:
                top = read(_GAP_BYTES)
            if _has_sized_folder(top):
                return (
                    f"the state was saved by a release that left out samples of {file}, after a "
                    "folder's entry that states a size, so its position does not fit. Start "
                    "without it, and name the epoch with set_epoch"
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
