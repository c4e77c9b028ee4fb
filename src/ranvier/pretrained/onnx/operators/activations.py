"""Activations with settings, and dropout."""

import math
from typing import Literal

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import UnsupportedError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import activations, functional
from ranvier.pretrained.onnx.rules import Channels, Known, NodeCall, from_start, operator
from ranvier.transforms import stop_gradient


@operator("LeakyRelu", Channels.ANY)
def leaky_relu(x: Tensor, /, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@operator("PRelu", Channels.ANY, since=7)
def parametric_relu(x: Tensor, slope: Tensor, /) -> Tensor:
    return ops.where(x < 0, x * slope, x)


@operator("ThresholdedRelu", Channels.ANY)
def thresholded_relu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Elu", Channels.ANY)
def elu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@operator("Celu", Channels.ANY)
def celu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return activations.celu(x, alpha)


@operator("Selu", Channels.ANY, since=6)
def selu(x: Tensor, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221) -> Tensor:
    return gamma * activations.elu(x, alpha)


@operator("Gelu", Channels.ANY)
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activations.gelu(x, approximate == "tanh")


@operator("Swish", Channels.ANY)
def swish(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return x * ops.sigmoid(alpha * x)


@operator("HardSigmoid", Channels.ANY)
def hard_sigmoid(x: Tensor, /, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(alpha * x + beta, 0, 1)


@operator("Shrink", Channels.ANY)
def shrink(x: Tensor, /, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    shrunk = ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))
    return ops.astype(shrunk, x.dtype)


@operator("Sigmoid", Channels.ANY)
def sigmoid(call: NodeCall, x: Tensor, /) -> Tensor:
    return call.scope.made_from(ops.sigmoid(x), "sigmoid", x)


def _along_last(call: NodeCall, x: Tensor) -> Tensor:
    match call.node["operator"]:
        case "Softmax":
            return call.scope.made_from(_softmax(x), "softmax", x)
        case "LogSoftmax":
            return call.scope.made_from(_log_softmax(x), "log_softmax", x)
    return ops.one_hot(ops.argmax(x, axis=-1), x.shape[-1], dtype=x.dtype)


def _softmax(x: Tensor) -> Tensor:
    if x.dtype != dtypes.float16 or x.shape[-1] > ops.finfo(x.dtype).max:
        return activations.softmax(x)
    # ONNX defines it by these steps, each rounded. It has room for the sum of so many terms.
    powers = ops.exp(x - ops.max(stop_gradient(x), -1, keepdims=True))
    return powers / ops.sum(powers, -1, keepdims=True)


def _log_softmax(x: Tensor) -> Tensor:
    """The greatest term, 1, is left out of the sum, so that results near 0 keep their digits."""
    wide = to_full_precision(x)
    shifted = wide - ops.max(stop_gradient(wide), -1, keepdims=True)
    tops = ops.astype(shifted == 0, wide.dtype)
    rest = ops.sum(ops.exp(shifted) - tops, -1, keepdims=True)
    return ops.astype(shifted - ops.log1p(rest + (ops.sum(tops, -1, keepdims=True) - 1)), x.dtype)


@operator("Softmax", Channels.FIRST_INPUT, since=13)
@operator("LogSoftmax", Channels.FIRST_INPUT, since=13)
@operator("Hardmax", Channels.FIRST_INPUT, since=13)
def along_axis(call: NodeCall, x: Tensor, /, *, axis: int = -1) -> Tensor:
    axis = call.axis(axis, x.ndim)
    if axis == x.ndim - 1:
        return _along_last(call, x)
    return ops.moveaxis(_along_last(call, ops.moveaxis(x, axis, -1)), -1, axis)


@operator("Softmax")
@operator("LogSoftmax")
@operator("Hardmax")
def from_axis_on(call: NodeCall, x: Tensor, /, *, axis: int = 1) -> Tensor:
    axis = from_start(axis, x.ndim)
    if axis == x.ndim - 1:
        return _along_last(call, x)
    return _along_last(call, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


@operator("Dropout", Channels.ANY, since=7)
def dropout(
    call: NodeCall,
    x: Tensor,
    /,
    ratio: Known = None,
    training_mode: Known = False,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """It drops in training alone, by the trainer's seed."""
    rate = 0.5 if ratio is None else ratio
    if rate and call.training:
        factors = functional.dropout(call.scope.key(), ops.ones_like(x), rate)
        return x * factors, factors != 0
    if rate and training_mode:
        raise UnsupportedError(
            "training_mode is set, but Ranvier's inference has no randomness. Export the model in "
            "evaluation mode."
        )
    return x, ops.ones(x.shape, bool)
