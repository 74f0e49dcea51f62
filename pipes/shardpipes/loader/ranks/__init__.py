"""How the loaders of several ranks work together, through the process group's store.

They use no collectives, because one rank may iterate alone, or leave a pass before the others.

- `coordinator.py` decides whether a pass needs the other ranks. Start there.
- `shared_pass.py` is one rank's part in such a pass. `membership.py` follows a rank that begins
  it again, and `absences.py` warns of ranks that were missing.
- `peers.py` finds the other ranks of a pass, and `waiting.py` waits for them.
- `signs_of_life.py` tells it of a rank that is blocked in a collective, or was killed.
- `exchange.py` has the votes, the offers and the batches that the ranks send each other.
- `levelling.py` uses those to give all ranks equally many steps, by the `rules.py` of their pipe.
- `positions.py` posts each rank's position, so that any one rank can save a complete state.
- `attendance.py` notices a rank that iterates alone, or leaves a first pass early.
- `store.py` is the way to the store for all of these.
"""
