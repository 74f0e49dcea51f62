"""Under the Trainer, packed examples give the loss and the weights that unpacked ones give."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import shardpipes as sp
from helpers import run_ranks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

from transformers import (  # noqa: E402
    BloomForCausalLM,
    GPT2LMHeadModel,
    Lfm2ForCausalLM,
    LlamaForCausalLM,
    MixtralForCausalLM,
    modeling_flash_attention_utils,
)

from shardpipes.integrations.transformers import Trainer  # noqa: E402


class Renamed(LlamaForCausalLM):
    """transformers can't tell from this name that the model shifts its labels."""


class WithoutTheCount(LlamaForCausalLM):
    accepts_loss_kwargs = False


class WithOwnFields(LlamaForCausalLM):
    """It needs its labels, and finds the documents by a field of the user's."""

    def forward(self, input_ids, position_ids, labels, documents):
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        return super().forward(input_ids, mask, position_ids, labels=labels)


class Reward(LlamaForCausalLM):
    def forward(self, input_ids, labels, **options):
        return {"loss": labels.float().mean()}


def tiny(kind, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    if kind is GPT2LMHeadModel:
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    elif kind is not BloomForCausalLM:
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 2}
    return kind(kind.config_class(**sizes | {"initializer_range": 0.5} | options))


def examples(seed=0):
    """Some have a masked prompt, and some a label for every token."""
    random, rows = np.random.default_rng(seed), []
    for size in random.integers(2, 8, 9):
        tokens, masked = random.integers(1, 64, size).tolist(), int(random.integers(size - 1))
        rows.append({"input_ids": tokens, "labels": [-100] * masked + tokens[masked:]})
    return rows


def packed(rows, **options):
    return sp.source(rows).pack(12, **{"split": False, "positions": True} | options)


def true_loss(model, rows):
    """The mean over all predicted tokens, from one example at a time."""
    logits = [model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows]
    labels = [label for row in rows for label in row["labels"][1:]]
    return pytest.approx(cross_entropy(torch.cat(logits), torch.tensor(labels)).item(), rel=1e-5)


