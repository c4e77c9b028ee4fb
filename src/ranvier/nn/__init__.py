"""Neural networks: models, layers, weights, losses and metrics."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.nn import activations, functional, initializers, layers, losses, metrics
from ranvier.nn.layer import Block, Layer
from ranvier.nn.layers import *
from ranvier.nn.metrics import Metric
from ranvier.nn.model import Constant, Input, Model, outputs
from ranvier.nn.scope import Scope
from ranvier.nn.weights import Weights

if TYPE_CHECKING:
    from ranvier.nn.porting import from_pytorch, rename_paths
    from ranvier.nn.saving import load, save

__all__ = [
    "Block",
    "Constant",
    "Input",
    "Layer",
    "Metric",
    "Model",
    "Scope",
    "Weights",
    "activations",
    "from_pytorch",
    "functional",
    "initializers",
    "load",
    "losses",
    "metrics",
    "outputs",
    "rename_paths",
    "save",
]
__all__ += layers.__all__

_LAZY = {"from_pytorch": "porting", "rename_paths": "porting", "load": "saving", "save": "saving"}


def __getattr__(name: str) -> Any:
    """Import what deals with files on first use, so that a program starts training sooner."""
    if name not in _LAZY:
        raise AttributeError(f"module 'ranvier.nn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ranvier.nn.{_LAZY[name]}"), name)
