"""Looking up the byte offset and size of any record, in the packs of an index."""

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shardpipes.errors import DataError
from shardpipes.formats.base import Record
from shardpipes.formats.files import RecordFiles
from shardpipes.index.maps import Maps
from shardpipes.index.members import Members
from shardpipes.index.packs import NO_ROWS, ROW, Entry, Rows
from shardpipes.index.recoded import recoded_copy
from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import groups
from shardpipes.storage.files import File

_PADDING_BYTES = 512  # how much of a file's padding is checked


class Offsets:
    """The base class of indexes that give each record's offset, size and CRC as a row.

    Files are given by their index in `data.files`, and records by their number within the file. A
    subclass loads the packs, and makes the errors for damaged packs and changed files.
    """

    def __init__(self, data: RecordFiles, entries: Sequence[Entry]) -> None:
        self.data = data
        self.counts = np.array([entry.records for entry in entries], np.int64)
        self.record_bytes = sum(entry.record_bytes for entry in entries)
        self._packs = np.array([entry.pack for entry in entries], np.int64)
        self._first_rows = np.array([entry.row for entry in entries], np.int64)
        self.maps = Maps(len(entries), int(self.counts.sum()), self.record_bytes)
        self._recoded: dict[int, File] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "data_by_ranges"}

    def whole_pack(self, pack: int) -> Rows:
        """Return all rows of a pack."""
        raise NotImplementedError

    def pack_slice(self, pack: int, start: int, stop: int) -> Rows:
        """Return a pack's rows from `start` up to `stop`."""
        return self.whole_pack(pack)[start:stop]

    def damaged(self, pack: int) -> DataError:
        """Return the error for a pack whose content is invalid."""
        raise NotImplementedError

    def stale(self, file: File) -> DataError:
        """Return the error for a data file that has changed since it was indexed."""
        raise NotImplementedError

    def trusts(self, files: Positions) -> bool:
        """Whether all these files are known to be unchanged. If not, `verified` checks CRCs."""
        return True

    def rows(self, files: Positions, numbers: Positions) -> Rows:
        """Return the row of record `numbers[i]` of file `files[i]`, for each i."""
        rows, pack_rows = np.empty(files.size, "V16"), self._first_rows[files] + numbers
        for pack, positions in groups(self._packs[files]):
            rows[positions] = (
                self.whole_pack(pack).view("V16").take(pack_rows[positions], mode="clip")
            )
        return self._checked(rows.view(ROW), files, numbers)

    def members(self, files: Positions, numbers: Positions, rows: Rows) -> Members | None:
        """Return the members of the tar samples that have these `rows`, if the index has them."""
        return None

    def consecutive_rows(self, file: int, numbers: Positions) -> Rows:
        """Return the rows of consecutive records of one file."""
        start = int(self._first_rows[file] + numbers[0])
        rows = self.pack_slice(int(self._packs[file]), start, start + numbers.size)
        if rows.size != numbers.size or (np.diff(rows["start"]) < rows["size"][:-1]).any():
            raise self.damaged(int(self._packs[file]))
        return self._checked(rows, np.full(numbers.size, file), numbers)

    def seek(self, file: int, record: int) -> tuple[int, int]:
        """Return the (record, offset) at which to start a scan that is to reach `record`."""
        if not record or self._first_rows[file] == NO_ROWS or not self.trusts(np.array([file])):
            return 0, 0
        return record, int(self.consecutive_rows(file, span(record, record + 1))["start"][0])

    def wrong_count(self, file: int, found: str) -> DataError:
        return self.stale(self.data.files[file])

    def stored(self, file: int) -> File:
        """Return the file that the offsets refer to: the data file, or its UTF-8 copy."""
        if not self.data.format.recodes:
            return self.data.files[file]
        if file not in self._recoded or not os.path.exists(self._recoded[file].url):
            last = self.consecutive_rows(file, self.counts[file : file + 1] - 1)[0]
            self._recoded[file] = recoded_copy(self.data, file, int(last["start"] + last["size"]))
        return self._recoded[file]

    def verified(
        self, records: Iterable[Record], files: Positions, numbers: Positions, rows: Rows
    ) -> Iterable[Record]:
        """Return `records`, after checking their CRCs if their files may have changed."""
        if not self.trusts(files):
            records = list(records)
            wrong = np.fromiter(map(zlib.crc32, records), np.uint32, files.size) != rows["crc"]
            if wrong.any():
                raise self.stale(self.data.files[files[wrong.argmax()]])
            if self.data.format.padded:
                for position in np.flatnonzero(numbers == self.counts[files] - 1).tolist():
                    self.check_ending(
                        int(files[position]), int(rows["start"][position] + rows["size"][position])
                    )
        return records

    def check_ending(self, file: int, end: int) -> None:
        """Raise if a record has replaced the padding at offset `end`, as in an appended tar.

        Such a change affects neither the file's size nor any CRC.
        """
        listed = self.data.files[file]
        if any(self.data.store.fetch(listed, end, min(end + _PADDING_BYTES, listed.size))) and next(
            self.data_by_ranges.scan(file, end), None
        ):
            raise self.stale(listed)

    @cached_property
    def data_by_ranges(self) -> RecordFiles:
        """The files, set to fetch only what is read of a remote one."""
        return replace(self.data, by_ranges=True)

    @cached_property
    def _sizes(self) -> Positions:
        """The largest valid offset in each file."""
        # A byte of another encoding takes at most three in UTF-8.
        growth = 3 if self.data.format.recodes else 1
        return np.array([file.size * growth for file in self.data.files], np.int64)

    def _checked(self, rows: Rows, files: Positions, numbers: Positions) -> Rows:
        """Return `rows`, or raise if one is impossible or exceeds `max_record_bytes`."""
        wrong = (rows["start"] < numbers) | (rows["start"] + rows["size"] > self._sizes[files])
        if wrong.any():
            raise self.damaged(int(self._packs[files[wrong.argmax()]]))
        if int(rows["size"].max(initial=0)) > (limit := self.data.format.max_record_bytes):
            file = self.data.files[files[rows["size"].argmax()]]
            raise DataError(f"{file}: a record is longer than max_record_bytes={limit}")
        return rows
