"""Stored states of formats 2 and 3, for the pipes on which those formats differ.

Each record has a state, and a summary of what the run that saved it went on to deliver.
"""

import json
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
from resume_pipes import buckets, cycled_mix, loaders, scheduled_mix

import shardpipes as sp
from file_helpers import write_shards

FIXTURES = Path(__file__).parents[1] / "fixtures"


def pipes(folder):
    def files(shard):
        if not (folder / "data").exists():  # The last file is too large to be sampled whole.
            write_shards(folder / "data", [2] * 255 + [12_000], "txt")
            (folder / "data/shard-255.txt").write_text("".join(f"{n:9}\n" for n in range(12_000)))
        return shard(sp.read_lines(folder / "data")).header(20)

    return {
        "cycled_mix": cycled_mix,
        "scheduled_mix": scheduled_mix,
        "buckets": buckets,
        "few_buckets": partial(buckets, size=5, batch_size=1),
        "files": files,
    }


def summary(loaders):
    """A hash of what the ranks have left of this epoch, and of what their mix has given by then."""
    rest = [(list(loader), loader.stats()["sources"]) for loader in loaders]
    return zlib.crc32(json.dumps(rest).encode())


def records(format):
    return json.loads((FIXTURES / f"state_format_{format}.json").read_text())


@pytest.mark.filterwarnings("ignore:shardpipes. the ranks are uneven")
@pytest.mark.parametrize("format", [2, 3])
def test_each_state_gives_its_rest_also_if_it_is_saved_again(format, tmp_path):
    for name, state, rest in records(format)["states"]:
        assert state["format"] == format
        team = loaders(pipes(tmp_path)[name], state["ranks"], state)
        again = loaders(pipes(tmp_path)[name], state["ranks"], team[0].state_dict())
        assert (summary(team), summary(again)) == (rest, rest), name


def test_a_cycle_over_a_scheduled_mix_that_was_saved_in_format_2_does_not_hang():
    [loader] = loaders(lambda shard: scheduled_mix(shard).cycle(), state=records(2)["cycle"])
    assert len(list(islice(loader, 20_000))) == 20_000
