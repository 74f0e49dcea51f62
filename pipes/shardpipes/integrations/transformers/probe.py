"""Trying a model on two tiny packed rows, to find a layer that mixes their documents.

The rows begin with different documents, and end with the same one. In a model that keeps documents
apart, every layer gives the same output for that last document in both rows. Layers are compared,
and not logits, because in an untrained model a leak changes the logits no more than rounding does.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

_FIRST, _LAST = 4, 3  # the tokens in each row's two documents
_TOLERANCE = 0.05  # of a layer's largest output; well above the rounding of bfloat16


def inputs(vocabulary: int, fields: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The two rows. Their tokens avoid the vocabulary's ends, where the special ones are.

    `fields` are a real batch's other values for each token. The rows have the document's number in
    them, which is a valid label, and is right for a field that marks documents, as `seq_idx` does.
    """
    tokens = torch.linspace(0.1, 0.6, 2 * _FIRST + _LAST).mul(vocabulary).long()
    *firsts, last = tokens.split([_FIRST, _FIRST, _LAST])
    numbers = [[0] * _FIRST + [1] * _LAST] * 2
    return {name: field.new_tensor(numbers) for name, field in fields.items()} | {
        "input_ids": torch.stack([torch.cat([first, last]) for first in firsts]),
        "position_ids": torch.tensor([[*range(_FIRST), *range(_LAST)]] * 2),
    }


def mixing_layer(model: torch.nn.Module, inputs: dict[str, Any]) -> str | None:
    """The name of the first layer that mixes documents, or None. The model is left as it was."""
    mixing = []

    def compare(name: str, module: Any, arguments: Any, output: Any) -> None:
        if _differs(output[0] if isinstance(output, tuple) and output else output):
            mixing.append(name)

    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        # A compiled model would trace the hooks, and then compile its real batches for any shape.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in model.named_modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(partial(compare, name)))
        model(**inputs)
    return next(iter(mixing), None)


def _differs(output: Any) -> bool:
    """Whether `output` has a vector for each token, and the last document's differ by row."""
    length = _FIRST + _LAST
    if not (isinstance(output, torch.Tensor) and output.is_floating_point() and output.ndim == 3):
        return False
    # A score for each pair of tokens may cross documents, as it is masked later.
    if output.shape[:2] != (2, length) or output.shape[2] in (0, length):
        return False
    one, other = output[:, _FIRST:].float()
    return bool((one - other).abs().max() > _TOLERANCE * one.abs().max())
