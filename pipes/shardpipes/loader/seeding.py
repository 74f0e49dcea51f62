"""The class with which `samplers.py` runs a user's sampler under one seed."""

from shardpipes.core.generators import Seeded

__all__ = ["Seeded"]
