"""Bringing in weights that were made elsewhere."""
