"""`lanes=`, and resuming uncounted pipes on other layouts. Ranks are simulated."""

import gzip
import json
import threading
import tracemalloc
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, get_worker_info

import shardpipes as sp
from file_helpers import id_of, shards, write_shards
from helpers import flat
from shardpipes.core.run import Run

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. the files are not counted")


def tokens(row):
    return [row["id"]] * (1 + row["id"] % 5)


def corpora(tmp_path, stop="all"):
    """Gives the pipe of a rank: two gzip corpora, filtered, mixed and packed."""
    web = write_shards(tmp_path / "web", [90, 40, 75, 10, 60], "jsonl", ".gz")
    code = write_shards(tmp_path / "code", [70, 55], "jsonl", ".gz")

    def make(rank, ranks):
        first = sp.read_jsonl(web).filter(lambda row: row["id"] % 7).map(tokens)
        second = sp.read_jsonl(code).map(lambda row: tokens({"id": row["id"] + 1000}))
        mixed = sp.mix([first.shuffle(), second.shuffle()], [3, 1], stop=stop)
        return mixed.sharding_filter(rank=rank, world_size=ranks).pack(6)

    return make


def skewed(rank, ranks):
    """Its lanes differ widely in length, and some are empty."""
    pipe = sp.source(range(240)).sharding_filter(rank=rank, world_size=ranks)
    return pipe.filter(lambda x: x % 12 != 3 and x < 30 * (1 + x % 12))


def loaders(make, ranks, state=None, **options):
    made = [sp.DataLoader(make(r, ranks), 2, collate_fn=repr, **options) for r in range(ranks)]
    for loader in made if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return made


def run(team, steps=None):
    """Each rank's batches, and the states after them."""
    return [list(islice(one, steps)) for one in team], [one.state_dict() for one in team]


def every(by_rank):
    return sorted(chain(*by_rank))


@pytest.mark.parametrize("lanes", [1, 4, 6])
def test_every_layout_gives_the_same_batches(lanes, tmp_path):
    make = corpora(tmp_path)
    alone, _ = run(loaders(make, 1, lanes=lanes))
    documents = [*(n for n in range(275) if n % 7), *range(1000, 1125)]
    delivered = flat(list(map(json.loads, alone[0])))
    assert sorted(delivered) == flat([tokens({"id": n}) for n in documents])
    for ranks in (2, 3, 4, 5, 9):
        assert every(run(loaders(make, ranks, lanes=lanes))[0]) == every(alone)


@pytest.mark.parametrize(("workers", "context"), [(2, "fork"), (3, "fork"), (2, "spawn")])
def test_workers_change_nothing(workers, context, tmp_path):
    make = corpora(tmp_path)
    options = {"num_workers": workers, "multiprocessing_context": context}
    plain = sp.DataLoader(make(1, 3), 2, collate_fn=repr, lanes=7)
    loader = sp.DataLoader(
        make(1, 3), 2, collate_fn=repr, lanes=7, persistent_workers=True, **options
    )
    for steps in (9, None, None):
        assert run([loader], steps) == run([plain], steps)


@pytest.mark.parametrize("ranks", [2, 3, 5, 8, 11])
def test_a_step_holds_the_next_batches_of_one_order_across_resizes(ranks, tmp_path):
    make = corpora(tmp_path, "never")
    [order], _ = run(loaders(make, 1, lanes=8), 90)
    done, states = 0, None
    for size in (3, ranks, 2):
        batches, states = run(loaders(make, size, states, lanes=8), 5)
        for step in zip(*batches, strict=True):
            assert sorted(step) == sorted(order[done : (done := done + size)])


@given(
    st.none() | st.integers(1, 12),
    st.lists(st.lists(st.integers(0, 14), min_size=1, max_size=7), min_size=1, max_size=4),
    st.integers(1, 7),
)
def test_ranks_may_stop_anywhere_and_resume_on_any_number(lanes, stops, last):
    """Each list of `stops` is a layout, with the steps that each of its ranks makes."""
    seen, states = [], None
    for steps in stops:
        team = loaders(skewed, len(steps), states, lanes=lanes)
        if team[0].epoch and all(one.epoch for one in team):
            break
        seen += [one for pair in zip(team, steps, strict=True) for one in _of_epoch_0(*pair)]
        states = [one.state_dict() for one in team]
    seen += [
        b for one in loaders(skewed, last, states, lanes=lanes) for b in _of_epoch_0(one, None)
    ]
    assert sorted(flat(list(map(json.loads, seen)))) == list(skewed(0, 1))


def _of_epoch_0(loader, steps):
    return [] if loader.epoch else list(islice(loader, steps))


