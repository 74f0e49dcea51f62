"""Packing fields into one JSON string that ends in a checksum.

Checkpoint libraries flatten nested dicts, but leave a string as it is.
"""

import base64
import hashlib
import io
import json
import pickle
from typing import Any

import torch

from shardpipes.core.cursor import Foreign
from shardpipes.errors import StateError

# The key for a user's own state, which may hold tensors and so is stored as `torch.save` bytes.
_FOREIGN = "torch.save"
_CHECKSUM = ',"checksum":"'


def with_checksum(fields: dict[str, Any], covered: dict[str, Any]) -> str:
    """Encode `fields`. The checksum includes `covered`, which is the rest of the state."""
    body = json.dumps(fields, separators=(",", ":"), default=_save)[:-1]
    return f'{body}{_CHECKSUM}{_checksum(body, covered)}"}}'


def verified_fields(text: Any, covered: dict[str, Any]) -> dict[str, Any]:
    """Decode what `with_checksum` made, or raise if `text` or `covered` has changed."""
    body, _, checksum = text.rpartition(_CHECKSUM) if isinstance(text, str) else ("", "", "")
    if checksum != f'{_checksum(body, covered)}"}}':
        raise StateError(
            "the state's checksum does not match, so it was edited or damaged after it was "
            "saved, and would lose or repeat samples. Load it exactly as state_dict() gave it."
        )
    fields: dict[str, Any] = parse(f"{body}}}")
    return fields


def parse(text: Any) -> Any:
    """Decode the JSON without verifying a checksum."""
    try:
        return json.loads(text, object_hook=_load)
    except (ValueError, TypeError, RuntimeError, pickle.UnpicklingError) as error:
        raise StateError(f"the state is damaged: {error}") from error


def _checksum(body: str, covered: dict[str, Any]) -> str:
    text = json.dumps([body, covered], sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _save(foreign: Foreign) -> dict[str, str]:
    file = io.BytesIO()
    try:
        torch.save(foreign.value, file)
        # Fail while saving, rather than when the checkpoint is needed.
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise StateError(
            "the state of a source or stage may hold only numbers, strings, bytes, tensors, "
            "lists, tuples and dicts, so that loading it runs no code"
        ) from error
    return {_FOREIGN: base64.b64encode(file.getvalue()).decode()}


def _load(fields: dict[str, Any]) -> Any:
    if _FOREIGN not in fields:
        return fields
    return Foreign(torch.load(io.BytesIO(base64.b64decode(fields[_FOREIGN])), weights_only=True))
