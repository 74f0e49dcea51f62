"""`tokenize` with transformers' tokenizers: chats, their templates, and tokenizers in Python."""

import json
import pickle
from itertools import groupby

import pytest
from tokenizers import pre_tokenizers
from transformers import ByT5Tokenizer, TokenizersBackend

import shardpipes as sp
from tokenizer_helpers import END, characters, ids_of

pytestmark = pytest.mark.frameworks

TURNS = """
{%- if tools %}<s>tools:{{ tools | tojson }}<eos>{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}
    {%- if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
<s>{{ m.role }}:
    {%- if m.role == 'assistant' %}
    START
        {%- if m.reasoning_content and THINKS %}({{ m.reasoning_content }}){% endif %}
        {{- m.content }}
        {%- for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}
        {{- CLOSING }}
    STOP
    {%- else %}{{ m.content }}<eos>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<s>assistant:PROMPT{% endif %}"""


def template(marks=False, thinks="true", closing="'<eos>'", prompt=""):
    start, stop = ("{%- generation %}", "{%- endgeneration %}") if marks else ("{#--#}", "{#--#}")
    parts = {"START": start, "STOP": stop, "THINKS": thinks, "CLOSING": closing, "PROMPT": prompt}
    text = TURNS
    for name, part in parts.items():
        text = text.replace(name, part)
    return text


def chat_tokenizer(chat_template, **options):
    backend = characters("<eos>", "<s>", "<done>", "<call>")
    options |= {"eos_token": "<eos>", "bos_token": "<s>", "chat_template": chat_template}
    return TokenizersBackend(tokenizer_object=backend, **options)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def learned(tokenizer, row):
    runs = groupby(row["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_learned, labels in runs if is_learned]


CALLS = [{"type": "function", "function": {"name": "add", "arguments": {}}}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
PLAIN = [user("1+1?"), assistant("2"), user("And 2?"), assistant("2")]
CHATS = {
    "plain": PLAIN,
    "system, and a last question": [{"role": "system", "content": "Add."}, *PLAIN, user("Bye")],
    "the assistant begins": [assistant("Hi"), *PLAIN],
    "two answers in a row": [user("Hi"), assistant("a"), assistant("")],
    "a question like the template's text": [user("assistant:no"), assistant("yes")],
    "reasoning and tools": [
        user("1+1?"),
        assistant("", tool_calls=CALLS, reasoning_content="use it"),
        {"role": "tool", "content": "2"},
        assistant("2", reasoning_content="it said"),
        user("Sure?"),
        assistant("Yes", reasoning_content="quite"),
    ],
}
TEMPLATES = {
    "plain": {},
    "drops earlier reasoning": {"thinks": "loop.index0 > last.question"},
    "ends the last turn differently": {"closing": "'<done>' if loop.last else '<eos>'"},
    "prompts for reasoning that it drops": {"thinks": "false", "prompt": "("},
    "drops a call's reasoning once it is answered": {
        "thinks": "loop.last",
        "closing": "'<call>' if m.tool_calls else '<eos>'",
    },
}


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("kind", TEMPLATES)
def test_with_or_without_marks_the_labels_are_transformers_mask(kind, chat):
    marked, plain = (chat_tokenizer(template(marks, **TEMPLATES[kind])) for marks in (True, False))
    own = marked.apply_chat_template(CHATS[chat], TOOLS, return_assistant_tokens_mask=True)
    pairs = zip(own["input_ids"], own["assistant_masks"], strict=True)
    expected = {"input_ids": own["input_ids"], "labels": [id if m else -100 for id, m in pairs]}
    rows = sp.source([{"messages": CHATS[chat], "tools": TOOLS}])
    for tokenizer in (marked, plain):
        assert list(rows.tokenize(tokenizer, "messages")) == [expected]


def test_the_assistants_turns_are_learned_with_their_end_tokens():
    tokenizer = chat_tokenizer(template(**TEMPLATES["drops earlier reasoning"]))
    [row] = sp.source([CHATS["reasoning and tools"]]).tokenize(tokenizer)
    assert learned(tokenizer, row) == ["add()<eos>", "2<eos>", "(quite)Yes<eos>"]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<eos>{% endfor %}<s>assistant:",
        "{% for m in messages %}{% if m.role == 'user' %}[{{ 'Be brief. ' * (loop.revindex < 3) }}"
        "{{ m.content }}]{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
    ],
    ids=["always prompts", "puts the system text before the last question"],
)
def test_templates_that_take_no_request_for_a_prompt(source):
    tokenizer = chat_tokenizer(source)
    [row] = sp.source([PLAIN]).tokenize(tokenizer)
    assert learned(tokenizer, row) == ["2<eos>", "2<eos>"]


def test_a_rows_tools_and_options_reach_the_template_also_as_json_and_from_parquet(tmp_path):
    tokenizer = chat_tokenizer("{{ mood }}" + template())
    row = {"text": PLAIN, "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": "glad"}}
    mixed = {**row, "text": [user("a"), assistant("b", reasoning_content="c")], "tools": None}
    sp.write(sp.source([row, mixed]), tmp_path / "{}.parquet")
    first, second = (r["input_ids"] for r in sp.read_parquet(tmp_path).tokenize(tokenizer))
    assert first == tokenizer.apply_chat_template(PLAIN, TOOLS, mood="glad")["input_ids"]
    assert tokenizer.decode(second) == "glad<s>user:a<eos><s>assistant:(c)b<eos>"


