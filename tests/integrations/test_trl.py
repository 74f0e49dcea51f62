"""TRL's trainers over pipes, on real processes. Each row's text has its number between dashes."""

import copy
import json
import multiprocessing
import random
import re
import runpy
import shutil
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import shardpipes as sp
from helpers import flat, run_forked_torchrun, run_launched

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.frameworks

import accelerate  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402

import datasets  # noqa: E402
from shardpipes.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: E402

ROOT = Path(__file__).parents[2]
STATE = "shardpipes_state.json"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}>{% generation %}{{ m.content }}<eos>"
    "{% endgeneration %}{% else %}<{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}"
)
CONFIGS = {"SFT": trl.SFTConfig, "DPO": trl.DPOConfig, "GRP": trl.GRPOConfig}


@pytest.fixture(autouse=True)
def _without_telemetry_or_model_cards(monkeypatch):
    """Writing a model card takes longer than the rest of a checkpoint."""
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer.create_model_card", _nothing)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", _nothing)


def _nothing(*_, **__):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a tiny Llama, whose tokens are characters, and "ab"."""
    folder = tmp_path_factory.mktemp("model")
    tokens = ["<pad>", "<eos>", *"0123456789-<>=*abcxyz ", "ab"]
    bpe = tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, [("a", "b")])
    characters = tokenizers.Tokenizer(bpe)
    characters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    ends = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes | ends)
    config.initializer_range = 0.5  # so that rows differ in their loss
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def make(model, tmp_path):
    def new(kind, data, folder="out", given=None, **arguments):
        usual = {
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 2,
            "save_strategy": "no",
            "save_steps": 1,
            "logging_steps": 1,
            "learning_rate": 0.01,
            "optim": "adamw_torch",
            "bf16": False,
            "activation_checkpointing": False,
            "ddp_find_unused_parameters": False,
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": "none",
        }
        given = dict(given or {})
        if issubclass(kind, trl.GRPOTrainer):
            usual |= {"num_generations": 4, "max_completion_length": 3}
            given.setdefault("reward_funcs", variety)
        if issubclass(kind, trl.DPOTrainer):  # With the policy as reference, every loss is log 2.
            given["ref_model"] = transformers.LlamaForCausalLM.from_pretrained(model)
            given["ref_model"].lm_head.weight.data *= 0.5
        args = CONFIGS[kind.__name__[:3]](str(tmp_path / folder), **usual | arguments)
        return kind(model, args=args, train_dataset=data, **given)

    return new


def on(ranks, body):
    return run_launched(ranks, body, timeout=200)


def said(role, content):
    return [{"role": role, "content": content}]


def prompt(n):
    return {"prompt": f"-{n}-" + "x" * (n % 4), "number": n}


def completion(n):
    return prompt(n) | {"completion": "=" + "yz"[n % 2] * (1 + n % 3)}


def text(n):
    return {"text": completion(n)["prompt"] + completion(n)["completion"]}


def chat(n):
    return {"messages": said("user", prompt(n)["prompt"]) + said("assistant", "y" * (1 + n % 3))}


def shared_chat(n):
    turns = chat(n)["messages"]
    return {"conversations": [{"from": one["role"], "value": one["content"]} for one in turns]}


def pair(n):
    return prompt(n) | {"chosen": "=" + "y" * (1 + n % 3), "rejected": "=z" + "c" * (n % 2)}


def chat_pair(n):
    question = said("user", prompt(n)["prompt"])
    return {name: question + said("assistant", pair(n)[name]) for name in ("chosen", "rejected")}


def variety(completion_ids, **_):
    return [sum(ids) / 10 for ids in completion_ids]


def pipe_of(row, size):
    return sp.source(range(size)).map(row)


def trained(trainer, checkpoint=None, **options):
    """The numbers of the rows of each optimizer step. For GRPO, those given with each batch."""
    steps, step = {}, trainer.training_step

    def noting(model, inputs, *arguments):
        if isinstance(inputs, list):
            numbers = [row["number"] for row in inputs]
        else:
            ids = inputs["input_ids"]
            ids = ids[: len(ids) // 2] if isinstance(trainer, trl.DPOTrainer) else ids
            numbers = re.findall(r"-(\d+)-", " ".join(trainer.processing_class.batch_decode(ids)))
        steps.setdefault(trainer.state.global_step, []).extend(map(int, numbers))
        return step(model, inputs, *arguments)

    trainer.training_step = noting
    trainer.train(checkpoint and str(checkpoint), **options)
    trainer.accelerator.wait_for_everyone()
    return steps


def together(of_ranks):
    assert all(steps.keys() == of_ranks[0].keys() for steps in of_ranks)
    return [flat([steps[step] for steps in of_ranks]) for step in of_ranks[0]]


class Seeding(transformers.TrainerCallback):
    """torch's loader draws a number before the first step, which would change the completions."""

    def on_step_begin(self, args, *_, **__):
        torch.manual_seed(args.process_index)


