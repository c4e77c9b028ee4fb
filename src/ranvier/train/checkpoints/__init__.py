"""Checkpoints: their files and folder, and the checks that a resume is of the same run."""
