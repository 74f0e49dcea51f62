"""The stages that turn a batch of rows into columns: `collate` and `columns`."""
