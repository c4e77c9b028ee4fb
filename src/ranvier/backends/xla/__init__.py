"""The backend for accelerators and clusters: each primitive is lowered to JAX's public API."""

from importlib.util import find_spec

from ranvier.core.errors import MissingExtraError

if find_spec("jax") is None:
    raise MissingExtraError.of("The xla backend", "xla")

from ranvier.backends.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
