"""Prebuilt data sets, with the shuffle stage and the `sharding_filter` already inside."""

from shardpipes.datasets.digits import Digits

__all__ = ["Digits"]
