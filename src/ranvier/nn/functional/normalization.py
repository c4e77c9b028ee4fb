"""Normalization. Statistics of half types are taken in float32."""

from ranvier import ops
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision, to_inexact
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.shapes import channels


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, over all the other axes."""
    axes = tuple(range(x.ndim - 1))
    wide = to_full_precision(x)
    mean = ops.mean(wide, axis=axes)
    return mean, ops.mean(ops.square(wide - mean), axis=axes)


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
) -> Tensor:
    """`x` standardized over space and each group of adjacent channels, for each example."""
    if x.ndim < 2 or groups < 1 or channels(x) % groups:
        raise ShapeError(
            f"The channels of {x.shape}, its last axis, make no {groups} equal groups."
        )
    grouped = ops.reshape(to_full_precision(x), (*x.shape[:-1], groups, channels(x) // groups))
    standard = _standardize(grouped, (*range(1, x.ndim - 1), x.ndim), epsilon)
    return _affine(x, ops.reshape(standard, x.shape), scale, bias)


def rms_norm(x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5) -> Tensor:
    """`x` divided by the root of its mean square along the last axis, and scaled."""
    return _affine(x, _unit_power(to_full_precision(x), (-1,), epsilon), scale, None)


def _standardize(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    # Centring first avoids the cancellation in mean(x²) - mean(x)².
    return _unit_power(x - ops.mean(x, axis=axes, keepdims=True), axes, epsilon)


def _unit_power(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    return x * ops.rsqrt(ops.mean(ops.square(x), axis=axes, keepdims=True) + epsilon)


def _affine(x: Tensor, y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if scale is None else y * scale
    return ops.astype(y if bias is None else y + bias, to_inexact(x).dtype)
