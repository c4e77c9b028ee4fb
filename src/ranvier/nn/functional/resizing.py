"""Resampling of images, signals and volumes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core.errors import ShapeError, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.shapes import Sizes, per_axis, spatial_rank

METHODS = ("nearest", "linear", "bilinear", "cubic", "bicubic")


def resize(x: Tensor, size: Sizes, method: str = "linear", *, antialias: bool = False) -> Tensor:
    """`(batch, *space, channels)` resampled to `size`, with pixel centres at half-integers.

    `method` is `"nearest"`, `"linear"` or `"cubic"` (Keys's, with a = -0.5); `"bilinear"` and
    `"bicubic"` are understood too. `antialias` widens the filter when shrinking.

    >>> nn.functional.resize(rv.asarray([[[0.0], [4.0]]]), 4)[0, :, 0].tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    if method not in METHODS:
        raise unknown_name("resize method", method, METHODS)
    for axis, new in enumerate(per_axis(size, spatial_rank(x), "size"), start=1):
        old = x.shape[axis]
        if min(old, new) < 1:
            raise ShapeError(f"Cannot resize {x.shape} to {size}: an axis is empty.")
        if new == old:
            continue
        if method == "nearest":
            x = ops.take(x, (2 * np.arange(new) + 1) * old // (2 * new), axis=axis)
            continue
        terms = [
            ops.take(x, indices, axis=axis)
            * ops.asarray(shares.reshape(new, *[1] * (x.ndim - axis - 1)), dtype=x.dtype)
            for indices, shares in _taps(old, new, method.endswith("cubic"), antialias)
        ]
        x = sum(terms[1:], start=terms[0])
    return x


def _taps(
    old: int, new: int, cubic: bool, antialias: bool
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """For each tap of the filter, the index it reads and its share, at every output position.

    Only correctly rounded arithmetic is used, so the shares are equal on every CPU.
    """
    stretch = max(old / new, 1) if antialias else 1
    reach = (2 if cubic else 1) * stretch
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    first = np.floor(centres - reach).astype(np.int64) + 1
    indices = first + np.arange(math.ceil(2 * reach))[:, None]
    distance = np.abs(indices - centres) / stretch
    if cubic:
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
        shares = np.where(distance < 1, near, np.where(distance < 2, far, 0))
    else:
        shares = np.maximum(1 - distance, 0)
    shares = np.where((indices >= 0) & (indices < old), shares, 0)
    return list(zip(np.clip(indices, 0, old - 1), shares / sum(shares), strict=True))
