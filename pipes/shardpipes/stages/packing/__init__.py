"""The `pack` stage, which lays documents end to end in rows of a fixed length."""
