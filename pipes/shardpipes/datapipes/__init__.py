"""The names that torchdata's DataPipes had, on top of `Pipe`."""
