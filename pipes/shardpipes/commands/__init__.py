"""The subcommands of `shardpipes`, one to a file."""