@pytest.mark.parametrize("lanes", [None, 5])
def test_a_resume_on_the_same_ranks_is_exact_from_each_ranks_own_state(lanes, tmp_path):
    make = corpora(tmp_path)
    _, first = run(loaders(make, 2, lanes=lanes), 4)
    whole, _ = run(loaders(make, 3, first, lanes=lanes))
    _, states = run(loaders(make, 3, first, lanes=lanes), 6)
    for rank, loader in enumerate(loaders(make, 3, lanes=lanes)):
        loader.load_state_dict(states[rank])
        assert loader.state_dict() == states[rank]
        assert list(loader) == whole[rank][6:]


def test_without_lanes_other_workers_finish_the_epoch_and_then_split_it_anew(tmp_path):
    make = corpora(tmp_path)
    whole, _ = run(loaders(make, 2, num_workers=2))
    seen, states = run(loaders(make, 2, num_workers=2), 5)
    team, fresh = loaders(make, 3, states), loaders(make, 3)
    assert every(seen + run(team)[0]) == every(whole)
    for loader in fresh:
        loader.set_epoch(1)
    assert run(team) == run(fresh)


def test_a_loader_with_lanes_adopts_a_state_that_had_none(tmp_path):
    make = corpora(tmp_path)
    whole, _ = run(loaders(make, 2))
    seen, states = run(loaders(make, 2), 5)
    more, states = run(loaders(make, 3, states, lanes=6), 2)
    assert every(seen + more + run(loaders(make, 1, states, lanes=6))[0]) == every(whole)
    make = corpora(tmp_path, "never")
    with pytest.warns(sp.ShardpipesWarning, match="continues in the 1 lanes"):
        loaders(make, 1, run(loaders(make, 1), 5)[1], lanes=6)


@pytest.mark.parametrize("lanes", [None, 4])
def test_a_state_that_lacks_ranks_is_refused_on_another_layout(lanes):
    _, states = run(loaders(skewed, 3, lanes=lanes), 2)
    for partial, missing in ((states[0], r"\[1, 2\]"), (states[::2], r"\[1\]")):
        with pytest.raises(sp.StateError, match=rf"ranks {missing}.*list of all.*gathered_state"):
            loaders(skewed, 2, partial, lanes=lanes)
    _, resized = run(loaders(skewed, 2, states, lanes=lanes), 1)
    with pytest.raises(sp.StateError, match="lacks the positions"):
        loaders(skewed, 2, resized[0], lanes=lanes)


def test_with_lanes_a_lone_state_is_replayed_on_the_same_ranks():
    whole, _ = run(loaders(skewed, 3, lanes=4))
    _, states = run(loaders(skewed, 3, lanes=4), 7)
    with pytest.warns(sp.ShardpipesWarning, match="replay 7 steps"):
        assert run(loaders(skewed, 3, states[0], lanes=4))[0] == [one[7:] for one in whole]


def test_states_that_do_not_belong_together_are_refused():
    team = loaders(skewed, 2, lanes=4)
    early, late = run(team, 2)[1], run(team, 2)[1]
    with pytest.raises(sp.StateError, match="different epochs"):
        loaders(skewed, 3, [early[0], late[1]], lanes=4)
    with pytest.raises(sp.StateError, match="different saves"):
        loaders(skewed, 3, early + late, lanes=4)
    for other in (None, 6):
        with pytest.raises(sp.StateError, match=f"with lanes=4, and this loader has lanes={other}"):
            loaders(skewed, 2, early, lanes=other)
    assert [one.epoch for one in loaders(skewed, 3, run(team)[1], lanes=6)] == [3] * 3


def test_a_rank_makes_few_batches_beside_its_own_and_never_many_at_once():
    made = []
    pipe = sp.source(range(10**6)).sharding_filter(rank=15, world_size=31).filter(bool)
    gaps = []
    for _ in islice(sp.DataLoader(pipe.map(made.append), None, lanes=32), 200):
        gaps.append(len(made) - sum(gaps))
    assert max(gaps) <= 4
    assert len(made) <= 2 * 200


class Remembering(IterableDataset):
    """Keeps its place in itself, and splits itself over workers."""

    def __init__(self):
        self.place = self.start = 0

    def __iter__(self):
        info = get_worker_info()
        own = range(60)[info.id :: info.num_workers] if info else range(60)
        self.place, self.start = self.start, 0
        while self.place < len(own):
            self.place += 1
            yield own[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 3)])
