"""Run the suites, and print a Markdown table for each."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

SUITES = (
    "memory",
    "files",
    "index",
    "loaders",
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
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    suites = parser.parse_args().suites
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SHARDPIPES_CACHE=f"{folder}/cache", HF_HOME=f"{folder}/hf")
        for suite in suites:
            importlib.import_module(f"benchmarks.{suite}").run(Path(folder))


if __name__ == "__main__":
    main()
