"""`shardpipes demo`, which trains a small model on several ranks and workers."""

import argparse
from typing import Any

from shardpipes import checks
from shardpipes.demo.launch import launch


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a digit classifier on 2 ranks x 2 workers")
    parser.add_argument("--epochs", type=int, default=8)
    parser.set_defaults(run=_demo)


def _demo(arguments: argparse.Namespace) -> int:
    return launch(checks.integer("--epochs", arguments.epochs))
