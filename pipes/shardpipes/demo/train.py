"""One rank of the demo. Every figure that it prints is measured on the delivered batches."""

import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from shardpipes.datasets import Digits
from shardpipes.demo.model import DigitClassifier
from shardpipes.loader.data_loader import DataLoader

WORKERS = 2
BATCH_SIZE = 32


def train(epochs: int) -> bool:
    """Train and report. Returns whether every sample came exactly once in every epoch."""
    leader = dist.get_rank() == 0
    torch.manual_seed(0)
    model = DistributedDataParallel(DigitClassifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    loader = DataLoader(
        Digits(split="train"),
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
    )
    expected = Counter(_identity(image) for image, _ in Digits(split="train").unsharded())
    if leader:
        print(f"{expected.total()} digits, {dist.get_world_size()} ranks x {WORKERS} workers")
    exact, previous = True, None
    for epoch in range(epochs):
        seen: list[bytes] = []
        quiet = None if leader else True  # None shows the bar on a terminal only
        for images, labels in tqdm(loader, f"epoch {epoch}", leave=False, disable=quiet):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += map(_identity, images)
        by_rank: list[list[bytes]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, seen)
        delivered = Counter(image for images in by_rank for image in images)
        lost, duplicated = (expected - delivered).total(), (delivered - expected).total()
        order = "first" if previous is None else "same" if by_rank == previous else "changed"
        exact, previous = exact and not lost and not duplicated, by_rank
        if leader:
            print(
                f"epoch {epoch}: samples per rank {list(map(len, by_rank))}, lost {lost}, "
                f"duplicated {duplicated}, order {order}, loss {loss.item():.3f}",
                flush=True,
            )
    correct, total = _evaluate(model.module)
    if leader:
        print(f"test accuracy {correct / total:.1%} ({correct} of {total})")
    return exact


def _identity(image: torch.Tensor) -> bytes:
    """Return an image's bytes, which identify its sample."""
    return image.numpy().tobytes()


@torch.no_grad()
def _evaluate(model: torch.nn.Module) -> list[int]:
    """Return the numbers of correct predictions and of test samples, over all ranks."""
    tally = torch.zeros(2, dtype=torch.int64)
    for images, labels in Digits(split="test").batch(BATCH_SIZE).collate():
        tally += torch.tensor([(model(images).argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(tally)
    return tally.tolist()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    passed = train(int(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)
