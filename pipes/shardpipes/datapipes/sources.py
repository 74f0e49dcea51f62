"""The sources over a sampler and over chosen indices, which record what decides their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from shardpipes.sources.memory import Indexed
from shardpipes.sources.stream import Stream


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplerSource(Stream):
    """The indices that one of torch's samplers draws."""

    length: int  # of the sampler's `data_source`
    args: Sequence[Any] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)

    def arguments(self) -> dict[str, Any]:
        """Record only numbers and strings: other values may print differently in each run."""
        values = [*enumerate(self.args), *sorted(self.kwargs.items())]
        plain = {name: value for name, value in values if isinstance(value, Real | str)}
        return {"data_source": self.length, "sampler_args": plain or None}


@dataclass(frozen=True, eq=False, kw_only=True)
class ChosenItems(Indexed):
    """The items of a map-style DataPipe at `indices`."""

    indices: list[Any] = field(repr=False)

    @cached_property
    def _indices_outline(self) -> str:
        keys = [int(key) if isinstance(key, Integral) else key for key in self.indices]
        return Indexed((), keys).outline()

    def arguments(self) -> dict[str, Any]:
        return {"indices": self._indices_outline}
