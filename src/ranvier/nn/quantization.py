"""Storing a model's kernels as int8."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, printable, unknown_name
from ranvier.core.primitives.quantized import LEAST_PEAK, LEVELS
from ranvier.core.tensor import Tensor
from ranvier.nn.layer import Layer
from ranvier.nn.layers import Conv, ConvTranspose, Dense, DepthwiseConv, Embedding, SeparableConv
from ranvier.nn.model import Model, require_model_and_weights
from ranvier.nn.paths import abridge, ancestors, as_patterns, by_path, matching, nest
from ranvier.nn.weights import SCALE, Weights

_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")
_PRODUCTS = (Dense, Conv, ConvTranspose, SeparableConv)
_THIN_CHANNELS = 4
# The relative error of one input channel's weights, past which a first layer is not rounded.
_MOST_LOST = 0.1

_Array: TypeAlias = NDArray[Any]


def quantize(
    model: Model, weights: Weights, dtype: str = "int8", *, keep: str | Sequence[str] = ()
) -> tuple[Model, Weights]:
    """The model, and weights with its dense, attention, embedding and convolution kernels in int8.

    Each `kernel` keeps its shape, and gains a float32 `kernel_scale` with a number for each output
    channel, or for each row of a table. Both are frozen. Products then round their inputs to int8
    too, with a scale for every 64 channels of each row, so they need no calibration and an example
    does not depend on its batch. `keep` has patterns, as for `Weights.freeze`, of layers to leave
    in floating point. A convolution of up to four channels stays so anyway, and so does a first
    layer whose inputs are on very different scales.

    >>> model = nn.Input("x") >> nn.Dense(32, "relu") >> nn.Dense(2, name="head")
    >>> model, weights = nn.quantize(model, model.init(np.zeros((1, 8))), "int8", keep="head")
    >>> {name: (str(x.dtype), x.shape) for name, x in sorted(weights.params["dense_0"].items())}
    {'bias': ('float32', (32,)), 'kernel': ('int8', (8, 32)), 'kernel_scale': ('float32', (1, 32))}
    """
    require_model_and_weights("nn.quantize", model, weights)
    _check_dtype(dtype)
    params, layers = by_path(weights.params), model.layers
    kernels = {path: axes for path in params if (axes := _shared_axes(path, params, layers))}
    if not kernels:
        raise ArgumentError(
            "There is nothing to quantize: these weights have no kernel of a dense, attention, "
            "embedding or convolution layer of this model."
        )
    kept, frozen = _kept(list(kernels), keep), set(weights.frozen)
    first = _first_layers(model, weights)
    for path, axes in kernels.items():
        kernel, layer = params[path], layers.get(owner := path.rpartition("/")[0])
        if path in kept or not dtypes.is_floating(kernel.dtype) or _is_thin(layer, kernel):
            continue
        values, scale = _rounded(path, kernel, axes)
        if (
            owner in first
            and not isinstance(layer, Embedding)
            and _loses_a_channel(kernel, values, scale)
        ):
            continue
        params[path], params[path + SCALE] = ops.asarray(values), ops.asarray(scale)
        frozen |= {path, path + SCALE}
    return model, dataclasses.replace(weights, params=nest(params), frozen=tuple(sorted(frozen)))


def _check_dtype(dtype: object) -> None:
    if isinstance(dtype, str) and dtype != "int8":
        raise unknown_name("quantization", dtype, ["int8"])
    if not isinstance(dtype, str | np.dtype | type) or dtype not in ("int8", dtypes.int8, np.int8):
        raise ArgumentError(f'Weights can be quantized to "int8", but not to {dtype!r}.')


def _shared_axes(path: str, params: dict[str, Tensor], layers: dict[str, Layer]) -> tuple[int, ...]:
    """The axes of a kernel along which one scale serves, or none if it is not to be quantized.

    A layer that another applies, such as a projection of attention, is known by its weights.
    """
    owner, _, name = path.rpartition("/")
    layer, rank = layers.get(owner), np.ndim(params[path])
    if name not in _KERNELS or rank < 2 or f"{owner}/recurrent_kernel" in params:
        return ()
    if isinstance(layer, Embedding):
        return (1,)
    is_inner = layer is None and not layers.keys().isdisjoint(ancestors(owner))
    if isinstance(layer, DepthwiseConv) or (layer is not None and name == "depthwise_kernel"):
        return tuple(range(rank - 2))
    return tuple(range(rank - 1)) if is_inner or isinstance(layer, _PRODUCTS) else ()


def _kept(paths: list[str], keep: str | Sequence[str]) -> set[str]:
    patterns = as_patterns("keep", keep)
    for pattern in patterns:
        if not matching(paths, pattern):
            raise ArgumentError(
                f"{pattern!r} matches no kernel that would be quantized. Choose keep= among "
                f"{abridge(paths)}."
            )
    return {path for pattern in patterns for path in matching(paths, pattern)}


def _is_thin(layer: Layer | None, kernel: Tensor) -> bool:
    """Whether rounding each pixel would take longer than the few products that it speeds up."""
    return isinstance(layer, Conv) and layer.groups == 1 and kernel.shape[-2] <= _THIN_CHANNELS


def _first_layers(model: Model, weights: Weights) -> set[str]:
    """The layers that some input reaches in its own units, past no weights that could scale it."""
    paths = [*by_path(weights.params), *by_path(weights.buffers)]
    owners = {owner for path in paths for owner in ancestors(path)}
    raw, first = set[int](), set[str]()
    for index, step in enumerate(model.plan.steps):
        if step.path in model.plan.inputs or not raw.isdisjoint(step.inputs):
            if step.path in owners:
                first.add(step.path)
            else:
                raw.add(index)
    return first


def _loses_a_channel(kernel: Tensor, values: _Array, scale: _Array) -> bool:
    """Whether some channel's weights are too small for int8, as those of a price beside an age are.

    That channel is then likely to be so large that rounding the input would lose the others too.
    """
    exact = np.asarray(kernel).astype(np.float64)
    others = (*range(exact.ndim - 2), -1)
    lost, whole = (np.square(x).sum(others) for x in (exact - values * scale, exact))
    return bool((lost > _MOST_LOST**2 * whole).any())


def _rounded(path: str, kernel: Tensor, axes: tuple[int, ...]) -> tuple[_Array, _Array]:
    """The values and the scale. NumPy rounds each of these steps alike on every CPU."""
    with np.errstate(all="ignore"):
        wide = np.asarray(kernel).astype(np.float32)
        peaks = np.abs(wide).max(axes, keepdims=True, initial=LEAST_PEAK)
        if not np.isfinite(peaks).all():
            raise ArgumentError(
                f"{printable(path)} holds NaN or a number beyond float32, which int8 cannot stand "
                "for. Use weights from before that came about."
            )
        scale = peaks / np.float32(LEVELS)
        values = np.rint(np.divide(wide, scale, out=wide), out=wide).astype(np.int8, order="C")
    return values, scale
