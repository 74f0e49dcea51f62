"""The lines of docs/speech.md that drop long utterances and hold out speakers."""

import json
import re
from itertools import chain
from pathlib import Path

import shardpipes as sp

PAGE = Path(__file__).parents[2] / "docs" / "speech.md"


def test_both_subsets_can_be_batched_and_share_no_speaker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"id": n, "duration": 1 + n % 25, "speaker": n // 5} for n in range(300)]
    Path("manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    names = {"sp": sp}
    exec(re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1], names)
    train, valid = (
        list(chain(*names[name].sharding_filter().batch_by("duration", 60)))
        for name in ("rows", "valid")
    )
    short = [row["id"] for row in rows if row["duration"] <= 20]
    assert sorted(row["id"] for row in train + valid) == short
    assert valid
    assert not {row["speaker"] for row in train} & {row["speaker"] for row in valid}
