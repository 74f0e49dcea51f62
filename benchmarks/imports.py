"""What a new interpreter pays after `import torch`, to import shardpipes and to get a batch."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import table

ROUNDS = 7
FIRST_BATCH = "next(iter(sp.DataLoader({}.shuffle().sharding_filter(), 8, num_workers={})))"
PROGRAMS = {
    "`import shardpipes`": "",
    "and the first batch of `sp.source`": FIRST_BATCH.format("sp.source(range(1000))", 0),
    "and the first batch of `sp.read_jsonl`": FIRST_BATCH.format("sp.read_jsonl(sys.argv[1])", 0),
    "the same with 2 workers": FIRST_BATCH.format("sp.read_jsonl(sys.argv[1])", 2),
    "`from shardpipes import *`": "from shardpipes import *",
}
TIMED = """
import sys, time
start = time.process_time()
import torch
middle, modules = time.process_time(), len(sys.modules)
import shardpipes as sp
{}
print(middle - start, time.process_time() - middle, len(sys.modules) - modules)
"""


def measured(program: str, folder: Path) -> tuple[float, float, int]:
    """The program's CPU seconds, their ratio to those of torch's import, and its new modules."""
    # An installed package has its bytecode compiled, which a checkout may lack.
    compiling = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    command = [sys.executable, "-c", TIMED.format(program), str(folder / "imports.jsonl")]
    output = subprocess.check_output(command, env=os.environ | compiling)
    of_torch, seconds, modules = map(float, output.split())
    return seconds, seconds / of_torch, int(modules)


def run(folder: Path) -> None:
    (folder / "imports.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(1000)))
    rounds = [[measured(one, folder) for one in PROGRAMS.values()] for _ in range(ROUNDS + 1)]
    rows = []
    for name, results in zip(PROGRAMS, zip(*rounds[1:], strict=True), strict=True):
        seconds, ratio, modules = map(statistics.median, zip(*results, strict=True))
        rows.append([name, f"{seconds:.3f}", f"{ratio:.2f}", f"{modules:.0f}"])
    title = "After `import torch`: CPU time of the main process (target for the import: 0.15 s)"
    table(title, ["", "seconds", "of torch's import", "modules"], rows)
