"""File formats: finding and parsing a file's records. Subclass `RecordFormat` to add your own.

- `base.py` has `Format`, the contract of the record formats. Start here.
- `table.py` lists the formats, and `custom.py` has the public `RecordFormat`.
- `files.py` scans and parses files of any record format, and `records.py` holds unparsed records.

The formats:

- Text: `text.py` handles encodings, and `lines.py` finds lines.
- CSV: `csv.py`, with `csv_layout.py`, `csv_title.py`, `csv_columns.py`, `csv_numbers.py` and
  `csv_reader.py`.
- JSON: `jsonl.py` and `json_array.py`, with `json_values.py` and `json_outline.py`.
- Tar: `tar.py`, with `tar_headers.py`.
- MDS: `mds.py`, with `mds_values.py`.
- TFRecord: `tfrecord.py`, with `crc32c.py`.
- Parquet: `parquet.py`, with `arrow_block.py`, `arrow_types.py`, `hive.py`, `int96.py` and
  `row_filter.py`.
- Arrow IPC: `arrow_ipc.py`, which shares `arrow_block.py` and `arrow_types.py`.
- Tokens: `tokens.py`, with `megatron.py` and `zeroed_tokens.py`.
"""

from functools import partial
from typing import TYPE_CHECKING

from shardpipes import late

if TYPE_CHECKING:
    from shardpipes.formats.custom import RecordFormat
    from shardpipes.formats.table import register
else:
    __getattr__ = partial(
        late.export, globals(), {"custom": ["RecordFormat"], "table": ["register"]}
    )

    def __dir__():
        return {*globals(), *__all__}


__all__ = ["RecordFormat", "register"]