def first_step(trainer):
    trainer.add_callback(Seeding)
    trainer.train()
    return {name: trainer.state.log_history[0][name] for name in ("loss", "grad_norm")}


def test_the_first_step_equals_trls_own(make):
    """A step holds all 8 rows, however they are packed."""
    formatted = {"given": {"formatting_func": lambda row: f"-{row['number']}-"}}
    cases = [
        (SFTTrainer, text, {}),
        (SFTTrainer, completion, {"max_length": 6}),  # This drops two rows.
        (SFTTrainer, chat, {"assistant_only_loss": True, "padding_free": True}),
        (SFTTrainer, shared_chat, {"packing": True, "max_length": 16}),
        (SFTTrainer, text, {"packing": True, "max_length": 8, "padding_free": True}),
        (SFTTrainer, text, {"packing": True, "max_length": 8, "packing_strategy": "bfd_split"}),
        (SFTTrainer, lambda n: {"number": n}, formatted),
        (DPOTrainer, pair, {}),
        (DPOTrainer, chat_pair, {"max_length": 9}),
        (GRPOTrainer, prompt, {"shuffle_dataset": False, "num_generations": 8}),
    ]

    def body():
        for kind, row, options in cases:
            rows = list(map(row, range(8)))
            before, size = copy.deepcopy(rows), 8 if options.get("packing") else 4
            new = partial(make, max_steps=1, per_device_train_batch_size=size, **options)
            ours = first_step(new(kind, sp.source(rows)))
            assert rows == before
            table, unpadded = datasets.Dataset.from_list(rows), {"even_batches": False}
            own = new(getattr(trl, kind.__name__), table, accelerator_config=unpadded)
            own._train_batch_size = -(-len(own.train_dataset) // 2)
            assert ours == pytest.approx(first_step(own), rel=1e-4, abs=1e-6), (row, options)
            assert ours["grad_norm"] > 0.01

    on(2, body)


def test_rows_are_prepared_as_trl_prepares_them(make, model):
    def rows_of(data):
        return [{name: list(row[name]) for name in ("input_ids", "labels")} for row in data]

    def body():
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        chats, texts = pipe_of(chat, 9), pipe_of(text, 9)
        tokens = texts.tokenize(tokenizer)
        arrays = tokens.map(lambda row: {"input_ids": np.array(row["input_ids"], np.uint16)})
        wrapped = {"packing": True, "packing_strategy": "wrapped", "max_length": 5}
        for pipe, same, options in [
            (texts, texts, wrapped),
            (tokens, texts, {}),
            (arrays, texts, {"max_length": 5}),
            (chats.tokenize(tokenizer, "messages"), chats, {}),
            (pipe_of(completion, 9), pipe_of(completion, 9), {"completion_only_loss": False}),
        ]:
            table = datasets.Dataset.from_list(list(same))
            own = make(trl.SFTTrainer, table, assistant_only_loss=same is chats, **options)
            ours = make(SFTTrainer, pipe, **options)
            assert rows_of(ours.train_dataset) == rows_of(own.train_dataset)
        packed = make(SFTTrainer, chats.sharding_filter(), packing=True).train_dataset
        assert sp.audit(packed, world_size=2, num_workers=2).ok

    on(1, body)


@pytest.mark.parametrize(
    ("kind", "row", "options"),
    [
        (SFTTrainer, completion, {"packing": True, "max_length": 16}),
        (DPOTrainer, pair, {"dataloader_num_workers": 1}),
    ],
)
def test_a_resume_is_exact_and_reads_only_the_rest(kind, row, options, make, tmp_path):
    read = []

    def noted(number):
        read.append(number)
        return row(number)

    size = 22 if kind is SFTTrainer else 11
    new = partial(make, kind, pipe_of(noted, size), num_train_epochs=2, **options)

    def on_two():
        whole = trained(unbroken := new("whole", save_strategy="steps"))
        rest = trained(trainer := new(), tmp_path / "whole/checkpoint-4")
        assert rest == {step: rows for step, rows in whole.items() if step >= 4}
        assert all(map(torch.equal, trainer.model.parameters(), unbroken.model.parameters()))
        return whole

    def on_one():
        rest = trained(new(), tmp_path / "whole/checkpoint-1")
        trainer = new(max_steps=2, dataloader_num_workers=0)
        read.clear()
        trained(trainer, tmp_path / "whole/checkpoint-1")
        return rest, read

    whole = together(on(2, on_two))
    [(rest, read)] = on(1, on_one)
    for seen in (flat(whole), whole[0] + flat([*rest.values()])):
        assert sorted(seen[:size]) == sorted(seen[size:]) == list(range(size))
        assert seen[:size] != seen[size:]
    if kind is DPOTrainer:  # A resume of packed rows reads their pool again.
        assert read
        assert not set(read) & set(whole[0])
        on_three = on(3, lambda: trained(new(num_train_epochs=1), tmp_path / "whole/checkpoint-1"))
        assert sorted(whole[0] + flat(together(on_three))) == list(range(size))


def test_evaluation_counts_each_row_once(make):
    """On two ranks, the last step has one row."""

    def evaluated(size):
        metrics = []
        for kind, row, options in [
            (SFTTrainer, completion, {}),
            (SFTTrainer, completion, {"packing": size == 2, "max_length": 32}),
            (DPOTrainer, pair, {}),
        ]:
            rows, sized = pipe_of(row, 9), {"per_device_eval_batch_size": min(size, 9)}
            if size == 9:
                kind, rows = getattr(trl, kind.__name__), datasets.Dataset.from_list(list(rows))
            trainer = make(kind, rows, given={"eval_dataset": rows}, **sized, **options)
            metrics.append(trainer.evaluate())
            if size < 9:
                for again in (rows, trainer.eval_dataset):
                    loss = trainer.evaluate({"again": again})["eval_again_loss"]
                    assert loss == metrics[-1]["eval_loss"]
        return metrics

    [expected] = on(1, partial(evaluated, 9))
    names = [("loss", "entropy", "mean_token_accuracy")] * 2
    names.append(("loss", "rewards/margins", "rewards/accuracies", "logps/chosen"))
    for size in (1, 2):
        for found in on(2, partial(evaluated, size)):
            for ours, own, compared in zip(found, expected, names, strict=True):
                for name in map("eval_{}".format, compared):
                    assert ours[name] == pytest.approx(own[name], rel=1e-4), name


def noisy(row):
    return row | {"prompt": row["prompt"] + str(random.SystemRandom().randrange(10**6))}


def generating(make, data, folder="out", **options):
    """A GRPO trainer, and this rank's prompts of each generation."""
    generations = []

    def reward(prompts, completion_ids, **_):
        generations.append(list(prompts))
        return variety(completion_ids)

    return make(GRPOTrainer, data, folder, {"reward_funcs": reward}, **options), generations


def groups_of(of_ranks, size):
    """The number of each group's prompt, for each generation."""
    found = []
    for parts in zip(*of_ranks, strict=True):
        prompts = flat(list(parts))
        assert prompts == [one for one in prompts[::size] for _ in range(size)]
        found.append([int(one.split("-")[1]) for one in prompts[::size]])
    return found


@pytest.mark.parametrize("counted", [True, False])
def test_grpos_groups_hold_one_prompt_and_resume(counted, make, tmp_path):
    """A generation is 3 groups of 4 over 2 ranks. It makes 6 batches, or 3 optimizer steps."""
    rows = pipe_of(prompt, 7).map(noisy)
    rows = rows if counted else rows.shuffle().sharding_filter().filter(bool)
    options = {"generation_batch_size": 12, "num_iterations": 2, "num_train_epochs": 2}
    new = partial(generating, make, rows, gradient_accumulation_steps=2, **options)

    def run(checkpoint=None, **changes):
        trainer, generations = new(**changes)
        steps = trained(trainer, checkpoint and tmp_path / f"whole/checkpoint-{checkpoint}")
        return generations, len(steps)

    def on_two():
        whole = run(folder="whole", save_strategy="steps", dataloader_num_workers=2 * counted)
        return whole, *map(run, (4, 6))

    def on_one():
        with pytest.raises(sp.StateError, match="generation_batch_size=12"):
            run(4, generation_batch_size=8)
        return run(4, gradient_accumulation_steps=4), run(3, generation_batch_size=8)

    def outcomes(of_ranks):
        return [
            (groups_of([generations for generations, _ in runs], 4), runs[0][1])
            for runs in zip(*of_ranks, strict=True)
        ]

    (whole, steps), within, next_epoch = outcomes(on(2, on_two))
    assert steps == 12
    assert [len(set(flat(epoch))) for epoch in (whole[:2], whole[2:])] == [6, 6]
    assert whole[:2] != whole[2:]
    assert (within, next_epoch) == ((whole[1:], 8), (whole[2:], 6))
    resized, (smaller, _) = outcomes(on(1, on_one))
    assert resized == within
    assert sorted(whole[0] + flat(smaller[:2])) == list(range(7))
    assert len(smaller) == 5
    if not counted:
        assert outcomes(on(3, lambda: [run(4)])) == [(whole[1:], 6)]


def test_grpo_resumes_with_the_same_weights_between_generations(make, tmp_path):
    new = partial(make, GRPOTrainer, pipe_of(prompt, 8), per_device_train_batch_size=4, max_steps=5)

    def body():
        whole = trained(unbroken := new("whole", save_strategy="steps", num_iterations=2))
        trained(trainer := new(num_iterations=2), tmp_path / "whole/checkpoint-2")
        assert all(map(torch.equal, trainer.model.parameters(), unbroken.model.parameters()))
        file = tmp_path / "whole/checkpoint-3" / STATE
        assert trained(new(num_iterations=2), file.parent) == {3: whole[3], 4: whole[4]}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"generation": {"format": 2}}))
        with pytest.raises(sp.StateError, match="entry 'generation'"):
            trained(new(num_iterations=2), file.parent)

    on(1, body)


