"""Random integers, booleans, orders and choices."""

import math
from typing import cast

from ranvier.core import dtypes
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, checked_scalar, scalar_type, to_tensor
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.operators import where
from ranvier.core.primitives import provided
from ranvier.core.promotion import to_full_precision
from ranvier.core.spec import Shape, as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.arguments import as_axis
from ranvier.ops.creation import ShapeLike, arange
from ranvier.ops.data_types import astype, iinfo
from ranvier.ops.elementwise import isfinite
from ranvier.ops.gathering import take
from ranvier.ops.manipulation import moveaxis, reshape
from ranvier.ops.random.continuous import exponential, gumbel, sample_shape, uniform
from ranvier.ops.random.keys import bits
from ranvier.ops.sorting import argsort, searchsorted

_LOW_HALF = 2**32 - 1


def randint(
    key: TensorLike,
    shape: ShapeLike,
    minval: TensorLike,
    maxval: TensorLike,
    dtype: DTypeLike = dtypes.int64,
) -> Tensor:
    """Integers from `minval` up to but without `maxval`, all equally likely. They are not JAX's.

    >>> rv.random.randint(rv.random.key(0), (5,), 1, 7).tolist()
    [3, 2, 6, 4, 4]
    """
    dtype = dtypes.as_dtype(dtype)
    dtypes.require("random.randint", dtype, "iu")
    info = iinfo(dtype)
    if isinstance(minval, int) and isinstance(maxval, int):
        if not info.min <= minval < maxval <= info.max + 1:
            raise ArgumentError(f"The range {minval} to {maxval} is empty or does not fit {dtype}.")
        if maxval - minval == 2**64:
            return astype(bits(key, shape, dtypes.uint64), dtype)
        low, span = (to_tensor(n % 2**64, dtypes.uint64) for n in (minval, maxval - minval))
    else:
        low, span = _checked_range(to_tensor(minval), to_tensor(maxval), dtype)
    return astype(low + _below(key, sample_shape(shape, span.shape), span), dtype)


