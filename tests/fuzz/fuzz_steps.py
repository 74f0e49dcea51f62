"""The check of `sp.mix(per="step")`, which nothing may follow, and so is no row of the table."""

import json
from functools import partial
from itertools import chain, islice

from fuzz_checks import expect, expect_equal, expect_same_samples
from fuzz_loaders import as_rank, build
from fuzz_samples import key_of, same, tidy

import shardpipes as sp


def _key(sample):
    return key_of(tidy(sample)) % 5


def _named(name, batch):
    return name, [key_of(sample) for sample in tidy(batch)]


def _steps(case, unique, state=None, limit=None):
    """Mix two batchings of the case's pipe. Return the steps, and the last rank's state after."""
    by_rank = []
    for rank in range(case.ranks):
        with as_rank(case, rank):
            inputs = {
                name: build(case).batch(size, unique=key).map(partial(_named, name))
                for name, size, key in [("a", 4, unique), ("b", 7, None)]
            }
            pipe = sp.mix(inputs, [1, 2], stop="all", per="step")
            loader = sp.DataLoader(
                pipe, batch_size=None, num_workers=case.workers, collate_fn=same, lanes=case.lanes
            )
            if state:
                loader.load_state_dict(json.loads(state))
            batches = iter(loader)
            by_rank.append(list(islice(batches, limit)))
            saved = json.dumps(loader.state_dict())
    expect(len(set(map(len, by_rank))) == 1, f"the ranks have unequal steps: {by_rank}")
    return list(zip(*by_rank, strict=True)), saved


def _expect_whole_epoch(model, steps, unique):
    for step in steps:
        expect(len({name for name, _ in step}) == 1, f"a step has several inputs: {step}")
    for name in "ab":
        batches = [keys for own, keys in chain(*steps) if own == name]
        expect_same_samples(list(chain(*batches)), model.keys, f"input {name} of a mix by steps")
        if name == "a" and unique:
            expect(all(len(set(map(_key, keys))) == len(keys) for keys in batches), "a key twice")


def steps_have_one_input(case, *_):
    """A mix by steps gives each sample once and one input a step, also after any resume."""
    model = case.pipe_model
    if case.processes or case.shuffle is not None or case.other_size != 1 or model.depth:
        return False
    if model.endless or not (model.complete and model.ranks_share) or model.presharded == "all":
        return False
    # Where these end depends on the number of consumers, which an uncounted mix changes.
    if model.sharding["remainder"] != "keep" or case.recipe.has("header", "numbers", "mux", "zip"):
        return False
    unique = _key if case.other_lanes % 2 else None
    try:
        steps, _ = _steps(case, unique)
        _expect_whole_epoch(model, steps, unique)
        if not (done := int(case.save_at * len(steps))):
            return True
        _, state = _steps(case, unique, limit=done)
        expect_equal(_steps(case, unique, state)[0], steps[done:], "a mix by steps, resumed")
        other = case.but(ranks=case.other_ranks, workers=case.other_workers)
        _expect_whole_epoch(model, steps[:done] + _steps(other, unique, state)[0], unique)
    except sp.DataError as error:
        if "its last step can be cut into only" not in str(error):
            raise
        return False  # `remainder="keep"` repeats nothing.
    return True
