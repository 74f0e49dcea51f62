"""The example loader for torchtitan, against that library's own classes.

`make test` installs them into a folder of their own, and only a forked process imports them.
"""

import importlib.util
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardpipes as sp
from helpers import run_ranks

tokenizers = pytest.importorskip("tokenizers")

INSTALLED, EXAMPLES = Path(sys.prefix, "torchtitan"), Path(__file__).parents[2] / "docs/examples"
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not INSTALLED.is_dir(), reason="`make test` installs torchtitan"),
]

DOCUMENTS, CONTEXT, TOKENS = 60, 6, 16


def import_torchtitan():
    sys.path += [str(INSTALLED), str(EXAMPLES)]
    # The collator imports one function from this package, whose `__init__` fails on torch 2.13.
    spec = importlib.util.find_spec("torchtitan.models.deepseek_v3")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("torchtitan_loader")


@pytest.fixture(scope="module")
def with_torchtitan():
    """Calls a function of this file in the process that has imported torchtitan."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(import_torchtitan).result()
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture
def folder(tmp_path):
    """Texts that are empty, or up to longer than a microbatch, and a tokenizer of their words."""
    texts = [" ".join(f"w{n}.{k}" for k in range(n * n % 19)) for n in range(DOCUMENTS)]
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    words = ["<unk>", "<s>", "</s>", "<stop>", *" ".join(texts).split()]
    vocabulary = {word: id for id, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "<stop>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(special))
    return tmp_path


def built(folder, dp_rank=0, dp_world_size=1, **options):
    """The loader and the tokenizer, built as torchtitan's trainer builds them."""
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan_loader import PipeLoader

    tokenizer = HuggingFaceTokenizer.Config().build(tokenizer_path=str(folder))
    config = PipeLoader.Config(files=str(folder / "texts.jsonl"), num_workers=0, lanes=6)
    loader = replace(config, **options).build(
        dp_world_size=dp_world_size,
        dp_rank=dp_rank,
        tokenizer=tokenizer,
        max_context_length=CONTEXT,
        num_tokens_per_microbatch=TOKENS,
    )
    return loader, tokenizer


def described(microbatch):
    values = {field.name: getattr(microbatch, field.name) for field in fields(microbatch)}
    return {
        name: (str(value.dtype), value.tolist()) if torch.is_tensor(value) else value
        for name, value in values.items()
    }


def compare_with_its_own_packing(folder):
    import grain.python as grain
    from torchtitan.components import data

    class Documents:
        """The shuffled texts as torchtitan tokenizes and shifts them."""

        def build(self, context, **_):
            texts = sp.read_jsonl(folder / "texts.jsonl").shuffle(seed=0).cycle()
            encode = partial(context.tokenizer.encode, add_bos=True, add_eos=True)
            ids = [encode(row["text"]) for row in islice(texts, 2 * DOCUMENTS)]
            rows = [data.TextSequence(input_ids=one[:-1], labels=one[1:]) for one in ids]
            return grain.MapDataset.source(rows)

    for special, depth in [({"bos_token": "<s>"}, 0), ({}, 2)]:
        (folder / "tokenizer_config.json").write_text(json.dumps(special | {"eos_token": "<stop>"}))
        loader, tokenizer = built(folder, lanes=1, num_mtp_layers=depth)
        context = data.DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=CONTEXT,
            num_tokens_per_microbatch=TOKENS,
            read_options=grain.ReadOptions(num_threads=0),
            max_num_documents=TOKENS,
            num_mtp_layers=depth,
        )
        packing = data.ConcatThenSplitPackingConfig(dataset=Documents())
        rows = packing.build(context=context, dataset_iteration_policy=None)
        collator = data.TextCollator.Config().build(context=context)
        expected = [described(collator([row])) for row in islice(rows, 50)]
        assert list(map(described, islice(loader, 50))) == expected

    limited = list(islice(built(folder, lanes=1, max_num_documents=2)[0], 50))
    assert max(int((one.positions == 0)[~one.padding_mask].sum()) for one in limited) == 2
    assert all(len(one.input) == TOKENS for one in limited)
    assert all(one.labels.eq(-100).equal(one.padding_mask) for one in limited)
    for name in ("input", "labels", "positions"):
        kept = torch.cat([getattr(one, name)[~one.padding_mask] for one in limited]).tolist()
        assert kept == [value for one in expected for value in one[name][1]][: len(kept)]


def test_microbatches_equal_those_of_its_own_packing(with_torchtitan, folder):
    with_torchtitan(compare_with_its_own_packing, folder)


class NoState:
    """Stands in for the optimizers and their schedules."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert state == {}


def train(folder, dp_ranks, steps, async_mode, workers, rank):
    """Resume if there is a checkpoint, take the microbatches of `steps`, and save."""
    from torchtitan.components.checkpointer import DATALOADER, CheckpointManager

    loader, _ = built(
        folder, dp_ranks[rank], max(dp_ranks) + 1, num_workers=workers, max_num_documents=3
    )
    manager = CheckpointManager.Config(interval=1, async_mode=async_mode, keep_latest_k=0).build(
        model_parts=[torch.nn.Linear(1, 1)],
        optimizers=NoState(),
        lr_schedulers=NoState(),
        ema=None,
        extra_states={DATALOADER: loader},
        sd_adapter=None,
        base_folder=str(folder),
    )
    assert manager.load() == (steps[0] > 1)
    microbatches, seen = iter(loader), []
    for _ in steps:
        seen.append(described(next(microbatches)))
        dist.barrier()
    manager.save(steps[-1])
    manager.maybe_wait_for_saving()
    manager.close()
    loader.close()
    return seen


def resume_on_other_degrees(folder):
    seen = []
    for dp_ranks, steps, async_mode, workers in [
        ([0, 0, 1, 1], range(1, 5), "disabled", 0),  # Tensor-parallel peers are neighbours.
        ([0, 1, 2], range(5, 8), "async", 1),
        ([0, 1, 0, 1], range(8, 12), "disabled", 0),  # Pipeline-parallel peers are not.
        ([0], range(12, 60), "disabled", 2),
    ]:
        body = partial(train, folder, dp_ranks, steps, async_mode, workers)
        of_ranks = run_ranks(len(dp_ranks), body)
        shares = dict(zip(dp_ranks, of_ranks, strict=True))
        assert of_ranks == [shares[dp_rank] for dp_rank in dp_ranks]
        seen += [sorted(map(str, step)) for step in zip(*shares.values(), strict=True)]
    unbroken = iter(built(folder, max_num_documents=3)[0])
    for step in seen:
        assert step == sorted(str(described(one)) for one in islice(unbroken, len(step)))


def test_its_checkpointer_resumes_on_other_data_parallel_degrees(with_torchtitan, folder):
    with_torchtitan(resume_on_other_degrees, folder)
