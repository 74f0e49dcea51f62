"""`tokenize` on texts, with tokenizers of the `tokenizers` package."""

import gzip
import json
import os
import pickle
import random
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, processors

import shardpipes as sp
from helpers import run_ranks
from shardpipes.stages.tokenizing.encoder import Encoder
from tokenizer_helpers import END, characters, ids_of, text_of

TOKENIZER = characters()
TEXTS = [f"text {number}" + "!" * (number % 7) for number in range(60)]


def tokenized(items, tokenizer=TOKENIZER, **options):
    return [row["input_ids"] for row in sp.source(items).tokenize(tokenizer, **options)]


def with_start():
    tokenizer = characters("</s>", "<s>")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("</s>", END), ("<s>", END + 1)]
    )
    return tokenizer


def as_jsonl(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@given(st.lists(st.text("ab \n", max_size=9), max_size=40), st.none() | st.integers(2, 8))
def test_each_text_gives_its_ids_and_one_end_token(texts, max_length):
    expected = [ids_of(text[: max_length and max_length - 1]) for text in texts]
    pipe = sp.source(texts).tokenize(TOKENIZER, max_length=max_length)
    assert len(pipe) == len(texts)
    assert list(pipe) == [{"input_ids": ids} for ids in expected]
    assert [pipe[index]["input_ids"] for index in range(len(texts))] == expected
    rows = pipe.pack(5)
    assert [id for row in rows for id in row["input_ids"]] == [id for ids in expected for id in ids]


def test_no_start_or_end_token_is_doubled():
    assert tokenized(["a<eos>", "a<eos><eos>", "<eos>", "a<eos>b"]) == [
        *([97, END], [97, END], [END]),
        [97, END, 98, END],
    ]
    assert tokenized(["a", "<s>a</s>"], with_start()) == [[END + 1, 97, END]] * 2
    assert tokenized(["abc"], with_start(), max_length=3) == [[END + 1, 97, END]]
    assert tokenized(["a<eos>bc"], max_length=3) == [[97, END]]


def test_the_tokenizers_own_padding_and_truncation_neither_apply_nor_change():
    tokenizer = characters()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=2)
    assert tokenized(["abcd", ""], tokenizer) == [ids_of("abcd"), [END]]
    assert tokenizer.encode("abcd").ids == [97, 98]


def test_special_tokens_stay_text_if_the_tokenizer_says_so_also_after_pickling():
    tokenizer = characters()
    tokenizer.encode_special_tokens = True
    pipe = pickle.loads(pickle.dumps(sp.source(["<eos>"]).tokenize(tokenizer)))
    assert list(pipe) == [{"input_ids": ids_of("<eos>")}]


def test_field_and_keep():
    rows = sp.source([{"body": "a", "id": 7, "other": 8}])
    assert list(rows.tokenize(TOKENIZER, "body")) == [{"input_ids": [97, END]}]
    [row] = rows.tokenize(TOKENIZER, "body", keep=["id", "body"])
    assert row == {"input_ids": [97, END], "id": 7, "body": "a"}


@pytest.mark.parametrize("counted", [True, False])
def test_the_tokenizer_gets_batches(counted, monkeypatch):
    texts = sp.source(["ab"] * 3000)
    pipe = (texts if counted else texts.filter(bool)).sharding_filter().tokenize(TOKENIZER)
    sizes, ids = [], Encoder.ids
    monkeypatch.setattr(Encoder, "ids", lambda self, t: sizes.append(len(t)) or ids(self, t))
    assert len(list(sp.DataLoader(pipe, 4, collate_fn=list))) == 750
    assert (sum(sizes), sizes[0]) == (3000, 1)
    assert len(sizes) < 20


def with_noise(text):
    return f"{text} {random.randrange(1000)}"


