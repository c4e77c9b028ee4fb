"""Feeds: how the batches of an epoch reach the compiled step."""
