"""Neural networks: models, layers, weights, losses and metrics."""

from ranvier.nn import activations, functional, initializers, layers, losses, metrics
from ranvier.nn.layer import Block, Layer
from ranvier.nn.layers import *
from ranvier.nn.metrics import Metric
from ranvier.nn.model import Constant, Input, Model, outputs
from ranvier.nn.porting import from_pytorch, rename_paths
from ranvier.nn.saving import load, save
from ranvier.nn.scope import Scope
from ranvier.nn.weights import Weights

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
