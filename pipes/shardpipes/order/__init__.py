"""Orders and splits as integer arithmetic, with no I/O and no torch.

A checkpoint holds a seed and a position, not an order, so no result here may ever change. Most
orders are functions from an array of output positions to the input positions that they hold.

Basics:

- `keys.py` derives random keys and numbers, and `permutation.py` permutes a range or its laps.
- `routing.py` groups positions by the segment that they fall in.

Shuffles:

- `algorithms.py` is the table of the algorithms that `shuffle(algo=)` names.
- `parts.py` permutes parts and cuts them into lanes, and `blocks.py` shuffles inside a lane.
- `buffer.py` is the buffer shuffle, and `runs.py` permutes short runs of neighbouring records.

Dividing an epoch among ranks and workers:

- `steps.py` cuts the global order into each rank's batches.
- `lanes.py` interleaves lanes, and `schedule.py` assigns the lanes' batches to ranks.
- `levelling.py` hands an uncounted pipe's batches to short ranks, and cuts its last steps.
- `file_shares.py` assigns files whose record counts are unknown.
- `resized_batches.py` reassigns the batches of `bucketbatch` to another number of ranks.

Other stages:

- `by_length.py` makes the batches and steps of `batch_by`.
- `mixing.py` is for `mix`, `splitting.py` for `random_split`, and `weighted.py` for `sample`.
- `mix_tree.py` orders one round of a mix, and `mix_format2.py` does so for older checkpoints.
- `step_mixing.py` is for `mix(per="step")`.
"""
