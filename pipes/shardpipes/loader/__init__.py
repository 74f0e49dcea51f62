"""`sp.DataLoader`, `sp.prepare` and `sp.fullsync`."""
