"""This table has a row for every source, stage and join that random pipes are made of.

A row holds the library call as code, its model, and the choices for its arguments, simplest first.
The code may use the names in `fuzz_samples`, `fuzz_data` and `fuzz_arrays`, and is both run and
printed. The model takes the models of the inputs, and the arguments by name.
"""

from functools import partial

import fuzz_model as rules
import fuzz_samples as fn


class Row:
    """A source, stage or join. It is picked in proportion to its `weight`.

    `code` has `{0}` for its input, and `{name}` for each argument. `choices` lists each argument's
    values, of which one is drawn and given to `code` and `model`. A model calls `need` to rule out
    inputs that the stage refuses, or that it can't judge.

    `drawn` says that its result is random, and need not be alike for an index and a stream.
    """

    def __init__(self, code, model, *, weight=1, drawn=False, **choices):
        self.code, self.model, self.choices = code, model, choices
        self.weight, self.drawn = weight, drawn


SIZES = [
    *[(0,), (1,), (2,), (0, 0), (1, 1), (3,), (2, 0, 3), (7,), (6, 6), (1, 9, 2), (5, 5, 5, 5)],
    *[(3, 8, 0, 1, 11), (2,) * 12, (41,), (20, 23), (6,) * 8, (17, 1, 30, 9), (13, 14, 15, 16, 3)],
]
SEEDS = [None, None, 1, 7]
LANES = [None, None, 1, 2, 3, 6]
SPLIT_KEYS = ["place", "record", "record", None]
BATCH = {"size": [1, 2, 2, 3, 4, 7], "drop_last": [False, False, False, True]}

STREAM = {"counted": False}
FILES = {"files": True, "parts": True}
UNCOUNTED_FILES = FILES | STREAM | {"blocks": True}


def source(code, weight=1, **traits):
    return Row(code, partial(rules.source, **traits), weight=weight, sizes=SIZES)


def windows(code, weight=1):
    return Row(code, partial(rules.token_windows, **FILES), weight=weight, sizes=SIZES)


def splits_itself(over):
    code = f"sp.source(SplitsItself({{keys}}, {over!r}), presharded={over!r})"
    return source(code, **STREAM, presharded=over)


