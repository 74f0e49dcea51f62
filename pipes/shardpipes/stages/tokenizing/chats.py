"""Renders a chat with its tokenizer's template, and finds the assistant's turns in the text."""

import json
import re
import reprlib
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, partial
from itertools import takewhile
from operator import eq, itemgetter
from typing import Any

from shardpipes.errors import DataError
from shardpipes.stages.padding import IGNORED
from shardpipes.stages.tokenizing.quoted_tokens import any_of, quoted

Message = Mapping[str, Any]
# The first character of an assistant's turn, and the one after its last.
Span = tuple[int, int]
Render = Callable[..., str]

# Texts that no chat holds, and that can therefore be found again in what a template makes of them.
_ANSWER, _QUESTION, _EDGE = (f"x{secrets.token_hex(12)}x" for _ in range(3))
_AN_ANSWER = {"role": "assistant", "content": _ANSWER}
_A_REASONED_ANSWER = {"role": "assistant", "content": "", "reasoning_content": _ANSWER}
_A_QUESTION = {"role": "user", "content": _QUESTION}

_MARK = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")

# What a template gets for the present. The real date would change a run's ids from day to day, and
# so shift a resume of packed rows. States depend on this value.
_NOW = datetime(2026, 1, 1)
_CLOCK = re.compile(r"""strftime_now\s*\((?:\s*("[^"]*"|'[^']*')\s*\))?""")


