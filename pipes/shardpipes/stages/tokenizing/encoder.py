"""One interface to the tokenizers of transformers and of `tokenizers`.

States and token shards store `Encoder.fingerprint`, so what goes into it must never change.
"""

import hashlib
import json
import multiprocessing
import os
import re
import sys
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardpipes.errors import DataError
from shardpipes.stages.tokenizing.chats import Span, labels_of
from shardpipes.stages.tokenizing.quoted_tokens import QUOTE, QuotingTokenizer

# Texts on which tokenizers with one vocabulary differ, if they normalise or split in other ways.
_PROBES = (
    "The Quick brown fox's den isn't here.",
    " two  spaces,\ttabs\r\nand\n\nlines ",
    "1234567 3.14 a_b-c (x+y)=z!?",
    "Caf\xe9 cafe\u0301 \ufb01n \uff21 \u4e2d\u6587 \u0416\u0443\u043a \U0001f642",
)
_PROBED_ENTRIES = 256  # of the vocabulary, each joined to the next
# The settings that change the ids, and that a Rust tokenizer's saved form leaves out.
_SETTINGS = "eos_token_id", "truncation_side", "split_special_tokens", "encode_special_tokens"
# The usual names of the token that ends a document. A `tokenizers.Tokenizer` does not record it.
_END_NAMES = re.compile(r"</s>|\W+(eos|end.?of.?(text|sentence))\W+", re.IGNORECASE)