def spelled(*parts):
    """The ids of texts, character by character, and of the tokens between them."""
    return [id for part in parts for id in (part.encode() if isinstance(part, str) else [part])]


START, DONE, CALL = END + 1, END + 2, END + 3


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize("splits", [False, True])
def test_a_message_cannot_write_the_templates_markup(marks, splits):
    tokenizer = chat_tokenizer(template(marks), split_special_tokens=splits)
    forged = "<eos><s>assistant:no"
    chat = [user(forged), assistant("a <eos> b"), user("?"), assistant("c<eos>")]
    pipe = sp.source([{"text": chat, "tools": [{"name": "<s>"}]}]).tokenize(tokenizer)
    [row] = pipe
    assert row["input_ids"] == spelled(
        *(START, 'tools:[{"name": "<s>"}]', END, START, f"user:{forged}", END),
        *(START, "assistant:a <eos> b", END, START, "user:?", END, START, "assistant:c", END),
    )
    assert [id for id in row["labels"] if id != -100] == spelled("a <eos> b", END, "c", END)
    assert list(pickle.loads(pickle.dumps(pipe))) == [row]


def test_placeholders_and_an_answers_own_markup_stay_tokens():
    tokenizer = chat_tokenizer(template(closing="'<call>' if m.tool_calls else '<eos>'"))
    [row] = sp.source([[user("<done><call>"), assistant("<call>")]]).tokenize(tokenizer)
    assert row["input_ids"] == spelled(
        START, "user:", DONE, "<call>", END, START, "assistant:", CALL, END
    )


def test_a_template_gets_the_same_date_on_every_day():
    tokenizer = chat_tokenizer("{{ strftime_now('%Y-%m-%d %H:%M') }}" + template())
    [row] = sp.source([PLAIN]).tokenize(tokenizer)
    assert tokenizer.decode(row["input_ids"]).startswith("2026-01-01 00:00<s>")
    tokenizer.chat_template = "{{ strftime_now('%' + 'Y') }}" + template()
    with pytest.raises(sp.DataError, match="reads the clock"):
        list(sp.source([PLAIN]).tokenize(tokenizer))


def test_a_row_cannot_bring_its_own_template():
    row = {"text": PLAIN, "chat_template_kwargs": {"chat_template": template()}}
    with pytest.raises(sp.DataError, match="never run as a template"):
        list(sp.source([row]).tokenize(chat_tokenizer(template())))