def test_lanes_in_one_process_do_not_share_a_stream(lanes, before, after):
    def make(rank, ranks):
        stream = sp.source(Remembering(), presharded="workers").prefetch(2)
        return stream.sharding_filter(rank=rank, world_size=ranks)

    seen, states = run(loaders(make, 2, lanes=lanes, num_workers=before), 5)
    rest, _ = run(loaders(make, 3, states, lanes=lanes, num_workers=after))
    assert sorted(flat(list(map(json.loads, every(seen + rest))))) == list(range(60))


@pytest.mark.exhaustive
def test_a_hugging_face_stream_runs_in_lanes():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"id": range(50)}).to_iterable_dataset(num_shards=4)

    def make(rank, ranks):
        pipe = sp.source(stream, presharded="workers").map(id_of)
        return pipe.sharding_filter(rank=rank, world_size=ranks)

    seen, states = run(loaders(make, 2, lanes=3), 4)
    rest, _ = run(loaders(make, 1, states, lanes=3))
    assert sorted(flat(list(map(json.loads, every(seen + rest))))) == list(range(50))


def test_streams_that_lanes_cannot_divide_are_refused():
    def make(rank, ranks):
        stream = sp.source(Remembering(), presharded="all")
        return stream.sharding_filter(rank=rank, world_size=ranks)

    with pytest.raises(ValueError, match="presharded='none' or 'workers'"):
        sp.DataLoader(make(0, 2), lanes=2)
    with pytest.raises(sp.StateError, match="2 ranks x 1 workers, and can't resume on 3 x 1"):
        loaders(make, 3, run(loaders(make, 2), 1)[1])
    assert "Elastic resume: no, the stream may split itself" in make(0, 2).explain()
    locked = Remembering()
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"its own copy.*generator function"):
        list(sp.DataLoader(sp.source(locked, presharded="none"), lanes=2))


@pytest.mark.parametrize("lanes", [0, -1, 2.0, "8", True])
def test_lanes_must_be_a_positive_whole_number(lanes):
    with pytest.raises((TypeError, ValueError), match="lanes"):
        sp.DataLoader(skewed(0, 1), lanes=lanes)


def test_prepare_keeps_the_lanes():
    [loader] = loaders(skewed, 1, lanes=5)
    assert list(sp.prepare(loader)) == list(loader)


def test_equal_files_that_do_not_divide_are_read_evenly_with_lanes(tmp_path):
    files = shards(tmp_path, [100] * 48, "txt", "uncounted").shuffle().cycle()
    seen = Counter(islice(sp.DataLoader(files.sharding_filter(), None, lanes=32), 4800))
    assert len(seen) > 0.97 * 4800


@pytest.mark.filterwarnings("ignore:shardpipes. .*stays idle")
@pytest.mark.parametrize("options", [{"num_workers": 5}, {"lanes": 16}])
def test_a_small_input_of_a_mix_keeps_its_weight_or_raises(options, tmp_path):
    small = sp.read_lines(write_shards(tmp_path / "small", [4], "txt", ".gz")).map(lambda _: 1)
    large = sp.read_lines(write_shards(tmp_path / "large", [900], "txt", ".gz")).map(lambda _: 0)

    def drawn(shuffle):
        pipe = sp.mix([small, large], [1, 1], stop="never").sharding_filter()
        return sum(flat(list(islice(sp.DataLoader(pipe, 20, shuffle=shuffle, **options), 32))))

    with pytest.raises(sp.DataError, match="weights of the mix would not hold"):
        drawn(False)
    inputs = [small.shuffle(), large.shuffle()]
    pipe = sp.mix(inputs, [1, 1], stop="never").sharding_filter()
    assert 270 < sum(flat(list(islice(sp.DataLoader(pipe, 20, **options), 32)))) < 370


@pytest.mark.exhaustive
def test_the_state_stays_small_on_a_thousand_lanes(tmp_path):
    make = corpora(tmp_path, "never")
    team = [sp.DataLoader(make(r, 3), 1, collate_fn=repr, lanes=8) for r in range(3)]
    assert len(json.dumps(run(team, 400)[1])) < 8 * 1024

    def numbers(rank, ranks):
        return sp.source(range(10**9)).sharding_filter(rank=rank, world_size=ranks).filter(bool)

    seen, states = run(loaders(numbers, 256, lanes=1024), 5)
    assert len(json.dumps(states)) < 1 << 20
    [order], _ = run(loaders(numbers, 1, lanes=1024), 256 * 5 + 255)
    for rank in (0, 100, 254):
        loader = sp.DataLoader(numbers(rank, 255), 2, collate_fn=repr, lanes=1024)
        loader.load_state_dict(states)
        assert next(iter(loader)) in order[256 * 5 :]
    assert every(seen) == sorted(order[: 256 * 5])


