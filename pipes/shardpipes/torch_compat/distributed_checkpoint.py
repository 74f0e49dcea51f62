"""Support for `torch.distributed.checkpoint`, which loads only the keys that a state has."""

import os
import reprlib
from typing import Any

from shardpipes.callstack import CallSite, Library
from shardpipes.errors import StateError

_CHECKPOINT = Library("torch", "2.6 to 2.13", ("torch.distributed.checkpoint",))
_LOAD = CallSite(_CHECKPOINT, "state_dict_loader", "load")
_SAVES = [CallSite(_CHECKPOINT, "state_dict_saver", name) for name in ("save", "async_save")]


def is_loading() -> bool:
    """Whether that package's `load` is calling, which asks for a state only to learn its keys."""
    return _LOAD.frame() is not None


def is_saving() -> bool:
    """Whether that package's `save` or `async_save` is calling."""
    return any(save.frame() is not None for save in _SAVES)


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
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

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
    state = dict.fromkeys(name for name in names if name.startswith(f"{key}."))
    _load_state_dict(state, reader, no_dist=True)  # torch 2.6's `load` is always a collective
    return {name.removeprefix(f"{key}."): value for name, value in state.items()}
