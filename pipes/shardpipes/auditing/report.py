"""The result of an audit."""

import html
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardpipes import checks

_MOST_POINTS = 50_000  # a plot of more samples shows only every n-th


@dataclass(frozen=True, repr=False)
class AuditReport:
    """The result of `sp.audit`, for the worst epoch. Workers are keyed by `(rank, worker)`."""

    samples: int
    lost: int
    duplicated: int
    steps_per_rank: list[int]  # under `sp.DataLoader` and a process group
    own_steps_per_rank: list[int]  # when the pipe is iterated in any other way
    repeated: int  # the items that `sp.DataLoader` repeats, to give each rank a last step
    epochs_differ: bool | None  # None if only one epoch was run
    parts_opened: dict[tuple[int, int], int]
    read_amplification: dict[tuple[int, int], float]  # 1 if a worker reads only its own samples
    mixing: float  # 0 for the source's order, about 1 for a uniform shuffle
    stage_seconds: dict[str, float]
    _positions: list[list[list[int]]]  # the source positions in each step of each rank
    _labels: list[list[Any]]  # the labels in each step of rank 0

    @property
    def would_hang(self) -> bool:
        """Whether a collective in every step would leave some rank waiting."""
        return len(set(self.steps_per_rank)) > 1

    @property
    def ok(self) -> bool:
        """Whether no sample was lost or duplicated, and all ranks make equally many steps."""
        return not (self.lost or self.duplicated or self.would_hang)

    def _rows(self) -> list[tuple[str, str]]:
        steps = _range(self.steps_per_rank, "d")
        if self.would_hang:
            steps += " (uneven: a collective would hang; shuffle, or end the pipe in .batch(n))"
        elif self.own_steps_per_rank != self.steps_per_rank:
            steps += f" under sp.DataLoader, which levels {_range(self.own_steps_per_rank, 'd')}"
        padding = [("repeated", f"{self.repeated}, to fill the last step")] if self.repeated else []
        return [
            ("result", "ok" if self.ok else "FAILED"),
            ("samples", str(self.samples)),
            ("lost", str(self.lost)),
            ("duplicated", str(self.duplicated)),
            *padding,
            ("steps per rank", steps),
            ("epochs differ", {True: "yes", False: "no", None: "not checked"}[self.epochs_differ]),
            ("parts opened", _range(self.parts_opened.values(), "d") + " per worker"),
            (
                "read amplification",
                _range(self.read_amplification.values(), ".2f") + " per worker",
            ),
            ("mixing", f"{self.mixing:.2f} of a uniform shuffle"),
            *((f"time in {name}", f"{time:.3f} s") for name, time in self.stage_seconds.items()),
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)

    def _repr_html_(self) -> str:
        cells = (map(html.escape, row) for row in self._rows())
        return "<table>{}</table>".format(
            "".join(f"<tr><th>{a}</th><td>{b}</td></tr>" for a, b in cells)
        )

    def plot(self) -> Any:
        """A matplotlib figure of source position against step, and of rank 0's labels per step."""
        pyplot = checks.optional_module("matplotlib.pyplot", "plot")
        labelled = any(label is not None for step in self._labels for label in step)
        figure, axes = pyplot.subplots(
            1 + labelled, squeeze=False, sharex=True, layout="constrained"
        )
        stride = self.samples // _MOST_POINTS + 1
        for rank, steps in enumerate(self._positions):
            points = [(number, position) for number, step in enumerate(steps) for position in step]
            if points:
                axes[0, 0].scatter(*zip(*points[::stride], strict=True), s=3, label=f"rank {rank}")
        axes[0, 0].set_ylabel("source position")
        if 1 < len(self._positions) <= 8 and self.samples:
            axes[0, 0].legend(loc="upper left", bbox_to_anchor=(1, 1), markerscale=3)
        if labelled:
            self._plot_labels(axes[1, 0])
        axes[-1, 0].set_xlabel("step")
        return figure

    def _plot_labels(self, axes: Any) -> None:
        counts = [Counter(map(str, step)) for step in self._labels]
        names = sorted({name for step in counts for name in step})
        heights = [[step[name] for step in counts] for name in names]
        # An unescaped dollar sign would start matplotlib's math markup.
        axes.stackplot(
            range(len(counts)),
            heights,
            labels=[name.replace("$", r"\$") for name in names],
            step="mid",
        )
        axes.set_ylabel("labels per batch (rank 0)")
        if len(names) <= 10:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def _range(values: Iterable[float], style: str) -> str:
    """The lowest and the highest value as text, such as "3 to 4", in the format `style`."""
    ordered = sorted(values)
    low, high = format(ordered[0], style), format(ordered[-1], style)
    return low if low == high else f"{low} to {high}"