def test_blocks_are_sized_from_the_lanes_and_the_weights(tmp_path):
    for name in "ab":
        line = b"x" * 20_000 + b"\n"
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress(line * 8000, 1))
    inputs = [sp.read_lines(tmp_path / f"{name}.txt.gz").shuffle() for name in "ab"]
    pipe = sp.mix(inputs, [3, 1], stop="never").sharding_filter(rank=0, world_size=8)
    tracemalloc.start()
    next(iter(sp.DataLoader(pipe, 64, collate_fn=len, lanes=8)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 8 << 20 < peak < 22 << 20


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 2), (7, 0)])
def test_the_audit_sees_what_the_loaders_deliver(ranks, workers, tmp_path):
    make = corpora(tmp_path)
    pipe = make(0, 1).batch(2)
    report = sp.audit(pipe, world_size=ranks, num_workers=workers, lanes=5, epochs=1)
    assert (report.lost, report.duplicated) == (0, 0)
    assert report.own_steps_per_rank == list(map(len, run(loaders(make, ranks, lanes=5))[0]))


def test_a_stored_state_of_lanes_and_their_order_stay_as_they_are(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/state_lanes.json").read_text())
    for name, text in stored["files"].items():
        (tmp_path / name).write_bytes(bytes.fromhex(text))
    for ranks, rest in stored["rest"].items():
        assert run(loaders(stored_pipe(tmp_path), int(ranks), stored["states"], lanes=4))[0] == rest


def stored_pipe(folder):
    def make(rank, ranks):
        files = sp.read_lines(folder / "*.txt.gz").map(int).shuffle(block_size=9)
        kept = files.sharding_filter(rank=rank, world_size=ranks)
        return kept.filter(lambda x: x % 3 or x > 60)

    return make


@pytest.mark.parametrize(
    ("lanes", "share", "mebibytes"), [(1, 1, 64), (4, 0.25, 4), (1024, 0.75, 3), (1024, 0.01, 1)]
)
def test_the_bytes_of_a_lanes_block_stay_as_they_are(lanes, share, mebibytes):
    """They decide the order."""
    assert Run().in_lanes(lanes).of_input(share).lane_bytes == mebibytes << 20


@pytest.mark.parametrize("after", [{}, {"lanes": 2}])
def test_a_cache_does_not_confuse_the_places_of_two_layouts(after):
    def make(rank, ranks):
        stream = sp.source(Remembering(), presharded="workers").sharding_filter()
        return stream.local_shuffle(4).map(abs).in_memory_cache()

    [loader] = loaders(make, 1, run(loaders(make, 1, num_workers=2), 2)[1], **after)
    list(loader)
    assert sorted(flat(list(map(json.loads, loader)))) == list(range(60))


def test_the_main_process_is_not_seen_posing_as_a_worker():
    class Watched(Remembering):
        def __iter__(self):
            threads.add(threading.current_thread())
            yield from super().__iter__()

    threads, pipe = set(), sp.source(Watched(), presharded="workers").prefetch(8)
    _, states = run(loaders(lambda *_: pipe, 1, num_workers=2), 2)
    assert len(run(loaders(lambda *_: pipe, 1, states))[0][0]) == 28
    assert threads == {threading.current_thread()}


def test_subsets_by_place_of_a_stream_that_splits_itself_warn():
    train, _ = sp.source(Remembering(), presharded="workers").random_split([3, 1], 0, key="place")
    with pytest.warns(sp.ShardpipesWarning, match="subsets overlap.*key="):
        list(sp.DataLoader(train, lanes=4))


@pytest.mark.exhaustive
def test_a_shuffled_input_with_fewer_bytes_than_lanes_keeps_its_weight(tmp_path):
    small = sp.read_lines(write_shards(tmp_path / "small", [4], "txt", ".gz")).shuffle()
    large = sp.read_lines(write_shards(tmp_path / "large", [9000], "txt", ".gz")).map(len)
    pipe = sp.mix([small, large], [1, 1], stop="never").sharding_filter()
    items = list(islice(sp.DataLoader(pipe, None, lanes=96), 300))
    assert 120 < sum(isinstance(item, str) for item in items) < 180


def test_the_audit_of_the_first_packs_loses_nothing(tmp_path):
    report = sp.audit(corpora(tmp_path)(0, 1).header(48), world_size=3, num_workers=0, lanes=6)
    assert report.ok


def test_ranks_beyond_the_lanes_are_not_guessed_where_the_others_differ():
    team = loaders(skewed, 3, lanes=2)
    states = [run([loader], steps)[1][0] for loader, steps in zip(team, (5, 2, 3), strict=True)]
    with pytest.raises(sp.StateError, match=r"ranks \[2\]"):
        loaders(skewed, 2, states[0] | states[1], lanes=2)
