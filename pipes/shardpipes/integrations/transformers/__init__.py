"""transformers' `Trainer` over pipes. It needs the extra `shardpipes[transformers]`.

- `trainer.py` has the subclass of `Trainer`, which uses the other files.
- `loaders.py` builds loaders from pipes, and checks the loaders that users pass.
- `shuffling.py` shuffles a training pipe as the Trainer's arguments ask.
- `epochs.py` gives the training loop its batches, and its counts of steps and epochs.
- `counting.py` counts the epochs of a pipe with no length, and `ending.py` ends a run over them.
- `evaluation.py` makes the evaluation loop count each row once.
- `gathering.py` gathers tensors that have unequal numbers of rows.
- `labels.py` recognises the models that never predict a row's first label.
- `checkpoints.py` writes and reads the loader's file in a checkpoint.
- `packed.py` keeps packed documents apart, and `probe.py` finds the models that can't.
"""

from shardpipes import checks

checks.optional_module("transformers", "transformers")
checks.optional_module("accelerate", "transformers")

from shardpipes.integrations.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
