"""`accelerator.prepare(loader)` delivers every sample once, or raises with the remedy."""

import gc
import os

import pytest
from torch.utils.data import DataLoader

import shardpipes as sp
from helpers import flat, run_ranks

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.frameworks

SAMPLES = list(range(45))
modes = pytest.mark.parametrize("dispatch", [None, True, False])


def pipe():
    return sp.source(SAMPLES).shuffle().sharding_filter()


def uneven():
    """Of two ranks, one has 3 samples and the other 42."""
    places = sp.source(range(84)).sharding_filter().filter(lambda x: x % 2 or x < 6)
    return places.map(lambda x: x // 2 + 3 * (x % 2)).local_shuffle(8)


def accelerated(ranks, dispatch, body):
    def with_accelerator(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(ranks))
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        assert accelerator.num_processes == ranks
        return body(accelerator)

    return run_ranks(ranks, with_accelerator)


@modes
def test_our_loaders_deliver_every_sample_once(dispatch):
    def body(accelerator):
        loaders = accelerator.prepare(
            sp.DataLoader(pipe(), 4, num_workers=2),
            sp.DataLoader(uneven(), 4),
            sp.prepare(DataLoader(pipe(), 4)),
            sp.prepare(DataLoader(SAMPLES, 4, shuffle=True)),
        )
        return [[list(map(flat, loader)) for _ in range(2)] for loader in loaders]

    for of_ranks in zip(*accelerated(2, dispatch, body), strict=True):
        first, second = (flat(list(shares)) for shares in zip(*of_ranks, strict=True))
        assert sorted(first) == sorted(second) == SAMPLES
        assert first != second
        assert {len(batches) for epochs in of_ranks for batches in epochs} == {6}


@modes
def test_a_stock_loader_over_a_pipe_raises_on_every_rank(dispatch):
    def body(accelerator):
        for data in (pipe(), sp.source(SAMPLES)):
            for workers in (0, 2):
                loader = accelerator.prepare(DataLoader(data, 4, num_workers=workers))
                with pytest.raises(sp.PipeOrderError, match=r"sp\.DataLoader or sp\.prepare"):
                    list(loader)
        gc.collect()  # The errors hold torch's iterators, whose workers must end before the rank.

    accelerated(2, dispatch, body)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.parametrize("dispatch", [True, False])
def test_a_pipe_that_gets_no_hooks_raises_too(dispatch, context):
    def body(accelerator):
        options = {"num_workers": int(bool(context)), "multiprocessing_context": context}
        loader = accelerator.prepare(DataLoader(pipe().as_dataset(), 4, **options))
        if accelerator.is_main_process or not dispatch:  # a dispatcher reads on rank 0 only
            with pytest.raises(sp.PipeOrderError, match="Accelerate is splitting"):
                list(loader)

    accelerated(2, dispatch, body)


def test_other_ways_in():
    def body(accelerator):
        rebuild = accelerate.data_loader.prepare_data_loader
        for loader in (sp.DataLoader(pipe(), 4), sp.prepare(DataLoader(SAMPLES, 4))):
            with pytest.raises(sp.PipeOrderError, match="Accelerate is splitting"):
                list(rebuild(loader))
        with pytest.raises(sp.PipeOrderError, match=r"Call sp\.prepare first"):
            sp.prepare(accelerator.prepare(DataLoader(SAMPLES, 4)))
        with pytest.raises(sp.StateError, match="load_state_dict"):
            list(accelerator.skip_first_batches(sp.DataLoader(pipe(), 4), 2))
        unsplit = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
        return flat(list(rebuild(DataLoader(pipe().batch(4).collate(), None), **unsplit)))

    assert sorted(flat(accelerated(2, None, body))) == SAMPLES


@modes
def test_skipping_into_a_later_epoch_of_a_stock_loader_is_refused(dispatch):
    def body(accelerator):
        loader = accelerator.prepare(DataLoader(pipe(), 4))
        loader.set_epoch(2)
        with pytest.raises(sp.StateError, match=r"epoch 2 in another order.*load_state_dict"):
            list(accelerator.skip_first_batches(loader, 2))

    accelerated(1, dispatch, body)


@modes
def test_one_process_takes_a_stock_loader(dispatch):
    def body(accelerator):
        return flat(list(accelerator.prepare(DataLoader(pipe(), 4))))

    assert sorted(*accelerated(1, dispatch, body)) == SAMPLES
