"""Compiled code for the CPU."""

from ranvier.backends.numpy import NumpyBackend


class NativeBackend(NumpyBackend):
    """Compiles graphs to machine code. Un-jitted operations run on NumPy, in the same memory."""
