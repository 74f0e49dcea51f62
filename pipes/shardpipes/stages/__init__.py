"""The stage contract (`base`, `run`, `view`, `cursor`) and the stages built on it."""
