"""The contract that every source and stage implements. Start with `stage.py`."""
