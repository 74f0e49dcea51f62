"""`sp.audit`: run a pipe for every consumer of a layout, and say what they got."""
