"""The mix that `stats` and `allow_changes` go by: one with names, that no other join follows."""

from dataclasses import replace
from typing import NamedTuple

from shardpipes.core.graph import rewrite
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.plan.roles import is_batch, is_named_mix, is_shard
from shardpipes.stages.mixing.accounting import Accounting, Tally
from shardpipes.stages.mixing.named_mix import NamedMix


class LastMix(NamedTuple):
    stage: NamedMix
    after: list[Stage]  # in the order in which items pass them

    @property
    def keeps_positions(self) -> bool:
        """Whether the counted stages after it pass on its samples in their order."""
        return all(
            one.effect is Effect.ONE_TO_ONE or is_shard(one) or _cuts_only(one)
            for one in self.after
            if one.counted
        )

    @property
    def traceable(self) -> bool:
        """Whether each sample at the end of the counted stages stands for one of the mix."""
        groups = (one for one in self.after if one.counted and one.effect is not Effect.ONE_TO_ONE)
        return all(Role.BATCH not in one.traits or _cuts_only(one) for one in groups)


def _cuts_only(stage: Stage) -> bool:
    return stage.resumes if is_batch(stage) else bool(stage.traits & {Behaviour.KEEPS_PLACES})


def last_mix(root: Stage) -> LastMix | None:
    after: list[Stage] = []
    while Role.NAMED_MIX in root.upstream:
        if is_named_mix(root):
            return LastMix(root, after[::-1])
        merges = root.effect is Effect.MERGE and Behaviour.REPEATS not in root.traits
        if merges or len(root.parents) > 1:
            break
        after.append(root)
        root = root.parent
    return None


def mixed_per_consumer(graph: Stage) -> Stage:
    """Lanes of an uncounted pipe drift apart, so no one place in a counted mix would serve all."""
    mix = None if graph.counted else last_mix(graph)
    counted = [one for one in mix.after if one.counted] if mix else []
    if mix is None or not all(one.effect is Effect.ONE_TO_ONE or is_shard(one) for one in counted):
        return graph
    own = replace(mix.stage, per_consumer=True)
    return rewrite(graph, stop=lambda one: own if one is mix.stage else None)


def with_accounting(root: Stage) -> Stage:
    if root.counted or (mix := last_mix(root)) is None or not mix.traceable:
        return root

    def tallied(stage: Stage) -> Stage | None:
        if stage.counted:
            return Tally((stage,), mix.stage.names)
        return stage if stage is mix.stage else None

    def accounted(stage: Stage) -> Stage | None:
        stateless = stage.effect is Effect.ONE_TO_ONE or is_batch(stage)
        if stateless and not (stage.parent.counted or Behaviour.REMEMBERS in stage.traits):
            return None
        return Accounting((stage,))

    return rewrite(rewrite(root, stop=tallied), stop=accounted)
