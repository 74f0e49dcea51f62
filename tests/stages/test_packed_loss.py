"""A causal model's loss on packed rows equals its loss on each document alone."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import shardpipes as sp

PAD, LENGTH = 9, 8


class Model(nn.Module):
    """One layer of causal attention, which keeps to a document by the positions."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.tokens, self.places, self.head = (
            torch.randn(size, 6, generator=generator, dtype=torch.float64)
            for size in (PAD + 1, LENGTH, PAD + 1)
        )

    def forward(self, input_ids, labels, position_ids=None, attention_mask=None):
        """The sum of the losses, and the number of predicted tokens."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        # As in transformers, a mask of the padding takes the place of the documents' boundaries.
        runs = (position_ids == 0).cumsum(1) if attention_mask is None else attention_mask
        visible = (runs[:, :, None] == runs[:, None, :]).tril()
        hidden = self.tokens[input_ids] + self.places[position_ids]
        hidden = (
            hidden + (hidden @ hidden.mT / 6).masked_fill(~visible, -torch.inf).softmax(2) @ hidden
        )
        logits, targets = (hidden @ self.head.T)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        return torch.stack([loss, (targets != -100).sum()])


def example(tokens, prompt):
    labels = [-100 if place < prompt else token for place, token in enumerate(tokens)]
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": labels}


TOKENS = st.lists(st.integers(0, PAD - 1), min_size=1, max_size=LENGTH)
EXAMPLES = st.lists(st.builds(example, TOKENS, st.integers(0, 2)), min_size=1, max_size=6)


def total(batches):
    return sum(Model()(**batch) for batch in batches).tolist()


def one_by_one(examples):
    batches = ({name: torch.tensor([field]) for name, field in one.items()} for one in examples)
    return pytest.approx(total(batches))


@settings(max_examples=25)
@given(EXAMPLES, st.integers(1, 3))
def test_whole_documents_have_the_same_loss_packed_padded_and_alone(examples, size):
    pipe, wanted = sp.source(examples).shuffle(), one_by_one(examples)
    rows = pipe.pack(LENGTH, split=False, pad=PAD, positions=True)
    assert total(sp.DataLoader(rows, size)) == wanted
    assert total(pipe.batch(size).collate(lambda batch: sp.pad_collate(batch, PAD))) == wanted
    assert total(pipe.batch(size).columns(pad=PAD)) == wanted


@settings(max_examples=25)
@given(EXAMPLES, st.integers(1, 3))
def test_cut_documents_have_the_loss_of_their_pieces(examples, size):
    pieces, offset = [], 0
    for one in examples:
        count = len(one["labels"])
        edges = sorted({0, *range(-offset % LENGTH, count, LENGTH), count})
        pieces += [{name: field[a:b] for name, field in one.items()} for a, b in pairwise(edges)]
        offset += count
    rows = sp.source(examples).pack(LENGTH, pad=PAD, positions=True)
    assert total(sp.DataLoader(rows, size)) == one_by_one(pieces)
