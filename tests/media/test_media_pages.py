"""The scripts of docs/images.md and docs/speech.md, stopped on 2 ranks and resumed on 3."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardpipes as sp
from helpers import run_ranks

DOCS = Path(__file__).parents[2] / "docs"


class Stopped(Exception):
    """Ends a script between two steps."""


def run_page(page, ids_of, monkeypatch):
    """Return how often each id was trained on in each epoch, and the last validation counts."""
    text = (DOCS / page).read_text()
    script = re.search(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]
    exec(re.search(r"^## Try it\n.*?^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1], {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.optim.Adam([torch.zeros(1)])  # Its slow imports are then done once, before the forks.

    def run(stop):
        torch.manual_seed(0)
        names, seen = {"__name__": "__main__"}, []

        def zero_grad(_):  # The scripts call it once a step, and save after an epoch's first.
            if stop and (names["epoch"], names["step"]) == (2, 1):
                raise Stopped
            seen.extend((names["epoch"], one) for one in ids_of(names))

        with pytest.MonkeyPatch.context() as patch, suppress(Stopped):
            patch.setattr(torch.optim.Adam, "zero_grad", zero_grad)
            patch.setattr(dist, "init_process_group", lambda: None)  # run_ranks has made one
            patch.setattr(dist, "destroy_process_group", lambda: None)
            exec(script, names)
        return seen, names.get("counts")

    before, after = run_ranks(2, lambda _: run(True)), run_ranks(3, lambda _: run(False))
    assert all(seen for seen, _ in after)
    return Counter(one for seen, _ in before + after for one in seen), after[0][1]


def test_the_images_page_resumes_on_three_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen, counts = run_page("images.md", lambda names: names["labels"].tolist(), monkeypatch)
    train, valid = sp.datasets.ImageFolder("photos").random_split([0.9, 0.1], seed=0, key="record")
    assert seen == Counter((epoch, label) for _, label in train for epoch in range(3))
    assert counts[0] == counts[1] == len(valid) > 0


def test_the_images_page_balances_the_training_subset(tmp_path):
    for n in range(100):
        (folder := tmp_path / "photos" / "ab"[n >= 85]).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.pgm").write_bytes(b"P5 4 4 255 " + bytes([n] * 16))
    photos = sp.datasets.ImageFolder(
        tmp_path / "photos", image_size=2, crop="random", on_error="skip"
    )
    train, valid = photos.random_split([0.9, 0.1], seed=0, key="record")
    names = {"torch": torch, "photos": photos, "train": train}
    exec(
        re.findall(
            r"^```py\n(.*?)^```", (DOCS / "images.md").read_text(), re.DOTALL | re.MULTILINE
        )[1],
        names,
    )
    drawn = [int(image.max()) for image, _ in names["train"]]
    assert len(drawn) == 100
    assert 35 < sum(n >= 85 for n in drawn) < 65
    assert {int(image.max()) for image, _ in valid}.isdisjoint(drawn)


def test_the_speech_page_resumes_on_three_ranks(tmp_path, monkeypatch):
    def texts(names):
        waveforms, texts = names["waveforms"], names["batch"]["text"]
        assert waveforms.shape[1] == 1
        assert waveforms.numel() <= 60 * 16_000
        assert names["lengths"].tolist() == [16_000 + 800 * int(text) for text in texts]
        return texts

    monkeypatch.chdir(tmp_path)
    seen, _ = run_page("speech.md", texts, monkeypatch)
    assert seen == Counter((epoch, str(n)) for epoch in range(3) for n in range(100))
