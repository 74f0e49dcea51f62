"""Cases that are large enough to show each default size and limit that decides an order."""

from release_replay import Case

import shardpipes as sp

_BLOCK_SAMPLES = 262_144
_TABLE_LIMIT = 65_536
_WINDOW_RECORDS = 8192
# The records of wide.txt.gz that fill 2 MiB.
_WINDOW_WIDE_RECORDS = 1772


def _case(make_pipe, batch_size=100, saved_at=2, limit=4):
    return Case(
        lambda seat: sp.DataLoader(make_pipe(seat.folder), batch_size, collate_fn=list),
        saved_at=saved_at,
        limit=limit,
    )


def _in_parts(size, **shuffle):
    return _case(
        lambda _: sp.source(range(size), part_sizes=[1000, size - 1000]).shuffle(**shuffle)
    )


def _lines(folder, name, *, counted=False):
    counts = {"counts": folder / f"{name}.counts.json"} if counted else {}
    return sp.read_lines(folder / name, **counts).map(int)


def _shuffled_lines(name, algo, *, counted=False):
    return _case(lambda folder: _lines(folder, name, counted=counted).shuffle(algo=algo))


def _saved_at_a_windows_end(name, records, windows):
    """A state is an offset into a window, and that of the last record overruns a smaller one."""
    steps = 4 * windows
    return _case(lambda folder: _lines(folder, name), records // 4, steps, steps + 1)


def _unread(name):
    """Loading the state tells indexed files from uncounted ones, without reading them."""
    return _case(lambda folder: sp.read_lines(folder / name), saved_at=0, limit=0)


# Counted lanes are cut into equal blocks, so py1b shows the size only where their number changes.
# py1e's window is the size itself.
LIMITS = {
    "permutation at the table limit": _case(lambda _: sp.source(range(_TABLE_LIMIT)).shuffle()),
    "permutation above it": _case(lambda _: sp.source(range(_TABLE_LIMIT + 1)).shuffle()),
    "permutation of 10**12": _case(lambda _: sp.source(range(10**12)).shuffle(seed=1)),
    "one block of samples": _in_parts(_BLOCK_SAMPLES, algo="py1b"),
    "one block of samples and one more": _in_parts(_BLOCK_SAMPLES + 1, algo="py1b"),
    "block of samples over fixed lanes": _in_parts(_BLOCK_SAMPLES + 100, algo="py1e", lanes=4),
    "block of samples, counted files": _shuffled_lines("many.txt.gz", "py1e", counted=True),
    "block of samples, uncounted files": _shuffled_lines("many.txt.gz", "auto"),
    "block of bytes, counted files": _shuffled_lines("wide.txt.gz", "py1e", counted=True),
    "block of bytes, uncounted files": _shuffled_lines("wide.txt.gz", "auto"),
    "buffer, counted": _case(lambda _: sp.source(range(30_000)).shuffle(algo="buffer")),
    "buffer, stream": _case(lambda _: sp.source(lambda: range(30_000)).shuffle()),
    "second window of records": _saved_at_a_windows_end("many.txt.gz", _WINDOW_RECORDS, 2),
    "third window of bytes": _saved_at_a_windows_end("wide.txt.gz", _WINDOW_WIDE_RECORDS, 3),
    "4 GiB is indexed": _unread("4GiB.txt"),
    "4 GiB and a byte is uncounted": _unread("over_4GiB.txt"),
}
