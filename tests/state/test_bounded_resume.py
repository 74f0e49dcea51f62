"""Stages whose buffer may never be empty resume without reading the epoch again."""

import io
import json
import random
import tarfile
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import id_of, shards, write_shards
from helpers import flat, run_ranks
from servers import http_server
from shardpipes.datapipes.files.handles import LazyFile
from shardpipes.datapipes.iter import IterableWrapper
from shardpipes.formats.files import RecordFiles

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state_sparse_replay.json"
LONG = 10_000


def loader(pipe, **options):
    return sp.DataLoader(pipe, batch_size=None, collate_fn=itself, **options)


def itself(item):
    return item


def saved_after(steps, first):
    """Return the state after some steps, as it comes back from JSON, and the rest of the epoch."""
    items = iter(first)
    assert len(list(islice(items, steps))) == steps
    return json.loads(json.dumps(first.state_dict())), list(items)


def resumed(state, second, **options):
    second.load_state_dict(state, **options)
    return second


def one_rare(n):
    return "rare" if n == 3 else n % 4


def scattered(n):
    return "rare" if n % 997 == 3 else n % 4


def orphans(n):
    return -n if n % 499 == 0 else n % 4


def with_draw(item, rng):
    return item, int(rng.integers(1 << 30))


def with_offset(pair):
    return pair[0] + 1000 * (pair[1] % 3)


class Reads:
    """A data set of numbers that counts how often it is read."""

    def __init__(self, length):
        self.length, self.count = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.count += 1
        return index


def reads_of_a_late_resume(chain):
    """Return how many samples a resume at 90% of the epoch reads for its first item."""
    data = Reads(LONG)
    steps = len(list(loader(chain(data)))) * 9 // 10
    state, rest = saved_after(steps, loader(chain(data)))
    second, data.count = resumed(state, loader(chain(data))), 0
    first = next(items := iter(second))
    count = data.count
    assert [first, *items] == rest
    assert len(json.dumps(state)) < 1500
    return count