class ChatTemplate:
    """A tokenizer's chat template, as it was when this was made."""

    def __init__(self, tokenizer: Any) -> None:
        self.source = copy(getattr(tokenizer, "chat_template", None))
        self._tokenizer = copy(tokenizer) if self.source else None

    def rendered(self, messages: Sequence[Any], row: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """Return a chat's text, and where the assistant's turns are in it.

        The template also gets the row's fields "tools" and "chat_template_kwargs". In the text,
        `QUOTE` is before each name of a special token that must stay plain text.
        """
        messages = _checked(messages)
        if self._tokenizer is None:
            raise DataError(
                "it is a chat, but the tokenizer has no chat template. Use the transformers "
                "tokenizer of a chat model, or set tokenizer.chat_template before .tokenize()."
            )
        options = {"tools": _parsed(row, "tools"), **(_parsed(row, "chat_template_kwargs") or {})}
        if "chat_template" in options:
            raise DataError(
                "its 'chat_template_kwargs' has a 'chat_template', but data is never run as a "
                "template. Set tokenizer.chat_template before .tokenize()."
            )
        messages = [self._quoted(message) for message in messages]
        options = quoted(options, self._markup)
        source = _CLOCK.sub(_fixed_time, self._tokenizer.get_chat_template(None, options["tools"]))
        apply = self._tokenizer.apply_chat_template
        render = partial(apply, chat_template=source, tokenize=False, **options)
        if _MARK.search(source):
            return _between_edges(render(messages, chat_template=_MARK.sub(_with_edge, source)))
        turns = _Turns(messages, render, self, prompts="add_generation_prompt" in source)
        return turns.text, turns.spans()

    def _quoted(self, message: Message) -> Any:
        """An answer may hold markup on purpose, as for its reasoning, but can't end its turn."""
        if message["role"] != "assistant":
            return quoted(message, self._markup)
        assert self._tokenizer is not None
        content, end = message.get("content"), self._tokenizer.eos_token
        if (
            isinstance(content, str)
            and end
            and content.endswith(end)
            and self._turn_ends.match(end)
        ):
            message = {**message, "content": content.removesuffix(end)}  # The template adds it.
        return quoted(message, self._turn_ends)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """A pattern for the special tokens that the template writes, or that start or end texts."""
        named = (getattr(self._tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk"))
        return self._special_in(f"{self.source} {self._plain_chat} {' '.join(filter(None, named))}")

    @cached_property
    def _turn_ends(self) -> re.Pattern[str]:
        """A pattern for the special tokens between an answer and the next question."""
        return self._special_in(self._plain_chat.partition(_ANSWER)[2].partition(_QUESTION)[0])

    @cached_property
    def _plain_chat(self) -> str:
        assert self._tokenizer is not None
        chat = [{"role": "user", "content": "?"}, _AN_ANSWER, _A_QUESTION]
        try:
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception:  # A template raises whatever its author chose.
            return ""

    def _special_in(self, text: str) -> re.Pattern[str]:
        assert self._tokenizer is not None
        added = self._tokenizer.added_tokens_decoder.values()
        return re.compile(any_of(str(one) for one in added if one.special and str(one) in text))

    @cached_property
    def added_token(self) -> re.Pattern[str]:
        """A pattern for any of the tokenizer's added tokens, and the whitespace after it."""
        assert self._tokenizer is not None
        return re.compile(any_of(self._tokenizer.get_added_vocab()) + r"\s*")


def labels_of(ids: list[int], offsets: list[Span], spans: list[Span]) -> list[int]:
    """Return `ids`, with `IGNORED` for each token that has no character in one of `spans`."""
    labels = [IGNORED] * len(ids)
    for start, stop in spans:
        first = bisect_right(offsets, start, key=itemgetter(1))
        last = bisect_left(offsets, stop, key=itemgetter(0))
        labels[first:last] = ids[first:last]
    return labels


def _checked(messages: Sequence[Any]) -> list[Message]:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message:
            raise DataError(
                f"a chat is a list of dicts with a 'role' and a 'content', but this one holds "
                f"{reprlib.repr(message)}. Convert it with .map() first."
            )
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise DataError(
            f"the chat has nothing to learn: its roles are {reprlib.repr(roles)}, and none is "
            "'assistant'."
        )
    return list(messages)


def _parsed(row: Mapping[str, Any], name: str) -> Any:
    """Return a field that tables often store as JSON text, or None if it is missing or empty."""
    value = row.get(name)
    if value is None or not len(value):
        return None
    value = json.loads(value) if isinstance(value, str) else value
    return (value.tolist() if hasattr(value, "tolist") else value) or None


def _fixed_time(call: re.Match[str]) -> str:
    """Return the string literal to put in place of a template's call of `strftime_now`."""
    if not call[1]:
        raise DataError(
            "the chat template reads the clock, so a run could not be resumed on another day. "
            "Replace strftime_now(...) by a date in tokenizer.chat_template."
        )
    return _NOW.strftime(call[1])


def _with_edge(mark: re.Match[str]) -> str:
    """Make a generation mark print `_EDGE`. The empty block keeps its control of whitespace."""
    before, end, after = mark.groups()
    if end:
        return f"{{%{before} if true %}}{{% endif %}}{_EDGE}{{% endgeneration {after}%}}"
    return f"{{%{before} generation %}}{_EDGE}{{% if true %}}{{% endif {after}%}}"


def _between_edges(marked: str) -> tuple[str, list[Span]]:
    pieces, spans, length = marked.split(_EDGE), [], 0
    for number, piece in enumerate(pieces):
        if number % 2 and piece:
            spans.append((length, length + len(piece)))
        length += len(piece)
    if not spans:
        raise DataError("the chat has nothing to learn: the template's generation marks are empty.")
    return "".join(pieces), spans


class _Turns:
    """Finds the assistant's turns in one chat, under a template without generation marks.

    A turn starts where the prompt for it ends, and stops where the chat up to it ends. Both are
    rendered, and count only if the whole text begins with them. Many templates write a turn in
    another way once a later question follows, for example without its reasoning. So each is also
    tried with made-up messages after it, whose text is then cut off.
    """

    def __init__(
        self, messages: list[Message], render: Render, template: ChatTemplate, *, prompts: bool
    ) -> None:
        self._messages, self._render, self._template = messages, render, template
        self._prompts = prompts  # whether the template can add the prompt for an answer
        self.text = render(messages)

    def spans(self) -> list[Span]:
        spans, stop = [], 0
        for index, message in enumerate(self._messages):
            if message["role"] == "assistant":
                start = self._first_match(self._before(index), stop, index)
                stop = self._first_match(self._through(index, start), start + 1, index)
                spans.append((start, stop))
        return spans

    def _first_match(self, candidates: Iterator[str | None], least: int, index: int) -> int:
        """Return the length of the first candidate that the text begins with."""
        for text in candidates:
            if text is not None and len(text) >= least and self.text.startswith(text):
                return len(text)
        raise DataError(
            f"message {index} of the chat, which is the assistant's, can't be located in what the "
            "chat template makes of it. Put {% generation %} and {% endgeneration %} around the "
            "assistant's text in tokenizer.chat_template."
        )

    def _before(self, index: int) -> Iterator[str | None]:
        """Yield what the text before the turn at `index` may be."""
        earlier = self._messages[:index]
        if self._prompts:
            yield self._tried(earlier, add_generation_prompt=True)
        yield (header := _up_to(_ANSWER, self._tried([*earlier, _AN_ANSWER, _A_QUESTION])))
        yield _up_to(_ANSWER, self._tried([*earlier, _AN_ANSWER]))
        yield _up_to(_ANSWER, self._tried([*earlier, _A_REASONED_ANSWER]))
        yield header and header.rstrip()  # A tool call may follow without the space.

    def _through(self, index: int, start: int) -> Iterator[str | None]:
        """Yield what the text up to the end of the turn at `index` may be."""
        messages = self._messages[: index + 1]
        if len(messages) == len(self._messages):
            # A template that can't be asked for a prompt may end every chat with one.
            yield self.text if self._prompts else self.text.removesuffix(self._between_turns[2])
        yield (alone := self._tried(messages))
        if text := _up_to(_QUESTION, self._tried([*messages, _A_QUESTION])):
            closing, opening, _ = self._between_turns
            yield _up_to(opening, text)
            if (answered := _up_to(closing, text)) is not None:
                yield answered + closing
        if alone:  # The turn may have lost only its beginning, as a tool call loses its reasoning.
            ends = [token.end() for token in self._template.added_token.finditer(self.text, start)]
            yield from (self.text[:n] for n in ends[::-1] if alone.endswith(self.text[start:n]))

    @cached_property
    def _between_turns(self) -> tuple[str, str, str]:
        """The texts that close an answer, that open the next question, and that end a chat."""
        chat = [{"role": "user", "content": "?"}, _AN_ANSWER]
        last = (self._tried(chat) or "").partition(_ANSWER)[2]
        between = (self._tried([*chat, _A_QUESTION]) or "").partition(_ANSWER)[2]
        between = between.partition(_QUESTION)[0]
        token = None if between.startswith(last) else self._template.added_token.search(between)
        closing = between[: token.end() if token else sum(takewhile(bool, map(eq, last, between)))]
        ending = last[len(closing) :] if closing and last.startswith(closing) else ""
        return closing, between[len(closing) :], ending

    def _tried(self, messages: list[Any], **options: bool) -> str | None:
        """Render a chat that is not the user's own, or return None if the template refuses it."""
        try:
            return self._render(messages, **options)
        except Exception:  # A template raises whatever its author chose.
            return None


def _up_to(part: str, text: str | None) -> str | None:
    """Return `text` before the last `part` in it, or None if there is none."""
    return text[: text.rindex(part)] if part and text and part in text else None
