"""How the loaders of several ranks work together, through the process group's store.

They use no collectives, because one rank may iterate alone, or leave a pass before the others.

- `shared_pass.py` is what a loader holds while it makes a pass of an uncounted pipe. Start there.
- `peers.py` finds the other ranks of a pass, and waits for them.
- `exchange.py` has the votes, the offers and the batches that they send each other.
- `levelling.py` uses those to give all ranks equally many steps, by the `rules.py` of their pipe.
- `positions.py` posts each rank's position, so that any one rank can save a complete state.
- `attendance.py` notices a rank that iterates alone, or leaves a first pass early.
"""
