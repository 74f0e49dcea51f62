"""Packed fine-tuning in transformers' Trainer, from JSON lines with a "prompt" and an "answer".

python finetune.py 'pairs/*.jsonl' run
torchrun --nproc-per-node=2 finetune.py 'pairs/*.jsonl' run --model=openai-community/gpt2

Run it again, on any number of processes, to go on from the last checkpoint.
"""

import argparse
import os
from functools import partial
from operator import itemgetter
from pathlib import Path

import torch
import transformers

import shardpipes as sp
from shardpipes.integrations.transformers import Trainer

IGNORED = -100
BYTES_END = 256


def encode(text, tokenizer, **options):
    return list(text.encode()) if tokenizer is None else tokenizer.encode(text, **options)


def labelled(pair, tokenizer, end):
    prompt = encode(pair["prompt"], tokenizer)
    tokens = [*prompt, *encode(pair["answer"], tokenizer, add_special_tokens=False), end]
    return {"input_ids": tokens, "labels": [IGNORED] * len(prompt) + tokens[len(prompt) :]}


def make_pipes(files, tokenizer, length):
    end = BYTES_END if tokenizer is None else tokenizer.eos_token_id
    if end is None:  # as with BERT's
        end = tokenizer.sep_token_id
    if end is None:
        raise SystemExit(f"{tokenizer.name_or_path} has no token to end an answer with")

    def packed(pairs):
        examples = pairs.sharding_filter().map(partial(labelled, tokenizer=tokenizer, end=end))
        return examples.pack(length, split=False, pad=end, positions=True)

    train, held_out = sp.read_jsonl(files).random_split([0.9, 0.1], 0, key=itemgetter("prompt"))
    return packed(train.shuffle()), packed(held_out)


def make_model(name, tokenizer):
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    vocabulary = BYTES_END + 1 if tokenizer is None else len(tokenizer)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def last_checkpoint(folder):
    """A kill may leave the newest one unfinished, and so without the file that is written last."""
    whole = [str(path.parent) for path in Path(folder).glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda name: int(name.rpartition("-")[2]), default=None)


def main(options):
    transformers.set_seed(0)
    name = options.tokenizer or options.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name) if name else None
    train, held_out = make_pipes(options.files, tokenizer, options.length)
    # A step holds as many batches on any number of processes that divides this.
    accumulation = max(options.batches_per_step // int(os.environ.get("WORLD_SIZE", 1)), 1)
    arguments = transformers.TrainingArguments(
        options.folder,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=accumulation,
        save_steps=options.save_steps,
        save_total_limit=2,
        logging_steps=10,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = Trainer(
        make_model(options.model, tokenizer),
        arguments,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        lanes=options.lanes,
    )
    trainer.train(last_checkpoint(options.folder))
    trainer.save_model()
    trainer.log_metrics("eval", metrics := trainer.evaluate())
    trainer.save_metrics("eval", metrics)
    trainer.end()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", help="a path, glob or URL")
    parser.add_argument("folder", help="for the checkpoints and the final model")
    parser.add_argument("--model", help="a name or folder; by default a tiny, untrained Llama")
    parser.add_argument("--tokenizer", help="a name or folder; by default the model's, or bytes")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=2, help="rows in a batch")
    parser.add_argument("--batches-per-step", type=int, default=4, help="over all processes")
    parser.add_argument("--lanes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    main(parser.parse_args())
