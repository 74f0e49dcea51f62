"""A cursor's state as one string, which no checkpoint library will take apart."""

import base64
import io
import json
import pickle
from typing import Any

import torch

from shardpipes.errors import StateError
from shardpipes.stages.cursor import Foreign

_FOREIGN = "torch.save"


def seal(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_save)


def unseal(text: Any) -> Any:
    try:
        return json.loads(text, object_hook=_load)
    except (ValueError, TypeError, RuntimeError, pickle.UnpicklingError) as error:
        raise StateError(f"the state is damaged: {error}") from error


def _save(foreign: Foreign) -> dict[str, str]:
    file = io.BytesIO()
    try:
        torch.save(foreign.value, file)
        # Better to fail now than when the checkpoint is needed.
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
