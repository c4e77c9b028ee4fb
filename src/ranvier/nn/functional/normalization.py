"""Normalization. Statistics of half types are taken in float32."""

import math

from ranvier import ops, transforms
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision, to_inexact
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import step_mask
from ranvier.nn.functional.shapes import channels

_MANY_PLACES = 16


def batch_statistics(x: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, where a mask of the other axes is true."""
    axes = tuple(range(x.ndim - 1))
    kept = None if mask is None else step_mask(mask, x, x.ndim - 1)
    wide = _kept(to_full_precision(x), kept)
    if kept is not None or not x.size or math.prod(x.shape[1:-1]) < _MANY_PLACES:
        mean, variance = _moments(wide, axes, kept)
    else:
        # An example stays in cache for both of its sums, where the batch would be read twice.
        means, variances = _moments(wide, axes[1:])
        mean, between = _moments(means, (0,))
        variance = _mean(variances, (0,), None) + between
    return ops.reshape(mean, x.shape[-1:]), ops.reshape(variance, x.shape[-1:])


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with one of each per channel.

    >>> x = rv.asarray([[2.0], [6.0]])
    >>> nn.functional.batch_norm(x, *nn.functional.batch_statistics(x), epsilon=0).tolist()
    [[-1.0], [1.0]]
    """
    factor = ops.rsqrt(to_full_precision(variance) + epsilon)
    centred = to_full_precision(x) - mean
    return _affine(x, centred, factor if scale is None else factor * scale, bias)


def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    """`x` with a mean of zero and a variance of one along its last axis, scaled and shifted."""
    return _affine(x, _standardize(to_full_precision(x), (-1,), epsilon), scale, bias)


def group_norm(
    x: Tensor,
    groups: int,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    mask: Tensor | None = None,
) -> Tensor:
    """`x` standardized over space and each group of adjacent channels, for each example.

    Only the places where a `(batch, *space)` mask is true count.
    """
    if x.ndim < 2 or groups < 1 or channels(x) % groups:
        raise ShapeError(
            f"The channels of {x.shape}, its last axis, make no {groups} equal groups."
        )
    grouped = ops.reshape(to_full_precision(x), (*x.shape[:-1], groups, channels(x) // groups))
    kept = None if mask is None else step_mask(mask, x, x.ndim - 1)[..., None]
    standard = _standardize(grouped, (*range(1, x.ndim - 1), x.ndim), epsilon, kept)
    return _affine(x, ops.reshape(standard, x.shape), scale, bias)


def rms_norm(x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5) -> Tensor:
    """`x` divided by the root of its mean square along the last axis, and scaled."""
    return _affine(x, _unit_power(to_full_precision(x), (-1,), epsilon), scale, None)


def _moments(x: Tensor, axes: tuple[int, ...], kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the variance.

    The formula holds about any fixed centre, and so do its derivatives. They then need no sum of
    the centred values, which is zero but would cost a pass over `x`.
    """
    mean = _mean(x, axes, kept)
    centre = transforms.stop_gradient(mean)
    return mean, _mean(ops.square(x - centre), axes, kept) - ops.square(mean - centre)


def _standardize(
    x: Tensor, axes: tuple[int, ...], epsilon: float, kept: Tensor | None = None
) -> Tensor:
    # Centring first avoids the cancellation in mean(x²) - mean(x)².
    return _unit_power(_kept(x - _mean(x, axes, kept), kept), axes, epsilon, kept)


def _unit_power(
    x: Tensor, axes: tuple[int, ...], epsilon: float, kept: Tensor | None = None
) -> Tensor:
    return x * ops.rsqrt(_mean(ops.square(x), axes, kept) + epsilon)


def _mean(x: Tensor, axes: tuple[int, ...], kept: Tensor | None) -> Tensor:
    if kept is None:
        return ops.mean(x, axis=axes, keepdims=True)
    shape = [x.shape[axis] if axis in axes else size for axis, size in enumerate(kept.shape)]
    count = ops.count_nonzero(ops.broadcast_to(kept, tuple(shape)), axis=axes, keepdims=True)
    return ops.sum(_kept(x, kept), axis=axes, keepdims=True) / ops.maximum(count, 1)


def _kept(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else ops.where(kept, x, 0)


def _affine(x: Tensor, y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if scale is None else y * scale
    return ops.astype(y if bias is None else y + bias, to_inexact(x).dtype)
