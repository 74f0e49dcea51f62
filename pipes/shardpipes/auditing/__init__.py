"""`sp.audit`, which looks for lost and repeated samples, and `sp.profile`, which times a loader.

- `runner.py` has `sp.audit`. It runs a pipe as each worker of each rank would.
- `report.py` has its result, with the printed form and the plot.
- `levelling.py` works out the steps that `sp.DataLoader` would make of what the ranks got.
- `profiling.py` has `sp.profile` and its result, and `advice.py` has what it suggests.
- `meters.py` wraps each stage of a running pipe, to time it and to see its items.
- `origins.py` works out which source samples each of those items was made from.
"""