def test_recorded_checkpoint_files_resume(make, tmp_path):
    fixture = json.loads((ROOT / "tests/fixtures/trl_checkpoints.json").read_text())
    cases = [
        (SFTTrainer, text, {}),
        (SFTTrainer, text, {"packing": True, "max_length": 16}),
        (SFTTrainer, text, {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}),
        (DPOTrainer, pair, {}),
        (GRPOTrainer, prompt, {"num_generations": 2, "num_iterations": 2}),
    ]

    def body():
        make(SFTTrainer, pipe_of(text, 2), "start", max_steps=1, save_strategy="steps").train()
        folder = tmp_path / "start/checkpoint-1"
        for kind, row, options in cases:
            recorded = fixture[name := "-".join([kind.__name__, *map(str, options.values())])]
            (folder / STATE).write_text(json.dumps(recorded["file"]))
            rest = trained(make(kind, pipe_of(row, 14), max_steps=3, **options), folder)
            assert flat([*rest.values()]) == recorded["rest"], name

    on(1, body)


def test_grpo_evaluates_each_prompt_once(make):
    """A step holds 2 groups of 3. The last has one, which two ranks can't share equally."""

    def by_number(number, hint, **_):
        return [n + (one is not None) for n, one in zip(number, hint, strict=True)]

    def body():
        rows = pipe_of(lambda n: prompt(n) | ({"hint": "x"} if n % 2 == 0 else {}), 5)
        options = {"num_generations_eval": 3, "per_device_eval_batch_size": 3}
        trainer = make(GRPOTrainer, rows, given={"reward_funcs": by_number}, **options)
        metrics = trainer.evaluate(rows)
        assert metrics["eval_reward"] == pytest.approx(13 / 5)
        assert metrics["eval_frac_reward_zero_std"] == 1
        assert metrics["eval_loss"] == 0
        trainer.args.per_device_eval_batch_size = 2
        with pytest.raises(ValueError, match="whole groups of num_generations_eval=3"):
            trainer.evaluate(rows)

        # With one token and an advantage of 1, every kind of loss is -1 for each real row.
        options = {"num_generations_eval": 1, "max_completion_length": 1}
        trainer = make(GRPOTrainer, rows, **options)
        score = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda part: (
            score(part) | {"advantages": torch.ones(len(part))}
        )
        for trainer.loss_type in ("dapo", "grpo", "dr_grpo", "bnpo"):
            for size in (1, 3):
                metrics = trainer.evaluate(pipe_of(prompt, size))
                assert metrics["eval_loss"] == pytest.approx(-1), trainer.loss_type
                assert metrics["eval_frac_reward_zero_std"] == 1

    on(2, body)


