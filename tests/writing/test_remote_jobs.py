"""`sp.write` and `shardpipes index` on S3, and on a file system where nothing is atomic."""

import json
import multiprocessing
import os
import signal
import tempfile
import traceback
from itertools import count
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from writing_helpers import SUFFIXES, contents, numbers, reader, row, rows

import shardpipes as sp
from helpers import run_ranks
from servers import s3_server
from shardpipes.cli import main
from shardpipes.storage import remote_output
from shardpipes.storage.filesystems import connect

FORK = multiprocessing.get_context("fork")
SAMPLES = 60


class Fragile(fsspec.AbstractFileSystem):
    """Local files that are written and copied in two halves, and that can't be renamed.

    `before_change` is called before each step that another process could see.
    """

    protocol, root_marker, cachable = "fragile", "/", False
    before_change = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + super()._strip_protocol(path).partition("/")[2]  # after the host

    def ls(self, path, detail=True, **options):
        return LocalFileSystem().ls(self._strip_protocol(path), detail)

    def info(self, path, **options):
        return LocalFileSystem().info(self._strip_protocol(path))

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def _open(self, path, mode="rb", **options):
        return open(path, mode) if mode == "rb" else Upload(self, path, mode)

    def pipe_file(self, path, value, **options):
        self.before_change(path)
        with open(path, "wb", buffering=0) as file:
            file.write(value[: len(value) // 2])
            self.before_change(path)
            file.write(value[len(value) // 2 :])

    def cp_file(self, source, target, **options):
        self.pipe_file(target, Path(source).read_bytes())

    def rm_file(self, path):
        if os.path.exists(path):
            self.before_change(path)
        os.remove(path)


class Upload(fsspec.spec.AbstractBufferedFile):
    """A file of `Fragile` that is open for writing."""

    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


fsspec.register_implementation("fragile", Fragile, clobber=True)


@pytest.fixture
def fragile(tmp_path):
    return f"fragile://host{tmp_path}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for all tests, as each new client of S3 takes long to make."""
    with s3_server(tmp_path_factory.mktemp("empty")) as served:
        yield served


@pytest.fixture
def s3(server):
    yield server
    server.failures = 0
    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].buckets["bucket"].keys.clear()


@pytest.fixture(params=["s3", "fragile"])
def url(request):
    found = request.getfixturevalue(request.param)
    return getattr(found, "url", found)


def job(folder, suffix=".jsonl.gz", workers=0, make=row, **options):
    pipe, most = sp.source(range(SAMPLES)).shuffle().map(make), 2500
    most = {".tar": 60_000, ".jsonl": 4000, ".parquet": 5000}.get(suffix, most)
    return sp.write(
        pipe, f"{folder}/{{:03}}{suffix}", max_bytes=most, num_workers=workers, **options
    )


def stored(url):
    """Return the content of each file below `url`, by its path from there."""
    system, path = connect(url, {})
    system.invalidate_cache()
    return {name[len(path) + 1 :]: system.cat_file(name) for name in system.find(path)}


def shards(url):
    return {name: data for name, data in stored(url).items() if name[0] != "."}


def is_killed(body, point):
    """Run `body` as on another machine, and kill it before its change number `point`."""

    def run():
        calls, own = count(), os.getpid()

        def change(path):
            if os.getpid() == own and next(calls) == point:
                os.kill(own, signal.SIGKILL)

        import s3fs

        async def call(self, method, *arguments, original=s3fs.S3FileSystem._call_s3, **options):
            if method.startswith(("put", "copy", "delete", "complete")):
                change(method)
            return await original(self, method, *arguments, **options)

        Fragile.before_change, s3fs.S3FileSystem._call_s3 = staticmethod(change), call
        os.environ["SHARDPIPES_CACHE"] = cache
        body()

    with tempfile.TemporaryDirectory() as cache:
        process = FORK.Process(target=run)
        process.start()
        process.join()
        assert [path for path in Path(cache).rglob("*") if path.is_file()] == []
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


@pytest.fixture
def _with_brief_locks(monkeypatch):
    monkeypatch.setattr(remote_output, "_LOCK_SECONDS", 0)


@pytest.mark.parametrize(
    ("url", "suffixes"), [("fragile", SUFFIXES), ("s3", [".parquet"])], indirect=["url"]
)
def test_each_format_has_the_bytes_of_a_local_job(tmp_path, url, suffixes):
    def write(folder):
        for suffix in suffixes:
            paths = job(f"{folder}/{suffix[1:]}", suffix)
            assert sorted(numbers(paths, suffix)) == list(range(SAMPLES))
        documents = sp.source(range(50)).map(lambda n: [n] * n)
        sp.write(documents, f"{folder}/bin/{{}}.bin", dtype="uint16", max_bytes=2000)

    write(f"{url}/there")
    write(tmp_path / "here")
    for folder in (tmp_path / "here").iterdir():
        assert shards(f"{url}/there/{folder.name}") == contents(folder)
    left = {name.rpartition("/")[2] for name in stored(f"{url}/there") if "/." in name}
    assert left == {"job.json", "rank-0.json", "counts.json", "schema.arrow"}


@pytest.mark.usefixtures("_with_brief_locks")
@pytest.mark.parametrize(
    ("url", "suffix", "workers", "stride"),
    [("fragile", ".jsonl.gz", 0, 2), ("fragile", ".parquet", 2, 23), ("s3", ".jsonl.gz", 0, 7)],
    indirect=["url"],
)
def test_a_kill_at_any_change_ends_in_the_same_bytes(tmp_path, url, suffix, workers, stride):
    job(tmp_path / "unbroken", suffix, workers)
    whole = contents(tmp_path / "unbroken")
    assert len(whole) > 1
    for point in count(0, stride):
        folder = f"{url}/{point}"
        if not is_killed(lambda folder=folder: job(folder, suffix, workers), point):
            break
        try:
            samples = numbers(folder, suffix)
        except sp.DataError:
            pass
        else:
            assert sorted(samples) == list(range(SAMPLES))
        job(folder, suffix, workers)
        assert shards(folder) == whole
        assert sorted(numbers(folder, suffix)) == list(range(SAMPLES))
        assert not [name for name in stored(folder) if name.endswith((".draft", ".claim"))]
    assert point > 4 * len(whole)


@pytest.mark.usefixtures("_with_brief_locks")
def test_a_rerun_that_is_killed_too_loses_nothing(fragile):
    def body():
        job(fragile)

    assert is_killed(body, 20)
    kills = next(point for point in count(1) if not is_killed(body, point))
    assert kills > 10
    assert sorted(numbers(fragile, ".jsonl.gz")) == list(range(SAMPLES))


def test_a_glob_never_gives_a_damaged_sample_of_half_a_shard(tmp_path, fragile):
    for suffix in SUFFIXES:
        [path] = sp.write(rows(SAMPLES), f"{tmp_path}/{suffix[1:]}/{{}}{suffix}")
        os.truncate(path, os.path.getsize(path) // 2)
        with pytest.raises(sp.DataError):
            numbers(f"{fragile}/{suffix[1:]}/*{suffix}", suffix)


def test_objects_are_read_without_the_right_to_list_them(s3):
    system, path = connect(url := s3.url + "/a.jsonl", {})
    system.pipe_file(path, b"1\n")
    s3.failing, s3.failures, s3.failure = "list-type", 99, 403
    assert list(sp.read_jsonl(url)) == [1]
    assert s3.failures == 98


def test_real_ranks_fail_and_go_on_in_another_number(url):
    def failing(rank):
        made = count()

        def make(n):
            if rank and next(made) == 25:
                raise ZeroDivisionError
            return row(n)

        pipe = sp.source(range(SAMPLES)).map(make)
        try:
            return sp.write(pipe, url + "/out/{}.parquet", max_bytes=3500)
        except ZeroDivisionError:
            return None

    assert run_ranks(2, failing)[1] is None
    with pytest.raises(sp.DataError, match="has not finished"):
        sp.read_parquet(url + "/out")
    before = shards(url + "/out")
    paths = sp.write(rows(SAMPLES), url + "/out/{}.parquet", max_bytes=3500, num_workers=2)
    assert before.items() < shards(url + "/out").items()
    assert sorted(numbers(paths, ".parquet")) == list(range(SAMPLES))
    assert len(sp.read_parquet(url + "/out")) == SAMPLES


def test_shards_are_counted_where_they_were_written_and_not_in_a_remote_copy(tmp_path, url):
    paths = job(url + "/out")
    for choice in (paths, url + "/out", url + "/out/*.gz"):
        assert len(sp.read_jsonl(choice)) == SAMPLES
    assert len(sp.read_jsonl(paths[1])) == len(numbers(paths[1], ".jsonl"))
    for name, data in stored(url + "/out").items():
        (tmp_path / "down" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "down" / name).write_bytes(data)
    assert len(sp.read_jsonl(tmp_path / "down")) == SAMPLES
    job(tmp_path / "local")
    with pytest.raises(TypeError, match="no len"):
        len(sp.read_jsonl(f"fragile://host{tmp_path}/local"))


def test_a_lost_or_changed_shard_is_refused_and_deleting_all_starts_again(url):
    paths = job(folder := url + "/out")
    system, path = connect(paths[1], {})
    data, before = system.cat_file(path), stored(folder)
    assert job(folder) == paths
    assert stored(folder) == before
    system.pipe_file(path, data[:-1] + b"?")
    with pytest.raises(sp.DataError, match=r"001\.jsonl\.gz, which is now missing or changed"):
        job(folder)
    system.pipe_file(path, data[:-1])
    with pytest.raises(sp.DataError, match="bytes in place of"):
        sp.read_jsonl(folder)
    system.rm_file(path)
    with pytest.raises(sp.DataError, match="is missing"):
        sp.read_jsonl(folder)
    with pytest.raises(sp.DataError, match="another job"):
        sp.write(rows(3), folder + "/{:03}.jsonl.gz")
    for other in set(paths) - {paths[1]}:
        system.rm_file(connect(other, {})[1])
    assert numbers(sp.write(rows(3), folder + "/{:03}.jsonl.gz"), ".jsonl") == [0, 1, 2]


@pytest.mark.parametrize("is_same", [True, False])
def test_deleting_the_shards_of_a_killed_job_starts_again(tmp_path, fragile, is_same):
    assert is_killed(lambda: job(fragile), 25)
    for name in (names := contents(tmp_path)):
        (tmp_path / name).unlink()
    assert names
    paths = job(fragile) if is_same else sp.write(rows(SAMPLES), fragile + "/{:03}.jsonl.gz")
    assert sorted(numbers(paths, ".jsonl")) == list(range(SAMPLES))


@pytest.mark.usefixtures("_with_brief_locks")
@pytest.mark.parametrize("is_same", [True, False])
def test_a_second_job_at_any_moment_leaves_one_whole_output_or_an_error(
    fragile, monkeypatch, is_same
):
    """The first job stands still before one of its changes, while the second one runs."""

    def outcome(write):
        try:
            return bool(write())
        except sp.DataError:
            return False

    stopped = 0
    for point in count():
        folder, calls, second = f"{fragile}/{point}", count(), []

        def other(folder=folder):
            pattern = folder + "/{:03}.jsonl.gz"
            return job(folder) if is_same else sp.write(rows(9), pattern)

        def change(path, point=point, calls=calls, second=second, other=other):
            if next(calls) == point:
                second.append(outcome(other))

        monkeypatch.setattr(Fragile, "before_change", staticmethod(change))
        first = outcome(lambda folder=folder: job(folder))
        if not second:
            break
        stopped += not first
        assert first or second[0], point
        assert is_same or first != second[0], point
        expected = range(SAMPLES if first or is_same else 9)
        try:
            samples = numbers(folder, ".jsonl")
        except sp.DataError:
            samples = None
        if samples is None:  # the first one stood still in the middle of a move
            assert (first, is_same) == (False, False), point
        else:
            assert sorted(samples) == list(expected), point
    assert stopped


def test_the_process_that_is_taken_over_says_so(fragile):
    made = count()

    def make(n):
        if next(made) == 50:
            assert not is_killed(lambda: job(fragile), None)
        return row(n)

    with pytest.raises(sp.DataError, match="another process has begun to write fragile://"):
        job(fragile, make=make)
    assert sorted(numbers(fragile, ".jsonl")) == list(range(SAMPLES))


def test_a_lock_has_one_holder(tmp_path, fragile):
    def add():
        folder = remote_output.output_at(fragile)
        for _ in range(5):
            with folder.lock("sum", lambda: True):
                folder.replace("sum", (folder.read("sum") or b"") + b"+")

    processes = [FORK.Process(target=add) for _ in range(3)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert contents(tmp_path) == {"sum": b"+" * 15}


def test_failed_and_short_uploads_are_retried(fragile, monkeypatch):
    seen = set()

    def flaky(self, path, value, original=Fragile.pipe_file):
        is_first = (path, value) not in seen
        seen.add((path, value))
        if is_first and path.endswith(".draft"):
            return original(self, path, value[:-1])
        if is_first and "000" in os.path.basename(path):
            original(self, path, value[:5])
            raise ConnectionResetError
        return original(self, path, value)

    monkeypatch.setattr(Fragile, "pipe_file", flaky)
    job(fragile)
    assert sorted(numbers(fragile, ".jsonl")) == list(range(SAMPLES))


def test_s3_takes_its_options_and_an_outage(s3, monkeypatch):
    options = s3.options | {"config_kwargs": {"retries": {"max_attempts": 0}}}
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        s3.failing, s3.failures, s3.failure = ".draft", 1, 403
        with pytest.raises(sp.DataError, match=r"can't write s3://bucket/.*AccessDenied"):
            job(s3.url, storage_options=options)
        s3.failures, s3.failure = 2, 503
        job(s3.url, workers=2, storage_options=options)
        assert s3.failures == 0
        with pytest.raises(sp.DataError, match=r"can't write s3://misspelt/.*bucket"):
            job("s3://misspelt", storage_options=options)
    assert sorted(numbers(s3.url, ".jsonl")) == list(range(SAMPLES))
    assert not any(b"dummy" in data for data in stored(s3.url).values())


def test_credentials_reach_no_record_and_no_message(tmp_path, monkeypatch, capsys):
    folder, options = f"fragile://me:hunter2@host{tmp_path}", {"token": "swordfish"}
    job(folder + "/in", ".jsonl", storage_options=options)
    pipe = sp.read_jsonl(folder + "/in", storage_options=options)
    sp.write(pipe, folder + "/out/{}.jsonl", storage_options=options)
    flags = ["--storage-options", json.dumps(options)]
    assert main(["index", folder + "/in", "-o", folder + "/index", *flags]) == 0
    shown = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]

    def refuse(path):
        raise PermissionError(f"{folder} refuses the token {options['token']}")

    for pattern in ("/out/{}.jsonl", "/all.jsonl", "/new/{}.jsonl"):
        if "new" in pattern:
            monkeypatch.setattr(Fragile, "before_change", staticmethod(refuse))
        with pytest.raises((sp.DataError, ValueError), match="fragile://host/") as caught:
            sp.write(rows(3), folder + pattern, storage_options=options)
        shown += traceback.format_exception(caught.value)
    text = "".join([*shown, *capsys.readouterr()])
    assert "hunter2" not in text
    assert "swordfish" not in text


def test_a_file_system_that_cant_write_is_named(fragile, monkeypatch):
    def refuse(path):
        raise NotImplementedError

    monkeypatch.setattr(Fragile, "before_change", staticmethod(refuse))
    with pytest.raises(sp.DataError, match="read-only"):
        job(fragile)


def test_a_lane_keeps_one_draft_on_disk(fragile, monkeypatch):
    opened, create = [], remote_output.RemoteOutput.create

    def creating(self, name):
        assert all(file.closed for file in opened)
        opened.append(create(self, name))
        return opened[-1]

    monkeypatch.setattr(remote_output.RemoteOutput, "create", creating)
    assert len(sp.write(rows(SAMPLES), fragile + "/{}.jsonl", max_bytes=1000)) == len(opened) > 5


def test_an_index_is_written_and_continued(tmp_path, url, capsys):
    paths = job(tmp_path / "data", ".jsonl")
    for taken, scanned in ((paths[:1], 1), (paths, len(paths) - 1), (paths, 0)):
        assert main(["index", *taken, "-o", url + "/index"]) == 0
        assert f"of which {scanned} were scanned" in capsys.readouterr().out
    assert list(sp.read_jsonl(paths, index=url + "/index")) == list(reader(paths, ".jsonl"))


def test_half_a_pack_or_manifest_is_never_taken_for_whole(tmp_path, fragile):
    paths = job(tmp_path / "data", ".jsonl")
    command = ["index", *paths, "-o", fragile + "/index"]
    for point in count():
        if not is_killed(lambda: main(command), point):
            break
        try:
            length = len(sp.read_jsonl(paths, index=fragile + "/index"))
        except sp.DataError:
            length = None
        assert length in (None, SAMPLES)
    assert point > 3
    [pack] = (tmp_path / "index").glob("shardpipes-????????????????.idx")
    pack.write_bytes(pack.read_bytes()[:99])
    assert main(command) == 0
    assert list(sp.read_jsonl(paths, index=fragile + "/index")) == list(reader(paths, ".jsonl"))
