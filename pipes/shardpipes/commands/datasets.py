"""The commands `shardpipes datasets` and `shardpipes download`."""

import argparse
from typing import Any

from shardpipes import checks
from shardpipes.datasets.catalogue import CATALOGUE, Entry
from shardpipes.datasets.download import fetch, folder_for


def add_commands(commands: Any) -> None:
    listing = commands.add_parser("datasets", help="list the prebuilt data sets, or describe one")
    listing.add_argument("name", nargs="?", metavar="NAME")
    listing.add_argument("--markdown", action="store_true", help="print the manual's table")
    listing.set_defaults(run=_list)

    download = commands.add_parser("download", help="fetch and verify a data set ahead of a job")
    download.add_argument("name", metavar="NAME")
    download.add_argument("--root", help="as the factory's root; by default the cache")
    download.add_argument("--split", action="append", help="may be repeated; by default all")
    download.add_argument("--language", help="for CC100")
    download.set_defaults(run=_download)


def _entry(name: str) -> Entry:
    return CATALOGUE[checks.choice("NAME", name, CATALOGUE)]


def _splits(entry: Entry) -> str:
    counts = (f"{name} {count:,}" if count else "uncounted" for name, count in entry.splits.items())
    return "; ".join(counts).removeprefix("all ")


def markdown() -> str:
    """Return the table of data sets that the manual shows."""
    rows = [("Name", "Splits", "Item", "Checked on", "Licence", "Credit"), ("---",) * 6]
    rows += [
        (
            f"`{name}`",
            _splits(entry),
            f"`{entry.item}`",
            entry.checked,
            entry.licence,
            entry.citation,
        )
        for name, entry in CATALOGUE.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _list(arguments: argparse.Namespace) -> int:
    if arguments.name:
        _describe(_entry(arguments.name))
    elif arguments.markdown:
        print(markdown())
    else:
        for name, entry in CATALOGUE.items():
            print(f"{name:22}{_splits(entry)}")
        print(f"{'Digits':22}ships with the package\n{'ImageFolder':22}your own images")
    return 0


def _describe(entry: Entry) -> None:
    facts = {
        "item": entry.item,
        "splits": _splits(entry),
        "classes": ", ".join(
            f"{label_id} {class_name}"
            for label_id, class_name in enumerate(entry.classes, entry.first_label)
        ),
        "languages": " ".join(entry.languages),
        "licence": entry.licence,
        "credit": entry.citation,
    }
    for label, fact in facts.items():
        if fact:
            print(f"{label}: {fact}")
    for file in entry.files:
        print(f"file: {file.name} {file.checksum}".rstrip(), *file.urls, sep="\n  ")


def _download(arguments: argparse.Namespace) -> int:
    name, entry = arguments.name, _entry(arguments.name)
    if name == "CC100":
        checks.choice("--language", arguments.language, entry.languages)
    elif arguments.language:
        raise ValueError(f"--language is for CC100; the files of {name} don't depend on it")
    splits = [
        checks.choice("--split", split_name, entry.splits)
        for split_name in arguments.split or entry.splits
    ]
    needed = dict.fromkeys(
        tuple(choices)
        for split in splits
        for choices in entry.downloads(split, arguments.language or "").values()
    )
    for choices in needed:
        print(fetch(folder_for(name, arguments.root), choices))
    return 0
