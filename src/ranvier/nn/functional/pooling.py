"""Pooling of `(batch, *space, channels)`, for any number of spatial axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, tracing
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision, to_inexact
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, extent, step_mask, with_rank
from ranvier.nn.functional.shapes import Padding, Sizes, per_axis, spatial_rank
from ranvier.ops.padding import require_fit, window_padding

_Reduce = Callable[..., Tensor]


def max_pool(
    x: Tensor, size: Sizes, *, strides: Sizes | None = None, padding: Padding = "valid"
) -> Tensor:
    """The maximum of each window. `strides` defaults to `size`.

    >>> nn.functional.max_pool(rv.reshape(rv.arange(4.0), (1, 4, 1)), 2).tolist()
    [[[1.0], [3.0]]]
    """
    return ops.window_max(x, **_windows(x, size, strides, padding))


def avg_pool(
    x: Tensor,
    size: Sizes,
    *,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window: without its padding as in Keras, or with it as in PyTorch."""
    windows = _windows(x, size, strides, padding)
    if count_padding:
        x = ops.pad(x, windows.pop("padding"))
    return ops.window_mean(x, **windows)


def lp_pool(
    x: Tensor,
    size: Sizes,
    p: float = 2.0,
    *,
    strides: Sizes | None = None,
    padding: Padding = "valid",
) -> Tensor:
    """The `p`-norm of each window. Its gradient at a window of zeros is zero."""
    windows = _windows(x, size, strides, padding)
    return _norm(x, p, lambda powers: ops.window_sum(powers, **windows))


def adaptive_max_pool(x: Tensor, output_size: Sizes, *, mask: Tensor | None = None) -> Tensor:
    """The maxima of as many windows as `output_size` says, placed as in PyTorch.

    With a `(batch, *space)` mask they cover each example from its first kept position to its last.
    One that holds no kept position gives zero.
    """
    if mask is None:
        return _adaptive(x, output_size, ops.max)
    kept = step_mask(mask, x, x.ndim - 1)
    greatest = _adaptive_masked(x, kept, output_size, ops.max, -math.inf)
    return ops.where(_adaptive_masked(kept, kept, output_size, ops.any, False), greatest, 0)


def adaptive_avg_pool(x: Tensor, output_size: Sizes, *, mask: Tensor | None = None) -> Tensor:
    """The means of windows that are placed, and masked, as in `adaptive_max_pool`."""
    wide = to_full_precision(x)
    if mask is None:
        ones = ops.ones((1, *x.shape[1:-1], 1), dtype=wide.dtype)
        total, count = (_adaptive(each, output_size, ops.sum) for each in (wide, ones))
    else:
        kept = step_mask(mask, x, x.ndim - 1)
        total, count = (
            _adaptive_masked(each, kept, output_size, ops.sum, 0)
            for each in (wide, ops.astype(kept, wide.dtype))
        )
    return ops.astype(total / ops.maximum(count, 1), to_inexact(x).dtype)


def adaptive_lp_pool(
    x: Tensor, output_size: Sizes, p: float = 2.0, *, mask: Tensor | None = None
) -> Tensor:
    """The `p`-norms of windows that are placed, and masked, as in `adaptive_max_pool`."""
    if mask is None:
        return _norm(x, p, lambda powers: _adaptive(powers, output_size, ops.sum))
    kept = step_mask(mask, x, x.ndim - 1)
    return _norm(
        cleared(x, kept), p, lambda powers: _adaptive_masked(powers, kept, output_size, ops.sum, 0)
    )


