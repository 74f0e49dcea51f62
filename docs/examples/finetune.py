"""Packed fine-tuning in TRL, on JSON lines that each have a list of "messages".

python finetune.py HuggingFaceTB/SmolLM2-135M-Instruct 'chats/*.jsonl' run
torchrun --nproc-per-node=2 finetune.py HuggingFaceTB/SmolLM2-135M-Instruct 'chats/*.jsonl' run

Run it again, on any number of processes, to go on from the last checkpoint.
"""

import sys
from pathlib import Path

import torch
import transformers
import trl

import shardpipes as sp
from shardpipes.integrations.trl import SFTTrainer

model, files, folder = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
train, held_out = sp.read_jsonl(files).random_split([0.9, 0.1], seed=0, key="record")

config = trl.SFTConfig(
    folder,
    packing=True,
    max_length=1024,
    num_train_epochs=2,
    per_device_train_batch_size=2,
    save_steps=0.25,
    use_cpu=not torch.accelerator.is_available(),
)
trainer = SFTTrainer(
    model,
    config,
    train_dataset=train.tokenize(tokenizer, "messages"),
    eval_dataset=held_out.tokenize(tokenizer, "messages"),
    processing_class=tokenizer,
)
has_checkpoint = any(Path(folder).glob("checkpoint-*/trainer_state.json"))
trainer.train(resume_from_checkpoint=has_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
trainer.end()