def _checked_range(minval: Tensor, maxval: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """The start and length of a range, as uint64 that wrap. It must hold only `dtype`'s numbers."""
    for bound in (minval, maxval):
        dtypes.require("A bound of random.randint", bound.dtype, "iu")
    info, low, high = iinfo(dtype), astype(minval, dtypes.uint64), astype(maxval, dtypes.uint64)
    # No dtype holds both int64 and uint64, but numbers of one sign are ordered as their bits are.
    rises = where((minval < 0) == (maxval < 0), low < high, (minval < 0) & (low != high))
    is_valid = reductions.all(rises & (minval >= info.min) & (maxval <= info.max + 1))
    message = f"The range from minval to maxval is empty or does not fit {dtype}."
    return low, provided(is_valid, high - low, message)


def _below(key: TensorLike, shape: Shape, span: Tensor) -> Tensor:
    """`floor(span * u)` for a fraction `u` of 128 random bits, which leaves no bias to find."""
    high, low = bits(key, (2, *shape), dtypes.uint64)
    middle = high * span
    carries = middle + _high_product(low, span) < middle
    return _high_product(high, span) + astype(carries, dtypes.uint64)


def _high_product(x: Tensor, y: Tensor) -> Tensor:
    """The upper 64 bits of `x * y`."""
    x_high, x_low, y_high, y_low = x >> 32, x & _LOW_HALF, y >> 32, y & _LOW_HALF
    first = x_high * y_low + ((x_low * y_low) >> 32)
    second = x_low * y_high + (first & _LOW_HALF)
    return x_high * y_high + (first >> 32) + (second >> 32)


def bernoulli(
    key: TensorLike,
    p: TensorLike = 0.5,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.bool_,
) -> Tensor:
    """Booleans that are true with probability `p`, or ones and zeros of `dtype`.

    >>> rv.random.bernoulli(rv.random.key(0), 0.5, (4,)).tolist()
    [False, False, True, True]
    """
    chance = to_full_precision(p)
    if scalar_type(p):
        number = cast(float, p)
        is_valid = (number >= 0) & (number <= 1)
        chance = provided(is_valid, chance, "The probability p must lie between 0 and 1.")
    return astype(uniform(key, sample_shape(shape, chance.shape), chance.dtype) < chance, dtype)


def categorical(
    key: TensorLike,
    logits: TensorLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.int64,
) -> Tensor:
    """Indices along `axis`, with probabilities in proportion to `exp(logits)`.

    The other axes of `logits` broadcast to `shape`.

    >>> rv.random.categorical(rv.random.key(0), [0.0, -rv.inf, 1.0], shape=(5,)).tolist()
    [0, 2, 2, 2, 2]
    """
    scores, dtype = moveaxis(to_full_precision(logits), axis, -1), dtypes.as_dtype(dtype)
    classes = scores.shape[-1]
    if classes - 1 > iinfo(dtype).max:
        raise ArgumentError(f"The indices of {classes} classes do not fit {dtype}.")
    noise = gumbel(key, (*sample_shape(shape, scores.shape[:-1]), classes), scores.dtype)
    # Large logits would round the noise away.
    scores = scores - where(isfinite(top := reductions.max(scores, -1, keepdims=True)), top, 0)
    return astype(reductions.argmax(scores + noise, -1), dtype)


def permutation(key: TensorLike, x: TensorLike, axis: int = 0) -> Tensor:
    """`x` shuffled along `axis`, or `arange(x)` shuffled if `x` is an integer.

    >>> rv.random.permutation(rv.random.key(0), 5).tolist()
    [1, 0, 4, 3, 2]
    """
    items, size = _population(x, axis)
    order = argsort(bits(key, size, dtypes.uint64))
    return order if items is None else take(items, order, axis)


def choice(
    key: TensorLike,
    a: TensorLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: TensorLike | None = None,
    axis: int = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Parts of `a` along `axis`, or of `arange(a)`, drawn to fill `shape`.

    `p` has a weight for each part. Unlike in NumPy, the weights need not add up to 1. The
    result has the dtype of `a`, unless `dtype` names another.

    >>> rv.random.choice(rv.random.key(0), [10, 20, 30], (4,), p=[0.5, 0, 0.5]).tolist()
    [10, 10, 30, 30]
    """
    (items, size), shape = _population(a, axis), as_shape(shape)
    if items is None and dtype is not None and size:
        checked_scalar(size - 1, dtypes.as_dtype(dtype))
    count = math.prod(shape)
    needed = min(count, 1) if replace else count
    if needed > size:
        raise ArgumentError(f"Cannot draw {count} from {size} items with replace={replace}.")
    if not count:
        drawn = arange(0)
    elif p is None:
        drawn = randint(key, count, 0, size) if replace else permutation(key, size)[:count]
    elif replace:
        # Sums of whole numbers are exact, so they are equal in any order.
        shares = astype(_weights(p, size, needed) * 2 ** (63 - size.bit_length()), dtypes.uint64)
        ends = reductions.cumulative_sum(shares)
        drawn = searchsorted(ends, _below(key, (count,), ends[-1]), side="right")
    else:
        # Each item waits an exponential time at the rate of its weight, and the first ones win.
        drawn = argsort(exponential(key, size, dtypes.float64) / _weights(p, size, needed))[:count]
    drawn = reshape(drawn, shape)
    chosen = drawn if items is None else take(items, drawn, axis)
    return chosen if dtype is None else astype(chosen, dtype)


def _population(x: TensorLike, axis: int) -> tuple[Tensor | None, int]:
    """The tensor to draw from, or None for an integer, and the number of items."""
    items = to_tensor(x)
    if not items.ndim:
        return None, whole_number("number of items", x, least=0)
    return items, items.shape[as_axis(axis, items.ndim)]


def _weights(given: TensorLike, size: int, needed: int) -> Tensor:
    """Checked float64 weights, of which the greatest is 1."""
    weights = to_tensor(given, dtypes.float64)
    if weights.shape != (size,):
        raise ShapeError(f"p needs a weight for each of {size} items, not shape {weights.shape}.")
    is_valid = reductions.all((weights >= 0) & isfinite(weights))
    is_valid = is_valid & (reductions.count_nonzero(weights) >= needed)
    message = f"p must hold finite weights of 0 or more, with at least {needed} above 0."
    return provided(is_valid, abs(weights) / reductions.max(weights), message)