def global_max_pool(x: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The maximum over space, where a `(batch, *space)` mask is true; zero if it is nowhere."""
    axes = _space(x)
    if mask is None:
        return ops.max(x, axis=axes)
    kept = step_mask(mask, x, x.ndim - 1)
    return ops.where(ops.any(kept, axis=axes), ops.max(ops.where(kept, x, -math.inf), axis=axes), 0)


def global_avg_pool(x: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean over space, where a `(batch, *space)` mask is true; zero if it is nowhere."""
    axes = _space(x)
    if mask is None:
        return ops.mean(x, axis=axes)
    kept = step_mask(mask, x, x.ndim - 1)
    count = ops.maximum(ops.count_nonzero(kept, axis=axes), 1)
    return ops.astype(ops.sum(ops.where(kept, to_full_precision(x), 0), axis=axes) / count, x.dtype)


def global_lp_pool(x: Tensor, p: float = 2.0, *, mask: Tensor | None = None) -> Tensor:
    """The `p`-norm over space, where a `(batch, *space)` mask is true."""
    axes = _space(x)
    kept = x if mask is None else ops.where(step_mask(mask, x, x.ndim - 1), x, 0)
    return _norm(kept, p, lambda powers: ops.sum(powers, axis=axes))


def blur_pool(x: Tensor, size: int = 3, *, strides: Sizes = 2) -> Tensor:
    """Anti-aliased downsampling: a binomial filter over the reflected input (Zhang, 2019)."""
    rank = spatial_rank(x)
    taps = np.array([math.comb(size - 1, k) / (1 << (size - 1)) for k in range(size)])
    window = math.prod(np.ix_(*[taps] * rank))
    kernel = ops.asarray(np.reshape(window, (*[size] * rank, 1, 1)), dtype=x.dtype)
    padded = ops.pad(x, ((0, 0), *[((size - 1) // 2, size // 2)] * rank, (0, 0)), mode="reflect")
    return ops.conv(
        padded,
        ops.broadcast_to(kernel, (*kernel.shape[:-1], x.shape[-1])),
        strides=per_axis(strides, rank, "stride"),
        groups=x.shape[-1],
    )


def _windows(x: Tensor, size: Sizes, strides: Sizes | None, padding: Padding) -> dict[str, Any]:
    """The arguments of a window function, for every axis of `x`."""
    rank = spatial_rank(x)
    window = per_axis(size, rank, "window")
    steps = window if strides is None else per_axis(strides, rank, "stride")
    pairs = window_padding(padding, x.shape[1:-1], window, steps)
    require_fit(x.shape[1:-1], window, pairs)
    if any(max(pair) >= width for pair, width in zip(pairs, window, strict=True)):
        raise ShapeError(
            f"With a padding of {padding}, some windows of {window} would hold only padding. "
            "Keep the padding smaller than the window."
        )
    return {
        "window": (1, *window, 1),
        "strides": (1, *steps, 1),
        "padding": ((0, 0), *pairs, (0, 0)),
    }


def _space(x: Tensor) -> tuple[int, ...]:
    if 0 in x.shape[1:-1]:
        raise ShapeError(f"There is nothing to pool in an input of shape {x.shape}.")
    return tuple(range(1, spatial_rank(x) + 1))


def _adaptive(x: Tensor, output_size: Sizes, reduce: _Reduce) -> Tensor:
    axes = _space(x)
    for axis, count in zip(axes, per_axis(output_size, len(axes), "output size"), strict=True):
        length = x.shape[axis]
        if length % count == 0:
            cells = (*x.shape[:axis], count, length // count, *x.shape[axis + 1 :])
            x = reduce(ops.reshape(x, cells), axis=axis + 1)
            continue
        spans = [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        before = (slice(None),) * axis
        x = ops.stack([reduce(x[(*before, span)], axis=axis) for span in spans], axis=axis)
    return x


def _adaptive_masked(
    x: Tensor, kept: Tensor, output_size: Sizes, reduce: _Reduce, neutral: float
) -> Tensor:
    axes = _space(x)
    x = ops.where(kept, x, neutral)
    for axis, count in zip(axes, per_axis(output_size, len(axes), "output size"), strict=True):
        first, length = extent(kept, axis)
        cells, size = ops.arange(count), x.shape[axis]
        start = first[:, None] + cells * length[:, None] // count
        stop = first[:, None] - (-(cells + 1) * length[:, None] // count)
        # Each window is gathered from its start, since only zeros at its end leave a sum's bits.
        widest = min(-(-size // count) + 1, size) if tracing.state.adapts_to_sizes else size
        places = start[..., None] + ops.arange(widest)
        rows = ops.arange(x.shape[0])[:, None, None]
        windows = ops.moveaxis(x, axis, 1)[rows, ops.minimum(places, size - 1)]
        windows = ops.where(with_rank(places < stop[..., None], windows.ndim), windows, neutral)
        x = reduce(ops.moveaxis(windows, (1, 2), (axis, axis + 1)), axis=axis + 1)
    return x


def _norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    if p == 1:
        return total(ops.abs(x))
    # In float32, 1e-5 ** 10 is already zero and 100 ** 20 infinite.
    wide = to_full_precision(x) if p == 2 else ops.astype(x, dtypes.float64)
    sums = total(wide * wide if p == 2 else ops.abs(wide) ** p)
    safe = ops.where(sums == 0, 1, sums)  # The root's slope at zero is infinite.
    roots = ops.where(sums == 0, 0, ops.sqrt(safe) if p == 2 else safe ** (1 / p))
    return ops.astype(roots, x.dtype)
