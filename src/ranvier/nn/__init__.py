"""Neural networks: models, layers, weights, losses and metrics."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.nn import activations, initializers, layers
from ranvier.nn.layer import Block, Layer
from ranvier.nn.model import Constant, Input, Model, outputs
from ranvier.nn.scope import Scope
from ranvier.nn.weights import Weights

if TYPE_CHECKING:
    from ranvier.nn import functional, losses, metrics
    from ranvier.nn.layers import *
    from ranvier.nn.metrics import Metric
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

_LAZY = {
    "functional": ("functional",),
    "layers": tuple(layers.__all__),
    "losses": ("losses",),
    "metrics": ("Metric", "metrics"),
    "porting": ("from_pytorch", "rename_paths"),
    "saving": ("load", "save"),
}


def _advice(name: str) -> str:
    """What a user of Keras or PyTorch is looking for, where Python would suggest another layer."""
    plain = name.replace("Pooling", "Pool").replace("Average", "Avg")
    for rank in ("1D", "2D", "3D", "1d", "2d", "3d"):
        plain = plain.replace(rank, "")
    plain = {"Linear": "Dense", "Sequential": "Block"}.get(plain, plain)
    plain = plain.replace("Normalization", "Norm")
    if plain in __all__:
        return f". Use nn.{plain} in its place."
    if name.lower() in activations.BY_NAME:
        return f". Use nn.Activation({name.lower()!r}) in its place."
    return ""


if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY, _advice)
