"""Each DataPipe gives what torchdata's documentation says, as a method and as a class."""

import asyncio
import inspect
import threading
import warnings
from operator import itemgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

import shardpipes as sp
from helpers import flat, run_ranks, simulate
from shardpipes.datapipes import DataChunk
from shardpipes.datapipes import iter as forms
from shardpipes.datapipes.iter import IterableWrapper, IterDataPipe
from shardpipes.torch_compat.torchdata_names import ARGUMENTS, METHODS

TRIPLES = [(1, 2, 3), (4, 5, 6)]
ROW = {"a": 1, "b": {"c": 2, "d": 3}}


async def negated(*numbers):
    await asyncio.sleep(0)
    return -sum(numbers)


def wrapped(items, stream):
    return IterableWrapper((lambda: items) if stream else items)


# The class, the input, the arguments, the result, and whether torchdata gives it a len.
CASES = [
    (
        "Mapper",
        TRIPLES,
        {"fn": str, "input_col": 0, "output_col": -1},
        [(1, 2, 3, "1"), (4, 5, 6, "4")],
        True,
    ),
    ("Filter", TRIPLES, {"filter_fn": lambda x: x > 2, "input_col": 1}, [(4, 5, 6)], False),
    ("FlatMapper", TRIPLES, {"input_col": [0, 2]}, [1, 3, 4, 6], False),
    ("FlatMapper", TRIPLES, {"fn": range, "input_col": [0, 2]}, [1, 2, 4, 5], False),
    ("BatchMapper", TRIPLES, {"fn": reversed, "batch_size": 2, "input_col": 1}, [5, 2], False),
    (
        "BatchMapper",
        TRIPLES,
        {"fn": list, "batch_size": 1, "input_col": [2, 0]},
        [[3, 1], [6, 4]],
        False,
    ),
    (
        "ThreadPoolMapper",
        TRIPLES,
        {"fn": max, "input_col": [0, 1], "max_workers": 2},
        [(2, 3), (5, 6)],
        True,
    ),
    (
        "BatchAsyncMapper",
        range(5),
        {"async_fn": negated, "batch_size": 2},
        [0, -1, -2, -3, -4],
        True,
    ),
    (
        "BatchAsyncMapper",
        range(3),
        {"async_fn": negated, "batch_size": 2, "flatten": False},
        [[0, -1], [-2]],
        True,
    ),
    (
        "BatchAsyncMapper",
        TRIPLES,
        {"async_fn": negated, "batch_size": 2, "input_col": [0, 1], "output_col": -1},
        [(1, 2, 3, -3), (4, 5, 6, -9)],
        True,
    ),
    ("Dropper", TRIPLES, {"indices": 1}, [(1, 3), (4, 6)], True),
    ("Dropper", [[1, 2, 3]], {"indices": [0, -1]}, [[2]], True),
    ("Dropper", [ROW], {"indices": "b"}, [{"a": 1}], True),
    ("Slicer", TRIPLES, {"index": 0, "stop": 3, "step": 2}, [(1, 3), (4, 6)], True),
    ("Slicer", TRIPLES, {"index": [1, 2]}, [(2, 3), (5, 6)], True),
    ("Slicer", [ROW], {"index": "a"}, [{"a": 1}], True),
    ("Flattener", [(0, (1, 2), [3, [4]], "ab")], {}, [(0, 1, 2, 3, [4], "ab")], True),
    ("Flattener", [[(1, 2), (3, 4)]], {"indices": 1}, [[(1, 2), 3, 4]], True),
    ("Flattener", [ROW], {"indices": ["b"]}, [{"a": 1, "c": 2, "d": 3}], True),
    ("IndexAdder", [{}, {"a": 1}], {"index_name": "n"}, [{"n": 0}, {"a": 1, "n": 1}], True),
    ("Enumerator", "ab", {"starting_index": 3}, [(3, "a"), (4, "b")], True),
    ("Repeater", "ab", {"times": 3}, list("aaabbb"), True),
    ("Cycler", "ab", {"count": 2}, list("abab"), True),
    ("Header", range(20), {}, list(range(10)), True),
    ("Header", range(12), {"limit": None}, list(range(12)), True),
    ("Batcher", range(5), {"batch_size": 2, "drop_last": True}, [[0, 1], [2, 3]], True),
    ("Batcher", range(3), {"batch_size": 2, "wrapper_class": tuple}, [(0, 1), (2,)], True),
    ("UnBatcher", [[[0], [1, 2]]], {"unbatch_level": -1}, [0, 1, 2], False),
    ("Collator", [[1, 2]], {"conversion": sum}, [3], True),
    ("Collator", [[1, 2]], {"collate_fn": max}, [2], True),
    (
        "Grouper",
        range(4),
        {"group_key_fn": lambda x: x % 2, "keep_key": True},
        [(0, [0, 2]), (1, [1, 3])],
        False,
    ),
    ("MaxTokenBucketizer", ["aaa", "b", "c"], {"max_token_count": 5}, [["b", "c", "aaa"]], False),
    (
        "MaxTokenBucketizer",
        ["aaa", "b", "c"],
        {"max_token_count": 5, "include_padding": True},
        [["b", "c"], ["aaa"]],
        False,
    ),
    ("Rows2Columnar", [[{"a": 1}, {"a": 2, "b": 3}]], {}, [{"a": [1, 2], "b": [3]}], True),
    (
        "Rows2Columnar",
        [TRIPLES],
        {"column_names": "xyz"},
        [{"x": [1, 4], "y": [2, 5], "z": [3, 6]}],
        True,
    ),
    ("InMemoryCacheHolder", "ab", {}, ["a", "b"], True),
    ("Prefetcher", "ab", {"buffer_size": 1}, ["a", "b"], True),
    ("PinMemory", "ab", {"device": "x", "pin_memory_fn": str.__add__}, ["ax", "bx"], True),
    ("PinMemory", "ab", {}, ["a", "b"], True),
    ("FullSync", "ab", {}, ["a", "b"], False),
    (
        "ShardingFilter",
        "ab",
        {"sharding_group_filter": SHARDING_PRIORITIES.DEFAULT},
        ["a", "b"],
        True,
    ),
    ("ShardingRoundRobinDispatcher", "ab", {}, ["a", "b"], True),
    (
        "MapKeyZipper",
        "ab",
        {"map_datapipe": {"a": 1, "b": 2}, "key_fn": str},
        [("a", 1), ("b", 2)],
        True,
    ),
    (
        "IterKeyZipper",
        "ab",
        {
            "ref_datapipe": ["cx", "by", "az"],
            "key_fn": itemgetter(0),
            "keep_key": True,
            "merge_fn": str.__add__,
        },
        [("a", "aaz"), ("b", "bby")],
        True,
    ),
]


