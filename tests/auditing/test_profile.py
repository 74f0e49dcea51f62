"""`sp.profile`. A sleep stands for work, and is never shorter than asked."""

import os
import time
from itertools import islice

import pytest

import shardpipes as sp
from helpers import flat


def slow_decode(number):
    time.sleep(0.004)
    return number + int(os.environ.get("OFFSET", 0))


def pipe():
    return sp.source(range(200)).shuffle().sharding_filter().map(abs).map(slow_decode)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}, {"lanes": 3}],
)
def test_it_names_the_slow_function_and_leaves_the_loader_alone(options):
    loader, unbroken = (sp.DataLoader(pipe().filter(bool).map(abs), 4, **options) for _ in range(2))
    batches = iter(loader)
    seen = list(islice(batches, 3))
    report = sp.profile(sp.fullsync(loader), steps=5)
    slowest = max(report.stage_seconds, key=report.stage_seconds.get)
    assert slowest.endswith(". map(slow_decode)")
    assert report.stage_seconds[slowest] >= 0.016
    assert (report.hand_over_seconds > 0) == (options == {"num_workers": 2})
    assert "map(slow_decode) takes" in repr(report)
    assert flat(seen + list(islice(batches, 3))) == flat(list(islice(unbroken, 6)))


def test_it_knows_the_waiting_share_only_from_a_loop():
    loader = sp.DataLoader(range(9), 3)
    assert sp.profile(loader).waiting_share is None
    for _ in loader:
        time.sleep(0.3)
    assert sp.profile(loader).advice == [
        "The loader keeps up, so a faster one would not shorten a step."
    ]


def test_it_sees_a_costly_hand_over_in_a_worker_that_was_set_up():
    words = [str(number) for number in range(50_000)]
    loader = sp.DataLoader(
        sp.source(range(9)).map(lambda _: os.environ["BEGAN"] and words),
        None,
        num_workers=1,
        collate_fn=lambda batch: batch,
        worker_init_fn=lambda _: os.environ.update(BEGAN="yes"),
    )
    assert "hand-over" in sp.profile(loader).advice[0]


def test_what_it_cannot_profile_is_refused():
    with pytest.raises(TypeError, match=r"takes an sp\.DataLoader"):
        sp.profile(pipe())
    with pytest.raises(ValueError, match="nothing to profile"):
        sp.profile(sp.DataLoader([], 2))
