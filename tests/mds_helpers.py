"""A writer of MDS shards, for tests. `tests/fixtures/mds/` is from MosaicML's own."""

import gzip
import hashlib
import json
import struct
from itertools import accumulate


def write_mds(folder, shards, *, gz=False, hashed=True, prefix="shard"):
    """Write a shard for each list of ids, and the index. A sample is `{"id": id, "text": ...}`."""
    folder.mkdir(parents=True, exist_ok=True)
    columns = {
        "column_names": ["id", "text"],
        "column_encodings": ["int", "str"],
        "column_sizes": [8, None],
    }
    settings, entries = json.dumps(columns).encode(), []
    for number, ids in enumerate(shards):
        samples = [struct.pack("<Iq", id % 5, id) + b"x" * (id % 5) for id in ids]
        edges = accumulate(map(len, samples), initial=8 + 4 * len(samples) + len(settings))
        raw = struct.pack(f"<{len(samples) + 2}I", len(samples), *edges) + settings
        raw, name = raw + b"".join(samples), f"{prefix}.{number:05}.mds"
        hashes = {"sha1": hashlib.sha1(raw).hexdigest()} if hashed else {}
        entry = {"format": "mds", "samples": len(samples), "zip_data": None, **columns}
        entry["raw_data"] = {"basename": name, "bytes": len(raw), "hashes": hashes}
        if gz:
            raw, name = gzip.compress(raw, mtime=0), f"{name}.gz"
            entry["zip_data"] = {"basename": name, "bytes": len(raw), "hashes": {}}
        (folder / name).write_bytes(raw)
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder
