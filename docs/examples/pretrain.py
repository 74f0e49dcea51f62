"""Pretrain a tiny GPT-2 on JSONL files that have a field "text".

torchrun --nproc-per-node=2 pretrain.py openai-community/gpt2 'data/*.jsonl.gz' run --steps 200

Run it again to resume, on any number of ranks that divides 6.
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

import shardpipes as sp

CONTEXT, ROWS = 32, 2  # the shape of a batch
BATCHES_PER_STEP = 6  # over all ranks
SAVE_EVERY = 4

parser = argparse.ArgumentParser()
parser.add_argument("tokenizer", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("files", help="a folder or a glob")
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--workers", type=int, default=1)


def main(args):
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    own_batches, rest = divmod(BATCHES_PER_STEP, dist.get_world_size())
    if rest:
        parser.error(f"the number of ranks must divide {BATCHES_PER_STEP}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    texts = sp.read_jsonl(args.files).shuffle().cycle().sharding_filter()
    rows = texts.tokenize(tokenizer).pack(CONTEXT)
    loader = sp.DataLoader(rows, ROWS, num_workers=args.workers, lanes=BATCHES_PER_STEP)

    torch.manual_seed(0)
    shape = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **shape, **no_dropout)
    model = DistributedDataParallel(transformers.GPT2LMHeadModel(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, done = args.output / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]

    batches = iter(loader)
    for step in range(done + 1, args.steps + 1):
        # A larger model would accumulate gradients over these batches.
        ids = torch.cat([batch["input_ids"] for batch in islice(batches, own_batches)]).to(device)
        loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % SAVE_EVERY == 0 or step == args.steps):
            print(f"step {step}: loss {loss.item():.3f}")
            args.output.mkdir(parents=True, exist_ok=True)
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"step": step}, partial := args.output / "partial.pt")
            partial.replace(checkpoint)  # A kill never leaves half a checkpoint.


if __name__ == "__main__":
    main(parser.parse_args())
    dist.barrier()
    dist.destroy_process_group()  # after the model is freed; before, torch can hang at the end
