"""Calling compiled code: its memory, its threads, its calls into Python and its cache on disk."""
