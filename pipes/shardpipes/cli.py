"""The `shardpipes` command."""

import argparse
import sys
from collections.abc import Sequence

from shardpipes.commands import audit, count, datasets, demo, index, peek
from shardpipes.showing.text import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardpipes", description="Data pipes for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, peek, count, index, audit, datasets):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, OSError, ImportError) as error:
        lines = f"shardpipes: {error}".split("\n")  # errors may quote the data
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 2
    return status
