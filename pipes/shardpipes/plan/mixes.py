"""Finding the mix that `stats` and `allow_changes` refer to, and saving its totals.

That mix is the "last mix": a mix with named inputs that no other join follows.
"""

from dataclasses import replace
from typing import NamedTuple

from shardpipes.core.graph import rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.plan.roles import is_batch, is_named_mix, is_shard
from shardpipes.stages.mixing.accounting import Accounting, CountMixInputs
from shardpipes.stages.mixing.named_mix import NamedMix


class LastMix(NamedTuple):
    """The last mix of a pipe, and the stages after it."""

    stage: NamedMix
    after: list[Stage]  # in the order in which items pass them

    @property
    def positional(self) -> list[Stage]:
        """The counted stages after the mix, but for maps, the shard and a batch with `resumes`."""
        others = (stage for stage in self.after if stage.effect is not Effect.ONE_TO_ONE)
        return [
            stage
            for stage in others
            if stage.counted and not (is_shard(stage) or (is_batch(stage) and stage.resumes))
        ]

    @property
    def keeps_positions(self) -> bool:
        """Whether the counted stages after the mix deliver its samples in the mix's own order."""
        return Role.STEP_MIX not in self.stage.traits and all(map(_keeps_order, self.positional))

    @property
    def traceable(self) -> bool:
        """Whether each sample that leaves the counted stages can be traced to a mix input."""
        groups = (
            stage for stage in self.after if stage.counted and stage.effect is not Effect.ONE_TO_ONE
        )
        return all(Role.BATCH not in stage.traits or _keeps_order(stage) for stage in groups)


def _keeps_order(stage: Stage) -> bool:
    """Whether a stage keeps its input's positions. A batch does only if it has `resumes`."""
    return stage.resumes if is_batch(stage) else bool(stage.traits & {Behaviour.KEEPS_POSITIONS})


def last_mix(root: Stage) -> LastMix | None:
    """Return the named mix that no other join follows, if there is one."""
    after: list[Stage] = []
    while Role.NAMED_MIX in root.upstream:
        if is_named_mix(root):
            return LastMix(root, after[::-1])
        merges = root.effect is Effect.MERGE and Behaviour.REPEATS not in root.traits
        if merges or len(root.parents) > 1 or Role.SINK in root.traits:
            break
        after.append(root)
        root = root.parent
    return None


def mixed_per_consumer(graph: Stage) -> Stage:
    """Make each consumer run the last mix by itself, if a later stage makes the pipe uncounted.

    The lanes of an uncounted pipe advance at different rates, so a single position in a counted mix
    could not describe them all.
    """
    pipe = graph.parent if Role.SINK in graph.traits else graph
    mix = None if pipe.counted else last_mix(pipe)
    counted = [stage for stage in mix.after if stage.counted] if mix else []
    itemwise = all(stage.effect is Effect.ONE_TO_ONE or is_shard(stage) for stage in counted)
    if mix is None or not itemwise:
        return graph
    per_consumer = replace(mix.stage, per_consumer=True)
    return rewrite(graph, stop=lambda stage: per_consumer if stage is mix.stage else None)


def with_accounting(root: Stage) -> Stage:
    """Add the stages that put the last mix's totals into the state of an uncounted pipe."""
    if Role.SINK in root.traits:
        return root.on(with_accounting(root.parent))
    if root.counted or (mix := last_mix(root)) is None or not mix.traceable:
        return root

    def tallied(stage: Stage) -> Stage | None:
        if stage.counted:
            return CountMixInputs((stage,), mix.stage.names)
        return stage if stage is mix.stage else None

    def accounted(stage: Stage) -> Stage | None:
        stateless = stage.effect is Effect.ONE_TO_ONE or is_batch(stage)
        if stateless and not (stage.parent.counted or Behaviour.REMEMBERS in stage.traits):
            return None
        return Accounting((stage,))

    return rewrite(rewrite(root, stop=tallied), stop=accounted)
