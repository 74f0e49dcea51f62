"""Keeps a special token's name as plain text where a chat's message quotes it.

Otherwise a message could end its own turn, and begin another role's. Such names are marked before
the chat is rendered, which tells them from the same names that the template writes.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

# It goes before each quoted name. No chat holds it.
QUOTE = f"x{secrets.token_hex(12)}x"


def any_of(tokens: Iterable[str]) -> str:
    """Return a pattern for the longest of `tokens` that matches."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})"


def quoted(value: Any, names: re.Pattern[str]) -> Any:
    """Return a message or a part of one, with `QUOTE` before each match of `names` in it."""
    if isinstance(value, str):
        return names.sub(lambda name: QUOTE + name[0], value)
    if isinstance(value, Mapping):
        return {quoted(key, names): quoted(part, names) for key, part in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [quoted(part, names) for part in value]
    return value


class QuotingTokenizer:
    """A copy of a Rust tokenizer that spells out the names after `QUOTE`, and no others.

    A tokenizer can only spell out all special tokens or none. So the copy spells out all, and has
    an ordinary added token as an alias for each, which is put in wherever the name is not quoted.
    """

    def __init__(self, rust: Any) -> None:
        added = rust.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special}
        self._prefix = f"x{secrets.token_hex(12)}x"
        self._names = any_of(token.content for token in special.values())
        self._rust = deepcopy(rust)
        self._rust.add_tokens([self._alias(token) for token in special.values()])
        self._original_ids = {
            self._rust.token_to_id(self._prefix + token.content): id
            for id, token in special.items()
        }

    def _alias(self, token: Any) -> Any:
        options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
        return type(token)(self._prefix + token.content, **options)

    def with_aliases(self, text: str) -> str:
        """Return the text for `encode`, from one that has `QUOTE` before its quoted names."""
        return re.sub(
            f"{QUOTE}({self._names})?|({self._names})",
            lambda found: self._prefix + found[2] if found[2] else found[1] or "",
            text,
        )

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids of a text from `with_aliases`, and their offsets in it."""
        self._rust.encode_special_tokens = True  # A pickle leaves this setting out.
        encoding = self._rust.encode(text, add_special_tokens=False)
        return [self._original_ids.get(id, id) for id in encoding.ids], encoding.offsets
