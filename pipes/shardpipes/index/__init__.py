"""Indexes of data files: how many records each file has, and at which byte offsets.

Offsets, for random access:
    packs       the file format: a pack holds the offsets of the records of several data files
    offsets     looks records up in packs; the base class of the next two
    cached      the automatic index of plain local files, in the cache
    members     the keys and members' places that the automatic index of tar files also holds
    folder      reads the index folder that `index=` names
    misreadings recognises such a folder that was made from a misread file
    building    writes that folder, for `shardpipes index`
    recoded     UTF-8 copies of text files in other encodings, which their offsets refer to
    maps        memory-maps packs and data files

Counts only:
    counts      the count file that `counts=` names
    written     the counts that `sp.write` leaves next to its shards
    row_groups  the schema and row counts of Parquet files, from their footers
    record_batches
                the same of Arrow IPC files, from their headers; their cache and their index

`naming` matches the names in an index or a count file with the listed files.
"""
