"""Reading an image at places that the data gives."""

import functools
import itertools
from typing import Literal

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.rules import Channels, operator


@operator("GridSample", Channels.LAST)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    /,
    *,
    align_corners: int = 0,
    mode: Literal["bilinear", "linear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    # The grid's coordinates start with the last axis.
    axes = zip(ops.unstack(to_full_precision(grid), -1)[::-1], x.shape[1:-1], strict=True)
    taps = [_taps(place, size, align_corners, mode, padding_mode) for place, size in axes]
    rows = ops.arange(x.shape[0]).reshape((-1,) + (1,) * (grid.ndim - 2))
    terms = []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        terms.append(x[(rows, *indices)] * functools.reduce(ops.multiply, weights)[..., None])
    return ops.astype(functools.reduce(ops.add, terms), x.dtype)


def _taps(
    place: Tensor, size: int, align_corners: int, mode: str, padding_mode: str
) -> list[tuple[Tensor, Tensor]]:
    """The indices and weights of the elements about a coordinate, which spans -1 to 1."""
    if padding_mode == "reflection":
        place = ops.where(ops.abs(place) <= 1, place, 1 - ops.abs((place + 1) % 4 - 2))
    place = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
    place = ops.clip(place, -1, size) if padding_mode == "zeros" else ops.clip(place, 0, size - 1)
    if mode == "nearest":
        near = [(ops.round(place), ops.ones_like(place))]
    else:
        low = ops.floor(place)
        near = [(low, 1 - (place - low)), (low + 1, place - low)]
    return [
        (ops.clip(ops.astype(at, dtypes.int64), 0, size - 1), weight * ((at >= 0) & (at < size)))
        for at, weight in near
    ]
