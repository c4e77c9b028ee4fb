"""One run of a loop: where it starts, the order of its events, and what stops it."""