def test_the_options_that_shuffle(make):
    def order(kind, row, **options):
        trainer = make(kind, pipe_of(row, 8), per_device_train_batch_size=8, **options)
        return list(Counter(flat([*trained(trainer).values()])))

    def body():
        once, plain = {"num_train_epochs": 1}, list(range(8))
        sequential = once | {"train_sampling_strategy": "sequential"}
        assert order(SFTTrainer, text, **sequential) == plain
        assert order(SFTTrainer, text, shuffle_dataset=True, **sequential) != plain
        assert order(GRPOTrainer, prompt, shuffle_dataset=False, **once) == plain
        assert order(GRPOTrainer, prompt, **once) != plain

    on(1, body)


def test_what_cannot_be_honoured_raises(make):
    texts, pairs, prompts = pipe_of(text, 4), pipe_of(pair, 4), pipe_of(prompt, 4)
    tokens = pipe_of(lambda n: {"input_ids": [n, 2, 3]}, 4)
    masked = tokens.map(lambda row: row | {"completion_mask": [0, 1, 1]})
    skip = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    cases = [
        (SFTTrainer, texts, {"dataset_num_proc": 2}, "Set dataloader_num_workers"),
        (SFTTrainer, texts, {"train_sampling_strategy": "group_by_length"}, "lengths of all rows"),
        (DPOTrainer, pairs, {"train_sampling_strategy": "batch_rebalance"}, "lengths of all rows"),
        (SFTTrainer, texts, {"packing": True, "max_length": None}, "needs max_length"),
        (SFTTrainer, texts, {"packing": True, "packing_strategy": "best"}, "packing_strategy"),
        (SFTTrainer, texts, {"assistant_only_loss": True}, "not conversational"),
        (SFTTrainer, tokens.pack(8, split=False), {}, r"packing=True, max_length=8\)"),
        (SFTTrainer, tokens.pack(8), {"max_length": 4}, r"cut every row of pack\(8\)"),
        (SFTTrainer, masked, skip, "has mask columns"),
        (SFTTrainer, texts.concat(pipe_of(completion, 4)), {}, "map them to one form"),
        (SFTTrainer, texts.batch(2).collate(), {}, "this pipe gives batches"),
        (SFTTrainer, pipe_of(str, 4), {}, "the pipe gave a str"),
        (SFTTrainer, texts.filter(lambda _: False), {}, "has no rows"),
        (SFTTrainer, sp.DataLoader(texts), {}, "give them the pipe"),
        (DPOTrainer, pairs, {"precompute_ref_log_probs": True}, "a pipe can't hold"),
        (GRPOTrainer, prompts, {"generation_batch_size": 20}, "too few rows"),
        (GRPOTrainer, prompts.sharding_filter(rank=0, world_size=2), {}, "share of rank 0 of 2"),
    ]

    class Sampling(GRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return range(2)

    def body():
        for kind, data, options, message in cases:
            with pytest.raises((TypeError, ValueError, sp.DataError), match=message):
                make(
                    kind, data, **{"num_generations": 2} if kind is GRPOTrainer else {}, **options
                ).train()
        Sampling.__name__ = "GRPOSampling"
        with pytest.raises(TypeError, match="its own _get_train_sampler"):
            make(Sampling, prompts, num_generations=2).train()
        assert make(SFTTrainer, tokens, **skip).evaluate(tokens)["eval_loss"] > 0

    on(1, body)


def test_other_data_sets_work_as_in_trl(make):
    def body():
        for kind, row in ((SFTTrainer, text), (DPOTrainer, pair), (GRPOTrainer, prompt)):
            table = datasets.Dataset.from_list(list(map(row, range(4))))
            options = {"max_steps": 1, "per_device_train_batch_size": 4}
            steps = [first_step(make(one, table, **options)) for one in (kind, kind._base)]
            assert steps[0] == steps[1]

    on(1, body)


def test_a_spawned_worker_can_log_trls_warning(make, caplog):
    """Such a worker has no state of Accelerate. "a" and "b" merge, of which TRL warns."""

    def body():
        rows = sp.source([completion(0), {"prompt": "-a", "completion": "b"}])
        pickled = cloudpickle.dumps(make(SFTTrainer, rows).train_dataset)
        accelerate.PartialState._reset_state()
        assert len(list(cloudpickle.loads(pickled))) == 2
        assert "not a prefix" in caplog.text

    on(1, body)


def write_lines(path, row, size):
    path.parent.mkdir()
    path.write_text("\n".join(json.dumps(row(number)) for number in range(size)))


def scripts_of(page):
    return re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


@pytest.fixture
def _for_scripts(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr(transformers.Trainer, "end", _nothing)  # `on` needs the process group.


@pytest.mark.usefixtures("_for_scripts")
def test_the_pages_other_scripts(tmp_path):
    write_lines(tmp_path / "chats/0.jsonl", chat, 20)
    write_lines(tmp_path / "pairs/0.jsonl", pair, 20)
    write_lines(tmp_path / "problems/0.jsonl", lambda n: prompt(n) | {"answer": "y"}, 2)

    def body():
        for script in [*scripts_of("fine-tuning.md")[1:], scripts_of("trainers.md")[-1]]:
            exec(re.sub(r'((?:Config|Arguments)\("\w+")', r"\1, use_cpu=True", script), {})

    on(1, body)
    trained_in = {path.parts[-3] for path in tmp_path.glob(f"*/checkpoint-*/{STATE}")}
    assert trained_in == {"dpo", "grpo", "run"}


@pytest.mark.usefixtures("_for_scripts")
def test_the_pages_sft_script_stops_on_two_ranks_and_resumes_on_three(model, tmp_path):
    write_lines(tmp_path / "chats/train.jsonl", chat, 60)
    (tmp_path / "chats/test.jsonl").write_text(json.dumps(chat(60)))
    script = scripts_of("fine-tuning.md")[0].replace("=1024", "=32").replace("steps=20", "steps=2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def run(last_step=None):
        """The numbers of the chats that this rank trains on."""
        numbers, step = [], SFTTrainer.training_step

        def noting(trainer, model, inputs, *rest):
            if trainer.state.global_step == last_step:
                raise InterruptedError
            text = tokenizer.decode(inputs["input_ids"].flatten())
            numbers.extend(map(int, re.findall(r"-(\d+)-", text)))
            return step(trainer, model, inputs, *rest)

        SFTTrainer.training_step = noting
        with suppress(InterruptedError):
            exec(script, {})
        return numbers

    before, after = flat(on(2, partial(run, 2))), flat(on(3, run))
    assert 0 < len(before) < 60
    assert Counter(before + after) == dict.fromkeys(range(60), 2)


def test_the_example_learns_answers_alone_and_resumes_on_one_process(model, tmp_path):
    write_lines(data := tmp_path / "chats/0.jsonl", chat, 60)
    script, two, one = ROOT / "docs/examples/finetune.py", tmp_path / "two", tmp_path / "one"

    def resume():
        sys.argv[1:] = [model, str(data), str(one)]
        runpy.run_path(str(script), run_name="__main__")

    run_forked_torchrun(2, script, model, data, two)
    shutil.copytree(two / "checkpoint-1", one / "checkpoint-1")
    (one / "checkpoint-2").mkdir()  # as a kill during a save leaves it
    process = multiprocessing.get_context("fork").Process(target=resume)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert json.loads((one / "checkpoint-2/trainer_state.json").read_text())["epoch"] == 2

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for folder in (two, one):
        trained, losses = transformers.LlamaForCausalLM.from_pretrained(folder), []
        for row in sp.read_jsonl(data).random_split([0.9, 0.1], seed=0, key="record")[1]:
            tokens = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"])
            each = cross_entropy(trained(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
            losses += each[-len(row["messages"][1]["content"]) - 1 :].tolist()
        metrics = json.loads((folder / "eval_results.json").read_text())
        assert metrics["eval_loss"] == pytest.approx(np.mean(losses), rel=0.02)  # in bfloat16


def test_a_changed_trl_is_refused(make, monkeypatch):
    def body():
        for change in (lambda data: data.sort("text"), lambda data: data.map(len, batched=True)):
            monkeypatch.setattr(
                trl.DPOTrainer, "_prepare_dataset", lambda _, data, *__, change=change: change(data)
            )
            with pytest.raises(RuntimeError, match="this version of TRL has no preparation"):
                make(DPOTrainer, pipe_of(pair, 4))
        monkeypatch.delattr(trl.GRPOTrainer, "_calculate_rewards")
        with pytest.raises(RuntimeError, match=r"has no GRPOTrainer\._calculate_rewards"):
            make(GRPOTrainer, pipe_of(prompt, 4), num_generations=2)
        monkeypatch.setattr(trl, "__version__", "1.22.0")
        with pytest.raises(RuntimeError, match=r"written for TRL 1\.21.*TRL 1\.22\.0"):
            make(SFTTrainer, pipe_of(text, 4))

    on(1, body)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "shardpipes.integrations.trl")
    with pytest.raises(ImportError, match=r"shardpipes\[trl\]"):
        import shardpipes.integrations.trl  # noqa: F401
