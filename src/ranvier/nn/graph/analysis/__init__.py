"""Proving from traces that rows or steps stay apart. It knows nothing of layers."""
