"""Chainable data pipes for PyTorch that shuffle, shard and resume correctly."""

from typing import TYPE_CHECKING

from shardpipes import late
from shardpipes.errors import DataError, PipeOrderError, ShardpipesWarning, StateError
from shardpipes.integrations.accelerate import AccelerateHooks
from shardpipes.integrations.lightning import LightningHooks
from shardpipes.integrations.ray import RayHooks
from shardpipes.integrations.transformers_trainer import TransformersTrainerHooks

# Their fork hooks must run in the parent, even if only its workers make pipes.
from shardpipes.runtime import job, loader_pass  # noqa: F401
from shardpipes.settings import configure
from shardpipes.torch_compat import hooks

if TYPE_CHECKING:
    from shardpipes import datapipes, datasets, formats, testing
    from shardpipes.auditing.profiling import profile
    from shardpipes.auditing.runner import audit
    from shardpipes.factories import from_arrays, mix, source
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
    from shardpipes.stages.columns.pad_collate import pad_collate
    from shardpipes.stages.custom import ResumableStage
    from shardpipes.stages.packing.packed_rows import cu_seqlens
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

# The names that are imported when they are first used, by module.
_LATE = {
    "auditing.profiling": ["profile"],
    "auditing.runner": ["audit"],
    "datapipes": [],
    "datasets": [],
    "factories": ["from_arrays", "mix", "source"],
    "formats": [],
    "loader.data_loader": ["DataLoader"],
    "loader.fullsync": ["fullsync"],
    "loader.prepare": ["prepare"],
    "pipe": ["Pipe"],
    "readers": [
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
    ],
    "stages.columns.pad_collate": ["pad_collate"],
    "stages.custom": ["ResumableStage"],
    "stages.packing.packed_rows": ["cu_seqlens"],
    "testing": [],
    "torch_compat.distributed_checkpoint": ["gathered_state"],
    "writing.writer": ["write"],
}

hooks.register(LightningHooks(), AccelerateHooks(), RayHooks(), TransformersTrainerHooks())
# Workers need these if they make pipes themselves.
late.before_workers("shardpipes.factories", "shardpipes.readers")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        # The hint is only for classes, as `from shardpipes import checks` asks here too.
        if (
            name[:1].isupper()
            and name not in __all__
            and name in late.load("shardpipes.datapipes.iter").__all__
        ):
            raise AttributeError(
                f"module 'shardpipes' has no attribute {name!r}, but shardpipes.datapipes.iter has"
            )
        return late.export(globals(), _LATE, name)

    def __dir__():
        return {*globals(), *__all__}
