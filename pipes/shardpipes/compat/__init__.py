"""The file idiom of torchdata 0.9, over the code of the readers."""