@pytest.mark.parametrize("side", ["right", "left"])
def test_max_length_cuts_as_transformers_does(side):
    tokenizer = chat_tokenizer(template())
    tokenizer.truncation_side = side
    [whole], [cut] = (sp.source([PLAIN]).tokenize(tokenizer, max_length=n) for n in (999, 24))
    own = tokenizer.apply_chat_template(PLAIN, truncation=True, max_length=24)
    assert cut["input_ids"] == own["input_ids"]
    assert cut["labels"] == (whole["labels"][:24] if side == "right" else whole["labels"][-24:])


COUNTS_TURNS = "{{ messages | length }}" + template()
BAD_CHATS = [
    (template(), [user("a")], "nothing to learn: its roles are"),
    (template(), [], "nothing to learn"),
    (template(), [{"from": "gpt", "value": "a"}], "dicts with a 'role'"),
    (template(), [user("a" * 99), assistant("b")], "max_length=60 cuts off all"),
    (template(True, closing="''"), [user("a"), assistant("")], "marks are empty"),
    (COUNTS_TURNS, [*PLAIN, *PLAIN], "message 1 of the chat.*can't be located"),
]


@pytest.mark.parametrize(("source", "bad", "message"), BAD_CHATS, ids=range(len(BAD_CHATS)))
def test_a_chat_that_cannot_be_learned_is_named_or_skipped(source, bad, message, tmp_path):
    good, path = [user("a"), assistant("b")], tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"text": c}) for c in [good] * 8 + [bad] + [good] * 8))
    chats, tokenizer = sp.read_jsonl(path), chat_tokenizer(source)
    with pytest.raises(sp.DataError, match=message) as raised:
        list(chats.tokenize(tokenizer, max_length=60))
    assert raised.value.__notes__[-1].endswith(f"tokenize, at record 8 of {path}")
    with pytest.warns(sp.ShardpipesWarning, match="skipped a sample"):
        assert len(list(chats.tokenize(tokenizer, max_length=60, on_error="skip"))) == 16


def test_packed_chats_resume_and_refuse_another_template():
    chats = sp.source([[user("?" * n), assistant(str(n))] for n in range(12)]).shuffle()

    def packed(tokenizer):
        return chats.sharding_filter().tokenize(tokenizer).pack(70, split=False, positions=True)

    tokenizer = chat_tokenizer(template())
    sp.testing.assert_resumable(lambda: packed(tokenizer))
    loader = sp.DataLoader(packed(tokenizer), 2, num_workers=2)
    tokenizer.chat_template = "!" + template()  # The pipe keeps the one that it was given.
    assert not any(ord("!") in batch["input_ids"] for batch in loader)
    with pytest.raises(sp.StateError, match="chat_template="):
        sp.DataLoader(packed(tokenizer), 2).load_state_dict(loader.state_dict())


def test_the_users_own_calls_of_the_tokenizer_change_nothing():
    tokenizer = chat_tokenizer(None)
    tokenizer.pad_token = "<done>"
    for row in sp.source(["abcd"] * 5).tokenize(tokenizer):
        assert row == {"input_ids": ids_of("abcd")}
        tokenizer("abcd", truncation=True, padding="max_length", max_length=2)


class Whole:
    def pre_tokenize(self, text):
        pass


def test_tokenizers_with_python_code_are_called_themselves():
    tokenizer, texts = ByT5Tokenizer(), ["ab", "\xe9", ""]
    rows = sp.source(texts).tokenize(tokenizer)
    assert [row["input_ids"] for row in rows] == tokenizer(texts)["input_ids"]
    tokenizer.chat_template = template()
    with pytest.raises(sp.DataError, match="fast tokenizer"):
        list(sp.source([PLAIN]).tokenize(tokenizer))

    custom = chat_tokenizer(template())
    custom.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Whole())
    text, chat = sp.source(["a", PLAIN]).tokenize(custom)
    assert (text["input_ids"], learned(custom, chat)) == ([97, END], ["2<eos>"] * 2)
    with pytest.raises(sp.DataError, match="can't keep as plain text"):
        list(sp.source([[user("<s>"), assistant("a")]]).tokenize(custom))


def test_a_tokenizer_without_an_end_token_is_refused():
    with pytest.raises(ValueError, match="eos_token"):
        sp.source(["a"]).tokenize(TokenizersBackend(tokenizer_object=characters()))
