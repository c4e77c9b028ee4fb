"""Ranvier: tensors, automatic differentiation and neural networks."""

from typing import TYPE_CHECKING

from ranvier import ops, transforms
from ranvier.core.backend import Backend, Executable
from ranvier.core.compilation import compile_stats
from ranvier.core.devices import set_backend, use_backend
from ranvier.core.errors import Error
from ranvier.core.graph import Graph
from ranvier.core.lazy import on_first_use
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

if TYPE_CHECKING:
    from ranvier import bench, data, debug, export, fft, linalg, nn, optim, random, train, tree
    from ranvier.ops import *
    from ranvier.storage import load, save
    from ranvier.transforms import *

__version__ = "0.1.0"
__array_api_version__ = "2024.12"

__all__ = [
    "Backend",
    "Error",
    "Executable",
    "Graph",
    "Spec",
    "Tensor",
    "bench",
    "compile_stats",
    "data",
    "debug",
    "export",
    "fft",
    "linalg",
    "load",
    "nn",
    "optim",
    "random",
    "save",
    "set_backend",
    "train",
    "tree",
    "use_backend",
]
__all__ += ops.__all__
__all__ += transforms.__all__

# What the array API standard calls the functions that NumPy's users reach for most.
_NUMPY_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: f"linalg.{name}" for name in ("cross", "diagonal", "outer", "trace")},
    "array": "asarray",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "power": "pow",
    "swapaxes": "moveaxis or rv.permute_dims",
    "transpose": "permute_dims",
    "unique": "unique_values",
}


def _advice(name: str) -> str:
    return f". Use rv.{_NUMPY_NAMES[name]} in its place." if name in _NUMPY_NAMES else ""


_LAZY = {
    **{name: [name] for name in ("bench", "data", "export", "nn", "optim", "train")},
    **{name: [name] for name in ("debug", "fft", "linalg", "random", "tree")},
    "ops": ops.__all__,
    "storage": ["load", "save"],
    "transforms": transforms.__all__,
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY, _advice)