SOURCES = {
    "range": source("sp.source({keys})", 3),
    "list": source("sp.source(list({keys}))"),
    "tuple": source("sp.source(tuple({keys}))"),
    "datapipe": source("dialect(list({keys}))", 0.5),
    "own_source": source("Replaying({keys})", 0.5, **STREAM),
    "array": source("sp.source(np.array({keys}, dtype=int))"),
    "tensor": source("sp.source(torch.tensor({keys}, dtype=int))"),
    "arrays": source("sp.from_arrays(id=np.array({keys}, dtype=int), other=list({keys}))"),
    "hdf5": source("sp.source(in_hdf5({keys}))", 0.5),
    "hdf5_in_blocks": source("in_small_blocks(in_hdf5({keys}), {keys})"),
    "zarr_in_blocks": source("in_small_blocks(in_zarr({keys}), {keys})", 0.1),
    "map_style": source("sp.source(MapStyle({keys}, on_read))", 2),
    "batched_map_style": source("sp.source(BatchedMapStyle({keys}, on_read), fingerprint='v1')"),
    "parts": source("sp.source({keys}, part_sizes={sizes})", 3, parts=True),
    "generator": source("sp.source(generator({keys}))", 3, **STREAM),
    "stateful_stream": source("sp.source(StatefulStream({keys}))", **STREAM),
    "stateful_iterator": source("sp.source(StreamOfStatefulIterators({keys}))", **STREAM),
    "presharded_none": splits_itself("none"),
    "presharded_workers": splits_itself("workers"),
    "presharded_all": splits_itself("all"),
    "pipe_in_stream": source(
        "sp.source(generator(sp.source({keys}).sharding_filter(rank=0, world_size=1)))", **STREAM
    ),
    "lines": source("sp.read_lines(files('txt', {part}))", 2, **FILES),
    "csv": source("sp.read_csv(files('csv', {part}))", **FILES),
    "tar": source("sp.read_tar(files('tar', {part})).decode()", **FILES),
    "json": source("sp.read_json(files('json', {part}), 'data')", 0.5, **FILES),
    "own_format": source("sp.read_files(files('rec', {part}), Terminated())", 0.5, **FILES),
    "parquet": source("sp.read_parquet(files('parquet', {part}))", 2, **FILES),
    "filtered_parquet": source("sp.read_parquet(partitioned({part}), filters=WANTED)", 2, **FILES),
    "arrow": source("sp.read_arrow(files('arrow', {part}))", **FILES),
    "mds": source("sp.read_mds(mds({part}), columns=['id'])", 0.5, **FILES),
    "mds_gz": source("sp.read_mds(mds({part}, gz=True), columns=['id'])", 0.5, **FILES),
    "counted_gz": source(
        "sp.read_lines(files('txt.gz', {part}), counts=counts('txt.gz', {part}))", 2, **FILES
    ),
    "tokens": windows("sp.read_tokens(token_files({part}), 2, positions=True)", 2),
    "overlapping_tokens": windows(
        "sp.read_tokens(token_files({part}), 3, overlap=1).map(first_token)"
    ),
    "array_windows": source(
        "sp.from_arrays(**in_episodes({keys})).windows(dict(near=NEAR), within='episode')"
    ),
    "parquet_windows": source(
        "sp.read_parquet(files('parquet', {part})).windows(dict(id=NEAR)).map(own_row)", **FILES
    ),
    "line_windows": source(
        "sp.read_lines(files('txt', {part})).map(tidy).map(as_row).windows(dict(id=NEAR))"
        ".map(own_row)",
        0.5,
        **FILES,
    ),
    "lerobot": source("robot_frames({part}, dict(id=NEAR)).map(own_row)", 0.5, **FILES),
    "loaded": source("loaded(files('csv', {part}))", 0.5, **FILES),
    "loaded_gz": source("loaded(files('csv.gz', {part}))", 0.5, **UNCOUNTED_FILES),
    "in_runs": source("as_if_large(files('txt', {part}))", 2, **FILES),
    "gz": source("sp.read_jsonl(files('jsonl.gz', {part}))", 3, **UNCOUNTED_FILES),
    "tar_gz": source("sp.read_tar(files('tar.gz', {part}))", **UNCOUNTED_FILES),
    "json_gz": source("sp.read_json(files('json.gz', {part}), 'data')", 0.5, **UNCOUNTED_FILES),
    "own_format_gz": source(
        "sp.read_files(files('rec.gz', {part}), Terminated())", 0.5, **UNCOUNTED_FILES
    ),
    "skipping_reader": source(
        "sp.read_jsonl(files('jsonl', {part}), on_error='skip')", **FILES, **STREAM
    ),
    "file_lister": source(
        "FileLister(files('txt', {part})).open_files().readlines(return_path=False)",
        2,
        **FILES,
        **STREAM,
    ),
    "dialect_csv": source(
        "FileLister(files('csv.gz', {part})).open_files('b').decompress().parse_csv_as_dict()",
        **FILES,
        **STREAM,
    ),
    "dialect_tar": source(
        "FileLister(files('tar', {part})).open_files('b').load_from_tar().routed_decode()"
        ".webdataset().map(class_of)",
        0.5,
        **FILES,
        **STREAM,
    ),
}

