"""Ranvier: tensors, automatic differentiation and neural networks."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier import ops, transforms
from ranvier.core import tree
from ranvier.core.backend import Backend, Executable
from ranvier.core.compilation import compile_stats
from ranvier.core.devices import set_backend, use_backend
from ranvier.core.errors import Error
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.ops import *
from ranvier.transforms import *

if TYPE_CHECKING:
    from ranvier import bench, data, export, nn, optim, train
    from ranvier.storage import load, save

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
    "export",
    "load",
    "nn",
    "optim",
    "save",
    "set_backend",
    "train",
    "tree",
    "use_backend",
]
__all__ += ops.__all__
__all__ += transforms.__all__


def __getattr__(name: str) -> Any:
    """Import the upper layers on first use, so that `import ranvier` stays quick."""
    if name in ("bench", "data", "export", "nn", "optim", "train"):
        return importlib.import_module(f"ranvier.{name}")
    if name in ("load", "save"):
        return getattr(importlib.import_module("ranvier.storage"), name)
    raise AttributeError(f"module 'ranvier' has no attribute {name!r}")
