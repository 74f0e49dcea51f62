"""`shardpipes demo`, and its run that resumes from rank 0's file on any ranks after a kill."""

import random
import re
import shutil
import sys
from collections import Counter

import pytest

from helpers import forked_torchrun, run, run_forked_torchrun
from shardpipes.cli import main
from shardpipes.demo import pretrain, recovery
from shardpipes.demo.corpus import write_corpus
from shardpipes.demo.pretrain import Trained, saved_step


def test_the_demo_trains_and_survives_a_kill(tmp_path):
    output = run([sys.executable, "-m", "shardpipes", "demo"], cwd=tmp_path)
    assert output.count("samples per rank [719, 719], lost 0, duplicated 0, order changed") == 7
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 90
    tokens = len(write_corpus(tmp_path))
    assert re.search(r"killed with SIGKILL, steps per rank \[(\d+), \1, \1\]", output)
    assert re.search(r"rank 0's file, steps per rank \[(\d+), \1\]", output)
    assert f"trained on {tokens:,} tokens: lost 0, duplicated 0" in output


def test_a_run_that_is_killed_on_3_ranks_resumes_on_1_2_and_5(tmp_path):
    (killed := tmp_path / "killed").mkdir()
    expected = Counter(write_corpus(killed))
    fatal_step = random.Random(22).choice(recovery.fatal_steps(expected.total(), 3))
    with forked_torchrun(3, pretrain.__file__, killed, fatal_step) as launcher:
        launcher.join(240)
    assert launcher.exitcode == 1
    step = saved_step(killed)
    assert step == fatal_step - 1
    before = Trained.read(killed, 3, 0, keep=step)
    assert before.steps == [fatal_step] * 3

    for ranks in (1, 2, 5):
        folder = shutil.copytree(killed, tmp_path / str(ranks))
        run_forked_torchrun(ranks, pretrain.__file__, folder)
        after = Trained.read(folder, ranks, step)
        assert after.steps == [saved_step(folder) - step] * ranks
        assert before.tokens + after.tokens == expected


@pytest.mark.parametrize(
    ("miscount", "report"),
    [
        (lambda tokens: [*tokens, -1], "lost 1, duplicated 0"),
        (lambda tokens: tokens[1:], "lost 0, duplicated 1"),
    ],
)
def test_the_demo_fails_if_a_token_is_lost_or_repeated(miscount, report, monkeypatch, capsys):
    monkeypatch.setattr("shardpipes.commands.demo.launch", lambda epochs: 0)
    monkeypatch.setattr(recovery, "write_corpus", lambda folder: miscount(write_corpus(folder)))
    assert main(["demo"]) == 1
    assert report in capsys.readouterr().out
