"""The cases that are a source x a shuffle x a stage x a layout, and their names."""

import zlib
from typing import NamedTuple

from release_replay import Case
from release_sources import LONG_SOURCES
from release_stages import ENDLESS_STAGES, STAGES, Chain

import shardpipes as sp

_ENDLESS_STEPS = 20


class Row(NamedTuple):
    source: str
    shuffle: str
    stage: str
    ranks: int = 1
    workers: int = 0

    @classmethod
    def named(cls, name):
        source, shuffle, stage, layout = name.split(" | ")
        return cls(source, shuffle, stage, *map(int, layout.split("x")))

    @property
    def name(self):
        return f"{self.source} | {self.shuffle} | {self.stage} | {self.ranks}x{self.workers}"

    def pipe(self, seat):
        return STAGES[self.stage](Chain(self.source, self.shuffle, seat))

    def loader(self, seat, batch_size=None):
        return sp.DataLoader(
            self.pipe(seat),
            batch_size or (200 if self.source in LONG_SOURCES else 6),
            collate_fn=list,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
        )

    def case(self):
        """The epoch and the moment of the save vary from row to row."""
        dice = zlib.crc32(self.name.encode())
        return Case(
            self.loader,
            self.ranks,
            epoch=dice % 3,
            saved_at=(0.25, 0.45, 0.65, 0.85)[dice // 3 % 4],
            limit=_ENDLESS_STEPS if self.stage in ENDLESS_STAGES else None,
        )
