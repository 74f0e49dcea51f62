"""A seed is turned into a case without the library, so it means the same on any version of that."""

import random
from contextlib import suppress
from itertools import cycle

from fuzz_model import TABLES, Unfit, holds_table_rows, need
from fuzz_recipes import (
    AFTER_LOOP,
    AT_STEP_0,
    BEFORE_LAST_BATCH,
    MOST_RANKS,
    ON_LAST_BATCH,
    Case,
    Recipe,
)
from fuzz_table import CYCLES, HOLDERS, JOINS, MIXES, ROWS, SHUFFLES, SOURCES, STAGES

_TRIES = 8
# A grower takes only sources whose number of samples is in one of these ranges.
_ANY_SIZE, _LARGE, _SMALL = range(1000), range(40, 1000), range(5, 25)
_EDGES = (AT_STEP_0, AT_STEP_0, 1, BEFORE_LAST_BATCH, ON_LAST_BATCH, AFTER_LOOP)


def generate(seed, processes=False):
    rng = random.Random(seed)
    case = _loaders(rng, processes)
    # Left to chance, hardly any pipe would have a mix, a stage that holds items and a cycle.
    mix_grower = _MixGrower(rng, case.blank) if rng.random() < 0.22 else None
    while True:
        with suppress(Unfit):
            grower = mix_grower or _Grower(rng, case.blank)
            case = case.but(recipe=grower.whole().recipe)
            need(not case.slow or rng.random() < 0.3)
            if case.batch_size == 1 and case.recipe.has("batch_by"):  # A loader would refuse that.
                case = case.but(batch_size=None, drop_last=False)
            return _said_to_be_whole(case)


def _said_to_be_whole(case):
    """Add `.unsharded()` to a pipe with no shard, which a loader would refuse on several ranks."""
    alone = case.ranks == case.other_ranks == 1
    if alone or case.model.sharding or case.recipe.has("unsharded"):
        return case
    return case.but(recipe=Recipe("unsharded", {}, (case.recipe,)))


def _loaders(rng, processes):
    torch_loader = rng.random() < (0.4 if processes else 0.08)
    batch_size = rng.choice([None, None, None, 1, 2, 3, 4])
    # torch's loader tells a pipe of its workers in ways that only real processes reproduce.
    workers = [2] if processes else [0] if torch_loader else [0, 0, 1, 2, 2, 3]
    ranks = rng.choice([1, 2] if processes else [1, 2, 2, 2, 3, 4])
    return Case(
        ranks=ranks,
        workers=rng.choice(workers),
        batch_size=batch_size,
        drop_last=bool(batch_size) and rng.random() < 0.15,
        shuffle=rng.choice([None] * 6 + [True, False]),
        persistent=rng.random() < 0.4,
        torch_loader=torch_loader,
        processes=processes,
        save_epoch=rng.choice([0] * 8 + [1] * 3 + [2]),
        save_at=rng.random(),
        save_points=_save_points(rng),
        other_ranks=rng.choice([1, 2] if processes else [1, 2, 3, 4, ranks]),
        other_workers=rng.choice([0, 0, 2, 3]),
        other_size=rng.choice([1, 2, 5]),
        other_lanes=rng.choice([1, 2, 3, 4, 5]),
    )


def _save_points(rng):
    points = [rng.choice(_EDGES) if rng.random() < 0.5 else rng.random() for _ in range(MOST_RANKS)]
    return tuple(points if rng.random() < 0.8 else points[:1] * MOST_RANKS)