SHUFFLES = {
    "shuffle": Row("{0}.shuffle(seed={seed})", rules.shuffled, weight=2, seed=SEEDS),
    "naive_shuffle": Row("{0}.shuffle(algo={algo!r})", rules.shuffled, weight=0.5, algo=["naive"]),
    "buffer_shuffle": Row(
        "{0}.shuffle(buffer_size={buffer_size}, lanes={lanes}, seed={seed})",
        rules.shuffled,
        buffer_size=[2, 1, 5, 16],
        lanes=[None, *LANES],
        seed=SEEDS,
    ),
    "block_shuffle": Row(
        "{0}.shuffle(algo={algo!r}, block_size={block_size}, lanes={lanes}, seed={seed})",
        rules.shuffled,
        weight=2,
        algo=["py1b", "py1br", "py1e", "runs"],
        block_size=[None, 1, 3, 8, 20],
        lanes=LANES,
        seed=SEEDS,
    ),
    "part_shuffle": Row(
        "{0}.shuffle(algo={algo!r}, lanes={lanes})",
        rules.shuffled,
        algo=["py1s", "py2s"],
        lanes=LANES,
    ),
}


def shifted(model, **_):
    return rules.mapped(model, fn.shifted)


def packed(model, **batch):
    return rules.batched(rules.expanded(model, fn.pieces), **batch)


def without_long_documents(model):
    kept = rules.expanded(model, fn.at_most_two_pieces)
    rules.need(kept.items.least > 0)  # The library raises if it drops every document.
    return rules.sorted_into_lists(kept)


