"""Many sources whose files lie in one folder, and so share a folder of the cache."""

import shardpipes as sp
from shardpipes.index import packs


def test_each_source_maps_only_its_own_pack(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE", str(tmp_path / "cache"))
    paths = [tmp_path / f"{number}.jsonl" for number in range(6)]
    for number, path in enumerate(paths):
        path.write_text(f"{number}\n")
        assert len(sp.read_jsonl(path)) == 1
    opened, mapped = [], packs.mapped
    monkeypatch.setattr(packs, "mapped", lambda path: opened.append(path) or mapped(path))
    assert [list(sp.read_jsonl(path).shuffle()) for path in paths] == [[n] for n in range(6)]
    assert len(opened) == len(set(opened)) == 6

    paths[0].write_text("7\n8\n")
    assert sorted(sp.read_jsonl(paths[0]).shuffle()) == [7, 8]
    assert len(list((tmp_path / "cache").rglob("*.idx"))) == 6  # The outdated pack is gone.
