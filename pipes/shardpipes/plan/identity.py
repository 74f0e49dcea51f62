"""What tells one pipe from another, in a saved state and between ranks.

These texts are compared with those in users' checkpoints, so they are part of the state format.
"""

from typing import Any

from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.stages.base import Stage
from shardpipes.stages.batch import Batch
from shardpipes.stages.ranks import World

_LONGEST = 300
# These change neither the order nor the count, so a resumed job may add or remove them.
_UNRECORDED = ("collate", "prefetch")


def identity(plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """`batches` says whether batching is part of the pipe's identity."""
    return {
        "seed": plan.seed or 0,
        "distribution": plan.distribution(world),
        "data": _shortened(" + ".join(source.fingerprint() for source in plan.root.sources())),
        "pipe": _shortened(_describe(plan.root, plan.seed or 0, batches)),
    }


def differences(mine: dict[str, Any], theirs: dict[str, Any], whose: str) -> str:
    return "; ".join(
        f"{name} is {value!r} here, but {theirs.get(name)!r} {whose}"
        for name, value in mine.items()
        if theirs.get(name) != value
    )


def _describe(stage: Stage, seed: int, batches: bool) -> str:
    inputs = ", ".join(_describe(parent, seed, batches) for parent in stage.parents)
    if stage.name in _UNRECORDED or (type(stage) is Batch and stage.sharded and not batches):
        return inputs
    arguments = ",".join(
        f"{name}={value}"
        for name, value in stage.arguments().items()
        if value is not None and (name, value) != ("seed", seed)
    )
    call = f"{stage.name}({arguments})" if arguments else stage.name
    return f"[{inputs}].{call}" if len(stage.parents) > 1 else f"{inputs}.{call}".lstrip(".")


def _shortened(text: str) -> str:
    text = ascii(text)[1:-1]
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 20]}... {derive(text):016x}"
