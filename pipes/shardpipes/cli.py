"""The `shardpipes` command."""

import argparse
import sys
from collections.abc import Sequence

from shardpipes import checks, counting
from shardpipes.auditing import command as audit_command
from shardpipes.datasets import commands as dataset_commands
from shardpipes.demo.launch import launch


def _demo(arguments: argparse.Namespace) -> int:
    return launch(checks.integer("--epochs", arguments.epochs))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardpipes", description="Data pipes for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a digit classifier on 2 ranks x 2 workers")
    demo.add_argument("--epochs", type=int, default=8)
    demo.set_defaults(run=_demo)

    counting.add_command(commands)
    audit_command.add_command(commands)
    dataset_commands.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"shardpipes: {error}", file=sys.stderr)
        return 2
    return status
