"""The stages behind `sp.mix`, which interleaves several pipes by weight.

- `mix`: the base class, and the mix of a list of pipes.
- `named_mix`: the mix of a dict of pipes, which also takes `size=` and a schedule of weights.
- `scheduler`: picks the next input of a named mix that is uncounted.
- `weights`: validates a named mix's weights or schedule.
- `accounting`: the stages that put a named mix's totals into the state of an uncounted pipe.
"""
