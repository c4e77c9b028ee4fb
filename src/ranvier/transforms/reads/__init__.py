"""What traced code reads besides its arguments, for `jit`, models and training loops."""

from ranvier.transforms.reads.search import Reads, reachable, watching

__all__ = ["Reads", "reachable", "watching"]
