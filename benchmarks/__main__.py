"""Run the suites, and print a Markdown table for each."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from benchmarks.harness import printed

SUITES = (
    "memory",
    "files",
    "index",
    "loaders",
    "ray_data",
    "tables",
    "arrow_mds",
    "windows",
    "arrays",
    "images",
    "audio",
    "video",
    "transport",
    "gpu",
    "remote",
    "resume",
    "lanes",
    "ranks",
    "seeding",
    "tokens",
    "tokenizing",
    "batching",
    "growth",
    "orders",
    "imports",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument(
        "--record", type=Path, default=os.devnull, help="add the tables to this file, for a report"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as folder, arguments.record.open("a") as record:
        os.environ.update(SHARDPIPES_CACHE=f"{folder}/cache", HF_HOME=f"{folder}/hf")
        for suite in arguments.suites:
            importlib.import_module(f"benchmarks.{suite}").run(Path(folder))
            record.writelines(f"{json.dumps(table)}\n" for table in printed)
            record.flush()
            printed.clear()


if __name__ == "__main__":
    main()
