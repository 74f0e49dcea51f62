"""A case is the recipe of a pipe, with the options of the loaders that run it."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from fuzz_model import Model, batched, need, switched_on
from fuzz_table import ROWS, SHUFFLES

_DEFAULTS = re.compile(r"(, )?\w+=(None|'auto')")
_ALIKE_ON_ANY_SOURCE = {*SHUFFLES, "shard", "map", "header", "prefetch", "local_shuffle"}
MOST_KEYS = 400
# Each lap of a counted pipe is planned separately, so very short laps would take most of the time.
SHORTEST_LAP_PER_CONSUMER = 1
# The usage of a named mix is worked out thousands of samples ahead, so its laps must be longer.
SHORTEST_LAP_OF_NAMED_MIX = 16
# A save point is a float, for that share of an epoch's steps, or an index into its saved states.
AT_STEP_0, BEFORE_LAST_BATCH, ON_LAST_BATCH, AFTER_LOOP = 0, -3, -2, -1
MOST_RANKS = 4


@dataclass(frozen=True)
class Recipe:
    """A row of the table, with its arguments and the recipes of its inputs."""

    name: str
    arguments: dict = field(default_factory=dict)
    inputs: tuple = ()

    def walk(self):
        for part in self.inputs:
            yield from part.walk()
        yield self

    def has(self, *names):
        return any(part.name in names for part in self.walk())

    def rewritten(self, rule):
        return rule(replace(self, inputs=tuple(part.rewritten(rule) for part in self.inputs)))

    def without(self, *names):
        return self.rewritten(lambda part: part.inputs[0] if part.name in names else part)

    def over(self, source):
        """Return the same data and stages on another kind of source."""
        return self.rewritten(lambda part: part if part.inputs else replace(part, name=source))

    def is_copy_of(self, other):
        """Whether the two recipes surely give the same items in the same order."""
        simple = all(part.name in _ALIKE_ON_ANY_SOURCE for part in self.walk() if part.inputs)
        return self == other or (simple and self.over("range") == other.over("range"))

    def code(self, after_source=""):
        inputs, given = [part.code(after_source) for part in self.inputs], self.arguments
        if inputs:
            more = {"all": ", ".join(inputs), "others": ", ".join(inputs[1:]), "width": len(inputs)}
        else:
            keys = range(given["first"], given["first"] + sum(given["sizes"]))
            more = {"keys": keys, "part": f"{given['first']}, {given['sizes']}"}
        code = _DEFAULTS.sub("", ROWS[self.name].code.format(*inputs, **given, **more))
        return code.replace("(, ", "(") + ("" if inputs else after_source)

    def model(self, blank):
        return self.model_on([part.model(blank) for part in self.inputs] or [blank])

    def model_on(self, inputs):
        model = ROWS[self.name].model(*inputs, **self.arguments)
        need(len(model.keys) <= MOST_KEYS)
        return model.but(recipe=self)


@dataclass(frozen=True)
class Case:
    """Everything that a seed decides."""

    recipe: Recipe | None = None
    ranks: int = 1
    workers: int = 0
    batch_size: int | None = None
    drop_last: bool = False
    shuffle: bool | None = None
    persistent: bool = False
    torch_loader: bool = False
    processes: bool = False  # The workers are real processes.
    lanes: int | None = None
    threads: bool = False
    # A pipe that takes more processor time than this is reported as a hang.
    seconds: float = 20
    # States are saved in this epoch. A check that needs one step takes this share of the steps.
    save_epoch: int = 0
    save_at: float = 0.5
    # Each rank has a save point of its own.
    save_points: tuple = (0.5,) * MOST_RANKS
    # This is the layout to compare with, and to resume on.
    other_ranks: int = 1
    other_workers: int = 0
    other_size: int = 1
    other_lanes: int = 1

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def some_rank(self):
        """The rank that is used wherever a check needs only one."""
        return int(self.save_at * 1000) % self.ranks

    @property
    def blank(self):
        """The model that a source starts from, which knows only the layout."""
        return Model(self.ranks, self.ranks * max(self.workers, 1), self.shuffle, self.lanes or 1)

    @cached_property
    def pipe_model(self):
        model = self.recipe.model(self.blank)
        need(model.sharding or model.presharded != "all")
        need(model.shortest_lap >= SHORTEST_LAP_PER_CONSUMER * model.consumers)
        need(model.shortest_lap >= SHORTEST_LAP_OF_NAMED_MIX or not self.recipe.has("named_mix"))
        return model if model.sharding else switched_on(model)

    @cached_property
    def model(self):
        """The model of what the loader yields."""
        model = self.pipe_model
        return batched(model, self.batch_size, self.drop_last) if self.batch_size else model

    @cached_property
    def reports_usage(self):
        """Whether `stats()` may have figures for the inputs of a mix."""
        return not self.torch_loader and self.recipe.has("named_mix", "named_mix_for_ever")

    @property
    def slow(self):
        """Whether counted data is cycled for ever, so that many laps must be planned."""
        return self.model.shortest_lap < inf

    def __str__(self):
        loader = "torch.utils.data.DataLoader" if self.torch_loader else "sp.DataLoader"
        options = {
            "num_workers": self.workers,
            "drop_last": self.drop_last or None,
            "shuffle": self.shuffle,
            "lanes": self.lanes,
            "persistent_workers": (self.persistent and self.workers > 0) or None,
        }
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return (
            f"pipe = {self.recipe.code()}\n"
            f"{loader}(pipe, batch_size={self.batch_size}{given})  # on {self.ranks} rank(s)"
        )
