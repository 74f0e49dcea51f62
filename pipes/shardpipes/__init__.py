"""Chainable data pipes for PyTorch that shuffle, shard and resume correctly."""

from typing import TYPE_CHECKING

from shardpipes import datapipes, datasets, formats, testing
from shardpipes.auditing.profiling import profile
from shardpipes.auditing.runner import audit
from shardpipes.errors import DataError, PipeOrderError, ShardpipesWarning, StateError
from shardpipes.factories import from_arrays, mix, source
from shardpipes.integrations.accelerate import AccelerateHooks
from shardpipes.integrations.lightning import LightningHooks
from shardpipes.integrations.ray import RayHooks
from shardpipes.integrations.transformers_trainer import TransformersTrainerHooks
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.fullsync import fullsync
from shardpipes.loader.prepare import prepare
from shardpipes.pipe import Pipe
from shardpipes.readers import (
    read_arrow,
    read_csv,
    read_files,
    read_json,
    read_jsonl,
    read_lines,
    read_mds,
    read_parquet,
    read_tar,
    read_tokens,
)
from shardpipes.settings import configure
from shardpipes.stages.columns.pad_collate import pad_collate
from shardpipes.stages.custom import ResumableStage
from shardpipes.stages.packing.packed_rows import cu_seqlens
from shardpipes.torch_compat import hooks
from shardpipes.torch_compat.distributed_checkpoint import gathered_state
from shardpipes.writing.writer import write

__version__ = "0.2.0"

__all__ = [
    "DataError",
    "DataLoader",
    "Pipe",
    "PipeOrderError",
    "ResumableStage",
    "ShardpipesWarning",
    "StateError",
    "audit",
    "configure",
    "cu_seqlens",
    "datapipes",
    "datasets",
    "formats",
    "from_arrays",
    "fullsync",
    "gathered_state",
    "mix",
    "pad_collate",
    "prepare",
    "profile",
    "read_arrow",
    "read_csv",
    "read_files",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_mds",
    "read_parquet",
    "read_tar",
    "read_tokens",
    "source",
    "testing",
    "write",
]

hooks.register(LightningHooks(), AccelerateHooks(), RayHooks(), TransformersTrainerHooks())

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        where = ", but shardpipes.datapipes.iter has" if name in datapipes.iter.__all__ else ""
        raise AttributeError(f"module 'shardpipes' has no attribute {name!r}{where}")
