"""One file for each family of stages."""
