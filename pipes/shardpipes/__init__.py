"""Chainable data pipes for PyTorch that shuffle, shard and resume correctly."""

from shardpipes import datasets, testing
from shardpipes.errors import DataError, PipeOrderError, StateError
from shardpipes.factories import from_arrays, source
from shardpipes.loading.loader import DataLoader
from shardpipes.pipe import Pipe
from shardpipes.readers import read_csv, read_jsonl, read_lines, read_parquet, read_tar
from shardpipes.stages.ranks import configure

__all__ = [
    "DataError",
    "DataLoader",
    "Pipe",
    "PipeOrderError",
    "StateError",
    "configure",
    "datasets",
    "from_arrays",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "source",
    "testing",
]
