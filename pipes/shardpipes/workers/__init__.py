"""The processes and threads that make batches for `sp.DataLoader` and `sp.write`."""
