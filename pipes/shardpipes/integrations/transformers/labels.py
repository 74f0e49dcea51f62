"""Which labels a model predicts."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

IGNORED = -100

# XLNet and XLM are listed with these models, but take labels that are aligned with their outputs.
_CAUSAL = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} - {"XLNetLMHeadModel", "XLMWithLMHeadModel"}


def is_causal(model: Any) -> bool:
    """Whether `model` is a causal language model, which never predicts a row's first label.

    transformers goes by the name of the class, and so misses GPT-2 and users' subclasses.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # from PEFT
    known = any(kind.__name__ in _CAUSAL for kind in type(model).__mro__)
    return known and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
