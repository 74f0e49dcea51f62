"""Record what a release does, as the fixtures that the tests in this folder hold later code to.

Run it by hand, with RELEASE a checkout of the release and not the code under test:

    PYTHONPATH=$RELEASE/pipes:$RELEASE/tests python tests/release/record_release.py FOLDER

tests/fixtures/release_1 is from commit d90fa0a. To add cases, record into a new folder with
`--data tests/fixtures/release_1/data`, and copy over the files that gained some.
"""

import argparse
import json
import lzma
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from release_api import describe_api, describe_commands
from release_files import PARTS, write_large_files, write_small_files
from release_limits import LIMITS
from release_orders import ORDERS, ORDERS_WITH_PROCESSES, summarise_orders
from release_ranks import PIPES, record_on_ranks
from release_replay import record
from release_scenarios import SCENARIOS, SCENARIOS_WITH_WORKERS
from release_selection import select
from release_sources import Seat

import shardpipes as sp
from shardpipes import cli

_COUNTED = ("jsonl", "txt_gz", "tar_gz", "damaged_gz", "long_gz", "many.txt.gz", "wide.txt.gz")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--data", type=Path, help="Parquet and count files to keep")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists, and recorded results are never overwritten")
    print(f"recording {Path(sp.__file__).parent}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SHARDPIPES_CACHE=f"{scratch}/cache", GLOO_SOCKET_IFNAME="lo")
        folder, output = Path(scratch, "files"), arguments.output.absolute()
        _write_files(folder, output, arguments.data)
        _record_all(folder, output)


def _write_files(folder, output, kept):
    data = output / "data"
    if kept:
        shutil.copytree(kept, data)
    else:
        (data / "parquet").mkdir(parents=True)
        for index, numbers in enumerate(zip(PARTS[::2], PARTS[1::2], strict=True)):
            table = pa.table({"id": [*numbers[0], *numbers[1]]})
            path = data / "parquet" / f"{index}.parquet"
            pq.write_table(table, path, row_group_size=7, compression="none")
    write_small_files(folder, output)
    write_large_files(folder)
    for name in _COUNTED:
        if not (counts := data / f"{name}.counts.json").exists():
            assert cli.main(["count", str(folder / name), "--output", str(counts)]) == 0
            shutil.copy(counts, folder)


def _record_all(folder, output):
    def record_row(row):
        try:
            row.pipe(Seat(folder, 0, row.ranks))
        except ValueError:  # the release refuses this chain
            return None
        return _record(row.name, row.case(), folder)

    def record_cases(cases):
        return {name: _record(name, case, folder) for name, case in cases.items()}

    api = {"objects": describe_api(), "commands": describe_commands()}
    (output / "api.json").write_text(json.dumps(api, indent=1) + "\n")
    table, further = select(record_row)
    files = {
        "limits.json": record_cases(LIMITS),
        "orders.json": summarise_orders(ORDERS | ORDERS_WITH_PROCESSES, folder),
        "ranks.json": {name: record_on_ranks(name, folder, output) for name in PIPES},
        "scenarios.json.xz": record_cases(SCENARIOS | SCENARIOS_WITH_WORKERS),
        "table.json.xz": dict(sorted(table.items())),
        "further_table.json.xz": dict(sorted(further.items())),
    }
    for name, records in files.items():
        lines = (f"{json.dumps(case)}: {json.dumps(one)}" for case, one in records.items())
        content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        (output / name).write_bytes(lzma.compress(content) if name.endswith(".xz") else content)
        print(f"{name}: {len(records)} cases")


def _record(name, case, folder):
    try:
        recorded = record(case, folder)
        if case.resumed_by is None:
            assert recorded["resumed"].items() <= recorded["unbroken"].items(), "a wrong resume"
    except Exception as error:
        error.add_note(f"in the case {name}")
        raise
    return recorded


if __name__ == "__main__":
    main()
