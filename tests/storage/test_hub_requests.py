"""`hf://` URLs against a loopback Hub: what they cost in requests, and what they keep secret."""

import io
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from hub_server import STRANGER, TOKEN, hub_server, next_run, offline
from shardpipes.storage import progress, rate_limits, retries
from shardpipes.storage.cache import cache_root
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store

URL = "hf://datasets/me/data"


@pytest.fixture
def hub():
    with hub_server() as hub:
        yield hub


@pytest.fixture
def waits(hub, monkeypatch):
    """The pauses of the retries, which take no time and start the Hub's quotas again."""

    class Clock(list):
        def sleep(self, seconds):
            self.append(seconds)
            hub.restart_quotas()

        def monotonic(self):
            return time.monotonic() + sum(self)

    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(rate_limits, "time", clock)
    monkeypatch.setattr(rate_limits, "_resets", {})
    return clock


def paths(location):
    return [file.url.removeprefix(URL) for file in expand(URL + location)]


def parquet(values, **options):
    pq.write_table(pa.table({"id": values}), out := io.BytesIO(), **options)
    return out.getvalue()


def test_folders_globs_and_lists_name_the_files_that_they_name_on_disk(hub, tmp_path):
    names = ["top.txt", "a/1.txt", "a/2 #%.txt", "a/b/3.txt", "a0/4.txt", "a/.hidden", "c.d/plain"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    hub.commit("me/data", tmp_path)
    patterns = ["", "/", "/a", "/a/", "/*.txt", "/a*", "/*/", "/**", "/**/*.txt", "/a/?.txt"]
    for pattern in (*patterns, "/c.d", "/c.d/plain", "/{a/1,top}.txt", "/a/[12]*", "/*/b"):
        local = [file.url.removeprefix(str(tmp_path)) for file in expand(f"{tmp_path}{pattern}")]
        assert paths(pattern) == local, pattern
    assert list(sp.read_lines(f"{URL}/a/*.txt")) == names[1:3]


@pytest.mark.parametrize("form", ["folder", "list", "one by one"])
def test_files_in_many_folders_take_a_few_api_calls(hub, form):
    files = {f"train/{number}/part.txt": f"line {number}" for number in range(60)}
    hub.commit("me/data", files)
    urls = [f"{URL}/{path}" for path in files]
    given = {"folder": [f"{URL}/train"], "list": [urls], "one by one": urls}[form]
    assert sorted(line for one in given for line in sp.read_lines(one)) == sorted(files.values())
    assert hub.count("api") <= 5
    assert len(files) == hub.count("resolve")


def test_one_folder_of_a_large_repository_is_listed_alone(hub):
    hub.page = 10
    hub.commit("me/data", {"en/a.txt": "a"} | {f"de/{number}.txt": "b" for number in range(100)})
    assert paths("/en") == paths("/en/*.txt") == paths("/en/a.txt") == ["/en/a.txt"]
    assert hub.count("api") == 2
    assert len(paths("/de")) == 100


def test_all_ranges_of_a_file_share_one_link_until_it_expires(hub):
    hub.commit("me/data", {"a.bin": (content := bytes(range(256)))})
    [file], store = expand(f"{URL}/a.bin"), Store(cache_limit=0)
    for resolves in (1, 2):
        assert [store.fetch(file, at, at + 9) for at in (3, 50, 99)] == [
            content[at : at + 9] for at in (3, 50, 99)
        ]
        assert hub.count("resolve") == resolves
        hub.expire()
    assert store.open(file).read() == content
    assert hub.count("cdn", 403) == 2


def test_a_pipe_reads_on_from_its_commit_and_a_later_run_fetches_only_what_changed(hub):
    hub.commit("me/data", {"a.txt": "old", "b.txt": "same"})
    pipe = sp.read_lines(f"{URL}/*.txt")
    commit = hub.commit("me/data", {"a.txt": "new"})
    assert list(pipe) == list(sp.read_lines(f"{URL}/*.txt")) == ["old", "same"]
    hub.reset()
    assert list(sp.read_lines(f"{URL}@{commit}/*.txt")) == ["new", "same"]
    next_run()
    assert list(sp.read_lines(f"{URL}/*.txt")) == ["new", "same"]
    assert hub.count("resolve") == 1


def test_a_process_finds_a_file_that_it_has_uploaded_since(hub):
    hub.commit("me/data", {"a.txt": "a"})
    assert paths("/a.txt")
    hub.commit("me/data", {"b.txt": "b"})
    assert list(sp.read_lines(f"{URL}/b.txt")) == ["b"]


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "refs/convert/parquet", "a%2Fb"])
def test_revisions(hub, revision):
    hub.commit("me/data", {"a.txt": "main"})
    hub.commit("me/data", {"a.txt": "other"}, ref=revision.replace("%2F", "/"))
    assert list(sp.read_lines(f"{URL}@{revision}/a.txt")) == ["other"]


@pytest.mark.parametrize("cause", ["offline", "down"])
def test_a_second_run_needs_no_hub(hub, cause, waits):
    files = {f"{at}.parquet": parquet(range(at, at + 30_000), row_group_size=9999) for at in (0, 1)}
    hub.commit("me/data", files | {"a.txt": "a\nb"})

    def run(state=None):
        loader = sp.DataLoader(sp.read_parquet(f"{URL}/*.parquet"), batch_size=20_000)
        loader.load_state_dict(state or loader.state_dict())
        rows = [batch["id"].sum().item() for batch in loader]
        return rows, list(sp.read_lines(f"{URL}/a.txt")), loader.state_dict()

    *first, state = run()
    assert hub.count("resolve") == 3
    next_run()
    hub.down = True
    with offline(cause == "offline"):
        assert list(run(state)[:2]) == first


@pytest.mark.exhaustive
def test_a_new_interpreter_with_a_spawned_worker_reads_offline_too(hub, tmp_path, monkeypatch):
    hub.commit("me/data", {"a.txt": "a", "b.log": "b"})
    hub.repos["me/data"].private = True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (script := tmp_path / "train.py").write_text(
        "import shardpipes as sp\n"
        "if __name__ == '__main__':\n"
        f"    pipe = sp.read_lines('{URL}/*').sharding_filter()\n"
        "    print(*sp.DataLoader(pipe, None, num_workers=1, multiprocessing_context='spawn'))\n"
    )
    pipe = sp.read_lines(f"{URL}/*").sharding_filter()
    assert [*sp.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")] == [*"ab"]
    with offline():
        assert subprocess.check_output([sys.executable, script], text=True) == "a b\n"
    assert (hub.count("api"), hub.count("resolve")) == (2, 2)


def test_offline_says_what_the_cache_lacks(hub):
    hub.commit("me/data", {"a.txt": "a"})
    pipe = sp.read_lines(f"{URL}/a.txt")
    hub.reset()
    with offline():
        for read in (lambda: list(pipe), lambda: expand("hf://datasets/me/other/a.txt")):
            with pytest.raises(sp.DataError, match="HF_HUB_OFFLINE is set, and the cache lacks"):
                read()
    assert not hub.calls


def test_a_damaged_or_unwritable_cache_only_costs_requests(hub, tmp_path, monkeypatch):
    hub.commit("me/data", {"a.txt": "a"})
    assert paths("") == ["/a.txt"]
    for path in filter(Path.is_file, (cache_root() / "hub").rglob("*")):
        path.write_text('{"a.t')
    next_run()
    assert paths("") == ["/a.txt"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDPIPES_CACHE", str(tmp_path / "file"))
    assert list(sp.read_lines(URL, cache_limit=0)) == ["a"]


def test_a_used_up_quota_is_waited_for_and_not_asked_again(hub, waits):
    hub.window, hub.quotas["resolve"] = 10, 3  # That is longer than retry_seconds in the tests.
    hub.commit("me/data", {f"{number}.txt": str(number) for number in range(8)})
    assert list(sp.read_lines(URL, cache_limit=0)) == list("01234567")
    assert hub.count(status=429) == 0
    assert len(waits) == 2
    assert all(0 < seconds <= 12 for seconds in waits)


def test_a_quota_that_others_have_used_up_is_waited_for_with_a_warning(hub, waits, monkeypatch):
    monkeypatch.setattr(retries, "_warned", {})
    hub.commit("me/data", {"a.txt": "old"})
    assert paths("") == ["/a.txt"]
    hub.commit("me/data", {"a.txt": "new"})
    next_run()
    hub.quotas["api"] = 2
    with pytest.warns(sp.ShardpipesWarning, match=r"rate limit is reached; trying again in \d+ s"):
        assert list(sp.read_lines(URL)) == ["new"]
    assert hub.count(status=429) == len(waits) == 1
    hub.window, hub.quotas["api"] = 1, 0
    with pytest.raises(sp.DataError, match=r"rate limit is reached.*after each of 12 waits"):
        expand("hf://datasets/me/other")


@pytest.mark.parametrize(
    ("location", "token", "message"),
    [
        ("me/none/a.bin", None, "no dataset repository me/none, or it is private.*HF_TOKEN"),
        ("me/private/a.bin", STRANGER, "me/private, or it is private"),
        ("me/gated/a.bin", None, "gated; ask for access.*HF_TOKEN"),
        ("me/gated/a.bin", STRANGER, "gated; ask for access on its page on the Hub$"),
        ("me/gated/a.bin", "hf_dummyRevoked", "does not accept the token"),
        ("me/gated/a.bin", "hf_dummyWith\nNewline", "can't read"),
        ("me/gated@v9/a.bin", TOKEN, "no revision 'v9'"),
        ("me/gated/b.bin", TOKEN, "b.bin: FileNotFoundError.*no such file"),
        ("me/gated/none/*.bin", TOKEN, "no file matches"),
    ],
)
def test_refusals_say_what_to_do_and_show_no_token(hub, location, token, message, waits):
    for kind in ("gated", "private"):
        hub.commit(f"me/{kind}", {"a.bin": "a"})
        setattr(hub.repos[f"me/{kind}"], kind, True)
    with pytest.raises(sp.DataError, match=message) as caught:
        list(sp.read_lines(f"hf://datasets/{location}", storage_options={"token": token}))
    assert "hf_dummy" not in str(caught.getrepr(style="native", chain=True)).split("DataError")[-1]


@pytest.mark.parametrize("given", ["option", "environment"])
def test_the_token_goes_to_the_hub_alone(hub, given, monkeypatch):
    hub.commit("me/data", {"a.parquet": parquet(range(50_000)), "a.npy": b"", "b.tsv": "a\n1"})
    np.save(tokens := io.BytesIO(), np.arange(9, dtype=np.uint16))
    hub.commit("me/data", {"a.npy": tokens.getvalue()})
    hub.repos["me/data"].private = True
    options = {"storage_options": {"token": TOKEN} if given == "option" else None}
    monkeypatch.setenv("HF_TOKEN", TOKEN if given == "environment" else "")
    pipes = [
        sp.read_parquet(f"{URL}/a.parquet", **options),
        sp.read_csv(f"{URL}/b.tsv", **options),
        sp.read_tokens(f"{URL}/a.npy", 3, **options),
    ]
    for pipe in pipes:
        assert list(loader := sp.DataLoader(pipe, batch_size=25_000))
        assert "me/data" in str(state := loader.state_dict())
        assert TOKEN not in f"{state} {pipe!r} {pipe._graph!r} {pipe.explain()}"
    assert {(call.kind, call.token) for call in hub.calls} == {
        *(("api", TOKEN), ("resolve", TOKEN), ("cdn", None))
    }
    for path in filter(Path.is_file, cache_root().rglob("*")):
        assert TOKEN.encode() not in path.read_bytes() + bytes(path)
        assert b"Signature" not in path.read_bytes() or not path.stat().st_mode & 0o077


class Terminal(io.StringIO):
    """Standard error, as a terminal or not."""

    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_slow_listing_and_counting_show_progress_on_a_terminal(
    hub, monkeypatch, is_terminal, is_slow
):
    hub.page = 2
    hub.commit("me/data", {f"{number}.parquet": parquet([number]) for number in range(3)})
    monkeypatch.setattr(sys, "stderr", screen := Terminal(is_terminal))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0 if is_slow else 600)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.01)

    def hold(call):
        """Keep back the second page, and the last footer, until the bar shows the others."""
        awaited = "listing: 2" if hub.count("api") == 3 == len(hub.calls) else ""
        awaited = "2/3" if call.path.endswith("2.parquet") else awaited
        for _ in range(2000 if is_terminal and is_slow else 0):
            if awaited not in screen.getvalue():
                time.sleep(0.01)

    hub.after = hold
    assert len(sp.read_parquet(URL)) == 3
    shown = [text in screen.getvalue() for text in ("listing: 2", "counting", "2/3")]
    assert all(shown) if is_terminal and is_slow else not screen.getvalue()
