"""The sources over files, and the readers that fetch their records.

Which files a reader takes:

- `choosing.py` lists them, and checks that a folder is one whole data set.
- `descriptions.py`, `lake_tables.py`, `saved_datasets.py` and `splits.py` each recognise one thing
  in a folder.
- `mds_shards.py` finds MDS shards through their `index.json`.

Files of records, such as text, JSONL, CSV and tar:

- `opening.py` turns a reader's arguments into a source, and decides how the files are accessed.
- `source.py` is the source for files whose record counts are known.
- `uncounted.py` is the source for the others, and `shares.py` reads one worker's share of them.

Readers for counted sources:

- `seeking.py` reads records whose byte offsets are known.
- `forward.py` reads parts that can only be read from their start.
- `requests.py` tracks the positions that were requested ahead, for both.

Other formats:

- `parquet.py` and `arrow.py` are the sources of `read_parquet` and `read_arrow`, on `tables.py`.
- `tokens.py` is the source of `read_tokens`. `token_files.py` examines its files, and `windows.py`
  reads them.

Helpers:

- `descriptors.py` opens local files.
"""
