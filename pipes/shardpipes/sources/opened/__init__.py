"""Files as `(path, file)` items, for `open_files` and the methods that follow it."""