@pytest.mark.parametrize(("name", "items", "arguments", "expected", "sized"), CASES)
def test_results_and_lengths(name, items, arguments, expected, sized):
    class_form = getattr(forms, name)
    for pipe in (
        class_form(IterableWrapper(items), **arguments),
        class_form(datapipe=wrapped(items, stream=True).set_length(len(items)), **arguments),
        getattr(IterableWrapper(items), class_form._method)(**arguments),
    ):
        assert isinstance(pipe, IterDataPipe)
        assert list(pipe) == list(pipe) == expected
        if sized:
            assert len(pipe) == len(expected)
        else:
            with pytest.raises(TypeError, match="no len"):
                len(pipe)


@pytest.mark.parametrize("stream", [False, True])
def test_joins(stream):
    a, b, c = (wrapped(items, stream) for items in ("a", "bcd", "ef"))
    joined = {
        "abcdef": forms.Concater(a, b, c),
        "abecfd": forms.MultiplexerLongest(a, b, c),
        "abe": forms.Zipper(a, b, c).flatmap(),
        "abe-cf-d-": forms.ZipperLongest(a, b, c, fill_value="-").flatmap(),
    }
    assert ["".join(pipe) for pipe in joined.values()] == list(joined)
    assert "".join(forms.Multiplexer(a, b, c)) == "abe"
    if not stream:
        assert (len(a.mux_longest(b, c)), len(a.zip_longest(b, c))) == (6, 3)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.booleans(), st.integers(1, 3))
