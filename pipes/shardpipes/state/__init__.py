"""Checkpoints: how far a loader has come, and how that is saved, checked and loaded.

A loader keeps its position in a `Progress`. For a counted pipe that is one position in the epoch's
order, which all ranks share. For an uncounted pipe it is a position in each of the rank's lanes.
docs/reference/state-format.md lists the saved keys, none of which may change.

The position in memory:

- `progress.py` has `Progress`. Start there.
- `clock.py` counts epochs.
- `lanes.py` tracks one rank's lanes, and decides which batch to request next.
- `requests.py` has the messages between a loader and its workers.
- `resize.py` carries the lanes' positions over to another number of ranks.
- `counted_pass.py` keeps what the saves during one pass over a counted pipe have in common.
- `usage.py` counts what each input of a named mix has delivered.

Saving and loading:

- `counted_states.py` and `uncounted_states.py` turn a `Progress` into a state dict, and back.
- `rank_records.py` does so for one rank's part of an uncounted state.
- `checksummed_json.py` packs fields into one string with a checksum.
- `format1.py` and `format2.py` have what is needed to read older states.

Checking that a state belongs to a pipe:

- `header.py` writes and checks the entries that describe the pipe.
- `identity.py` makes the texts in those entries, and `content.py` the hashes of the files,
  from the bytes that `file_samples.py` reads.
- `commits.py` takes a pipe back to the commits on the Hub that a state was saved at.
- `validation.py` has the errors for a state that can't be loaded.
- `changes.py` and `lane_changes.py` implement `allow_changes=True`.
"""
