"""The planner, which checks a chain as it was written and rewrites it into the chain that runs.

While a pipe is built:

- `rules.py` refuses stages in a wrong order, such as a shuffle after the shard.
- `sampling.py` and `subsets.py` insert `sample` and `random_split` at the right point.
- `windows.py` inserts `windows` before shuffles and the shard, and splits a pipe that has them.
- `window_cuts.py` refuses a `take` of windows that reach the rows of another pipe's `skip`.
- `switching.py` switches shuffles on and off, and adds or removes the shard.

Before it runs:

- `plan.py` has `Plan`, the rewritten graph and what follows from it. Start here.
- `moving.py` moves shuffles and the shard towards the source.
- `mixes.py` finds the named mix whose totals are saved, and adds the stages that save them.
- `step_mixes.py` prepares the inputs of a mix with `per="step"`, so that each gives whole steps.
- `roles.py` recognises stages by their roles, and lists the fields that each role requires.

For the user:

- `explain.py` writes the text of `explain()`, and `advice.py` the warnings about a pass.
- `counting.py` finds out for both why a pipe has no length, or why its ranks are uneven.
"""