def test_the_longest_joins_lose_nothing_on_any_layout(sizes, stream, ranks):
    inputs = [range(10 * index, 10 * index + size) for index, size in enumerate(sizes)]
    first, *others = (wrapped(items, stream) for items in inputs)
    rows = [
        tuple(items[index] if index < len(items) else -1 for items in inputs)
        for index in range(max(sizes))
    ]
    zipped, muxed = first.zip_longest(*others, fill_value=-1), first.mux_longest(*others)
    assert (list(zipped), list(muxed)) == (
        rows,
        [item for row in rows for item in row if item >= 0],
    )
    assert sorted(flat(simulate(zipped.shuffle().sharding_filter(), ranks, 2))) == sorted(rows)
    assert sorted(flat(simulate(muxed.shuffle().sharding_filter(), ranks, 2))) == sorted(muxed)


def test_an_endless_input_continues_after_the_others():
    assert list(IterableWrapper([7]).mux_longest(IterableWrapper([]).cycle())) == [7]
    ones = IterableWrapper([1]).cycle()
    assert list(IterableWrapper([7, 8]).mux_longest(ones).header(6)) == [7, 1, 8, 1, 1, 1]
    assert list(IterableWrapper([7]).zip_longest(ones).header(2)) == [(7, 1), (None, 1)]


@pytest.mark.parametrize("stream", [False, True])
def test_forms_with_several_outputs(stream):
    numbers = wrapped(range(5), stream)
    assert list(map(list, forms.RoundRobinDemultiplexer(numbers, 2))) == [[0, 2, 4], [1, 3]]
    assert list(map(list, forms.Demultiplexer(numbers, 2, bool, buffer_size=1))) == [
        [0],
        [1, 2, 3, 4],
    ]
    assert list(map(list, forms.Forker(numbers, 2, buffer_size=1))) == [list(range(5))] * 2
    assert list(numbers.fork(1)) == list(range(5))
    columns = forms.UnZipper(wrapped(TRIPLES, stream), sequence_length=3, columns_to_skip=[1])
    assert list(map(list, columns)) == [[1, 4], [3, 6]]


def test_a_fork_can_copy():
    rows = [[[0]]]
    for copy, same in {
        None: (True, True),
        "shallow": (False, True),
        "deep": (False, False),
    }.items():
        [row] = IterableWrapper(rows, deepcopy=False).fork(2, copy=copy)[1]
        assert (row is rows[0], row[0] is rows[0][0]) == same


def test_what_was_unzipped_is_made_once_when_it_is_zipped_again():
    draws = iter(range(100))
    pairs = IterableWrapper(range(12)).shuffle().sharding_filter().filter(lambda x: x % 3)
    left, right = pairs.map(lambda x: [next(draws)] * 2).unzip(2)
    zipped = left.map(str).zip(right.map(float).map(abs))
    assert sorted(flat(simulate(zipped, 2, 2))) == [(str(n), n) for n in range(8)]


def test_zip_with_iter_pairs_rightly_after_a_shuffle_and_a_shard():
    labels = IterableWrapper([(n, -n) for n in range(40)])
    pipe = IterableWrapper(range(40)).shuffle().sharding_filter()
    pairs = pipe.zip_with_iter(labels, int, itemgetter(0)).map(lambda pair: (pair[0], pair[1][1]))
    assert sorted(flat(simulate(pairs, 2, 2))) == list(labels)
    with pytest.raises(BufferError, match="buffer_size=3"):
        list(pipe.zip_with_iter(labels, int, itemgetter(0), buffer_size=3))
    with pytest.raises(BufferError, match=r"remove sharding_filter\(\) from ref_datapipe"):
        simulate(pipe.zip_with_iter(labels.sharding_filter(), int, itemgetter(0)), 2)
    with pytest.raises(ValueError, match="the key 1 twice"):
        list(IterableWrapper([0]).zip_with_iter([1, 1], int))


