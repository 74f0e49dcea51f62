"""The stage behind `.tokenize()`, which turns texts and chats into token ids."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardpipes import checks
from shardpipes.core.cursor import Cursor, State
from shardpipes.core.draws import Draws
from shardpipes.core.graph import walk
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour
from shardpipes.core.user_code import calls_user_code, reraise_in_stage
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.padding import IGNORED
from shardpipes.stages.skipping import Failed
from shardpipes.stages.threads import read_ahead_cursor
from shardpipes.stages.tokenizing.chats import ChatTemplate, Span
from shardpipes.stages.tokenizing.encoder import Encoder, digest, encoder_of

# The limits of one call of the tokenizer. They change only the speed and the memory.
_MOST_TEXTS, _MOST_BYTES = 1024, 1 << 21
# Ids take about this many times the memory in lists as in arrays, so a call takes fewer of them.
_COST_OF_LISTS = 8

_NO_FIELDS: Mapping[str, Any] = {}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlist, _BRIEF.maxdict, _BRIEF.maxlevel = 60, 2, 4, 3


@dataclass(slots=True)
class _Text:
    """An item that is ready to be encoded."""

    text: str
    turns: list[Span] | None  # the assistant's turns, if it is a chat
    kept: Mapping[str, Any]


def tokenize_stage(
    parent: Stage,
    tokenizer: Any,
    field: str,
    max_length: int | None,
    keep: str | Sequence[str],
    skips: bool,
) -> "Tokenize":
    """Validate the arguments of `.tokenize()`, and return its stage."""
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of one field, not {reprlib.repr(field)}")
    if not isinstance(keep, Sequence):
        raise TypeError(f"keep must be a field's name or a list of them, not {reprlib.repr(keep)}")
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if "input_ids" in names:
        raise ValueError("keep names 'input_ids', which tokenize replaces; leave it out")
    encoder = encoder_of(tokenizer)
    least = len(encoder.start) + len(encoder.end) + 1
    max_length = checks.optional_integer("max_length", max_length, least)
    return Tokenize((parent,), encoder, ChatTemplate(tokenizer), field, max_length, names, skips)


@dataclass(frozen=True, eq=False)
class Tokenize(OneToOne):
    """Implements `.tokenize()`: reads items ahead, and encodes them in one call.

    Each item is checked as it is read, so that an error can name its place in the source. The error
    is raised only when the items before it have been delivered.
    """

    encoder: Encoder
    template: ChatTemplate
    field: str
    max_length: int | None
    keep: tuple[str, ...]
    # If set, an error yields a `Failed` marker, and a `SkipErrors` stage follows to remove it.
    skips: bool

    name = "tokenize"

    def arguments(self) -> dict[str, Any]:
        return {
            "tokenizer": self.encoder.fingerprint,
            "chat_template": digest(self.template.source) if self.template.source else None,
            "field": None if self.field == "text" else self.field,
            "max_length": self.max_length,
            "truncation_side": "left" if self.max_length and self.encoder.cuts_left else None,
        }

    def open_view(self, run: Run) -> View:
        # A counted pipe is seeded for each output. Earlier code that may draw must therefore run
        # when its own item is asked for, or it would draw other numbers after a resume.
        most = 1 if Draws.of(self.parent, run) else _MOST_TEXTS
        transform = partial(self.transform, most=most, arrays=run.needs.token_arrays)
        return self.parent.view(run.needing(token_arrays=False)).transformed(transform)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        transform = partial(self.transform, arrays=run.needs.token_arrays)
        return read_ahead_cursor(self, run.needing(token_arrays=False), state, transform)

    def transform(
        self, items: Iterator[Any], most: int = _MOST_TEXTS, arrays: bool = False
    ) -> Iterator[Any]:
        self.encoder.prepare_process()
        arrays = arrays and self.encoder.makes_arrays
        size = 1  # It doubles, so that a reader who wants few items does not wait for many.
        while True:
            batch: list[Any] = []
            try:
                self._read(items, batch, size, arrays)
            except Exception:
                yield from self._encoded(batch, arrays)
                raise
            if not batch:
                return
            yield from self._encoded(batch, arrays)
            size = min(2 * size, most)

    @calls_user_code
    def _read(self, items: Iterator[Any], batch: list[Any], size: int, arrays: bool) -> None:
        """Add items to `batch`, each as a `_Text` or as its finished output.

        It stops at `size` items, or once their texts fill a call. A chat's ids are never `arrays`.
        """
        stage, room = self.name, _MOST_BYTES
        for item in items:
            try:
                entry: Any = self._text_of(item)
                cost = 1 if arrays and entry.turns is None else _COST_OF_LISTS
                room -= cost * len(entry.text.encode())  # One character can be several tokens.
                if entry.turns and self._may_be_cut(entry.text):
                    [entry] = self._outputs([entry])  # It fails if the cut leaves no labels.
            except Exception as error:
                if not self.skips:
                    reraise_in_stage(_with_remedy(error), stage)
                entry = _failed(error, item)
            batch.append(entry)
            if room <= 0 or len(batch) == size:
                return

    def _may_be_cut(self, text: str) -> bool:
        return self.max_length is not None and len(text.encode()) >= self.max_length

    def _text_of(self, item: Any) -> _Text:
        value, row, kept = item, _NO_FIELDS, _NO_FIELDS
        if type(item) is dict or isinstance(item, Mapping):
            row = item
        if row is item or self.keep:
            try:
                value = row[self.field]
                kept = {name: row[name] for name in self.keep} if self.keep else kept
            except KeyError as error:
                raise self._missing(item, error.args[0]) from None
        turns = None
        if not isinstance(value, str):
            if not isinstance(value, list | tuple | np.ndarray):
                what = f"the field {self.field!r}" if row is item else "the item"
                raise DataError(
                    f"tokenize takes a str or a list of messages, but {what} is "
                    f"{_BRIEF.repr(value)}."
                )
            if "labels" in kept:
                raise DataError("keep names 'labels', which tokenize makes for a chat.")
            value, turns = self.template.rendered(list(value), row)
        if not value.isascii():
            _check_unicode(value)
        return _Text(value, turns, kept)

    def _missing(self, item: Any, name: str) -> DataError:
        if not isinstance(item, Mapping):
            return DataError(f"keep= needs dicts, but the item is a {type(item).__name__}.")
        message = f"the item has no field {name!r}; it has {reprlib.repr(list(item))}."
        if name == self.field:
            other = "messages" if "messages" in item else "..."
            message += f" Name the text or the chat, as in tokenize(tokenizer, field={other!r})."
        return DataError(message)

    def _encoded(self, batch: list[Any], arrays: bool) -> Iterator[Any]:
        """Return the output of each entry of `batch`."""
        texts = [entry for entry in batch if type(entry) is _Text]
        try:
            outputs = self._outputs(texts, arrays)
        except Exception:  # The tokenizer does not say which text it failed on.
            outputs = map(self._output_alone, texts)
        if len(texts) == len(batch):
            return outputs
        return (next(outputs) if type(entry) is _Text else entry for entry in batch)

    def _output_alone(self, entry: _Text) -> Any:
        try:
            return next(self._outputs([entry]))
        except Exception as error:
            if self.skips:
                return _failed(error, entry.text)
            raise DataError(
                f"the tokenizer failed on the text {_BRIEF.repr(entry.text)}: {error}"
            ) from error

    def _outputs(self, entries: list[_Text], arrays: bool = False) -> Iterator[dict[str, Any]]:
        """Return the output of each entry. Any error is raised by this call, and not later."""
        encoder, max_length = self.encoder, self.max_length
        texts = [entry.text for entry in entries if entry.turns is None]
        chats = [(entry.text, entry.turns) for entry in entries if entry.turns is not None]
        ids = iter(encoder.documents(texts, max_length, arrays) if texts else ())
        if not (chats or self.keep):
            return ({"input_ids": one} for one in ids)
        labelled = iter([self._chat(*chat) for chat in encoder.chats(chats)] if chats else ())
        return (
            {"input_ids": next(ids), **entry.kept}
            if entry.turns is None
            else {**next(labelled), **entry.kept}
            for entry in entries
        )

    def _chat(self, whole: list[int], labels: list[int]) -> dict[str, list[int]]:
        length = self.max_length or len(whole)
        labels = self.encoder.truncated(labels, length)
        # No model learns the first label, as no token comes before it.
        if labels[1:].count(IGNORED) >= len(labels) - 1:
            cause = (
                f"max_length={length} cuts off all that the assistant says in its {len(whole)} "
                "tokens. Raise max_length."
                if length < len(whole)
                else "the assistant's turns have no tokens."
            )
            raise DataError(f"the chat has nothing to learn: {cause}")
        return {"input_ids": self.encoder.truncated(whole, length), "labels": labels}


def asking_for_arrays(stage: Stage, run: Run) -> Run:
    """Return the run with which to open `stage`, for a reader to whom arrays and lists are alike.

    Making lists takes longer than a fast tokenizer does. `tokenize` leaves that out only if no
    stage after it looks at the items.
    """
    found, waiting = False, [stage]
    while waiting:
        if isinstance(stage := waiting.pop(), Tokenize):
            found = True
        elif stage.traits & {Behaviour.PASSES_ON, Behaviour.DROPS_FAILURES}:
            waiting += stage.parents
        elif any(isinstance(earlier, Tokenize) for earlier in walk(stage)):
            return run
    return run.needing(token_arrays=True) if found else run


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"the text has half of a surrogate pair, {text[error.start]!r}, at character "
            f"{error.start}, which no tokenizer takes. Mend it in .map(), as with "
            "text.encode(errors='replace').decode()."
        ) from None


def _with_remedy(error: Exception) -> Exception:
    error.add_note('tokenize(..., on_error="skip") leaves out such samples.')
    return error


def _failed(error: Exception, item: Any) -> Failed:
    reason = f"tokenize raised {error!r} at the item {_BRIEF.repr(item)}"
    return Failed(lambda: reason)
