"""The stages that turn a batch of rows into columns.

- `collate`: `.collate()`, and the default collation of `sp.DataLoader`.
- `pad_collate`: `sp.pad_collate`.
- `columns`: `.columns()`.
- `column_arrays`: converts one column to an array, for `.columns()`.
- `columnar`: the fast path of both stages, which reads batches from a table without making rows.
- `records`: takes dicts and tuples apart into fields, also for `.rows2columnar()`.
- `values`: turns one field's values into an array or a tensor, for all of these.
- `channels`: recognises images and waveforms, whose channels must not be padded.
"""