def test_lengths_of_uncounted_pipes():
    filtered = IterableWrapper(range(10)).filter(lambda x: x < 5)
    stated = forms.LengthSetter(filtered, 3)
    assert (len(stated), list(stated)) == (3, [0, 1, 2, 3, 4])
    assert len(IterableWrapper(range(10)).set_length(4)) == 4
    assert len(stated.map(str).concat(stated).cycle(2).batch(5)) == 3
    assert len(stated.sharding_filter(rank=1, world_size=2)) == 1
    assert len(DataLoader(stated, batch_size=2)) == 2
    assert (len(filtered.header(4)), len(stated.header(4))) == (4, 3)
    assert len(filtered.sharding_filter(rank=1, world_size=2).header(5)) == 2
    assert len(IterableWrapper({"a": 1, "b": 2}.items())) == 2
    with pytest.raises(TypeError, match="never ends"):
        len(IterableWrapper([1]).cycle())
    # sp.DataLoader has an exact length or none, never a nominal one.
    with pytest.raises(TypeError, match="no len"):
        len(sp.DataLoader(stated))


@pytest.mark.parametrize("stream", [False, True])
def test_random_split_has_exact_sizes_and_a_target(stream):
    numbers, weights = wrapped(range(100), stream), {"train": 70, "valid": 30}
    train, valid = numbers.random_split(total_length=100, weights=weights, seed=0)
    assert (len(train), len(valid), len(list(valid))) == (70, 30, 30)
    assert sorted([*train, *valid]) == list(range(100))
    alone = forms.RandomSplitter(numbers, weights, 0, 100, target="valid")
    assert (
        list(alone)
        == list(valid)
        == sorted(flat(simulate(valid.shuffle().sharding_filter(), 2, 2)))
    )
    sp.testing.assert_resumable(lambda: valid.shuffle(buffer_size=4))
    assert (
        list(alone.override_seed(1))
        == list(numbers.random_split(weights, 1, 100)[1])
        != list(valid)
    )
    with pytest.raises(KeyError, match="'test' is not among"):
        numbers.random_split(weights, 0, target="test")


def test_a_wrong_total_length_raises():
    numbers = wrapped(range(10), stream=True)
    with pytest.raises(sp.DataError, match="total_length=9, but there are more"):
        list(numbers.random_split([1, 1], 0, 9)[0])
    with pytest.raises(sp.DataError, match=r"only 10 items.*key="):
        list(numbers.random_split([1, 1], 0, 11)[0])


