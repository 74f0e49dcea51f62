"""A data loader for torchtitan 0.4.0, which resumes on another data-parallel degree.

Put this file beside your recipe, and set `config.dataloader = PipeLoader.Config(files=...)` there.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
from tokenizers.processors import TemplateProcessing
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

import shardpipes as sp


def with_its_special_tokens(tokenizer):
    """The tokenizer inside torchtitan's, which adds the same start and end tokens as that does."""
    special = {"start": tokenizer.bos_id, "end": tokenizer.eos_id}
    special = {name: id for name, id in special.items() if id is not None}
    inner = deepcopy(tokenizer.tokenizer)
    template = [part for part in ("start", "$A", "end") if part in special or part == "$A"]
    inner.post_processor = TemplateProcessing(template, special_tokens=list(special.items()))
    return inner


def shifted(document):
    # The field is not called "labels", as `pack` would then mask each document's first one.
    return {"input_ids": document["input_ids"][:-1], "targets": document["input_ids"][1:]}


def sequences(row, context_length, most_documents):
    """The row with no position beyond the context. A row of too many documents becomes several."""
    positions = row["position_ids"] % context_length
    cuts = np.flatnonzero(positions == 0)[most_documents::most_documents]
    parts = (np.split(field, cuts) for field in (row["input_ids"], row["targets"], positions))
    return [
        TextSequence(input_ids=ids, labels=labels, positions=places)
        for ids, labels, places in zip(*parts, strict=True)
    ]


class PipeLoader(BaseDataLoader):
    """Packed microbatches from JSON Lines files that have a field "text", without end."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        files: str
        seed: int = 0
        num_workers: int = 2
        lanes: int = 48  # At least the largest data-parallel degree x workers that you expect.

    def __init__(self, config, *, dp_world_size, dp_rank, tokenizer, **sizes):
        self.max_num_documents = config.max_num_documents
        context = DatasetBuildContext(
            tokenizer=tokenizer, read_options=None, num_mtp_layers=config.num_mtp_layers, **sizes
        )
        length = context.num_tokens_per_microbatch
        limits = {
            "context_length": context.max_context_length,
            "most_documents": config.max_num_documents or length,
        }
        pipe = (
            sp.read_jsonl(config.files)
            .shuffle(seed=config.seed)
            .cycle()
            # Tensor-, context- and pipeline-parallel peers have one dp_rank, and get the same data.
            .sharding_filter(rank=dp_rank, world_size=dp_world_size)
            .tokenize(with_its_special_tokens(tokenizer))
            .map(shifted)
            .pack(length, positions=True)
            .flatmap(partial(sequences, **limits))
        )
        self.loader = sp.DataLoader(pipe, None, num_workers=config.num_workers, lanes=config.lanes)
        self.collator = TextCollator.Config().build(context=context)

    def __iter__(self):
        # The collator pads, counts tokens, and pins memory, which a forked worker can't.
        return (self.collator([sequence]) for sequence in self.loader)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)
