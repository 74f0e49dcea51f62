"""Iterating a pipe, directly or under torch's and torchdata's loaders."""
