"""TRL's trainers over pipes. They need the extra `shardpipes[trl]`.

- `sft.py`, `dpo.py` and `grpo.py` have the three trainers, and `base.py` what they share.
- `version.py` refuses a version of TRL that these files were not written for.
- `stand_in.py` turns TRL's own preparation of a data set into stages of a pipe.
- `rows.py` reads a pipe's first row, and checks and copies the others.
- `evaluation.py` makes TRL's own metrics count each row once.
- `groups.py` gives each rank its part of GRPO's groups.
- `generations.py` delivers those groups in training, and saves the position among them.
"""

from shardpipes import checks

checks.optional_module("trl", "trl")

from shardpipes.integrations.trl.dpo import DPOTrainer  # noqa: E402
from shardpipes.integrations.trl.grpo import GRPOTrainer  # noqa: E402
from shardpipes.integrations.trl.sft import SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]
