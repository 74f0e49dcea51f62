"""One parser for each layout. A parser turns a `Reading` into the items of a split."""