PIPES = {
    "counted": lambda texts: texts.tokenize(TOKENIZER).batch(3),
    "filtered": lambda texts: texts.filter(lambda text: "3" not in text).tokenize(TOKENIZER),
    "packed": lambda texts: texts.tokenize(TOKENIZER).pack(25, pad=0),
    "best fit": lambda texts: texts.tokenize(TOKENIZER).pack(25, split=False),
    "after draws": lambda texts: texts.map(with_noise).tokenize(TOKENIZER).batch(3),
}


@pytest.mark.parametrize("name", PIPES)
def test_a_resume_at_any_step_is_exact(name):
    sp.testing.assert_resumable(lambda: PIPES[name](sp.source(TEXTS).shuffle().sharding_filter()))


def test_reading_ahead_does_not_show_in_the_totals_of_a_mix():
    def usage(tokenize):
        inputs = {"a": sp.source(TEXTS[:5]).filter(bool).cycle(), "b": sp.source(TEXTS).cycle()}
        inputs = {name: tokenize(pipe) for name, pipe in inputs.items()}
        loader = sp.DataLoader(sp.mix(inputs, {"a": 1, "b": 1}), None)
        return [loader.stats()["sources"] for _ in islice(loader, 30)]

    assert usage(lambda pipe: pipe.tokenize(TOKENIZER)) == usage(lambda pipe: pipe.map(len))


class Compiled:
    """The interface of tokenizers 1.0, which can't be installed beside transformers."""

    def __init__(self, tokenizer):
        self.get_vocab, self.token_to_id = tokenizer.get_vocab, tokenizer.token_to_id
        self.added_tokens, self._tokenizer = tokenizer.get_added_tokens_decoder(), tokenizer

    def encode_batch(self, texts, *, add_special_tokens, padding, truncation):
        rows = self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
        return [SimpleNamespace(ids=row.ids, ids_dlpack=np.array(row.ids, int)) for row in rows]


@pytest.mark.parametrize("split", [True, False])
def test_pack_gets_the_same_tokens_as_arrays_and_other_code_gets_lists(split):
    texts = sp.source(["ab", "", "<s>a", "a</s>", "</s>a", "a<s>", "abc", "abcd"])
    documents = texts.tokenize(Compiled(with_start()), max_length=5)
    lists = documents.map(lambda row: {"input_ids": [] + row["input_ids"]})
    uncompiled = texts.tokenize(with_start(), max_length=5)
    rows = [
        [r["input_ids"].tolist() for r in p.pack(6, split)] for p in (documents, lists, uncompiled)
    ]
    assert rows[0] == rows[1] == rows[2]


def test_a_call_takes_less_text_where_the_ids_become_lists(monkeypatch):
    def most_texts(pipe):
        with mock.patch.object(Encoder, "documents", autospec=True, side_effect=documents) as spy:
            list(pipe.pack(16))
        return max(len(call.args[1]) for call in spy.call_args_list)

    monkeypatch.setattr("shardpipes.stages.tokenizing.tokenize._MOST_BYTES", 160)
    documents, tokens = Encoder.documents, sp.source(["0123456789"] * 100).tokenize(TOKENIZER)
    assert (most_texts(tokens), most_texts(tokens.map(dict))) == (16, 2)
    assert most_texts(sp.source(["\u4e2d" * 10] * 100).tokenize(TOKENIZER)) == 6


def test_a_resume_inside_a_call_for_arrays_gives_the_rest_of_the_rows():
    def loader(tokenizer):
        rows = sp.source([{"text": text, "mark": [1] * (len(text) + 1)} for text in TEXTS])
        return sp.DataLoader(rows.tokenize(tokenizer, keep="mark").pack(16, pad=0), 2)

    expected = [batch["input_ids"].tolist() for batch in loader(TOKENIZER)]
    first, second = loader(Compiled(TOKENIZER)), loader(Compiled(TOKENIZER))
    head = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert [batch["input_ids"].tolist() for batch in (*head, *second)] == expected


