"""The stages behind `.pack()`, which lays documents end to end in rows of a fixed length.

- `pack`: validates the arguments, and has the stage that cuts documents at the end of a row.
- `best_fit`: the stage for `split=False`, which fits whole documents into rows.
- `documents`: validates documents, and converts them to arrays.
- `packed_rows`: builds a row from documents, with padding and positions; also `sp.cu_seqlens`.
"""
