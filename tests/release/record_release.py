"""Record what a release does, as the fixtures that the tests in this folder hold later code to.

Run it by hand, with RELEASE a checkout of the release and not the code under test:

    PYTHONPATH=$RELEASE/pipes:$RELEASE/tests python tests/release/record_release.py NUMBER FOLDER

tests/fixtures/release_1 is from commit d90fa0a, and release_2 from b498a2b. To add cases, record
into a new folder with `--data tests/fixtures/release_NUMBER/data`, and copy over the files that
gained some.

One file of each release may follow the code under test. After a deliberate change to the order of
new runs, this records its new_runs.json again, and touches nothing else. That of the first release
holds only the cases that differ from what it recorded.

    PYTHONPATH=tests python tests/release/record_release.py NUMBER --new-runs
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
import release_2_files
import release_2_jobs
import release_2_ranks
import release_2_trainer
import torch
from release_2_cases import CASES, CASES_WITH_WORKERS
from release_2_retired import RETIRED_CASES
from release_api import describe_api, describe_commands
from release_files import PARTS, RELEASES, write_large_files, write_small_files
from release_limits import LIMITS
from release_orders import ORDERS, ORDERS_WITH_PROCESSES, summarise_orders
from release_ranks import PIPES, record_on_ranks
from release_replay import load_records, record, unbroken_outputs
from release_resumes import new_run, record_resumes
from release_scenarios import SCENARIOS, SCENARIOS_WITH_WORKERS
from release_selection import select
from release_sources import Seat
from release_table import Row

import shardpipes as sp
from shardpipes import cli

_COUNTED = ("jsonl", "txt_gz", "tar_gz", "damaged_gz", "long_gz", "many.txt.gz", "wide.txt.gz")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release", type=int, choices=RELEASES, help="whose cases to record")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("output", type=Path, nargs="?", help="a folder that does not exist yet")
    target.add_argument("--new-runs", action="store_true", help="only replace new_runs.json")
    parser.add_argument("--data", type=Path, help="the stored input files to keep")
    arguments = parser.parse_args()
    if arguments.output and arguments.output.exists():
        parser.error(f"{arguments.output} exists, and recorded results are never overwritten")
    print(f"recording {Path(sp.__file__).parent}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SHARDPIPES_CACHE=f"{scratch}/cache", GLOO_SOCKET_IFNAME="lo")
        folder = Path(scratch, "files")
        if arguments.new_runs and arguments.release == 1:
            _record_changed_runs(folder)
            return
        if arguments.new_runs:
            release_2_files.write_files(folder)
            _record_new_runs(folder, RELEASES[2], load_records("states.json.xz", 2))
            return
        output = arguments.output.absolute()
        # This comes first, as a format that the cases register would show in the commands.
        api = {"objects": describe_api(arguments.release), "commands": describe_commands()}
        recorder = {1: _record_release_1, 2: _record_release_2}[arguments.release]
        recorder(folder, output, arguments.data)
        (output / "api.json").write_text(json.dumps(api, indent=1) + "\n")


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


def _record_release_1(folder, output, kept):
    def record_row(row):
        try:
            row.pipe(Seat(folder, 0, row.ranks))
        except ValueError:  # the release refuses this chain
            return None
        return _record(row.name, row.case(), folder)

    def record_cases(cases):
        return {name: _record(name, case, folder) for name, case in cases.items()}

    _write_files(folder, output, kept)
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
        _save(output / name, records)


def _record_changed_runs(folder):
    write_small_files(folder)
    write_large_files(folder)
    named = {"limits.json": LIMITS, "scenarios.json.xz": SCENARIOS | SCENARIOS_WITH_WORKERS}
    recorded = load_records("orders.json")
    orders = summarise_orders(ORDERS | ORDERS_WITH_PROCESSES, folder)
    changed = {"orders.json": {name: own for name, own in orders.items() if own != recorded[name]}}
    for file in (*named, "table.json.xz", "further_table.json.xz"):
        changed[file] = {}
        for name, recorded in load_records(file).items():
            case = named[file][name] if file in named else Row.named(name).case()
            if (outputs := unbroken_outputs(case, folder, recorded)) != recorded["unbroken"]:
                changed[file][name] = outputs
    (RELEASES[1] / "new_runs.json").write_text(json.dumps(changed, indent=1) + "\n")


def _record_release_2(folder, output, kept):
    if kept:
        shutil.copytree(kept, output / "data")
    else:
        release_2_files.store_files(folder.with_name("first"), output / "data")
    release_2_files.write_files(folder, output)
    states = _each(CASES | CASES_WITH_WORKERS | RETIRED_CASES, record_resumes, folder)
    _save(output / "states.json.xz", states)
    _record_new_runs(folder, output, states)
    _save(output / "ranks.json", release_2_ranks.record(folder, output))
    _save(output / "jobs.json", release_2_jobs.record(folder))
    _save(output / "trainer.json", release_2_trainer.record(folder))


def _record_new_runs(folder, output, states):
    cases = {name: (case, states[name]) for name, case in (CASES | CASES_WITH_WORKERS).items()}
    runs = _each(cases, lambda pair, folder: new_run(*pair, folder), folder)
    _save(output / "new_runs.json", runs)


def _each(cases, record_one, folder):
    records, errors = {}, []
    for name, case in cases.items():
        try:
            records[name] = record_one(case, folder)
        except Exception as error:
            error.add_note(f"in the case {name}")
            errors.append(error)
    if errors:
        raise ExceptionGroup("some cases could not be recorded", errors)
    return records


def _save(path, records):
    lines = (f"{json.dumps(case)}: {json.dumps(one)}" for case, one in records.items())
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    path.write_bytes(lzma.compress(content) if path.suffix == ".xz" else content)
    print(f"{path.name}: {len(records)} cases")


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
