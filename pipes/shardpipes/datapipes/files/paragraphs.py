"""The stage of `lines_to_paragraphs()`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardpipes.core.stage import Stage
from shardpipes.core.user_code import call, label
from shardpipes.datapipes.files.handles import Item
from shardpipes.datapipes.files.neighbours import GAP, Neighbours


def by_newlines(lines: list[Any]) -> Any:
    return b"\n".join(lines) if isinstance(lines[0], bytes) else "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Paragraphs(Neighbours):
    """Joins a file's lines up to each empty line."""

    joiner: Callable[[list[Any]], Any]

    name, members, maker = "lines_to_paragraphs", "the lines of a file", "readlines"

    def key(self, path: Any, content: Any) -> Any:
        return path if content else GAP

    def joined(self, key: Any, group: list[Item]) -> Item:
        return key, call(label(self.name, self.joiner), self.joiner, [line for _, line in group])

    def gives_whole_groups(self, below: Stage) -> bool:
        # Only `readlines` is sure to yield all of a file's lines from one input item.
        return below.name == self.maker
