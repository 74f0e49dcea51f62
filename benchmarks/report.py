"""Merge the recorded tables of several runs into ranges, and plot the speed against the peers."""

import argparse
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness import PLOTS, table

Table = list[list[str]]  # The first row is the header.
_NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?)")

# The job, the start of its table's title, and the peer's name in that table.
HEADLINES = (
    ("ints through map and filter", "200,000 ints", "torchdata.nodes"),
    ("arrays, in batches", "60,000 x 784", "DataLoader(TensorDataset)"),
    ("JSONL to dicts", "JSONL to dicts", "Hugging Face datasets"),
    ("Parquet to dicts", "Parquet to dicts", "Hugging Face datasets"),
    ("tar samples, undecoded", "Tar, undecoded", "WebDataset"),
    ("JPEGs to random crops", "Random crops of photographs", "WebDataset with Pillow"),
    ("8 frames of a video", "8 frames of 224", "decord"),
    ("MDS shards", "MDS, shuffled", "StreamingDataset"),
    ("windows over token files", "Shuffled windows: millions of tokens", "LitData"),
    ("gzip JSONL, mixed and packed", "Filtered, mixed and packed", "Zephon"),
)


def merged_cell(cells: Sequence[str]) -> str:
    """One cell of several runs. Whole numbers become their median, and others their range."""
    pieces = [_NUMBER.split(cell) for cell in cells]
    if len({tuple(split[::2]) for split in pieces}) > 1:
        return " or ".join(dict.fromkeys(cells))
    return "".join(
        _merged_number(texts) if place % 2 else texts[0]
        for place, texts in enumerate(zip(*pieces, strict=True))
    )


def _merged_number(texts: Sequence[str]) -> str:
    ordered = sorted(texts, key=_value)
    if "." not in texts[0] and ordered[0] != ordered[-1]:
        return f"{statistics.median(map(_value, texts)):,.0f}"
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def _value(cell: str) -> float:
    return float(_NUMBER.findall(cell)[0].replace(",", ""))


def rates_of(name: str, lines: Table) -> list[list[float]]:
    """The rates of each contender whose name starts so. A contender is a column, or else a row."""
    header, *rows = lines
    if name in header:
        return [[_value(row[header.index(name)]) for row in rows]]
    columns = [n for n, title in enumerate(header) if n and not title.startswith("of ")]
    return [[_value(row[n]) for n in columns] for row in rows if row[0].startswith(name)]


def speedups(peer: str, lines: Table) -> list[float]:
    """Our first contender's rates over those of the peer in its fastest setting."""
    ours, settings = rates_of("shardpipes", lines)[0], rates_of(peer, lines)
    return [rate / max(theirs) for rate, *theirs in zip(ours, *settings, strict=True)]


def plot(ratios: dict[str, list[float]]) -> None:
    figure, axes = plt.subplots(figsize=(9, 4.2), layout="constrained")
    for place, values in enumerate(ratios.values()):
        low, high = min(values), max(values)
        axes.barh(place, statistics.median(values) - 1, left=1, height=0.6, color="#8cb8dc")
        axes.plot([low, high], [place, place], "|-", color="black")
        label = _merged_number([f"{low:.1f}", f"{high:.1f}"])
        axes.text(high * 1.06, place, f"{label}x", va="center")
    axes.set_xscale("log")
    axes.set_xlim(min(1, *map(min, ratios.values())), 2 * max(map(max, ratios.values())))
    axes.set_xticks(ticks := (1, 2, 5, 10, 20), [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.set_xlabel("speed on one core against the peer (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOTS / "speed.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("record", type=Path, help="the file that `--record` has filled")
    runs: dict[str, list[Table]] = defaultdict(list)
    for line in parser.parse_args().record.read_text().splitlines():
        title, lines = json.loads(line)
        runs[title].append(lines)
    for title, tables in runs.items():
        header, *rows = (
            list(map(merged_cell, zip(*row, strict=True))) for row in zip(*tables, strict=True)
        )
        table(f"{title} (runs: {len(tables)})", header, rows)

    ratios = {
        f"{job}, against {peer}": [
            ratio
            for title in filter(lambda title: title.startswith(start), runs)
            for lines in runs[title]
            for ratio in speedups(peer, lines)
        ]
        for job, start, peer in HEADLINES
    }
    if all(ratios.values()):
        plot(ratios)
    else:
        print("\nThe plot was not drawn, as some of its suites are not in the record.")


if __name__ == "__main__":
    main()
