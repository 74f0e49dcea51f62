"""The contract that every source and stage implements. Read the first five files in order.

- `stage.py` has `Stage` and `Source`, which describe one step of a pipe.
- `traits.py` has the facts that a stage states about itself, for the planner.
- `view.py` has `View`, the output of a counted stage, which can be read at any position.
- `cursor.py` has `Cursor`, the output of any other stage: an iterator with a state.
- `run.py` has `Run`, which tells a stage the rank, the worker, the epoch and the seeds.

The other files support these.

- `reading.py` reads one worker's share of a view, as a cursor.
- `reopening.py` opens a stage at several states in a row, and lets those share their reading.
- `graph.py` walks and rewrites the graph of stages.
- `recipes.py` builds a source that reads from the Hub again, for another commit.
- `ranks.py` finds out which rank this process is.
- `user_code.py` calls users' functions, and adds the stage's name to their errors.
- `outer_run.py` keeps an older format's orders in the pipes that those functions iterate.
- `places.py` finds out which sample of its source a stage is working on, for errors.
- `draws.py` seeds the global random generators for those functions. `draw_search.py` finds out
  which of them draw, and `generators.py` saves, seeds and restores the generators.
- `mix_totals.py` tells later stages how many samples each input of `sp.mix({...})` has given.
- `block.py` defines blocks of records, and `arrow.py` converts Arrow's types and values.
- `memory_budget.py` enforces `memory_limit`.
- `buffers.py` reuses the memory of large batches.
"""
