"""The subcommands of `shardpipes`. Each command's module has `add_commands`, for `cli.py`."""
