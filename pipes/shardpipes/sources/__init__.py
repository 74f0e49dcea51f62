"""Stages with no parents: memory, streams and files."""
