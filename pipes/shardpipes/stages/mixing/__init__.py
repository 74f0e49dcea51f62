"""The `mix` stage, which interleaves several pipes by weight."""
