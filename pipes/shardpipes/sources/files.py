"""What the sources over files of records share."""

from dataclasses import dataclass
from typing import Any

from shardpipes.sources.records import RecordFiles
from shardpipes.stages.base import Source


@dataclass(frozen=True, eq=False)
class FileSource(Source):
    data: RecordFiles

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.data.format.reader

    @property
    def has_parts(self) -> bool:
        return True

    @property
    def reads_files(self) -> bool:
        return True

    def arguments(self) -> dict[str, Any]:
        usual = {"encoding": "utf-8", "header": True, "quoting": True, "skip_lines": 0}
        options = self.data.format.options()
        return {name: value for name, value in options.items() if value != usual.get(name)}

    def fingerprint(self) -> str:
        # The same files have another order when they are read in another way.
        way = "uncounted" if not self.counted else "counted" if self.sequential else "indexed"
        return f"{self.data.fingerprint}, {way}"
