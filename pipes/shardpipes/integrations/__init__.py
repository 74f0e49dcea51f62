"""Support for trainers, with one file for each.

Each file defines a `TrainerHooks` subclass, and does not import its trainer. The exceptions are
the packages `transformers` and `trl`, which subclass those libraries' trainers, and which only
users import.

- `accelerate.py` keeps Accelerate from splitting a loader again, or resuming it by skipping.
- `lightning.py` keeps Lightning's epoch number and length equal to the loader's.
- `ray.py` recognises Ray Train's loader wrapper.
- `transformers_trainer.py` recognises transformers' own `Trainer`.
- `transformers/` has a subclass of that `Trainer` that takes pipes.
- `trl/` builds TRL's SFT, DPO and GRPO trainers on that subclass.
"""
