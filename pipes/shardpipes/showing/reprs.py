"""A pipe's repr, as text and as HTML. Its size and its cost are bounded, and it never raises."""

import warnings
from html import escape

from shardpipes.core.ranks import World
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour
from shardpipes.plan.plan import Plan
from shardpipes.showing.calls import call_of
from shardpipes.showing.lengths import quick_length
from shardpipes.showing.text import clipped, with_noun

_WIDTH = 100
_MOST_CALLS, _MOST_INPUTS, _DEEPEST, _LONGEST_INPUT = 24, 6, 2, 400
_MOST_PLANNED = 300  # a pipe with more stages is not planned, so its length is not shown


def as_text(graph: Stage) -> str:
    size, (inputs, calls) = _size(graph), _chain(graph, 0)
    line = f"<Pipe ({size}): {_one_line(inputs, calls)}>"
    if len(line) <= _WIDTH:
        return line
    return "\n  ".join([f"<Pipe ({size}):", *_lines(inputs, calls)]) + ">"


def as_html(graph: Stage) -> str:
    code = escape("\n".join(_lines(*_chain(graph, 0))))
    return f"<div><b>Pipe</b> ({escape(_size(graph))})<pre>{code}</pre></div>"


def _size(graph: Stage) -> str:
    """The text in the repr's parentheses, such as "3 items" or "endless"."""
    if graph.endless:
        return "endless"
    if _is_too_large_to_plan(graph):
        return "length not shown"
    try:
        with warnings.catch_warnings(action="ignore"):
            plan, world = Plan(graph), World.current()
            if not plan.counted:
                return "uncounted"
            if (length := quick_length(graph, world)) is None:
                return "counted, see len()"
            consumer = plan.run(world).consumer
    except Exception:  # `len` or the first pass will raise this error to the user
        return "length not shown"
    on_rank = f" on rank {consumer.rank} of {consumer.ranks}" * (consumer.ranks > 1)
    return with_noun(length, "item") + on_rank


def _is_too_large_to_plan(graph: Stage) -> bool:
    stages = [graph]
    for stage in stages:
        stages += stage.parents
        if len(stages) > _MOST_PLANNED:
            return True
    return False


def _chain(stage: Stage, depth: int) -> tuple[list[str], list[str]]:
    """The text of each input of the last join, if there is one, and of each call from it on."""
    stages = [stage]
    while len(stage.parents) == 1:
        stages.append(stage := stage.parent)
    stages.reverse()
    half = _MOST_CALLS // 2
    if len(stages) <= _MOST_CALLS:
        calls = list(map(call_of, stages))
    else:
        gap = f"({len(stages) - 2 * half:,} more)"
        calls = [*map(call_of, stages[:half]), gap, *map(call_of, stages[-half:])]
    inputs = _inputs(stage)
    shown = [
        clipped(_one_line(*_chain(parent, depth + 1)), _LONGEST_INPUT)
        for parent in inputs[: _MOST_INPUTS if depth < _DEEPEST else 0]
    ]
    return shown + [f"({len(inputs) - len(shown):,} more)"] * (len(shown) < len(inputs)), calls


def _inputs(join: Stage) -> list[Stage]:
    """The inputs of a join, with nested concats flattened: `a.concat(b).concat(c)` has three."""
    later: list[Stage] = []
    while Behaviour.CHAINS in join.traits and Behaviour.CHAINS in join.parent.traits:
        later += reversed(join.parents[1:])
        join = join.parent
    return [*join.parents, *reversed(later)]


def _one_line(inputs: list[str], calls: list[str]) -> str:
    return ".".join([f"[{', '.join(inputs)}]", *calls] if inputs else calls)


def _lines(inputs: list[str], calls: list[str]) -> list[str]:
    head = ["[", *(f"  {text}," for text in inputs), "]"] if inputs else calls[:1]
    return head + [f".{call}" for call in calls[0 if inputs else 1 :]]
