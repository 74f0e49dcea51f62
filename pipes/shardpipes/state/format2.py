"""What is particular to states of format 2, which have the same layout as those of format 3.

Three more differences are handled where they arise. Such a state has no sample of its files'
content (`state/content.py`), and no counts for a cycled mix (`Cycle._replay_laps`). A run that
resumes from it keeps that format's order for a scheduled mix (`Run.order_format`).
"""

_CSV = {
    *("skip_lines", "skip_blank_lines", "fieldnames", "delimiter", "quoting", "quotechar"),
    *("doublequote", "escapechar", "skipinitialspace"),
}

# By stage, the arguments that formats 1 and 2 did not record. Such a state loads with any value.
UNRECORDED_ARGUMENTS: dict[str, set[str]] = {
    "bucketbatch": {"sort_key", "bucket_num", "use_in_batch_shuffle"},
    "filter": {"input_col", "branch"},
    "flatmap": {"input_col"},
    "groupby": {"guaranteed_group_size", "drop_remaining"},
    "list_files": {"masks", "recursive"},
    "list_files_by_fsspec": {"masks"},
    "list_files_by_s3": {"masks"},
    "map_batches": {"input_col"},
    "max_token_bucketize": {"shortest_first"},
    "on_disk_cache": {"stages"},
    "parse_csv": _CSV,
    "parse_csv_as_dict": _CSV,
    "read_from_stream": {"chunk"},
    "readlines": {"skip_lines"},
    "shuffled_flatmap": {"input_col"},
    "source": {"presharded", "indices", "data_source", "sampler_args"},
    "unbatch": {"unbatch_level"},
}
