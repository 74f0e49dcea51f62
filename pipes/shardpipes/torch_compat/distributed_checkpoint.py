"""Support for `torch.distributed.checkpoint`, which loads only the keys that a state has."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from shardpipes.callstack import CallSite, Library
from shardpipes.errors import StateError

_CHECKPOINT = Library("torch", "2.6 to 2.16", ("torch.distributed.checkpoint",))
_LOAD = CallSite(_CHECKPOINT, "state_dict_loader", "load", ("storage_reader",))
_SAVES = [CallSite(_CHECKPOINT, "state_dict_saver", name) for name in ("save", "async_save")]
# The keys of a loader's state. A folder may hold the model's tensors right beside them.
_KEYS = (
    r"(format|seed|distribution|data|pipe|ranks?|workers?|lanes|epoch|position|steps|place"
    r"|(rank|own)_\d+)"
)


def saving_ranks() -> int:
    """How many ranks save together, if that package's `save` or `async_save` is calling, or 0."""
    for save in _SAVES:
        if (frame := save.frame()) is not None:
            given = frame.f_locals
            return 1 if given.get("no_dist") else dist.get_world_size(given.get("process_group"))
    return 0


def with_all_ranks(state: Any) -> Any:
    """If that package's `load` is calling, return `state` with the keys that it has left out.

    It asks a folder only for "rank_0", but each rank has saved its own position under its own key.
    """
    if (frame := _LOAD.frame()) is None or not (isinstance(state, Mapping) and "rank_0" in state):
        return state
    reader = frame.f_locals["storage_reader"]
    names = reader.read_metadata().state_dict_metadata
    matches = (re.fullmatch(r"(.*)(rank_1|own_\d+)", name) for name in names)
    for prefix in {match[1] for match in matches if match}:
        if (saved := _entries(reader, names, prefix)).get("rank_0") == state["rank_0"]:
            return saved
    return state


def gathered_state(checkpoint: Any, key: str = "loader") -> dict[str, Any]:
    """Read all ranks' states of a loader from a `torch.distributed.checkpoint` folder.

    This is not a collective, so any rank may call it alone.

    Args:
        checkpoint: The folder, or a `StorageReader`.
        key: Where the loader was in the dict that was saved, with dots between levels, as in
            "app.loader".

    Examples:
        >>> import tempfile
        >>> import torch.distributed.checkpoint as dcp
        >>> loader = sp.DataLoader(sp.source(range(9)).filter(bool), 4)
        >>> next(iter(loader))
        tensor([1, 2, 3, 4])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = dcp.save({"loader": loader}, checkpoint_id=folder)
        ...     loader.load_state_dict(sp.gathered_state(folder, "loader"))
        >>> list(loader)
        [tensor([5, 6, 7, 8])]
    """
    # Imported late, as that takes a second.
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    is_path = isinstance(checkpoint, str | os.PathLike)
    if is_path and os.path.isfile(checkpoint):
        raise StateError(
            f"{checkpoint} is a file, and not a torch.distributed.checkpoint folder; "
            "read it with torch.load"
        )
    reader = FileSystemReader(checkpoint) if is_path else checkpoint
    names = reader.read_metadata().state_dict_metadata
    if f"{key}.format" not in names:
        loader_keys = [
            name.removesuffix(".distribution") for name in names if name.endswith(".distribution")
        ]
        raise StateError(
            f"the checkpoint has no loader's state under {key!r}"
            + (
                f"; give key={' or '.join(map(repr, loader_keys))}"
                if loader_keys
                else f"; it has {reprlib.repr(list(names))}"
            )
        )
    return _entries(reader, names, f"{key}.")


def _entries(reader: Any, names: Iterable[str], prefix: str) -> dict[str, Any]:
    """Read the entries whose names start with `prefix`, and return them without it."""
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    state = dict.fromkeys(name for name in names if re.fullmatch(re.escape(prefix) + _KEYS, name))
    _load_state_dict(state, reader, no_dist=True)  # torch 2.6's `load` is always a collective
    return {name.removeprefix(prefix): value for name, value in state.items()}
