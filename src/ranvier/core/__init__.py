"""Tensors, primitives, graphs, tracing and the backend protocol.

A tensor's operators call primitives, and primitives return tensors. Importing `tensor` first
settles that cycle, whichever module of this package is asked for.
"""

from ranvier.core import tensor

__all__ = ["tensor"]
