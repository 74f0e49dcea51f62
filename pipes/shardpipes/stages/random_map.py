"""The stage behind `.random_map()`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, Sample, State
from shardpipes.core.graph import depth
from shardpipes.core.run import Run
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.user_code import call, label
from shardpipes.core.view import View
from shardpipes.order.keys import Positions, derive
from shardpipes.stages.elementwise import OneToOne
from shardpipes.stages.skipping import Failed


@dataclass(frozen=True, eq=False)
class RandomMap(OneToOne):
    """Implements `.random_map()`: yields `fn(item, rng)`.

    Each generator is seeded from the epoch's key and the sample's identity, so a sample gets the
    same random numbers with any number of ranks and workers.
    """

    fn: Callable[[Any, np.random.Generator], Any]
    # If set, an error yields a `Failed` marker, and a `SkipErrors` stage follows to remove it.
    skips: bool = False

    name = "random_map"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.VARIES, Behaviour.DRAWS, Behaviour.NEEDS_SAMPLES}

    def open_view(self, run: Run) -> View:
        source, apply = self.parent.view(run), self._applier(run)

        def samples(positions: Positions) -> Iterator[Sample]:
            yield from source.identify(positions).tolist()

        return source.yielding(lambda positions: apply(source.take(positions), samples(positions)))

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent, apply = self.parent.cursor(run, state), self._applier(run)
        return parent.through(lambda items: apply(items, iter(parent.sample, None)))

    def _applier(self, run: Run) -> Callable[[Iterator[Any], Iterable[Sample]], Iterator[Any]]:
        """A function that maps `fn` over items and the identities of their samples."""
        key = run.key(None, self.name, depth(self, {Behaviour.DRAWS}))
        stage = label(self.name, self.fn)

        def applied(item: Any, sample: Sample) -> Any:
            try:
                return call(stage, self.fn, item, np.random.default_rng(derive(key, *sample)))
            except Exception as error:
                if not self.skips or isinstance(error, self.never_skipped):
                    raise
                reason = f"{stage} raised {error!r}"
                return Failed(lambda: reason)

        return partial(map, applied)
