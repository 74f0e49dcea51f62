"""The texts that identify a pipe and its data, in a saved state and between ranks.

These texts are compared with those in users' checkpoints, so they are part of the state format.
"""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

from shardpipes.core.graph import chained, fold, having, sources
from shardpipes.core.ranks import World
from shardpipes.core.run import FORMAT
from shardpipes.core.stage import Source, Stage
from shardpipes.core.traits import Behaviour, Role
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_batch
from shardpipes.state import format2

# Longer texts are cut, and end in a hash of the whole.
_LONGEST, _LONGEST_IN_FORMAT_1 = 4096, 300
_DIGEST = len("... 0123456789abcdef")
_CONTEXT = 60  # The characters that a message shows on each side of the first difference.


@dataclass(frozen=True)
class Texts:
    """The texts that `mix_identity` has made, for an `identity` with the same arguments."""

    data: dict[Source, str] = field(default_factory=dict)
    pipe: dict[Stage, str] = field(default_factory=dict)


def identity(
    plan: Plan,
    world: World,
    *,
    batches: bool,
    format: int = FORMAT,
    sampled: bool = True,
    texts: Texts | None = None,
) -> dict[str, Any]:
    """The pipe's seed, distribution, data and stages.

    `batches` says whether to include the batching after the shard, and `sampled` whether to include
    a hash of some of the data's content.
    """
    outlines = (source.outline() for source in sources(plan.root))
    texts = texts or Texts()
    data = outlines if format == 1 else _data_of(plan.root, sampled, format, texts.data)
    return {
        "seed": plan.seed or 0,
        "distribution": plan.distribution(world),
        "data": _shortened(" + ".join(data), format),
        "pipe": _shortened(
            _describe(plan.root, plan.seed or 0, batches, format, texts.pipe), format
        ),
    }


def mix_identity(
    plan: Plan, *, batches: bool, sampled: bool, format: int = FORMAT, texts: Texts | None = None
) -> dict[str, Any] | None:
    """The named mix's weights, a hash of each input, and a hash of the rest of the pipe.

    `allow_changes` compares these to find what has changed. Returns None if there is no such mix.
    """
    if plan.mix is None:
        return None
    mix, seed, texts = plan.mix.stage, plan.seed or 0, texts or Texts()

    def of_input(parent: Stage) -> str:
        data = _data_of(parent, sampled, format, texts.data)
        texts.pipe[parent] = pipe = _describe(parent, seed, batches, format, texts.pipe)
        return f"{derive(ascii((*data, pipe))):016x}"

    bare = {name: value for name, value in mix.arguments().items() if name != "weights"}
    rest = _describe(plan.root, seed, batches, format, {mix: f"{mix.name}{bare}{mix.counted}"})
    return {
        "weights": [list(phase) for phase in mix.phases],
        "inputs": dict(zip(mix.names, map(of_input, mix.parents), strict=True)),
        "rest": f"{derive(ascii(rest)):016x}",
    }


def _data_of(root: Stage, sampled: bool, format: int, known: dict[Source, str]) -> list[str]:
    """The fingerprints of the sources, and if `sampled`, of the values that stages plan from."""
    planners = having(root, {Behaviour.PLANS_FROM_VALUES}) if sampled else ()
    for source in (found := sources(root)):
        if source not in known:
            text = source.fingerprint(sampled=sampled)
            known[source] = text + source.chunks_fingerprint(sampled=sampled, format=format)
    return [known[source] for source in found] + [stage.values_fingerprint() for stage in planners]


def differences(expected: dict[str, Any], actual: dict[str, Any], where: str) -> str:
    """Describe the entries that differ, or return "". `where` is, for example, "in the state"."""
    return "; ".join(
        _difference(name, value, actual.get(name), where)
        for name, value in expected.items()
        if actual.get(name) != value
    )


def _difference(name: str, expected: Any, actual: Any, where: str) -> str:
    if (
        isinstance(expected, str)
        and isinstance(actual, str)
        and len(expected + actual) > 4 * _CONTEXT
    ):
        common_length = sum(takewhile(bool, map(eq, expected, actual)))
        was_shortened = expected[-_DIGEST:].startswith("... ") and len(expected) == len(actual)
        if was_shortened and common_length >= len(expected) - _DIGEST:
            return (
                f"{name} differs in a part that is too long to be kept {where}; check the batch "
                "size, and the sources and stages that are not at the start of the pipe"
            )
        expected, actual = (_around(text, common_length) for text in (expected, actual))
    return f"{name} is {expected!r} here, but {actual!r} {where}"


def _around(text: str, index: int) -> str:
    start, stop = max(index - _CONTEXT, 0), index + _CONTEXT
    return "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))


def _describe(root: Stage, seed: int, batches: bool, format: int, known: dict[Stage, str]) -> str:
    """The stages and their arguments as one text. `known` has ready-made texts for some stages."""

    def described(stage: Stage, inputs: list[str]) -> str:
        if Role.UNRECORDED in stage.traits or (is_batch(stage) and stage.sharded and not batches):
            return inputs[0]
        unrecorded = format2.UNRECORDED_ARGUMENTS.get(stage.name, ()) if format <= 2 else ()
        arguments = ",".join(
            f"{name}={value}"
            for name, value in stage.arguments().items()
            if value is not None and (name, value) != ("seed", seed) and name not in unrecorded
        )
        return chained(inputs, f"{stage.name}({arguments})" if arguments else stage.name)

    return fold(root, described, known.get)


def _shortened(text: str, format: int) -> str:
    text, longest = ascii(text)[1:-1], _LONGEST_IN_FORMAT_1 if format == 1 else _LONGEST
    if len(text) <= longest:
        return text
    # Later formats keep the end too, which has the batch size.
    kept = text[: longest - _DIGEST] if format == 1 else f"{text[:2000]} ... {text[-2000:]}"
    return f"{kept}... {derive(text):016x}"
