"""A state is refused by files that have its names and sizes, but other content."""

import os
import shutil
import time

import numpy as np
import pytest

import shardpipes as sp
from file_helpers import READERS, WRITERS, write_shards
from servers import http_server
from shardpipes.datapipes.iter import FileLister, IterableWrapper
from shardpipes.state import content

OTHER_CONTENT = "other content or another order"


def loader(pipe):
    return sp.DataLoader(pipe.shuffle(), 4, collate_fn=list)


def saved(pipe):
    """A state after one batch, and the batches that follow it."""
    batches = iter(first := loader(pipe))
    next(batches)
    return first.state_dict(), list(batches)


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def write(path, ids, kind="jsonl"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(WRITERS[kind](list(ids)))
    return path


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("kind", READERS)
def test_two_records_that_changed_places(tmp_path, kind, counted):
    def pipe():
        records = READERS[kind](tmp_path / f"x.{kind}")
        return records if counted else records.filter(bool)

    ids = list(range(1000, 1200))
    size = write(tmp_path / f"x.{kind}", ids, kind).stat().st_size
    state, _ = saved(pipe())
    ids[70], ids[71] = ids[71], ids[70]
    assert write(tmp_path / f"x.{kind}", ids, kind).stat().st_size == size
    with pytest.raises(sp.StateError, match=OTHER_CONTENT):
        loader(pipe()).load_state_dict(state)


@pytest.mark.parametrize("remote", [False, True])
def test_swapped_files_of_one_name(tmp_path, remote):
    paths = [write(tmp_path / f"{n}/x.jsonl", range(100 * n, 100 * n + 100)) for n in (1, 2)]
    with http_server(tmp_path) as server:
        urls = [f"{server.url}/{n}/x.jsonl" for n in (1, 2)] if remote else paths
        state, _ = saved(sp.read_jsonl(urls))
        swap(*paths)
        for path in paths:
            os.utime(path, (1, 1))
        with pytest.raises(sp.StateError, match=OTHER_CONTENT):
            loader(sp.read_jsonl(urls)).load_state_dict(state)


def test_a_copy_loads_wherever_it_is(tmp_path):
    folder = write_shards(tmp_path / "data", [3000] * 6, "jsonl", ".gz")
    state, rest = saved(sp.read_jsonl(folder))
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    with http_server(tmp_path) as server:
        for paths in (tmp_path / "copy", server.url + "/copy/shard-{000..005}.jsonl.gz"):
            (resumed := loader(sp.read_jsonl(paths))).load_state_dict(state)
            assert list(resumed) == rest
            loader(sp.read_jsonl(folder)).load_state_dict(saved(sp.read_jsonl(paths))[0])


def test_a_state_is_saved_although_a_file_is_gone(tmp_path):
    batches = iter(first := loader(sp.read_jsonl(write(tmp_path / "x.jsonl", range(20)))))
    next(batches)
    rest = list(loader(sp.read_jsonl(tmp_path / "x.jsonl")))[1:]
    (tmp_path / "x.jsonl").rename(tmp_path / "moved")
    state = first.state_dict()
    (resumed := loader(sp.read_jsonl(write(tmp_path / "x.jsonl", range(20))))).load_state_dict(
        state
    )
    assert list(resumed) == rest


def test_as_dataset_checks_them_too(tmp_path):
    path = write(tmp_path / "x.jsonl", range(10, 30))
    state = sp.read_jsonl(path).as_dataset().state_dict()
    with pytest.raises(sp.StateError, match=OTHER_CONTENT):
        sp.read_jsonl(write(path, range(29, 9, -1))).as_dataset().load_state_dict(state)


def test_allow_changes_takes_other_content_only_between_epochs(tmp_path):
    def mixed():
        inputs = {name: sp.read_jsonl(tmp_path / name) for name in "ab"}
        return sp.DataLoader(sp.mix(inputs, {"a": 1, "b": 1}), 4, collate_fn=list)

    write(tmp_path / "a/x.jsonl", range(10, 30))
    write(tmp_path / "b/x.jsonl", range(30, 50))
    batches = iter(first := mixed())
    next(batches)
    mid_epoch, _, after = first.state_dict(), list(batches), first.state_dict()
    write(tmp_path / "b/x.jsonl", range(49, 29, -1))
    with pytest.raises(sp.StateError, match="input 'b'"):
        mixed().load_state_dict(mid_epoch, allow_changes=True)
    with pytest.warns(sp.ShardpipesWarning, match="other content"):
        (resumed := mixed()).load_state_dict(after, allow_changes=True)
    assert (resumed.epoch, len(resumed)) == (1, 10)


def test_saving_downloads_nothing_from_a_server_without_ranges(tmp_path, monkeypatch):
    write(tmp_path / "data/x.jsonl", range(5000))
    monkeypatch.setenv("SHARDPIPES_CACHE", str(tmp_path / "cache"))
    with http_server(tmp_path / "data", ranges=False) as server:
        state = loader(sp.read_jsonl(f"{server.url}/x.jsonl")).state_dict()
    assert '"files"' not in state["rank_0"]
    assert [path for path in (tmp_path / "cache/remote").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    "lines_of",
    [
        lambda paths: FileLister(paths[0].parents[1], recursive=True).open_files().readlines(),
        lambda paths: IterableWrapper(list(map(str, paths))).open_files().readlines(),
        lambda paths: sp.source(paths).apply(
            lambda paths: (line for path in paths for line in path.read_text().splitlines())
        ),
        lambda paths: sp.source(paths).flatmap(lambda path: path.read_text().splitlines()),
    ],
)
def test_files_that_a_pipe_of_paths_expands(tmp_path, lines_of):
    paths = [write(tmp_path / f"{n}/x.jsonl", range(100 * n, 100 * n + 100)) for n in (1, 2)]
    state, rest = saved(lines_of(paths))
    (resumed := loader(lines_of(paths))).load_state_dict(state)
    assert list(resumed) == rest
    swap(*paths)
    with pytest.raises(sp.StateError, match=OTHER_CONTENT):
        loader(lines_of(paths)).load_state_dict(state)


def test_a_file_that_is_one_sample_may_be_edited(tmp_path):
    paths = [write(tmp_path / f"{n}.jsonl", [n]) for n in range(9)]
    state, rest = saved(sp.source(paths).filter(bool))
    write(paths[0], [1, 2])
    (resumed := loader(sp.source(paths).filter(bool))).load_state_dict(state)
    assert list(resumed) == rest


def test_tokens_that_changed_places(tmp_path):
    tokens = np.arange(40_000, dtype=np.uint16)
    np.save(tmp_path / "x.npy", tokens)
    state, _ = saved(sp.read_tokens(tmp_path / "x.npy", 100))
    tokens[20_000:20_200] = tokens[20_000:20_200][::-1]
    np.save(tmp_path / "x.npy", tokens)
    with pytest.raises(sp.StateError, match=OTHER_CONTENT):
        loader(sp.read_tokens(tmp_path / "x.npy", 100)).load_state_dict(state)


def test_a_server_that_is_down_does_not_hold_up_a_state(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_WAIT_SECONDS", 0.05)
    sp.configure(retry_seconds=600)
    write(tmp_path / "x.jsonl", range(20))
    with http_server(tmp_path) as server:
        remote = loader(sp.read_jsonl(f"{server.url}/x.jsonl"))
        server.failures = 10**6
        assert '"files"' not in remote.state_dict()["rank_0"]
        server.failures = 0
        while '"files"' not in remote.state_dict()["rank_0"]:  # A later state has the sample.
            time.sleep(0.02)


def lines(paths):
    return sp.source(paths).flatmap(lambda path: path.read_text().splitlines())


def test_listed_files_that_are_made_anew_between_epochs_are_sampled_anew(tmp_path):
    pipe = lines([path := write(tmp_path / "x.jsonl", range(20))])
    old, _ = saved(pipe)
    write(path, range(30))
    state, rest = saved(pipe)
    (resumed := loader(lines([path]))).load_state_dict(state)
    assert list(resumed) == rest
    with pytest.raises(sp.StateError, match=OTHER_CONTENT):
        loader(pipe).load_state_dict(old)


def test_a_source_without_a_sample_is_no_reason_to_refuse(tmp_path):
    def both():
        return lines([tmp_path / "cached"]).concat(sp.read_lines(tmp_path / "x.jsonl"))

    write(tmp_path / "x.jsonl", range(20))
    state = loader(both()).state_dict()
    write(tmp_path / "cached", range(9))
    (resumed := loader(both())).load_state_dict(state)
    assert sum(map(len, resumed)) == 29


def test_local_files_beside_remote_ones_get_the_large_sample(tmp_path):
    folder = write_shards(tmp_path / "local", [2] * 10)
    write(tmp_path / "x.jsonl", range(20))
    with http_server(tmp_path) as server:

        def both():
            return loader(sp.read_jsonl(folder).concat(sp.read_jsonl(f"{server.url}/x.jsonl")))

        state = both().state_dict()
        write(folder / "shard-001.jsonl", [3, 2])
        with pytest.raises(sp.StateError, match=OTHER_CONTENT):
            both().load_state_dict(state)