RANDOM = {
    "shuffle": lambda lists: forms.Shuffler(lists, buffer_size=30, unbatch_level=1),
    "in_batch_shuffle": lambda lists: forms.InBatchShuffler(lists),
    "shuffled_flatmap": lambda lists: forms.ShuffledFlatMapper(lists, buffer_size=3),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_forms_can_be_seeded_and_switched(name):
    pipe = RANDOM[name](IterableWrapper(range(30)).batch(6))
    first, second = flat(list(pipe.set_seed(5))), flat(list(pipe))
    assert sorted(first) == list(range(30))
    assert second != first == flat(list(pipe.set_seed(5))) != flat(list(pipe.set_seed(6)))
    assert flat(list(DataLoader(pipe, None, shuffle=False))) == list(range(30))


def test_shuffled_flatmap_keeps_each_iterables_order_and_opens_few():
    items = list(IterableWrapper(range(8)).shuffled_flatmap(lambda n: [(n, 0), (n, 1)], None, 2))
    assert all(items.index((n, 0)) < items.index((n, 1)) for n in range(8))
    assert max(sum(1 - 2 * last for _, last in items[:index]) for index in range(16)) == 2


def test_bucketbatch_shuffles_what_torchdata_does():
    numbers = IterableWrapper(range(61)).sharding_filter()
    in_order = list(numbers.batch(3))
    assert list(numbers.bucketbatch(3, sort_key=sorted)) == in_order
    shuffled = numbers.bucketbatch(3, sort_key=sorted, use_in_batch_shuffle=False)
    assert sorted(shuffled) == in_order != list(shuffled)
    after_a_shuffle = numbers.bucketbatch(3, sort_key=sorted).set_shuffle(True)
    assert sorted(after_a_shuffle) == in_order != list(after_a_shuffle)
    for in_batch in (True, False):
        for options in ({}, {"batch_num": 5, "bucket_num": 5, "sort_key": sorted}):
            mixed = numbers.bucketbatch(3, use_in_batch_shuffle=in_batch, **options)
            assert sorted(flat(batches := list(mixed))) == list(range(61))
            assert sum(batch in in_order for batch in batches) < 5
            assert not options or all(batch == sorted(batch) for batch in batches)
    sp.testing.assert_resumable(lambda: mixed.map(tuple))


def test_bucketbatch_and_the_sample_multiplexer():
    batches = forms.BucketBatcher(
        IterableWrapper([3, 0, 2, 1]), 2, sort_key=sorted, use_in_batch_shuffle=False
    )
    assert sorted(batches) == [[0, 1], [2, 3]]
    zeros, ones = IterableWrapper([0] * 300), IterableWrapper([1] * 300)
    mixed = forms.SampleMultiplexer(pipes_to_weights_dict={zeros: 3, ones: 1}, seed=0)
    assert (len(mixed), sum(mixed), 35 < sum(mixed.header(200)) < 65) == (600, 300, True)
    with pytest.raises(ValueError, match="above 0"):
        forms.SampleMultiplexer({zeros: 0, ones: 1})


def test_a_sampler_gives_indices():
    letters = IterableWrapper("abc")
    assert list(forms.Sampler(letters)) == [0, 1, 2]
    drawn = forms.Sampler(letters, RandomSampler, sampler_kwargs={"replacement": True})
    assert len(drawn) == 3


def test_threads_are_initialised_and_coroutines_bounded():
    local, running, most = threading.local(), 0, 0
    pipe = IterableWrapper(range(9)).threadpool_map(
        lambda x: local.base + x, initializer=setattr, initargs=(local, "base", 10)
    )
    assert list(pipe) == list(range(10, 19))

    async def counting(item):
        nonlocal running, most
        most = max(most, running := running + 1)
        await asyncio.sleep(0)
        running -= 1

    async def in_a_running_loop():
        return list(IterableWrapper(range(9)).async_map_batches(counting, 8, max_concurrency=3))

    assert (asyncio.run(in_a_running_loop()), most) == ([None] * 9, 3)


def test_items_that_lack_what_is_named_warn_or_raise():
    for pipe in (IterableWrapper(TRIPLES).drop(7), IterableWrapper([ROW]).slice(["a", "z"])):
        with pytest.warns(sp.ShardpipesWarning, match="does not have all"):
            list(pipe)
    with pytest.warns(sp.ShardpipesWarning, match="does not have all"):
        assert list(IterableWrapper([{"a": 1, "b": 2}, {"a": 3}]).drop("b")) == [{"a": 1}, {"a": 3}]
    with pytest.warns(sp.ShardpipesWarning, match="has the key 'c' already"):
        assert list(IterableWrapper([ROW | {"c": 0}]).flatten()) == [ROW | {"c": 0}]
    with pytest.raises(TypeError, match="a list of its keys"):
        list(IterableWrapper([ROW]).slice(0, 2))
    with pytest.raises(NotImplementedError, match="add_index takes dicts"):
        list(IterableWrapper([1]).add_index())
    with pytest.warns(sp.ShardpipesWarning, match="beyond size=5"):
        IterableWrapper([1]).in_memory_cache(size=5)


def test_a_loaded_cache_and_a_flatmap_without_a_function_have_lengths():
    for rank, length in ((None, 6), (1, 3)):
        pipe = IterableWrapper(range(7)).filter(bool)
        pipe = pipe if rank is None else pipe.sharding_filter(rank=rank, world_size=2)
        with pytest.raises(TypeError, match="no len"):
            len(cached := pipe.in_memory_cache())
        assert len(list(cached)) == len(cached) == length == 3 * len(cached.batch(3))
    lists = IterableWrapper([[1, 2], [], [3, 4, 5]])
    assert len(lists.shuffled_flatmap()) == 5
    with pytest.raises(TypeError, match="no len"):
        len(lists.shuffled_flatmap(reversed))
    queue = iter([[1, 2], [3]])
    assert sorted(IterableWrapper(lambda: (one for one in queue)).shuffled_flatmap()) == [1, 2, 3]


def test_the_wrapper_protects_its_data_and_takes_pipes():
    rows = [[0], [1]]
    assert list(IterableWrapper(rows).map(lambda row: row.pop())) == [0, 1] == flat(rows)
    assert list(IterableWrapper([lock := threading.Lock()])) == [lock]
    assert list(IterableWrapper(sp.source(range(3))).repeat(2).skip(4)) == [2, 2]
    assert isinstance(IterableWrapper(rows).batch(2, wrapper_class=DataChunk).take(1), IterDataPipe)
    torch_pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(9))
    assert sorted(flat(simulate(forms.Mapper(torch_pipe, abs).sharding_filter(), 2, 2))) == list(
        range(9)
    )


