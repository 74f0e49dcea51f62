"""A library whose internals have changed raises, rather than going unrecognised."""

import functools
import sys
import types

import pytest
from torch.utils.data import DataLoader, dataloader

import shardpipes as sp


def library(monkeypatch, name, source):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    if (package := name.partition(".")[0]) not in sys.modules:
        monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("pytorch_lightning.loops.fit_loop", r"Lightning has no .*_FitLoop.*2\.5"),
        ("accelerate.data_loader", "Accelerate has no .*DataLoaderDispatcher"),
        ("ray.train.torch.train_loop_utils", "Ray has no .*_WrappedDataLoader"),
    ],
)
def test_a_trainer_that_lacks_a_name_raises_only_while_it_is_calling(monkeypatch, module, message):
    trainer = library(monkeypatch, module, "def fit(loader): return list(loader)")
    loader = sp.DataLoader(sp.source(range(4)), 2)
    assert len(list(loader)) == 2
    with pytest.raises(RuntimeError, match=message):
        trainer.fit(loader)


def test_a_fit_loop_that_lacks_an_attribute_raises(monkeypatch):
    source = "class _FitLoop:\n def run(self, loader): loader.sampler.set_epoch(0)"
    loop = library(monkeypatch, "pytorch_lightning.loops.fit_loop", source)._FitLoop()
    loader = sp.DataLoader(range(4))
    with pytest.raises(RuntimeError, match=r"no _FitLoop\._combined_loader"):
        loop.run(loader)
    loop._combined_loader = types.SimpleNamespace(flattened=[loader])
    with pytest.raises(RuntimeError, match=r"no _FitLoop\.max_batches"):
        loop.run(loader)


def test_a_torch_without_first_iter_raises(monkeypatch):
    source = "class _BaseDataLoaderIter:\n def _reset(self, loader, first=False): pass"
    renamed = library(monkeypatch, "renamed", source)._BaseDataLoaderIter._reset
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, "_reset", renamed)
    with pytest.raises(RuntimeError, match="torch has no first_iter"):
        iter(DataLoader(sp.source(range(4))))


@pytest.mark.parametrize("wraps", [functools.wraps, lambda _: lambda function: function])
def test_a_profiler_that_wraps_torchs_methods_changes_nothing(monkeypatch, wraps):
    original = dataloader._BaseDataLoaderIter.__init__
    wrapper = wraps(original)(lambda *given: original(*given))
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, "__init__", wrapper)
    pipe = sp.source(range(20)).shuffle(seed=0)
    loader, twin = DataLoader(pipe, None), sp.source(pipe)
    assert [list(loader), list(loader)] == [list(twin), list(twin)]
