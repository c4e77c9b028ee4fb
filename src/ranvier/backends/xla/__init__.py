"""The backend for accelerators and clusters: each primitive is lowered to JAX's public API."""

from importlib.util import find_spec

from ranvier.core.errors import MissingExtraError

if find_spec("jax") is None:
    raise MissingExtraError.of("The xla backend", "xla")

import jax

if jax.__version_info__ < (0, 10):
    raise MissingExtraError.of(f"JAX {jax.__version__} is too old. The xla backend", "xla")

from ranvier.backends.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
