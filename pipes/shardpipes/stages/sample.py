"""The stage behind `.sample()`, which draws with replacement."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from shardpipes.core.graph import written
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Traits
from shardpipes.core.view import Samples, View
from shardpipes.order.keys import Positions, draws
from shardpipes.order.routing import edges_of
from shardpipes.order.weighted import Weights, sorted_draws


@dataclass(frozen=True, eq=False)
class WeightedSample(Stage):
    """Implements `.sample()`: yields an epoch's `count` weighted draws from a counted input.

    The draws are sorted by their position in the input, so they stay grouped by file. The planner
    adds a shuffle after this stage, which reads the files in the way that suits the source.
    """

    weights: Weights
    count: int

    name = "sample"

    def own_traits(self) -> Traits:
        return {Behaviour.KEEPS_COUNT, Behaviour.VARIES, Behaviour.RESAMPLES, Behaviour.PASSES_ON}

    def arguments(self) -> dict[str, Any]:
        weights = f"{len(self.weights)} #{self.weights.digest}"
        return {"weights": weights, "num_samples": self.count}

    def open_view(self, run: Run) -> View:
        source, key = self.parent.view(run), run.key(None, self.name)
        if source.length != len(self.weights):
            raise ValueError(
                f"sample has {len(self.weights)} weights, but {written(self.parent)} has "
                f"{source.length} samples; give one weight for each of those, in source order and "
                "for all ranks together"
            )
        drawn = cache(partial(sorted_draws, self.weights, key, self.count))

        def identify(positions: Positions) -> Samples:
            # Each draw gets its own lap number, so random_map treats repeats independently.
            samples = source.identify(drawn()[positions])
            samples[:, 1] = draws(key, samples[:, 1]) + positions.astype(np.uint64)
            return samples

        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(np.searchsorted(drawn(), edges_of(parts)))
        permutations = (*source.arrangement.permutations, (key, self.weights.digest, self.count))
        view = source.reindexed(
            lambda positions: drawn()[positions], parts=parts, permutations=permutations
        )
        return replace(view, length=self.count, identify=identify)
