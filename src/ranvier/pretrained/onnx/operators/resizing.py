"""Resizing, an axis at a time. Places and their weights are worked out while tracing."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import UnsupportedError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.graph import Array
from ranvier.pretrained.onnx.rules import Channels, Known, NodeCall, operator

Mapping: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("Resize", Channels.FIRST_INPUT, since=11)
def resize(
    call: NodeCall,
    x: Tensor,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Mapping = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    """`roi` and `extrapolation_value` concern only "tf_crop_and_resize", which is refused."""
    held = [call.axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in held]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(old)
            sizes = [math.floor(scales[0] * size + 0.5) for size in old]
    else:
        # In float32, as the file's scales are: 0.7 times 10 is 7.
        sizes = [int(np.float32(s) * np.float32(n)) for s, n in zip(scales, old, strict=True)]
    if mode != "nearest" and not dtypes.is_floating(x.dtype):
        raise UnsupportedError(f"Ranvier has mode={mode!r} for floats, but not for {x.dtype}.")
    for axis, size, new, scale in zip(held, old, sizes, scales, strict=True):
        if scale == 1:
            continue
        places = _places(coordinate_transformation_mode, size, new, scale)
        if mode == "nearest":
            x = ops.take(x, _rounded(places, nearest_mode).clip(0, size - 1), axis)
            continue
        stretch = min(scale, 1) if antialias else 1
        taps, weights = _taps(places, stretch, cubic_coeff_a if mode == "cubic" else None)
        weights = weights * ((taps >= 0) & (taps < size)) if exclude_outside else weights
        x = _blended(x, axis, taps.clip(0, size - 1), weights / weights.sum(axis=0))
    return x


@operator("Resize", Channels.FIRST_INPUT, since=10)
@operator("Upsample", Channels.FIRST_INPUT, since=7)
def upsample(
    call: NodeCall, x: Tensor, /, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    if mode == "nearest" and min(scales) < 1:
        raise UnsupportedError("Before opset 11, ONNX does not say how 'nearest' shrinks an axis.")
    mapping: Mapping = "asymmetric"
    return resize(
        call,
        x,
        None,
        scales,
        coordinate_transformation_mode=mapping,
        mode=mode,
        nearest_mode="floor",
    )


def _places(mapping: Mapping, size: int, new: int, scale: float) -> Array:
    """Where each of the `new` elements lies among the `size` old ones."""
    steps = np.arange(new, dtype=np.float64)
    match mapping:
        case "asymmetric":
            return steps / scale
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "align_corners":
            return steps * (size - 1) / max(new - 1, 1)
        case "pytorch_half_pixel" if new == 1:
            return steps
        case "half_pixel_symmetric":
            return size / 2 * (1 - new / (size * scale)) + (steps + 0.5) / scale - 0.5
    return (steps + 0.5) / scale - 0.5


def _rounded(places: Array, rounding: Rounding) -> Array:
    # A place that is whole or halfway must stay so, though the scale was rounded.
    halves = np.round(places * 2) / 2
    places = np.where(np.abs(places - halves) <= 1e-7 * (1 + np.abs(places)), halves, places)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    whole = np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor
    return np.asarray(whole(places + shift), np.int64)


def _taps(places: Array, stretch: float, cubic: float | None) -> tuple[Array, Array]:
    """The old elements about each place, and their weights: both `(taps, places)`."""
    radius = math.ceil((1 if cubic is None else 2) / stretch)
    taps = np.floor(places).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    gap = np.abs(taps - places) * stretch
    if cubic is None:
        return taps, np.maximum(1 - gap, 0)
    near = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1
    far = cubic * (((gap - 5) * gap + 8) * gap - 4)
    return taps, np.where(gap <= 1, near, np.where(gap < 2, far, 0))


def _blended(x: Tensor, axis: int, taps: Array, weights: Array) -> Tensor:
    wide = to_full_precision(x)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)).astype(wide.dtype)
    terms = (ops.take(wide, tap, axis) * weight for tap, weight in zip(taps, weights, strict=True))
    return ops.astype(functools.reduce(ops.add, terms), x.dtype)
