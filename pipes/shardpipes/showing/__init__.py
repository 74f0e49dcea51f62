"""A pipe's repr. Nothing here changes the pipe, downloads files, or reads much data.

- `reprs.py` lays out the whole repr, as text and as HTML.
- `calls.py` writes one stage as the call that made it.
- `lengths.py` finds a pipe's length, where that is cheap.
- `text.py` shortens and escapes users' values.
"""