@pytest.fixture
def make(tmp_path):
    def trainer(model, data=None, given=(), **arguments):
        usual = {"per_device_eval_batch_size": 2, "per_device_train_batch_size": 16}
        usual |= {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        quiet = {"disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, **usual | quiet | arguments)
        return Trainer(model, args, train_dataset=data, **dict(given))

    return trainer


def in_a_process(body):
    """Accelerate keeps its state for the life of a process."""
    run_ranks(1, lambda _: body())


def with_flash_attention(model):
    """Give transformers' own FlashAttention code kernels that run on a CPU."""

    def whole(q, k, v, causal, softmax_scale):
        heads_first = (one.transpose(1, 2) for one in (q, k, v))
        out = scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
        return out.transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert cu_seqlens_q.dtype == torch.int32
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        spans = [slice(*edges) for edges in pairwise(cu_seqlens_q.tolist())]
        return torch.cat([whole(q[None, s], k[None, s], v[None, s], **options)[0] for s in spans])

    utils = modeling_flash_attention_utils
    padding = utils._pad_input, utils._unpad_input
    utils._lazy_imports = lambda *_, **__: (whole, varlen, None, *padding)
    model.config._attn_implementation = "flash_attention_2"
    return model


@pytest.mark.parametrize(
    ("kind", "prepare"),
    [
        (LlamaForCausalLM, None),
        (LlamaForCausalLM, with_flash_attention),
        (GPT2LMHeadModel, None),
        (Renamed, None),
        (WithoutTheCount, None),
    ],
)
def test_packing_changes_neither_the_evaluation_nor_a_step(kind, prepare, make):
    def new():
        return prepare(tiny(kind)) if prepare else tiny(kind)

    def body():
        padding = {
            "data_collator": transformers.DataCollatorForSeq2Seq(transformers.ByT5Tokenizer())
        }
        for rows in map(examples, range(3)):
            loss = true_loss(tiny(kind), rows)
            assert make(new()).evaluate(packed(rows))["eval_loss"] == loss
            assert make(new(), given=padding).evaluate(sp.source(rows))["eval_loss"] == loss
        trainers = make(new(), packed(rows)), make(new(), sp.source(rows), padding)
        assert [trainer.train().training_loss for trainer in trainers] == [loss, loss]
        weights = (trainer.model.state_dict() for trainer in trainers)
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)

    in_a_process(body)


def test_a_mask_a_cache_or_late_labels_do_not_join_the_documents(make):
    rows = [dict.fromkeys(row, row["input_ids"]) for row in examples()]
    tokens = sp.source([row["input_ids"] for row in rows])

    def labelled(row):  # The padding is the only token that is 0.
        ids = row["input_ids"]
        return row | {"labels": np.where(ids, ids, -100), "attention_mask": ids != 0}

    def body():
        loss = true_loss(model := tiny(LlamaForCausalLM), rows)
        tokenizer = {"processing_class": transformers.ByT5Tokenizer()}
        for trainer in (make(model, given=tokenizer), make(model, use_cache=True)):
            for pipe in (packed(rows), tokens.pack(12, split=False, positions=True).map(labelled)):
                assert trainer.evaluate(pipe)["eval_loss"] == loss
        assert trainer.evaluate(sp.source(rows).pack(64, positions=True))["eval_loss"] == loss

    in_a_process(body)


def test_documents_that_cannot_be_kept_apart_are_refused(make):
    def without_positions(row):
        return {name: row[name] for name in ("input_ids", "labels")}

    def half_masked(row):
        return row | {"attention_mask": row["position_ids"] > 0}

    def body():
        pipe, llama, bloom = packed(examples()), tiny(LlamaForCausalLM), tiny(BloomForCausalLM)
        # With the usual initial weights, this leak hardly shows in the logits.
        lfm2 = tiny(Lfm2ForCausalLM, layer_types=["full_attention", "conv"], initializer_range=0.02)
        flattening = {"data_collator": transformers.DataCollatorWithFlattening()}
        for trainer, message in [
            (make(llama, packed(examples(), positions=False)), "split=False, positions=True"),
            (make(llama, pipe.map(without_positions)), "Keep the field 'position_ids'"),
            (make(llama, pipe.map(half_masked)), "hides part of a document"),
            (make(llama, pipe, flattening), "Flattening takes each row for one document"),
            (make(bloom, pipe), "bloom model takes no position_ids"),
            (make(bloom, pipe, remove_unused_columns=False), r"layer transformer\.h\.0\.self_att"),
            (make(lfm2, pipe), r"lfm2 model does not keep.*layer model\.layers\.1\.conv"),
        ]:
            for call in (trainer.train, partial(trainer.evaluate, trainer.train_dataset)):
                with pytest.raises(ValueError, match=message):
                    call()
        run_together = sp.source(examples()).pack(12, drop_last=True)
        assert make(lfm2, run_together).train().global_step == 1

    in_a_process(body)


def test_the_trial_gives_a_model_the_other_fields_that_it_takes(make):
    def numbered(row):
        return row | {"documents": np.cumsum(row["position_ids"] == 0)}

    def body():
        trainer = make(tiny(WithOwnFields), per_device_eval_batch_size=16)
        loss = trainer.evaluate(packed(examples()).map(numbered))["eval_loss"]
        assert loss == true_loss(tiny(LlamaForCausalLM), examples())

    in_a_process(body)


def test_the_trial_is_not_compiled(make):
    shapes = []

    def backend(graph, inputs):
        shapes.append(inputs[0].shape)
        return graph

    def body():
        model = tiny(LlamaForCausalLM)
        model.model.norm.compile(backend=backend, fullgraph=True)
        make(model, packed(examples()), per_device_train_batch_size=3).train()
        assert shapes == [(3, 12, 16)]

    in_a_process(body)


def test_a_subclass_that_labels_whole_rows_gets_the_mean_over_rows(make):
    def body():
        rows = sp.source([{"input_ids": [1, 2], "labels": label} for label in (1, 2, 6)])
        assert make(tiny(Reward)).evaluate(rows)["eval_loss"] == 3

    in_a_process(body)


def test_rounding_and_dropout_are_not_taken_for_a_leak(make):
    def body():
        model = tiny(MixtralForCausalLM, attention_dropout=0.5).to(torch.bfloat16)
        assert make(model, packed(examples())).train().global_step == 1
        assert all(module.training and not module._forward_hooks for module in model.modules())

    in_a_process(body)