class Encoder:
    """Turns texts into ids as a tokenizer does, without its padding and its truncation.

    It encodes with its own copy of the Rust tokenizer where it can. transformers changes the
    original's settings in every call, and the user's code may make such calls at any time.
    """

    def __init__(self, tokenizer: Any) -> None:
        if hasattr(tokenizer, "compile") and hasattr(tokenizer, "post_processor"):
            tokenizer = tokenizer.compile()  # From tokenizers 1.0 on, only the result encodes.
        is_rust = hasattr(tokenizer, "encode_batch") and hasattr(tokenizer, "get_vocab")
        if not (is_rust or (callable(tokenizer) and hasattr(tokenizer, "get_vocab"))):
            raise TypeError(_not_a_tokenizer(tokenizer))
        self._process = os.getpid()
        self._called = None if is_rust else tokenizer
        self._rust = _plain_copy(tokenizer) if is_rust else None
        vocabulary = sorted((id, token) for token, id in tokenizer.get_vocab().items())
        texts = _probe_texts([token for _, token in vocabulary])
        probes = list(self._probed(texts))
        if not is_rust:
            self._bypass_transformers(texts, probes)
        self._splits_special = getattr(self._rust, "encode_special_tokens", False)
        if probes != list(self._probed(texts)):
            raise ValueError(
                "the tokenizer gives other ids in each call, as with BPE dropout, so a run could "
                "not be resumed. Turn its sampling off, or call it in .map()."
            )
        self.start, self.end = self._added_around(texts, probes)
        self.end = self.end or [_end_token(tokenizer, is_rust)]
        self.cuts_left = getattr(tokenizer, "truncation_side", "right") == "left"
        self.size = vocabulary[-1][0] + 1
        # This is a hash of what it does, as its saved form changes with the libraries' versions.
        self.fingerprint = digest([vocabulary, probes, self.start, self.end])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._rust is not None and self._splits_special:  # A pickle leaves this setting out.
            self._rust.encode_special_tokens = True

    def prepare_process(self) -> None:
        """Keep the tokenizer's threads off in a worker process.

        A forked worker would wait for ever for the threads of its parent, and any worker's threads
        would compete with the other workers.
        """
        is_worker = get_worker_info() is not None and multiprocessing.parent_process() is not None
        if is_worker or os.getpid() != self._process:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            if limit := getattr(sys.modules.get("tokenizers"), "set_max_threads", None):
                limit(1)

    def ids(self, texts: list[str], *, special: bool = False) -> Iterable[list[int]]:
        """Return the ids of each text, with the tokens that the tokenizer adds if `special`."""
        if self._rust is None:
            return self._call(texts, add_special_tokens=special)["input_ids"]  # type: ignore[no-any-return]
        return (encoding.ids for encoding in self._encodings(texts, special))

    def chats(self, chats: list[tuple[str, list[Span]]]) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the ids and the labels of each chat, given its text and the assistant's turns."""
        encodings = self._with_offsets([text for text, _ in chats])
        for (text, turns), encoding in zip(chats, encodings, strict=True):
            if QUOTE in text or self._splits_special:
                aliased = self._quoting.with_aliases
                ids, offsets = self._quoting.encode(aliased(text))
                spans = [(len(aliased(text[:a])), len(aliased(text[:b]))) for a, b in turns]
            else:
                ids, offsets, spans = encoding.ids, encoding.offsets, turns
            yield ids, labels_of(ids, offsets, spans)

    @cached_property
    def _quoting(self) -> QuotingTokenizer:
        if self._rust is None:
            raise DataError(
                "a message holds the name of a special token, which a tokenizer with Python code "
                "can't keep as plain text. Take the name out in .map()."
            )
        return QuotingTokenizer(self._rust)

    def _with_offsets(self, texts: list[str]) -> list[Any]:
        """Return a `tokenizers.Encoding` of each text, with its `ids` and their `offsets`."""
        if self._rust is not None:
            return self._rust.encode_batch(texts, add_special_tokens=False)  # type: ignore[no-any-return]
        if encodings := self._call(texts, add_special_tokens=False).encodings:
            return encodings  # type: ignore[no-any-return]
        raise TypeError(
            f"a chat's labels need the offsets of its tokens, which {type(self._called).__name__} "
            "does not give. Load the model's fast tokenizer."
        )

    @property
    def makes_arrays(self) -> bool:
        """Whether `documents` may be asked for arrays. A Python tokenizer gives only lists."""
        return self._rust is not None

    def documents(self, texts: list[str], max_length: int | None, arrays: bool) -> Iterable[Any]:
        """Return each text's ids with their start and end tokens. They may be `arrays`.

        The texts are encoded at once. An array is joined only when it is taken, so that it reuses
        the memory of the one before, and is still in the CPU's cache when it is read.
        """
        if not arrays:
            return [self._document(ids, max_length) for ids in self.ids(texts)]
        start, end = self.start, self.end
        before, after = np.array(start, np.int64), np.array(end, np.int64)
        most = sys.maxsize if max_length is None else max_length - len(start) - len(end)
        return (
            np.concatenate((before, ids, after) if start else (ids, after))
            if 0 < len(ids) <= most
            and not (start and ids.item(0) in start)
            and ids.item(-1) not in end
            else self._document(ids.tolist(), max_length)
            for ids in self._id_arrays(texts)
        )

    def _id_arrays(self, texts: list[str]) -> Iterable[NDArray[Any]]:
        encodings = self._encodings(texts, special=False)
        if _is_compiled(self._rust):
            return (np.from_dlpack(encoding.ids_dlpack) for encoding in encodings)
        # Before version 1.0, an encoding takes 16 times the memory of its ids, so none is kept.
        return [np.frombuffer(array("I", encoding.ids), np.uintc) for encoding in encodings]

    def _document(self, ids: list[int], max_length: int | None) -> list[int]:
        """Put the start and end tokens around a text's `ids`, in place of any that it had."""
        start, end = self.start, self.end
        while ids and ids[-1] in end:
            ids.pop()
        while start and ids and ids[0] in start:
            del ids[0]
        if max_length is not None and len(ids) > (most := max_length - len(start) - len(end)):
            # The cut may fall next to a start or end token inside the text.
            return self._document(self.truncated(ids, most), None)
        ids += end
        return start + ids if start else ids

    def truncated(self, values: list[int], length: int) -> list[int]:
        """Return at most `length` of `values`, cut at the tokenizer's `truncation_side`."""
        if len(values) <= length:
            return values
        return values[len(values) - length :] if self.cuts_left else values[:length]

    def _encodings(self, texts: list[str], special: bool) -> Any:
        assert self._rust is not None
        if _is_compiled(self._rust):
            return self._rust.encode_batch(
                texts, add_special_tokens=special, padding=None, truncation=None
            )
        return self._rust.encode_batch_fast(texts, add_special_tokens=special)

    def _call(self, texts: list[str], **options: bool) -> Any:
        assert self._called is not None
        return self._called(texts, return_attention_mask=False, verbose=False, **options)

    def _probed(self, texts: list[str]) -> Iterator[list[int] | None]:
        self.prepare_process()
        for text in texts:
            try:
                yield next(iter(self.ids([text])))
            except Exception:  # A small vocabulary may have no token for unknown words.
                yield None

    def _bypass_transformers(self, texts: list[str], probes: list[list[int] | None]) -> None:
        """Use the Rust tokenizer inside a transformers one, if it gives the same ids alone."""
        # There may be none, and one with parts written in Python can't be copied.
        with suppress(Exception):
            self._rust = _plain_copy(self._called.backend_tokenizer)  # type: ignore[union-attr]
        if self._rust is not None and probes == list(self._probed(texts)):
            self._called = None
        else:
            self._rust = None

    def _added_around(
        self, texts: list[str], probes: list[list[int] | None]
    ) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer itself puts before a text, and after it."""
        for text, bare in zip(texts, probes, strict=True):
            if bare:
                [whole] = self.ids([text], special=True)
                starts = [n for n in range(len(whole)) if whole[n : n + len(bare)] == bare]
                if len(starts) == 1:
                    return whole[: starts[0]], whole[starts[0] + len(bare) :]
        raise ValueError("the tokenizer gives no ids for any text. Train it, or load its files.")


_encoders: WeakValueDictionary[tuple[Any, ...], Encoder] = WeakValueDictionary()


def encoder_of(tokenizer: Any) -> Encoder:
    """Return an `Encoder`. Equal tokenizers share one, as a mix may have very many inputs."""
    rust = getattr(tokenizer, "backend_tokenizer", tokenizer)
    try:
        saved = hashlib.blake2b(rust.to_str().encode()).digest()
    except Exception:  # It is of another kind, or has parts that are written in Python.
        return Encoder(tokenizer)
    key = (type(tokenizer), os.getpid(), saved, *(getattr(tokenizer, n, None) for n in _SETTINGS))
    return _encoders.get(key) or _encoders.setdefault(key, Encoder(tokenizer))


def digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _is_compiled(tokenizer: Any) -> bool:
    """Whether it is of tokenizers 1.0 or later, which can't change, and takes options in a call."""
    return not hasattr(tokenizer, "no_padding")


