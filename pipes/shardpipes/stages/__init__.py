"""The stages that transform a pipe. The chain methods in `pipe/` create them.

`core/stage.py` says what a stage must implement. The stages without inputs are in `sources/`.

Stages, by the chain methods that they implement:

- `elementwise`: `map` and `filter`, and the base class of all one-to-one stages.
- `random_map`: `random_map`.
- `expand`: `flatmap`, `map_batches` and `unbatch`.
- `positional`: `enumerate`, `header`, `take` and `skip`.
- `custom`: `apply`, and the public `ResumableStage`.
- `threads`: `prefetch` and `map(num_threads=)`.
- `skipping`: `on_error="skip"`.
- `cache`: `in_memory_cache`.
- `shuffle`: `shuffle` and `local_shuffle`.
- `shard`: `sharding_filter` and `unsharded`.
- `sample`, `random_split`, `cycle`, `concat`, `batch` and `batch_by`: the methods of those names.
- `unique_batch`: `batch(unique=)`.
- `buckets`: `bucketbatch`, `max_token_bucketize` and `groupby`.
- `lockstep`: `zip` and `mux`.
- `columns/`: `collate` and `columns`.
- `mixing/`: `sp.mix`.
- `packing/`: `pack`.
- `tokenizing/`: `tokenize`.
- `windows/`: `windows`.

Helpers:

- `joins`: the base class and the views of stages with several inputs.
- `row_values`: a length, a count or an id for each row of a source, read without decoding.
- `clip_values`: such a value for each item that `expand` makes.
- `pairing`: checks that the shares of a zip's inputs belong together.
- `repeated_work`: warns of slow stages before the shard, which every worker runs on all the data.
- `padding`: chooses the padding of each field, for `pack`, `sp.pad_collate` and `columns`.
- `replay`: makes a stage that buffers items resumable.
- `sparse_replay`: does so for a stage whose buffer may never be empty.
- `buffer_shuffle`: shuffles an uncounted pipe through a buffer.
- `fields`: wraps a function for `input_col` and `output_col`.
- `lookups`: the functions behind `demux` and `zip_with_map`.
"""