STAGES = {
    "map": Row("{0}.map(shifted)", shifted, weight=2),
    "threaded_map": Row("{0}.map(shifted, num_threads=2)", shifted, weight=0.3),
    "column_map": Row("{0}.map(as_row).map(shifted, 'id').map(tidy)", shifted, weight=0.3),
    "skipping_map": Row(
        "{0}.map(most_or_raise, on_error='skip')",
        lambda model: rules.without_failures(model, fn.most),
        weight=0.5,
    ),
    "tokenize": Row(
        "{0}.map(as_text).tokenize(TOKENIZER, keep='id').map(checked_tokens).map(shifted)",
        shifted,
        weight=0.5,
    ),
    "skipping_tokenize": Row(
        "{0}.map(as_text_or_none).tokenize(TOKENIZER, keep='id', on_error='skip')"
        ".map(checked_tokens)",
        lambda model: rules.mapped(rules.without_failures(model, fn.most), fn.same),
        weight=0.2,
    ),
    "zip_with_map": Row(
        "{0}.zip_with_map([0, 1], parity, noted)",
        lambda model: rules.annotated(model).but(regrouped=model.regrouped or model.depth > 0),
        weight=0.3,
    ),
    "random_map": Row(
        "{0}.random_map(with_draw)",
        lambda model: rules.annotated(model).but(varies=True),
        weight=2,
        drawn=True,
    ),
    "audio": Row(
        "{0}.map(with_audio).decode(audio='clip', sample_rate=4000, mono=True).map(without_audio)",
        lambda model: model.but(plain=False),
        weight=0.3,
    ),
    "random_crop": Row(
        "{0}.map(with_image).decode(image_size=2, crop='random').map(with_pixels)",
        lambda model: rules.annotated(model).but(varies=True),
        weight=0.3,
        drawn=True,
    ),
    "random_clip": Row(
        "{0}.map(with_video).decode(video='mp4', frames=2, frame_step=1, clip='random')"
        ".map(with_frames)",
        lambda model: rules.annotated(model).but(varies=True),
        weight=0.1,
        drawn=True,
    ),
    "sample": Row(
        "sampled({0}, {count})", rules.sampled, weight=2, drawn=True, count=[3, 1, 20, 64]
    ),
    "filter": Row(
        "{0}.filter({test})",
        lambda model, test: rules.filtered(model, getattr(fn, test)),
        weight=2,
        test=["most", "parity", "late"],
    ),
    "flatmap": Row(
        "{0}.flatmap({into})",
        lambda model, into: rules.expanded(model, getattr(fn, into)).but(blocks=False),
        into=["pieces", "pieces_or_none"],
    ),
    "expand": Row("expanded_by_counts({0})", rules.expanded_by_counts, weight=3, drawn=True),
    "map_batches": Row(
        "{0}.map_batches(shifted_list, {size})",
        lambda model, size: rules.own_stage(shifted(model)),
        weight=0.5,
        size=[2, 5],
    ),
    "batch": Row("{0}.batch({size}, {drop_last})", rules.batched, weight=3, **BATCH),
    "unique_batch": Row(
        "sp.Pipe.batch({0}, {size}, unique=clashing).map(checked_distinct)",
        rules.sorted_into_lists,
        size=[2, 1, 3, 7],
    ),
    "collate": Row(
        "{0}.batch({size}, {drop_last}).collate().map(tidy)",
        lambda model, **batch: rules.need(model.plain) or rules.batched(model, **batch),
        **BATCH,
    ),
    "rows2columnar": Row(
        "{0}.map(as_row).batch({size}, {drop_last}).rows2columnar().map(tidy)",
        rules.batched,
        weight=0.3,
        **BATCH,
    ),
    "columns": Row(
        "{0}.batch({size}, {drop_last}).columns({format!r}).map(ids)",
        rules.in_columns,
        format=["torch", "numpy", "arrow"],
        **BATCH,
    ),
    "columns_of_rows": Row(
        "{0}.map(tidy).map(as_row).batch({size}, {drop_last}).columns().map(ids)",
        lambda model, **batch: rules.need(model.plain) or rules.batched(model, **batch),
        weight=0.5,
        **BATCH,
    ),
    "unbatch": Row("{0}.unbatch()", rules.unbatched, weight=4),
    "bucketbatch": Row(
        "{0}.bucketbatch({size}, {drop_last}, batch_num={pool}, sort_key=by_length)",
        rules.bucketed,
        drawn=True,
        pool=[2, 1, 5],
        **BATCH,
    ),
    "batch_by": Row(
        "batched_by({0}, {budget}, {max_size})",
        rules.batched_by,
        weight=4,
        drawn=True,
        budget=[6, 3, 13.5],
        max_size=[None, None, 1, 3],
    ),
    "max_token_bucketize": Row(
        "{0}.max_token_bucketize(6, length, buffer_size={size})",
        rules.sorted_into_lists,
        weight=0.5,
        size=[4, 1, 30],
    ),
    "shuffled_token_buckets": Row(
        "{0}.max_token_bucketize(6.5, length, buffer_size={size}, shuffle=True)",
        lambda model, size: rules.sorted_into_lists(model).but(varies=True),
        weight=0.3,
        drawn=True,
        size=[4, 1, 30],
    ),
    "groupby": Row(
        "{0}.groupby({key}, buffer_size=5, group_size={size}, guaranteed_group_size=1)",
        rules.sorted_into_lists,
        weight=0.5,
        size=[None, 2],
        key=["length", "length_or_rare"],
    ),
    "pack": Row(
        "{0}.map(pieces).pack({size}, drop_last={drop_last})",
        packed,
        **BATCH,
    ),
    "pack_fields": Row(
        "{0}.map(as_fields).pack({size}, pad=-1, positions=True, drop_last={drop_last})"
        ".map(unpadded)",
        packed,
        weight=0.5,
        **BATCH,
    ),
    "pack_overlap": Row(
        "overlapping({0}, {size}, {overlap})",
        lambda model, **_: rules.grouped(rules.expanded(model, fn.pieces)),
        weight=0.5,
        size=[1, 2, 5],
        overlap=[1, 2, 5],
    ),
    "best_fit": Row(
        "{0}.map(as_fields).pack({length}, split=False, pad=-1).map(unpadded)",
        lambda model, length: rules.sorted_into_lists(rules.expanded(model, fn.pieces)),
        weight=0.7,
        length=[3, 4, 7],
    ),
    "truncating_best_fit": Row(
        "{0}.map(as_fields).pack(2, split=False, pad=-1, too_long='truncate').map(unpadded)",
        lambda model: rules.sorted_into_lists(rules.expanded(model, fn.first_two_pieces)),
        weight=0.2,
    ),
    "dropping_best_fit": Row(
        "{0}.map(as_fields).pack(2, split=False, pad=-1, too_long='drop').map(unpadded)",
        without_long_documents,
        weight=0.2,
    ),
    "enumerate": Row(
        "{0}.enumerate().map(with_number)",
        lambda model: rules.annotated(model).but(regrouped=True, blocks=False),
    ),
    "numbers": Row(
        "{0}.enumerate({start}).map(only_number)", rules.numbers, weight=0.5, start=[0, 5]
    ),
    "header": Row("{0}.header({limit})", rules.header, weight=2, limit=[1, 0, 2, 5, 9, 16, 50]),
    "cycle": Row("{0}.cycle({count})", rules.cycled, weight=2.5, count=[2, 2, 2, 2, 0, 1, 3, 3, 3]),
    "cycle_for_ever": Row("{0}.cycle()", rules.cycled),
    "cycle_until": Row(
        "{0}.cycle().header({limit})",
        lambda model, limit: rules.header(rules.cycled(model), limit),
        weight=0.5,
        limit=[3, 17, 70],
    ),
    "prefetch": Row("{0}.prefetch({size})", rules.unchanged, weight=0.4, size=[1, 4]),
    "in_memory_cache": Row("{0}.in_memory_cache()", rules.cached, weight=2),
    "local_shuffle": Row(
        "{0}.local_shuffle({buffer_size})", rules.locally_shuffled, weight=1.5, buffer_size=[2, 6]
    ),
    "apply": Row(
        "{0}.apply(swapping_neighbours)", partial(rules.own_stage, ordered=False), weight=0.5
    ),
    "apply_resumable": Row("{0}.apply(Tally())", partial(rules.own_stage, plain=False), weight=0.5),
    "own_datapipe": Row("Swapping({0})", partial(rules.own_stage, ordered=False), weight=0.7),
    "skip": Row(
        "{0}.skip({count}, varying={varying})",
        rules.skipped,
        count=[1, 0, 2, 5, 16],
        varying=[True, False],
    ),
    "round_robin": Row(
        "dialect({0}).round_robin_demux({step})[1]", rules.every_nth, weight=0.5, step=[2, 3]
    ),
    "repeat": Row(
        "dialect({0}).repeat(2)",
        lambda model: rules.expanded(model, lambda key: [key] * 2).but(blocks=False),
        weight=0.3,
    ),
    "shuffled_flatmap": Row(
        "dialect({0}).shuffled_flatmap(pieces, buffer_size={size})",
        lambda model, size: rules.expanded(model, fn.pieces).but(
            blocks=False, ordered=False, varies=True
        ),
        weight=0.5,
        drawn=True,
        size=[2, 5],
    ),
    "shuffled_batches": Row(
        "dialect({0}).batch({size}, {drop_last}).in_batch_shuffle()",
        lambda model, **batch: rules.batched(model, **batch).but(ordered=False, varies=True),
        weight=0.3,
        drawn=True,
        **BATCH,
    ),
    "fork": Row("{0}.fork(2)[1]", rules.unchanged, weight=0.2),
    "demux": Row(
        "{0}.demux(2, parity)[1]", lambda model: rules.filtered(model, fn.parity), weight=0.3
    ),
    "random_split": Row(
        "{0}.random_split([3, 1], seed=2, key={key!r})[{which}]",
        rules.one_subset,
        drawn=True,
        which=[0, 1],
        key=SPLIT_KEYS,
    ),
    "split_by_key": Row(
        "{0}.random_split([3, 1], seed=2, key=key_of)[{which}]",
        lambda model, which: rules.any_subset(rules.uncounted(rules.own_records(model))),
        weight=0.5,
        which=[0, 1],
    ),
    "rejoined_split_by_key": Row(
        "rejoined({0}.random_split((1, 2), seed=2, key=key_of))",
        lambda model: rules.all_subsets(rules.uncounted(rules.own_records(model)), (1, 2), "place"),
        weight=0.5,
    ),
    "rejoined_split": Row(
        "rejoined({0}.random_split({weights}, seed=2, key={key!r}))",
        rules.all_subsets,
        drawn=True,
        weights=[(1, 1), (5, 2, 1)],
        key=SPLIT_KEYS,
    ),
}

