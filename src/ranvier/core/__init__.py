"""Tensors, primitives, graphs, tracing and the backend protocol.

A tensor's operators call primitives, and primitives return tensors. Importing `tensor` first
settles that cycle, whichever module of this package is asked for. `installation` must see the
files as they are at the import.
"""

from ranvier.core import installation, tensor

__all__ = ["installation", "tensor"]