@pytest.mark.parametrize(
    ("key", "options"),
    [
        (one_rare, {}),
        (one_rare, {"group_size": 8, "keep_key": True}),
        (scattered, {"group_size": 16}),
        (orphans, {"group_size": 40, "guaranteed_group_size": 2}),
        (orphans, {"group_size": 40, "guaranteed_group_size": 22, "drop_remaining": True}),
    ],
)
def test_groupby_reads_only_a_few_buffers_again(key, options):
    def chain(data):
        numbers = sp.source(data).sharding_filter().filter(lambda n: n % 10 != 9)
        return numbers.groupby(key, buffer_size=100, **options)

    assert reads_of_a_late_resume(chain) < 700


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_groupby_jumps_over_every_gap_in_files_that_are_read_in_bulk(tmp_path, kind, shuffled):
    rows, mapped = shards(tmp_path, [LONG // 4] * 4, kind, "counted"), []

    def drawn(row):
        mapped.append(row)
        return id_of(row), random.random()

    items = (rows.shuffle() if shuffled else rows).sharding_filter().map(drawn)
    pipe = items.filter(lambda item: item[0] % 10 != 9).groupby(
        lambda item: -item[0] if item[0] % 201 == 0 else item[0] % 4, buffer_size=100, group_size=8
    )
    assert "from the blocks that hold them" in pipe.explain()
    state, rest = saved_after(900, loader(pipe))
    for steps in (100, 30):  # A state that a resumed run saves is as good.
        current = resumed(state, loader(pipe))
        del mapped[:]
        items = iter(current)
        assert next(items) == rest[0]
        assert len(mapped) < 1200
        assert list(islice(items, steps)) == rest[1 : steps + 1]
        state, rest = json.loads(json.dumps(current.state_dict())), rest[steps + 1 :]
    assert list(resumed(state, loader(pipe))) == rest


def test_groupby_jumps_in_an_input_that_has_its_own_buffer():
    def chain(data):
        numbers = sp.source(data).sharding_filter().flatmap(lambda n: [n]).local_shuffle(10)
        return numbers.groupby(one_rare, buffer_size=100)

    assert reads_of_a_late_resume(chain) < 700


class CountedBytes(io.BytesIO):
    """An archive that adds up how many bytes are read from it."""

    total = 0

    def read(self, size=-1):
        CountedBytes.total += len(data := super().read(size))
        return data


def archive(kind, samples):
    """Return an archive with two members for each sample, but only one for every 199th."""
    names = [f"{n}.{end}" for n in samples for end in (["a", "b"] if n % 199 else ["a"])]
    content, rng = io.BytesIO(), random.Random(0)
    if kind == "zip":
        with zipfile.ZipFile(content, "w") as packed:
            packed.mkdir("folder")
            for name in names:
                packed.writestr(name, rng.randbytes(200))
        return content.getvalue()
    with tarfile.open(fileobj=content, mode="w:gz" if kind == "tar.gz" else "w") as packed:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 200
            packed.addfile(member, io.BytesIO(rng.randbytes(200)))
    return content.getvalue()


def stem(member):
    return member[0].rpartition(".")[0]


@pytest.mark.parametrize(("kind", "share"), [("tar", 0.15), ("zip", 0.6), ("tar.gz", 1.5)])
def test_groupby_reads_few_members_of_archives_again(kind, share):
    contents, read = [archive(kind, range(n, n + 1500)) for n in (0, 1500)], []

    def with_content(member):
        read.append(member[0])
        return member[0], member[1].read()

    files = IterableWrapper([0, 1]).sharding_filter()
    files = files.map(lambda n: (str(n), LazyFile(partial(CountedBytes, contents[n]))))
    members = files.load_from_zip() if kind == "zip" else files.load_from_tar()
    pipe = members.map(with_content).groupby(stem, group_size=2).random_map(with_draw)
    items = iter(current := loader(pipe))
    assert len(list(islice(items, 2600))) == 2600
    state, rest = json.loads(json.dumps(current.state_dict())), list(items)
    assert len(json.dumps(state)) < 1500
    current, CountedBytes.total, read[:] = resumed(state, loader(pipe)), 0, []
    items = iter(current)
    assert next(items) == rest[0]
    # Of 6,000 members, 14 are held. A compressed archive is decompressed once for all of its own.
    assert len(read) < 600
    assert CountedBytes.total < share * sum(map(len, contents))
    assert list(items) == rest[1:]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_an_archive_resumes_at_every_member(kind):
    files = IterableWrapper([(name, archive(kind, range(2))) for name in "xy"])
    members = files.load_from_zip() if kind == "zip" else files.load_from_tar()
    pipe = members.map(lambda member: (member[0], member[1].read())).random_map(with_draw)
    for steps in range(6):
        state, rest = saved_after(steps, loader(pipe))
        assert list(resumed(state, loader(pipe))) == rest


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_remote_tar_with_long_names_and_folders_resumes_many_times(tmp_path, tar_format):
    with tarfile.open(tmp_path / "a.tar", "w", format=tar_format) as packed:
        for n in range(600):
            folder = tarfile.TarInfo("é" * (1 + n % 3 * 60))
            folder.type = tarfile.DIRTYPE
            packed.addfile(folder)
            member = tarfile.TarInfo(f"{folder.name}/{n}")
            member.size = n % 4 * 256
            packed.addfile(member, io.BytesIO(bytes([n % 256]) * member.size))
    with http_server(tmp_path) as served:
        members = IterableWrapper([f"{served.url}/a.tar"]).open_files("b").load_from_tar()
        groups = members.groupby(lambda member: rare_ids(int(Path(member[0]).name)), buffer_size=16)
        # The members are read only after they have left the buffer.
        pipe = groups.map(lambda group: [(path, file.read()) for path, file in group])
        left, current = list(loader(pipe)), loader(pipe)
        for steps in (50, 0, 2, 30):
            assert list(islice(current, steps)) == left[:steps]
            state, left = json.loads(json.dumps(current.state_dict())), left[steps:]
            assert "jumps" in state["rank_0"]
            current = resumed(state, loader(pipe))
        assert list(current) == left


LONG_RUNS = {
    "alone": lambda runs: runs(0),
    "in threads": lambda runs: runs(0).map(itself, num_threads=2).prefetch(50),
    "nested": lambda runs: runs(0).flatmap(lambda n: [n]),
    "joined": lambda runs: runs(0).concat(runs(LONG)).enumerate().map(lambda pair: pair[1]),
    "cycled": lambda runs: runs(0).cycle(2),
    "mixed": lambda runs: sp.mix({"a": runs(0), "b": runs(LONG)}, {"a": 1, "b": 1}),
}


def late_resume_of_long_runs(chain):
    """Return what a resume costs if the input has to make a long run again to get into it.

    These are the outputs of the runs and the inputs of `groupby`, as shares of the epoch's.
    """
    made, keyed = [], []

    def runs(first):
        starts = sp.source([first, first + LONG // 2]).sharding_filter()
        return starts.flatmap(lambda start: (made.append(n) or start + n for n in range(LONG // 2)))

    def key(n):
        keyed.append(n)
        return -n if n % 499 == 0 else n % 4

    pipe = chain(runs).groupby(key, buffer_size=200, group_size=8)
    steps, total = len(list(loader(pipe))) * 9 // 10, len(keyed)
    state, rest = saved_after(steps, loader(pipe))
    current, made[:], keyed[:] = resumed(state, loader(pipe)), [], []
    items = iter(current)
    assert next(items) == rest[0]
    shares = len(made) / total, len(keyed) / total
    assert list(items) == rest[1:]
    return shares


@pytest.mark.parametrize("name", LONG_RUNS)
def test_held_items_of_one_flatmap_input_share_one_call(name):
    made, keyed = late_resume_of_long_runs(LONG_RUNS[name])
    assert made < 1.5
    assert keyed < 0.2


@pytest.mark.parametrize(
    "chain",
    [
        lambda runs: runs(0).local_shuffle(300),
        lambda runs: runs(0).groupby(orphans, buffer_size=30, group_size=2).unbatch(),
        lambda runs: sp.mix([(both := runs(0)).filter(bool), both.map(lambda n: n + LONG)], [1, 1]),
        lambda runs: sp.mix({"ends": runs(0), "b": runs(LONG)}, {"ends": 9, "b": 1}, stop="all"),
    ],
)
def test_an_input_that_goes_back_for_a_jump_is_not_read_many_times_over(chain):
    made, _ = late_resume_of_long_runs(chain)
    assert made < 3


@pytest.mark.parametrize(
    ("laps_before", "laps_after", "period", "steps"), [(6, 1, 97, 420), (1, 3, 160, 160)]
)
def test_a_named_mix_keeps_its_counts_from_lap_to_lap(laps_before, laps_after, period, steps):
    numbers = {"a": range(1, 101), "b": range(101, 401)}
    inputs = {name: sp.source(numbers[name]).sharding_filter().filter(bool) for name in numbers}
    # The mix's order depends on those counts, and every jump of a lap lands in the same list.
    mixed = sp.mix(inputs, {"a": 1, "b": 2.3}, stop="first").batch(1000).flatmap(list)
    numbered = (mixed.cycle(laps_before) if laps_before > 1 else mixed).enumerate()
    groups = numbered.groupby(
        lambda pair: pair[0] * (pair[0] % period == 5), buffer_size=50, group_size=4
    )
    pipe = groups.cycle(laps_after) if laps_after > 1 else groups
    state, rest = saved_after(steps, loader(pipe))
    assert "jumps" in state["rank_0"]
    assert list(resumed(state, loader(pipe))) == rest


@pytest.mark.parametrize("shuffled", [False, True])
def test_held_records_of_a_compressed_file_share_one_scan(tmp_path, monkeypatch, shuffled):
    rows = sp.read_jsonl(write_shards(tmp_path, [LONG] * 2, compression=".gz"))
    mapped, scans, scan = [], [], RecordFiles.scan
    rows = (rows.shuffle(block_size=1000) if shuffled else rows).sharding_filter()
    numbers = rows.map(lambda row: mapped.append(row) or id_of(row))
    pipe = numbers.groupby(orphans, buffer_size=200, group_size=8)
    state, rest = saved_after(2200, loader(pipe))
    current, mapped[:] = resumed(state, loader(pipe)), []
    monkeypatch.setattr(RecordFiles, "scan", lambda *where: scans.append(where) or scan(*where))
    items = iter(current)
    assert next(items) == rest[0]
    assert len(mapped) < 3500
    assert len(scans) <= 4
    assert list(items) == rest[1:]


def test_shuffled_flatmap_reads_only_its_open_items_again():
    def chain(data):
        numbers = IterableWrapper(data, deepcopy=False).sharding_filter()
        return numbers.shuffled_flatmap(lambda n: range(LONG if n == 3 else n % 2), buffer_size=50)

    assert reads_of_a_late_resume(chain) < 300


def test_zip_with_iter_reads_only_its_buffer_again():
    def chain(data):
        numbers = IterableWrapper(data, deepcopy=False)
        return numbers.filter(lambda n: n % 997 != 3).zip_with_iter(numbers, itself)

    assert reads_of_a_late_resume(chain) < 500


def test_zip_with_iter_draws_alike_after_a_resume():
    numbers = IterableWrapper(range(200))
    pipe = numbers.zip_with_iter(numbers.shuffle(), int, merge_fn=lambda *_: random.random())
    state, rest = saved_after(150, loader(pipe))
    assert list(resumed(state, loader(pipe))) == rest
    assert len(set(rest)) == 50


def test_a_stream_is_opened_once_and_mapped_from_the_oldest_buffered_item():
    opened, mapped = [], []

    def stream():
        opened.append(True)
        yield from range(3000)

    def make():
        numbers = sp.source(stream).map(lambda n: mapped.append(n) or n)
        return loader(numbers.groupby(lambda n: n == 2000, buffer_size=20))

    state, rest = saved_after(140, make())
    second = resumed(state, make())
    del opened[:], mapped[:]
    assert list(second) == rest
    assert len(opened) == 1
    assert 1960 < min(mapped) <= 2000


class Sums(sp.ResumableStage):
    """Keeps a tensor in its state, which is no JSON and can't be compared."""

    def process(self, items, state):
        for item in items:
            state["sums"] = state.get("sums", torch.zeros(2)) + item
            yield item


INPUTS = {
    "counted": lambda pipe: pipe,
    "shuffled": lambda pipe: pipe.shuffle().sharding_filter().filter(lambda n: n % 7),
    "drawn": lambda pipe: pipe.shuffle().sharding_filter().random_map(with_draw).map(with_offset),
    "threaded": lambda pipe: pipe.filter(lambda n: n % 3).map(itself, num_threads=2).prefetch(3),
    "expanded": lambda pipe: pipe.flatmap(lambda n: [n] * (n % 3)),
    "buffered": lambda pipe: pipe.filter(bool).local_shuffle(5).prefetch(2),
    "grouped": lambda pipe: pipe.groupby(one_rare, buffer_size=6).unbatch(),
    "cycled": lambda pipe: pipe.filter(lambda n: n < 200).cycle(2),
    "applied": lambda pipe: pipe.apply(iter),
    "long runs": lambda pipe: pipe.header(5).flatmap(lambda n: range(n * 100, n * 100 + 100)),
    "pooled": lambda pipe: pipe.filter(bool).bucketbatch(4, batch_num=30).unbatch(),
    "resumable": lambda pipe: pipe.apply(Sums()).flatmap(lambda n: [n]),
}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    before=st.sampled_from(sorted(INPUTS)),
    period=st.integers(30, 150),
    keys=st.integers(1, 9),
    buffer_size=st.integers(4, 40),
    group_size=st.sampled_from([None, 1, 2, 4]),
    least=st.integers(1, 4),
    keep_key=st.booleans(),
    steps=st.lists(st.integers(0, 60), min_size=3, max_size=3),
)
def test_resumes_in_a_row_give_the_groups_and_draws_of_an_unbroken_run(
    before, period, keys, buffer_size, group_size, least, keep_key, steps
):
    groups = INPUTS[before](sp.source(range(500))).groupby(
        lambda n: -n if n % period == 5 else n % keys,
        buffer_size=buffer_size,
        group_size=group_size,
        guaranteed_group_size=min(least, group_size or least),
        drop_remaining=True,
        keep_key=keep_key,
    )
    make = partial(loader, groups.random_map(with_draw))
    left, current = list(make()), make()
    for count in steps:
        done = min(count, max(len(left) - 1, 0))
        (state, rest), left = saved_after(done, current), left[done:]
        assert rest == left
        current = resumed(state, make())
    assert list(current) == left


def grouped(numbers=None):
    numbers = sp.source(range(1200)) if numbers is None else numbers
    return numbers.shuffle().sharding_filter().groupby(rare_ids, buffer_size=16)


def rare_ids(item):
    return -n if (n := id_of(item)) % 101 == 0 else n % 3


@pytest.mark.parametrize("mode", ["plain", "gzip"])
def test_files_resume_with_workers(tmp_path, mode):
    paths = write_shards(tmp_path, [300] * 4, compression=".gz" * (mode == "gzip"))
    make = partial(loader, grouped(sp.read_jsonl(paths)), num_workers=2)
    state, rest = saved_after(130, make())
    assert "jumps" in state["rank_0"]
    assert list(resumed(state, make())) == rest


def test_real_ranks_resume_on_another_layout():
    def body(rank):
        first = loader(grouped())
        items = iter(first)
        return list(islice(items, 60)), first.state_dict(), list(items)

    (done_0, state, rest_0), (done_1, _, rest_1) = run_ranks(2, body)
    assert "jumps" in json.dumps(state)
    rest = list(resumed(state, loader(grouped(), num_workers=3)))
    assert sorted(flat([done_0, done_1, rest])) == list(range(1200))
    assert {*map(tuple, rest)} >= {*map(tuple, rest_0[:5] + rest_1[:5])}


def test_a_mix_before_groupby_may_change():
    def make(**weights):
        numbers = {"a": range(400), "b": range(400, 800), "c": range(800, 1200)}
        inputs = {name: sp.source(numbers[name]).filter(lambda n: True) for name in weights}
        mixed = sp.mix(inputs, weights, stop="all").sharding_filter()
        return loader(mixed.groupby(one_rare, buffer_size=12))

    done = list(islice(first := make(a=1, b=1), 80))
    assert "jumps" in first.state_dict()["rank_0"]
    with pytest.warns(sp.ShardpipesWarning, match="'c' is added"):
        second = resumed(first.state_dict(), make(a=3, b=1, c=1), allow_changes=True)
    # The states that it would jump to are those of the mix as it was.
    assert "jumps" not in second.state_dict()["rank_0"]
    done += islice(items := iter(second), 20)
    state, rest = second.state_dict(), list(items)
    assert list(resumed(state, make(a=3, b=1, c=1))) == rest
    assert sorted(flat(done + rest)) == list(range(1200))


STORED = {
    "groupby": lambda: grouped(sp.source(range(500))),
    "groupby after flatmap": lambda: (
        sp.source(range(250))
        .sharding_filter()
        .flatmap(lambda n: [2 * n, 2 * n + 1])
        .groupby(rare_ids, buffer_size=16)
    ),
    "groupby after load_from_tar": lambda: (
        IterableWrapper([0, 250])
        .sharding_filter()
        .map(lambda n: (str(n), archive("tar", range(n, n + 250))))
        .load_from_tar()
        .map(lambda member: member[:1])
        .groupby(stem, group_size=2, buffer_size=16)
    ),
    "shuffled_flatmap": lambda: (
        IterableWrapper(range(150))
        .sharding_filter()
        .shuffled_flatmap(lambda n: [n] * (80 if n == 3 else 1), buffer_size=4)
    ),
    "zip_with_iter": lambda: (
        IterableWrapper(range(200))
        .sharding_filter()
        .filter(lambda n: n != 3)
        .zip_with_iter(IterableWrapper(range(200)), int)
    ),
}


def stored_loader(name):
    """The draws show that each output keeps its identity too."""
    return loader(STORED[name]().random_map(with_draw))


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("saved_by", ["release", "format 3"])
def test_stored_states_resume_in_the_same_order(name, saved_by):
    stored = json.loads(FIXTURE.read_text())[saved_by][name]
    rest = list(resumed(stored["state"], stored_loader(name)))
    assert json.loads(json.dumps(rest)) == stored["rest"]


def test_explain_says_what_a_resume_reads_again():
    def lines(pipe):
        return [line[8:] for line in pipe.explain().splitlines() if line.startswith("resume: ")]

    numbers = sp.source(range(9))
    assert lines(numbers.filter(bool).local_shuffle(4)) == []
    assert lines(numbers.groupby(bool)) == ["groupby reads the items in its buffer again"]
    assert "resumes its input after each long gap" in lines(numbers.flatmap(range).groupby(bool))[0]
    assert lines(numbers.apply(iter).groupby(bool)) == [
        "apply replays the epoch",
        "groupby reads its input again from the oldest item in its buffer",
    ]
    assert lines(sp.source(lambda: [1]))[0].startswith("the stream replays the epoch, unless")
