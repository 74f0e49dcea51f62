"""Reading the table in which users and libraries extend torch's `default_collate`."""

from typing import Any

from torch.utils.data._utils import collate as torch_collate

_BUILT_IN = (torch_collate.__name__, "shardpipes.torch_compat.torch_workers")


def customised_types() -> tuple[Any, ...]:
    """The types for which a user or a library has put a function into torch's table."""
    fns = torch_collate.default_collate_fn_map.items()
    return tuple(kind for kind, fn in fns if getattr(fn, "__module__", None) not in _BUILT_IN)
