"""`shardpipes demo`, which trains small models on several ranks, and survives a kill."""

import argparse
from typing import Any

from shardpipes import checks
from shardpipes.demo.launch import launch
from shardpipes.demo.recovery import kill_and_resume


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "demo", help="train on 2 ranks; then kill a run on 3 ranks, and resume it on 2"
    )
    parser.add_argument("--epochs", type=int, default=8)
    parser.set_defaults(run=_demo)


def _demo(arguments: argparse.Namespace) -> int:
    return launch(checks.integer("--epochs", arguments.epochs)) or int(not kill_and_resume())
