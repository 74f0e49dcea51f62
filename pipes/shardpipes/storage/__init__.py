"""Paths, downloads and the disk cache."""
