"""`.windows()`, which gives each row the values of its neighbours.

- `windows`: the stage, and its two ways of reading: by rows, and by columns.
- `offsets`: which rows are in a window.
- `fields`: takes and stacks the values of a field.
- `decoded_rows`: keeps the rows of a table as arrays, for all the windows that share them.
- `kept_rows`: keeps those of a small table for later epochs too.
- `subsets`: the stages of a `random_split` of windows, which keep the runs of `within` whole.
"""
