"""Pretrain a tiny GPT on three corpora, and resume on any number of ranks that divides 6.

python pretrain.py prepare FOLDER --tokenizer openai-community/gpt2
torchrun --nproc-per-node=2 pretrain.py train FOLDER --tokenizer openai-community/gpt2

Run the second command again to resume. Without --tokenizer, the tokens are bytes.
"""

import argparse
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardpipes as sp

CONTEXT, ROWS = 32, 2  # the shape of a batch
LANES = BATCHES_PER_STEP = 6  # over all ranks
TOKENS_PER_STEP = BATCHES_PER_STEP * ROWS * CONTEXT
SAVE_EVERY = 4
SCHEDULE = [
    (0, {"web": 70, "books": 25, "maths": 5}),
    (10 * TOKENS_PER_STEP, {"web": 20, "books": 30, "maths": 50}),
]


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    end: int
    size: int

    def document(self, row):
        return np.array([*self.encode(row["text"]), self.end])


def load_tokenizer(name):
    if name is None:
        return Tokenizer(str.encode, 256, 257)
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(name)
    end = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if end is None:
        raise SystemExit(f"{name} has no token to end a document with")
    # Not verbose, which would warn of each document that is longer than the model's context.
    options = {"add_special_tokens": False, "verbose": False}
    return Tokenizer(lambda text: loaded.encode(text, **options), end, len(loaded))


def made_up(words, count, seed=0):
    """Stands in for a real corpus."""
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(words.split(), k=rng.randint(3, 12))) for _ in range(count))
    return sp.source([{"text": text} for text in texts])


def prepare(folder, tokenizer):
    web = made_up("click here for the best new deals", 2000)
    sp.write(web, folder / "web/{:03}.jsonl.zst", max_bytes=4000)
    books = made_up("Call Me Captain Said The Old Whale", 2000)
    sp.write(books, folder / "books/{:03}.parquet", max_bytes=8000)
    dtype = "uint16" if tokenizer.size <= 1 << 16 else "uint32"
    for name, count in (("maths", 2000), ("held-out", 40)):
        documents = made_up("1 2 3 5 8 + =", count, seed=name).map(tokenizer.document)
        sp.write(documents, folder / name / "{:03}.bin", dtype=dtype)


def make_loader(folder, tokenizer, workers=0):
    corpora = {
        "web": sp.read_jsonl(folder / "web").shuffle().map(tokenizer.document),
        "books": sp.read_parquet(folder / "books").shuffle().map(tokenizer.document),
        "maths": sp.read_tokens(folder / "maths", CONTEXT).shuffle(),
    }
    mixed = sp.mix(corpora, SCHEDULE, size=len, stop="never")
    rows = mixed.sharding_filter().pack(CONTEXT + 1, overlap=1)
    return sp.DataLoader(rows, ROWS, num_workers=workers, lanes=LANES)


class GPT(nn.Module):
    def __init__(self, vocabulary, width=32, layers=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, rows):
        """Each row's mean loss in predicting its next tokens."""
        hidden = self.tokens(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, rows.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(hidden).transpose(1, 2)
        return nn.functional.cross_entropy(logits, rows[:, 1:], reduction="none").mean(1)


@torch.no_grad()
def held_out_loss(folder, model):
    """Each window counts once, so this is the same on any number of ranks."""
    windows = sp.read_tokens(folder / "held-out", CONTEXT + 1, overlap=1)
    total = torch.zeros(())
    for rows in sp.DataLoader(windows.sharding_filter(), 8):
        total += model(rows).sum()
    dist.all_reduce(total)
    return total.item() / len(windows)


def tokens_used(loader):
    sources = loader.stats()["sources"]
    sizes = torch.tensor([used["size"] for used in sources.values()])
    dist.all_reduce(sizes)
    return dict(zip(sources, sizes.tolist(), strict=True))


def train(folder, tokenizer, steps, workers):
    own_batches, rest = divmod(BATCHES_PER_STEP, dist.get_world_size())
    if rest:
        raise SystemExit(f"the number of ranks must divide {BATCHES_PER_STEP}")
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(tokenizer.size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    loader = make_loader(folder, tokenizer, workers)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    path, done = folder / "checkpoint.pt", 0
    if path.exists():
        saved = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]

    def save(step):
        # These two are collectives, so every rank calls them.
        report = {"loss": held_out_loss(folder, model.module), "tokens": tokens_used(loader)}
        if dist.get_rank() == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | report | {"step": step}, folder / "partial.pt")
            (folder / "partial.pt").replace(path)  # a kill never leaves half a checkpoint
            print(f"step {step}: held-out loss {report['loss']:.3f}, {report['tokens']}")

    batches = iter(loader)
    for step in range(done + 1, steps + 1):
        # A larger model would accumulate gradients over these.
        rows = torch.cat(list(islice(batches, own_batches)))
        optimizer.zero_grad()
        model(rows).mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0 or step == steps:
            save(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["prepare", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    chosen = load_tokenizer(arguments.tokenizer)
    if arguments.task == "prepare":
        prepare(arguments.folder, chosen)
    else:
        dist.init_process_group("gloo")
        train(arguments.folder, chosen, arguments.steps, arguments.workers)
        dist.barrier()
        dist.destroy_process_group()
