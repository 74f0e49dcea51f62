"""`shardpipes audit`, which runs `sp.audit` on the pipe that a function returns."""

import argparse
import importlib
import os
import sys
from typing import Any

from shardpipes.auditing.runner import run_audit
from shardpipes.pipe import Pipe


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("audit", help="check a pipe for lost samples and uneven steps")
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="a function that returns a pipe")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--lanes", type=int, help="as for sp.DataLoader")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--plot", metavar="FILE", help="also save the plot, as in audit.png")
    parser.set_defaults(run=_audit)


def _audit(arguments: argparse.Namespace) -> int:
    module, _, name = arguments.target.partition(":")
    if not (module and name):
        raise ValueError(f"the target must look like module:function, not {arguments.target!r}")
    sys.path.insert(0, os.getcwd())
    target = getattr(importlib.import_module(module), name, None)
    pipe = target() if callable(target) else target
    if not isinstance(pipe, Pipe):
        raise ValueError(f"{arguments.target} must be a function that returns a pipe; got {pipe!r}")
    layout = arguments.world_size, arguments.num_workers, arguments.epochs
    report = run_audit(pipe, *layout, None, arguments.lanes, progress=True)
    print(report)
    if arguments.plot:
        report.plot().savefig(arguments.plot)
    return 0 if report.ok else 1
