"""Orders and splits as integer arithmetic: no I/O and no torch.

A checkpoint holds a seed, not an order, so every result here is part of the state format.
"""
