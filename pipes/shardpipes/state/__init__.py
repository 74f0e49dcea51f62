"""Checkpoints: how far a loader has come, and how that is saved, checked and loaded."""
