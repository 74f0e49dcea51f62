"""From JSONL to packed rows with `tokenize`, beside a hand-written loop and `datasets`.

It downloads GPT-2's tokenizer, and runs with tokenizers before 1.0 too.
"""

import json
import os
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

import datasets
import shardpipes as sp
from benchmarks import data
from benchmarks.harness import batches, one_core, race, rates, total

LENGTH, ROWS, END = 2048, 8, 50256
TEXTS_PER_CALL = 1000  # the default of `datasets`
TOKENIZER, ONLINE = "openai-community/gpt2", {"HF_HUB_OFFLINE": "0"}
# The workers read this many copies of the files, so that an epoch takes some seconds.
COPIES = 8
IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")


def download() -> None:
    """Put the tokenizer into the cache. Another process does it, as this one stays offline."""
    code = f"import tokenizers; tokenizers.Tokenizer.from_pretrained({TOKENIZER!r})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | ONLINE, check=True)


def gpt2() -> Any:
    loaded = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    return loaded.compile() if IS_COMPILED else loaded


def fastest(tokenizer: Any, texts: list[str]) -> np.ndarray:
    """The texts' tokens end to end, by the fastest calls that the installed version has."""
    if IS_COMPILED:
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        arrays = (np.from_dlpack(one.ids_dlpack) for one in encodings)
    else:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        arrays = (np.frombuffer(array("I", one.ids), np.uintc) for one in encodings)
    end = np.array([END])
    return np.concatenate([part for ids in arrays for part in (ids, end)])


def in_rows(pieces: Iterable[np.ndarray]) -> Iterator[torch.Tensor]:
    """Cut tokens into batches. The last is flat and short."""
    rest = np.empty(0, np.int64)
    for piece in pieces:
        tokens = np.concatenate([rest, piece])
        whole = len(tokens) - len(tokens) % (ROWS * LENGTH)
        yield from torch.from_numpy(tokens[:whole].reshape(-1, ROWS, LENGTH))
        rest = tokens[whole:]
    yield torch.from_numpy(rest)


def by_hand(paths: list[str], tokenizer: Any) -> int:
    def texts() -> Iterator[str]:
        for path in paths:
            with Path(path).open() as file:
                yield from (json.loads(line)["text"] for line in file)

    pieces = map(partial(fastest, tokenizer), batches(texts(), TEXTS_PER_CALL))
    return total(in_rows(pieces), torch.numel)


def rows_as_lists(tokenizer: Any, texts: list[str]) -> list[Any]:
    """The usual map: the call that transformers makes, and lists. The last row ends in -1s."""
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    tokens = list(chain.from_iterable([*one.ids, END] for one in encodings))
    tokens += [-1] * (-len(tokens) % LENGTH)
    return [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)]


def rows_as_arrays(tokenizer: Any, texts: list[str]) -> list[Any]:
    tokens = fastest(tokenizer, texts)
    return list(np.pad(tokens, (0, -len(tokens) % LENGTH), constant_values=-1).reshape(-1, LENGTH))


def with_datasets(paths: list[str], tokenizer: Any, rows_of: Callable[..., list[Any]]) -> Any:
    def packed(batch: dict[str, list[str]]) -> dict[str, Any]:
        return {"input_ids": rows_of(tokenizer, batch["text"])}

    def collated(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(np.array([row["input_ids"] for row in rows]))}

    stream = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)
    rows = stream.map(packed, batched=True, batch_size=TEXTS_PER_CALL, remove_columns=["text"])
    return torch.utils.data.DataLoader(rows, ROWS, collate_fn=collated)


def counter(loader: Iterable[dict[str, torch.Tensor]]) -> Callable[[], int]:
    """Return a function that counts an epoch's tokens by the batches' shapes, without reading them.

    The padding is the same in each epoch, so it is counted once, here.
    """
    padding = sum(int(np.count_nonzero(batch["input_ids"].numpy() < 0)) for batch in loader)
    return lambda: sum(batch["input_ids"].numel() for batch in loader) - padding


def loader(paths: list[str], tokenizer: Any, **options: Any) -> sp.DataLoader[Any]:
    pipe = sp.read_jsonl(paths).sharding_filter().tokenize(tokenizer).pack(LENGTH, pad=-1)
    return sp.DataLoader(pipe, ROWS, **options)


def compare(paths: list[str], rounds: int = 9) -> int:
    """Print the rates on one core, and return the number of tokens."""
    tokenizer = gpt2()
    with one_core():
        contenders = {
            "a hand-written loop": partial(by_hand, paths, tokenizer),
            "shardpipes": counter(loader(paths, tokenizer)),
            "datasets, the usual map": counter(with_datasets(paths, tokenizer, rows_as_lists)),
            "datasets, mapping that loop": counter(with_datasets(paths, tokenizer, rows_as_arrays)),
        }
        count = by_hand(paths, tokenizer)
        seconds = race(contenders, count, rounds, time.process_time)
    version = tokenizers.__version__
    rates(f"JSONL to packed rows with tokenizers {version}, tokens per CPU second", seconds, count)
    return count


def copied(paths: list[str], folder: Path, copies: int) -> list[str]:
    links = {folder / f"{n}-{Path(path).name}": path for n in range(copies) for path in paths}
    folder.mkdir()
    for link, path in links.items():
        link.hardlink_to(path)
    return list(map(str, links))


def run(folder: Path) -> None:
    datasets.disable_progress_bars()
    download()
    # Versions before 1.0 are many times slower.
    paths = data.documents(folder)[: None if IS_COMPILED else 2]
    count, tokenizer = compare(paths), gpt2()
    copies = COPIES if IS_COMPILED else 1
    paths, count = copied(paths, folder / "copied documents", copies), count * copies
    for kind, persistent in (("new", False), ("persistent", True)):
        contenders = {
            f"num_workers={workers}": counter(
                loader(paths, tokenizer, num_workers=workers, persistent_workers=persistent)
            )
            for workers in (1, 2)
        }
        rates(f"The same in {kind} workers, tokens per second", race(contenders, count, 5), count)