def test_forked_workers_neither_hang_nor_warn_after_the_tokenizers_threads_ran(monkeypatch, capfd):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # This turns its own guard off.
    TOKENIZER.encode_batch(TEXTS * 10)
    pipe = sp.source(TEXTS).sharding_filter().tokenize(TOKENIZER).map(text_of)
    for loader in (sp.DataLoader, torch.utils.data.DataLoader):
        texts = loader(pipe, None, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert list(texts) == TEXTS
    assert capfd.readouterr() == ("", "")
    assert os.environ["TOKENIZERS_PARALLELISM"] == "true"


def test_from_jsonl_to_packed_rows_on_two_ranks_and_on_after_a_resume_on_three(tmp_path):
    texts = [f"{number}." + "x" * (number * 37 % 900) for number in range(400)]
    for part in range(5):
        as_jsonl(tmp_path / f"{part}.jsonl.gz", ({"text": text} for text in texts[part::5]))
    path = tmp_path / "state.pt"

    def good(row):
        return not row["text"].startswith("1")

    def train(rank, steps=None):
        rows = sp.read_jsonl(f"{tmp_path}/*.jsonl.gz").shuffle().sharding_filter().filter(good)
        pipe = rows.tokenize(TOKENIZER).pack(2048, pad=0)
        loader, batches = sp.DataLoader(pipe, batch_size=2, num_workers=2), []
        if steps is None:
            loader.load_state_dict(torch.load(path))
        for batch in islice(loader, steps):
            batches.append(batch["input_ids"].flatten().tolist())
            if rank == 0 and steps:
                torch.save(loader.state_dict(), path)
        return batches

    before, after = run_ranks(2, lambda rank: train(rank, 5)), run_ranks(3, train)
    assert len(set(map(len, after))) == 1
    tokens = [id for rank in before + after for batch in rank for id in batch if id]
    assert sorted(tokens) == sorted(id for t in texts if good({"text": t}) for id in ids_of(t))


def test_the_audit_and_explain_see_it_as_one_to_one():
    pipe = sp.source(TEXTS).tokenize(TOKENIZER).shuffle().sharding_filter()
    assert sp.audit(pipe, world_size=2, num_workers=2).ok
    assert "Own share only: yes" in pipe.explain()
    assert "any layout: yes" in pipe.explain()


def lowering():
    tokenizer = characters()
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    "changed",
    [
        {"tokenizer": characters("<eos>", "<new>")},
        {"tokenizer": lowering()},
        {"tokenizer": TOKENIZER, "max_length": 5},
    ],
)
def test_a_state_is_refused_with_another_tokenizer(changed):
    def loader(**options):
        return sp.DataLoader(sp.source(TEXTS).tokenize(**options).pack(8), None)

    first = loader(tokenizer=TOKENIZER)
    next(iter(first))
    loader(tokenizer=Tokenizer.from_str(TOKENIZER.to_str())).load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match=r"tokenize\(tokenizer="):
        loader(**changed).load_state_dict(first.state_dict())


def test_a_saved_state_resumes():
    """It pins the fingerprint, and the order of `too_long`."""
    saved = json.loads((Path(__file__).parents[1] / "fixtures/state_tokenize.json").read_text())
    for too_long, case in saved.items():
        documents = sp.source(TEXTS[:24]).shuffle().sharding_filter().tokenize(TOKENIZER)
        loader = sp.DataLoader(documents.pack(11, split=False, too_long=too_long), None)
        loader.load_state_dict(case["state"])
        assert [row["input_ids"].tolist() for row in loader] == case["rest"]


def test_pipes_share_one_copy_of_a_tokenizer_until_it_changes():
    tokenizer = characters()
    first, second = (sp.source(["<new>"]).tokenize(tokenizer) for _ in range(2))
    assert first._graph.encoder is second._graph.encoder
    tokenizer.add_tokens(["<new>"])
    assert tokenized(["<new>"], tokenizer) == [[END + 1, END]]
    assert list(first) == [{"input_ids": ids_of("<new>")}]


