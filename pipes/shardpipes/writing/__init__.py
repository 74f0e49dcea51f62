"""`sp.write`, which stores a pipe's samples in shards, as a job that can be killed and rerun.

`writer.py` appends the `Write` stage of `stage.py` to the pipe, and `running.py` runs it in the
workers. There a `ShardWriter` fills drafts, which are shards under a temporary name. The main
process records each draft in the job's files (`job.py`), and then renames it. A rerun compares
`sample_hashes.py` and `functions.py` with what the job recorded.
"""
