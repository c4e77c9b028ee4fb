"""Resampling of images, signals and volumes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, ShapeError, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.shapes import Sizes, per_axis, spatial_rank

METHODS = ("nearest", "linear", "bilinear", "cubic", "bicubic")
CONVENTIONS = ("keras", "pytorch")


def resize(
    x: Tensor,
    size: Sizes,
    method: str = "linear",
    *,
    antialias: bool = False,
    convention: str = "keras",
    align_corners: bool = False,
) -> Tensor:
    """`(batch, *space, channels)` resampled to `size`, with pixel centres at half-integers.

    `method` is `"nearest"`, `"linear"` or `"cubic"` (Keys's, with a = -0.5); `"bilinear"` and
    `"bicubic"` are understood too. `antialias` widens the filter when shrinking.
    `align_corners` puts the first and the last pixel on those of the input.

    `convention="pytorch"` gives `interpolate`'s results: the nearest pixel is found from corners
    and not centres, and without `antialias` the cubic has a = -0.75 and repeats the border.

    >>> nn.functional.resize(rv.asarray([[[0.0], [4.0]]]), 4)[0, :, 0].tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    if method not in METHODS:
        raise unknown_name("resize method", method, METHODS)
    if convention not in CONVENTIONS:
        raise unknown_name("resize convention", convention, CONVENTIONS)
    if align_corners and (antialias or method == "nearest"):
        raise ArgumentError("align_corners is for the linear and cubic methods, without antialias.")
    dtype, is_pytorch = x.dtype, convention == "pytorch"
    if dtypes.is_half(dtype) and method != "nearest":
        x = ops.astype(x, dtypes.float32)  # The taps add up.
    for axis, new in enumerate(per_axis(size, spatial_rank(x), "size"), start=1):
        old = x.shape[axis]
        if min(old, new) < 1:
            raise ShapeError(f"Cannot resize {x.shape} to {size}: an axis is empty.")
        if new == old:
            continue
        if method == "nearest":
            x = ops.take(x, _nearest(old, new, is_pytorch), axis=axis)
            continue
        taps = _taps(old, new, method.endswith("cubic"), antialias, is_pytorch, align_corners)
        terms = [
            ops.take(x, indices, axis=axis)
            * ops.asarray(shares.reshape(new, *[1] * (x.ndim - axis - 1)), dtype=x.dtype)
            for indices, shares in taps
        ]
        x = sum(terms[1:], start=terms[0])
    return x if x.dtype == dtype else ops.astype(x, dtype)


def _nearest(old: int, new: int, is_pytorch: bool) -> NDArray[Any]:
    if not is_pytorch:
        return (2 * np.arange(new) + 1) * old // (2 * new)
    # PyTorch rounds to float32 here, which decides some of the ties.
    places = np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))
    return np.minimum(places.astype(np.int64), old - 1)


def _taps(
    old: int, new: int, cubic: bool, antialias: bool, is_pytorch: bool, align_corners: bool
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """For each tap of the filter, the index it reads and its share, at every output position.

    Only correctly rounded arithmetic is used, so the shares are equal on every CPU.
    """
    stretch = max(old / new, 1) if antialias else 1
    reach = (2 if cubic else 1) * stretch
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    if align_corners:
        centres = np.arange(new) * (old - 1) / max(new - 1, 1)
    repeats_border = is_pytorch and not antialias
    first = np.floor(centres - reach).astype(np.int64) + 1
    indices = first + np.arange(math.ceil(2 * reach))[:, None]
    distance = np.abs(indices - centres) / stretch
    if cubic:
        a = -0.75 if repeats_border else -0.5
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
        shares = np.where(distance < 1, near, np.where(distance < 2, far, 0))
    else:
        shares = np.maximum(1 - distance, 0)
    if not repeats_border:
        shares = np.where((indices >= 0) & (indices < old), shares, 0)
    return list(zip(np.clip(indices, 0, old - 1), shares / sum(shares), strict=True))