def test_a_torch_datapipe_that_cannot_be_pickled_is_accepted():
    torch_pipe = torch.utils.data.datapipes.iter.IterableWrapper([1], deepcopy=False)
    torch_pipe.held = (item for item in "ab")
    assert list(forms.Mapper(torch_pipe, str)) == ["1"]


def test_the_wrong_order_raises():
    sharded = forms.ShardingFilter(IterableWrapper(range(9)))
    for wrong in (forms.Shuffler, forms.ShardingFilter):
        with pytest.raises(sp.PipeOrderError):
            wrong(sharded)


def test_both_of_torchs_sharding_priorities_split_once():
    numbers = IterableWrapper(range(12))
    by_rank = numbers.sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
    both = by_rank.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
    assert sorted(flat(simulate(both, 2, 2))) == list(range(12))
    by_worker = numbers.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
    assert simulate(by_worker, 2, 2) == [list(range(12))] * 2


def test_fullsync_gives_the_ranks_equal_steps():
    pipe = IterableWrapper(range(7)).sharding_filter().fullsync()

    def body(rank):
        with warnings.catch_warnings(action="ignore"):
            return list(pipe)

    assert run_ranks(2, body) == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(RuntimeError, match=r"sp.fullsync\(loader\)"):
        list(sp.DataLoader(pipe, num_workers=1))


def test_a_plain_pipe_points_to_the_counterpart_of_each_torchdata_name():
    plain = sp.source([1])
    datapipe_only = {name for name in dir(IterableWrapper([1])) if not name.startswith("_")}
    datapipe_only -= {
        *dir(plain),
        "functions",
        "override_seed",
        "register_datapipe_as_function",
        "reset",
    }
    assert datapipe_only <= METHODS.keys()
    for name in METHODS:
        with pytest.raises(AttributeError, match=r"torchdata's: .* shardpipes\.datapipes"):
            getattr(plain, name)
    for name in {*dir(plain)} - {*dir(torch.utils.data.IterDataPipe)}:
        if not name.startswith("_") and inspect.ismethod(method := getattr(plain, name)):
            parameters = inspect.signature(getattr(IterableWrapper([1]), name)).parameters.values()
            named = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
            for argument in named - inspect.signature(method).parameters.keys():
                assert argument in ARGUMENTS[name]
                with pytest.raises(TypeError, match=f"{argument}=, which is torchdata's"):
                    method(**{argument: 1})


@pytest.mark.parametrize("name", ["FileOpener", "FileLister", "IterableWrapper"])
def test_the_package_points_to_a_class_form(name):
    with pytest.raises(AttributeError, match=rf"'{name}', but shardpipes\.datapipes\.iter has"):
        getattr(sp, name)