MIX = "sp.mix([{all}], {weights}[:{width}], stop={stop!r}, seed={seed})"
NAMED_MIX = (
    "sp.mix(dict(zip('cab', [{all}])), [(at, row[:{width}]) for at, row in {phases}], "
    "size={size}, stop={stop!r})"
)
WEIGHTS = [(1, 1, 1), (3, 1, 2), (0.1, 0.7, 0.2)]
PHASES = {
    "phases": [
        [(0, WEIGHTS[1])],
        [(0, WEIGHTS[2]), (7, WEIGHTS[1])],
        [(0, (1, 0, 0)), (4, WEIGHTS[0])],
        [(0, (5, 1, 1)), (9, (1, 3, 1))],
        [(0, WEIGHTS[0]), (3, WEIGHTS[2]), (18, WEIGHTS[1])],
        [(0, WEIGHTS[1]), (9, (0, 1, 2))],
    ],
    "size": [None, None, "length"],
}

JOINS = {
    "concat": Row("{0}.concat({others})", rules.concatenated),
    "zip": Row("{0}.zip({others})", rules.zipped, weight=2),
    "mux": Row("{0}.mux({others})", rules.muxed),
    "mux_longest": Row("dialect({0}).mux_longest({others})", rules.all_in_turn, weight=0.7),
    "mix": Row(MIX, rules.mixed, drawn=True, stop=["all", "first"], weights=WEIGHTS, seed=SEEDS),
    "mix_for_ever": Row(
        MIX, rules.mixed, weight=0.5, drawn=True, stop=["never"], weights=WEIGHTS, seed=SEEDS
    ),
    "named_mix": Row(
        NAMED_MIX,
        rules.mixed_by_name,
        weight=0.7,
        drawn=True,
        stop=["all", "first", "first"],
        **PHASES,
    ),
    "named_mix_for_ever": Row(
        NAMED_MIX, rules.mixed_by_name, weight=0.3, drawn=True, stop=["never"], **PHASES
    ),
}

# These are not picked at random: the generator decides where they go.
SHARD = Row(
    "{0}.sharding_filter(remainder={remainder!r}, by={by!r}, distribution={distribution!r})",
    rules.sharded,
    remainder=["keep"] * 6 + ["pad", "drop"],
    by=["auto"] * 4 + ["sample", "file"],
    distribution=[None] * 10 + ["shard", "random_seed_offset"],
)
PLACED = {"shard": SHARD, "unsharded": Row("{0}.unsharded()", rules.unsharded)}

ROWS = SOURCES | SHUFFLES | STAGES | JOINS | PLACED

# A pipe that is grown around a mix draws its kind by these weights.
MIXES = {"named_mix": 14, "named_mix_for_ever": 3, "mix": 2, "mix_for_ever": 1}
CYCLES = ("cycle", "cycle_for_ever", "cycle_until")
# These stages hold items between steps, so a resume must make those items again.
HOLDERS = (
    *("local_shuffle", "buffer_shuffle", "flatmap", "shuffled_flatmap", "map_batches", "prefetch"),
    *("bucketbatch", "max_token_bucketize", "groupby", "pack", "best_fit", "apply", "own_datapipe"),
    *("unique_batch", "tokenize"),
)
