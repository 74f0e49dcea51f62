"""Collectives under a process group that `device_id=` has bound to a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardpipes.loader import equal_steps

SECOND_GPU = torch.device("cuda:1")


@pytest.mark.parametrize(
    ("backends", "bound", "wanted", "selected"),
    [
        ("cuda:nccl", SECOND_GPU, SECOND_GPU, [SECOND_GPU]),
        ("cuda:nccl", None, torch.device("cuda"), []),
        ("cpu:gloo,cuda:nccl", SECOND_GPU, torch.device("cpu"), []),
    ],
)
def test_collectives_use_the_groups_device(monkeypatch, backends, bound, wanted, selected):
    group, used, current = SimpleNamespace(bound_device_id=bound), [], []

    @contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(
        torch, "zeros", lambda n, dtype, device: used.append(device) or torch.ones(n)
    )
    stand_ins = {
        "get_backend_config": lambda _: backends,
        "get_world_size": lambda _: 2,
        "get_rank": lambda _: 0,
        "get_global_rank": lambda _, rank: rank,
        "all_reduce": lambda *_, group: None,
        "send_object_list": lambda *given: used.append(given[-1]),
        "all_gather_object": lambda *_: used.append([*current]),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(dist, name, stand_in)
    equal_steps.from_each_rank(1, group)
    equal_steps.exchanged(["a", "b"], [2, 0], group)
    equal_steps.gathered("state", group)
    assert used == [wanted, wanted, selected]
