"""Tensors, primitives, graphs, tracing and the backend protocol.

`installation` must see the files as they are at the import, and `methods` completes `Tensor`.
"""

from ranvier.core import installation, methods

__all__ = ["installation", "methods"]