class _Grower:
    """Builds a random recipe together with its model, and skips stages that the model rules out."""

    def __init__(self, rng, blank):
        self.rng, self.blank, self.firsts = rng, blank, cycle(range(1000, 8000, 1000))
        # Left to chance, few pipes would be fit for the strongest promises and checks.
        self.counted = rng.random() < 0.4
        self.sizes = _LARGE if rng.random() < 0.35 else _ANY_SIZE
        self.ordered = rng.random() < 0.25
        self.table = rng.choice(TABLES) if rng.random() < 0.1 else None

    def whole(self):
        """Return the model of a whole pipe, which holds its recipe."""
        sharding = self.arguments("shard") if self.rng.random() < 0.87 else None
        model = self.branch(2, sharding)
        if self.table:
            self.table = None
            model = self.stages(self.add("columns", [model]), 0)
        if self.counted and not model.depth and self.rng.random() < 0.3:
            model = self.add(self.rng.choice(["batch", "batch", "bucketbatch"]), [model])
        return self.add("unsharded", [model]) if self.rng.random() < 0.03 else model

    def branch(self, levels, sharding):
        """Grow a source, or joins up to `levels` deep, and then some stages."""
        if self.rng.random() < (0.3 if self.ordered else 0.15) * levels:
            model = self.join(levels - 1, sharding if self.rng.random() < 0.5 else None)
        else:
            model = self.source(next(self.firsts))
        model = self.stages(model, levels)
        if not model.sharding and self.rng.random() < 0.15 + 0.2 * levels:
            model = self.stages(self.extend(model, SHUFFLES), 0)
        if sharding and not model.sharding:
            model = self.add("shard", [model], sharding)
            # Left to chance, few pipes would have only the stages that `batch_by` may follow.
            if model.counted and self.rng.random() < 0.15:
                model = self.extend(model, ["batch_by"])
            model = self.stages(model, levels + 1)
        return model

    def source(self, first):
        while True:
            name = self.table or self.pick(SOURCES)
            model = Recipe(name, self.arguments(name) | {"first": first}).model(self.blank)
            if (model.counted or not self.counted) and model.items.least in self.sizes:
                return model

    def join(self, levels, sharding):
        name, first = self.pick(JOINS), self.branch(levels, sharding)
        for _ in range(_TRIES):
            with suppress(Unfit):
                if name == "zip" and not first.ordered:
                    return self.add(name, [first, self.copy_of(first.recipe).model(self.blank)])
                others = [self.branch(levels, sharding) for _ in range(self.rng.choice([1, 1, 2]))]
                return self.add(name, [first, *others])
        raise Unfit

    def copy_of(self, recipe):
        other = recipe.over(self.pick(SOURCES))
        return other if other.is_copy_of(recipe) and self.rng.random() < 0.5 else recipe

    def stages(self, model, eagerness):
        for _ in range(self.rng.choice([0, 0, 0, 0, 1, 1, 1, 2, 3][eagerness:])):
            model = self.extend(model, STAGES if self.rng.random() < 0.9 else SHUFFLES)
        return model

    def extend(self, model, names):
        """Add one of the named stages, or nothing if several tries find none that fits."""
        for _ in range(_TRIES):
            with suppress(Unfit):
                return self.add(self.pick(names), [model])
        return model

    def add(self, name, inputs, arguments=None):
        recipes = tuple(branch.recipe for branch in inputs)
        model = Recipe(name, arguments or self.arguments(name), recipes).model_on(inputs)
        need((model.counted or not self.counted) and (model.ordered or not self.ordered))
        need(not self.table or holds_table_rows(model))
        return model

    def pick(self, names):
        return self.rng.choices(list(names), [ROWS[name].weight for name in names])[0]

    def arguments(self, name):
        return {key: self.rng.choice(values) for key, values in ROWS[name].choices.items()}


class _MixGrower(_Grower):
    """Builds a pipe around a mix, with stages that hold items on both sides of it, and cycles."""

    def __init__(self, rng, blank):
        super().__init__(rng, blank)
        self.counted, self.ordered, self.table = rng.random() < 0.5, False, None
        # Short laps let the steps that are taken of an endless pipe reach the later ones.
        self.sizes = _SMALL if rng.random() < 0.85 else _ANY_SIZE

    def whole(self):
        sharding = self.arguments("shard") if self.rng.random() < 0.87 else None
        # The shard goes on the inputs of the mix, or before one of the layers that follow it.
        shard_at = self.rng.choice(["inputs", 0, 0, 0, 1, 2, 3, 4])
        inputs = [
            self.perhaps(0.2, self.branch(0, sharding if shard_at == "inputs" else None), HOLDERS)
            for _ in range(self.rng.choice([2, 2, 2, 3]))
        ]
        model = self.add(self.rng.choices(list(MIXES), list(MIXES.values()))[0], inputs)
        layers = [
            lambda model: self.perhaps(0.2 if self.counted else 0.75, model, HOLDERS),
            lambda model: self.perhaps(0.8, model, CYCLES),
            lambda model: self.perhaps(0.25, model, HOLDERS),
            lambda model: self.joined_to_another(model) if self.rng.random() < 0.15 else model,
            lambda model: self.stages(model, 0),
        ]
        for place, layer in enumerate(layers):
            if sharding and place == shard_at:
                model = self.add("shard", [model], sharding)
            model = layer(model)
        return model

    def perhaps(self, chance, model, names):
        return self.extend(model, names) if self.rng.random() < chance else model

    def joined_to_another(self, model):
        return self.add(
            self.pick(JOINS), self.rng.sample([model, self.branch(0, model.sharding)], 2)
        )
