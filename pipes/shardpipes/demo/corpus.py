"""A made-up corpus in which no token occurs twice, so that each can be counted."""

import gzip
import json
import random
from pathlib import Path
from typing import Any

FILES = 8


def write_corpus(folder: Path) -> list[int]:
    """Write gzip JSONL files of unequal size and quality. Returns the good documents' tokens."""
    rng, next_token = random.Random(0), 1
    good_tokens: list[int] = []
    for number in range(FILES):
        best_quality = rng.uniform(0.6, 1)
        with gzip.open(folder / f"{number}.jsonl.gz", "wt") as file:
            for _ in range(rng.randint(100, 600)):
                tokens = range(next_token, next_token := next_token + rng.randint(5, 60))
                text = " ".join(map(str, tokens))
                document = {"text": text, "quality": rng.uniform(0, best_quality)}
                print(json.dumps(document), file=file)
                good_tokens += tokens if is_good(document) else ()
    return good_tokens


def is_good(document: dict[str, Any]) -> bool:
    return bool(document["quality"] > 0.4)


def tokenize(document: dict[str, Any]) -> list[int]:
    return list(map(int, document["text"].split()))
