"""The version of TRL that the trainers are written for.

They rely on more than names: on how TRL lays GRPO's groups over the ranks, and on which of its
options touch the data. A release may change either and raise nothing, so any other is refused.
"""

import trl

from shardpipes.callstack import Library

TRL = Library("TRL", "1.21", ("trl",))


def check(trainer: type, *methods: str) -> None:
    """Raise unless TRL has the supported version, and its class `trainer` has these methods."""
    if trl.__version__.split(".")[:2] != TRL.supported.split("."):
        raise RuntimeError(
            f"shardpipes' trainers are written for TRL {TRL.supported}, and could lose or repeat "
            f"samples unnoticed with TRL {trl.__version__}. Install 'shardpipes[trl]', which "
            "brings that version, or upgrade shardpipes."
        )
    TRL.require(trainer, *methods)
