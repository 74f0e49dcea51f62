"""The stages behind `sp.mix`, which interleaves several pipes by weight.

- `mix`: the base class, and the mix of a list of pipes.
- `named_mix`: the mix of a dict of pipes, which also takes `size=` and a schedule of weights.
- `step_mix`: the mix with `per="step"`, whose ranks all take the same input in a step.
- `dealing`: gives each rank its batch of a step, if that mix is uncounted.
- `scheduler`: picks the next input of a named mix that is uncounted.
- `weights`: validates a named mix's weights or schedule.
- `accounting`: the stages that put a named mix's totals into the state of an uncounted pipe.
"""