def test_other_merges_of_one_vocabulary_are_another_tokenizer():
    vocabulary = {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "<eos>": 5}
    merges = [("a", "b"), ("b", "c")]
    one, other = (Encoder(Tokenizer(models.BPE(vocabulary, m))) for m in (merges, merges[::-1]))
    assert one.fingerprint != other.fingerprint


BAD_ROWS = [
    ({"text": None}, "the field 'text' is None"),
    ({"messages": []}, "no field 'text'.*field='messages'"),
    ({"text": "a\ud83d"}, "half of a surrogate pair"),
    ({"text": ["a", "b"]}, "a chat is a list of dicts"),
    ({"text": [{"role": "assistant", "content": "a"}]}, "has no chat template"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_ROWS)
def test_a_bad_sample_is_named_after_those_before_it_or_skipped(bad, message):
    rows = sp.source([*({"text": text} for text in TEXTS[:10]), bad, {"text": "last"}])
    delivered = []
    with pytest.raises(sp.DataError, match=message) as raised:
        delivered += map(text_of, rows.tokenize(TOKENIZER))
    assert delivered == TEXTS[:10]
    assert "tokenize, at index 10 of" in raised.value.__notes__[-1]
    with pytest.warns(sp.ShardpipesWarning, match="skipped a sample: tokenize raised"):
        kept = list(rows.tokenize(TOKENIZER, on_error="skip").map(text_of))
    assert kept == [*TEXTS[:10], "last"]


def test_a_bad_record_of_a_file_is_named(tmp_path):
    path = as_jsonl(tmp_path / "a.jsonl.gz", [{"text": "a"}] * 20 + [{}] + [{"text": "a"}] * 20)
    with pytest.raises(sp.DataError) as raised:
        list(sp.read_jsonl(path).tokenize(TOKENIZER))
    assert raised.value.__notes__[-1].endswith(f"tokenize, at record 20 of {path}")


def test_a_text_that_the_tokenizer_fails_on_is_named_or_skipped():
    texts, tokenizer = sp.source(["a"] * 9 + ["lazy"] + ["b"] * 9), characters(without="z")
    with pytest.raises(sp.DataError, match="failed on the text 'lazy'"):
        list(texts.tokenize(tokenizer))
    with pytest.warns(sp.ShardpipesWarning, match="'lazy'"):
        assert len(list(texts.tokenize(tokenizer, on_error="skip"))) == 18


def test_an_earlier_stages_error_is_not_skipped_and_comes_in_its_turn():
    pipe = sp.source([1] * 9 + [0]).map(lambda n: str(1 // n)).tokenize(TOKENIZER, on_error="skip")
    items = iter(pipe)
    assert len(list(islice(items, 9))) == 9
    with pytest.raises(ZeroDivisionError):
        next(items)


def with_dropout():
    merges = [(chr(n), chr(n + 1)) for n in range(1, 120)]
    tokens = [*map(chr, range(128)), *map("".join, merges), "<eos>"]
    return Tokenizer(
        models.BPE({token: id for id, token in enumerate(tokens)}, merges, dropout=0.5)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokenizer": "gpt2"}, TypeError, r"from_pretrained\('gpt2'\)"),
        ({"tokenizer": str.split}, TypeError, "in .map"),
        ({"tokenizer": characters("<pad>")}, ValueError, "none with a usual name"),
        ({"tokenizer": characters("<eos>", "</s>")}, ValueError, "could be any of"),
        ({"tokenizer": with_dropout()}, ValueError, "other ids in each call"),
        ({"tokenizer": Tokenizer(models.BPE())}, ValueError, "gives no ids"),
        ({"max_length": 1}, ValueError, "max_length must be an integer of at least 2"),
        ({"field": ["a", "b"]}, TypeError, "field must be"),
        ({"keep": True}, TypeError, "keep must be"),
        ({"keep": "input_ids"}, ValueError, "which tokenize replaces"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, error, message):
    with pytest.raises(error, match=message):
        sp.source(TEXTS).tokenize(**{"tokenizer": TOKENIZER} | arguments)
