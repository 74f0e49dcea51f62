"""The stages that turn a batch of rows into columns.

- `collate`: `.collate()`, `sp.pad_collate`, and the function behind `.rows2columnar()`.
- `columns`: `.columns()`.
- `column_arrays`: converts one column to an array, for `.columns()`.
- `columnar`: the fast path of both stages, which reads batches from a table without making rows.
"""