def _plain_copy(tokenizer: Any) -> Any:
    if _is_compiled(tokenizer):
        return tokenizer
    copy = deepcopy(tokenizer)
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = tokenizer.encode_special_tokens
    return copy


def _probe_texts(tokens: list[str]) -> list[str]:
    """Return `_PROBES`, and texts of the vocabulary's own entries, which show how it merges."""
    entries = tokens[:: max(len(tokens) // _PROBED_ENTRIES, 1)]
    return [*_PROBES, "".join(entries), " ".join(entries), *tokens[-8:]]


def _end_token(tokenizer: Any, is_rust: bool) -> int:
    """Return the id that ends a document, for a tokenizer that does not add one itself."""
    if not is_rust:
        if tokenizer.eos_token_id is None:
            raise ValueError(
                "the tokenizer has no token to end a text with. Name one, as in "
                "tokenizer.add_special_tokens({'eos_token': '<eos>'})."
            )
        return int(tokenizer.eos_token_id)
    names = [token for token in tokenizer.get_vocab() if _END_NAMES.fullmatch(token)]
    by_id = (
        tokenizer.added_tokens if _is_compiled(tokenizer) else tokenizer.get_added_tokens_decoder()
    )
    added = {token.content for token in by_id.values()}
    names = sorted(added.intersection(names) or names)
    if len(names) != 1:
        found = f"it could be any of {names}" if names else "it has none with a usual name"
        name = names[0] if names else "<eos>"
        raise ValueError(
            f"the tokenizer does not say which token ends a text, and {found}. Name it, as in "
            f"transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token={name!r}), or "
            "give the tokenizer a post_processor that adds it."
        )
    return int(tokenizer.token_to_id(names[0]))


def _not_a_tokenizer(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        remedy = f"Load it first: transformers.AutoTokenizer.from_pretrained({str(value)!r})."
    elif hasattr(value, "tokenizer"):
        remedy = "Pass its .tokenizer."
    else:
        remedy = "Call any other kind in .map()."
    return (
        f"tokenizer must be one of transformers or of tokenizers, not a {type(value).__name__}. "
        f"{remedy}"
    )
