"""From a chain as written to the chain that runs: ordering rules, moving work, explain."""
