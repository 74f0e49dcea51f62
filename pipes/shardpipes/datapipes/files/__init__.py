"""Listing, opening, parsing and saving files, as `(path, file)` items."""
