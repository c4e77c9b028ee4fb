"""`cond`, `scan` and `while_loop`, each with its derivative and batching rules."""
