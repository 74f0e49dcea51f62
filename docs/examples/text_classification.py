"""Classify news with a bag of words, on a prebuilt data set.

torchrun --nproc-per-node 2 text_classification.py
"""

import argparse
import re
from collections import Counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardpipes as sp

PADDING, UNKNOWN = 0, 1


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def build_vocabulary(train: sp.Pipe[tuple[int, str]], size: int) -> dict[str, int]:
    # From only its own samples, each rank would number the words differently.
    counts = Counter(word for _, text in train.unsharded() for word in words(text))
    return {word: number for number, (word, _) in enumerate(counts.most_common(size), UNKNOWN + 1)}


def main(root: str | None, epochs: int, batch_size: int, workers: int) -> None:
    train, test = sp.datasets.AG_NEWS(root, split=("train", "test"))
    vocabulary = build_vocabulary(train, 50_000)
    every_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(every_ranks, vocabulary)
    report(f"{len(vocabulary)} words; ranks agree: {all(one == vocabulary for one in every_ranks)}")

    def encode(rows: list[tuple[int, str]]) -> tuple[torch.Tensor, torch.Tensor]:
        texts = [[vocabulary.get(word, UNKNOWN) for word in words(text)] for _, text in rows]
        width = max(1, *map(len, texts))
        padded = [text + [PADDING] * (width - len(text)) for text in texts]
        return torch.tensor(padded), torch.tensor([label - 1 for label, _ in rows])

    torch.manual_seed(0)
    classifier = torch.nn.Sequential(
        torch.nn.EmbeddingBag(len(vocabulary) + 2, 64, padding_idx=PADDING),
        torch.nn.Linear(64, len(sp.datasets.class_names("AG_NEWS"))),
    )
    model = DistributedDataParallel(classifier)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    loader = sp.DataLoader(train.batch(batch_size).map(encode), None, True, num_workers=workers)

    for epoch in range(epochs):
        seen = torch.tensor(0)
        for texts, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(texts), labels).backward()
            optimizer.step()
            seen += len(labels)
        score = torch.zeros(2, dtype=torch.int64)
        with torch.no_grad():
            for texts, labels in test.batch(batch_size).map(encode):
                score += torch.tensor([(classifier(texts).argmax(1) == labels).sum(), len(labels)])
        dist.all_reduce(seen)
        dist.all_reduce(score)
        report(f"epoch {epoch}: trained on {seen}, {score[0]} of {score[1]} test samples right")


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="where datasets/AG_NEWS/ is, or is to be")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    main(**vars(arguments))
    dist.barrier()
    dist.destroy_process_group()
