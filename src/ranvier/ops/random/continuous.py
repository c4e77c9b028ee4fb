"""Distributions over the real numbers. Parameters may be tensors, and broadcast to `shape`."""

import functools
from typing import Any

from ranvier import transforms
from ranvier.core import devices, dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import ShapeError
from ranvier.core.operators import where
from ranvier.core.promotion import broadcast_shapes, promote, widened
from ranvier.core.spec import Shape, as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops.creation import ShapeLike
from ranvier.ops.data_types import finfo, unsigned_like
from ranvier.ops.elementwise import clip, maximum, minimum
from ranvier.ops.random import portable
from ranvier.ops.random.keys import bits

_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def uniform(
    key: TensorLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = dtypes.float32,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
) -> Tensor:
    """Numbers spread evenly from `minval` up to `maxval`. They equal `jax.random.uniform`'s.

    >>> rv.random.uniform(rv.random.key(0), (2,))
    Tensor([0.947667 , 0.9785799], dtype=float32, device='native')
    """
    dtype = floating("uniform", dtype)
    fraction_bits, integer = _FRACTION_BITS[dtypes.NAMES[dtype]], unsigned_like(dtype)
    drawn = bits(key, shape, dtypes.uint8 if fraction_bits < 8 else integer)
    # Random bits under the exponent of 1 make a number from 1 up to 2.
    fraction = p.cast(drawn >> (8 * drawn.dtype.itemsize - fraction_bits), integer)
    one = (1 << (8 * dtype.itemsize - 2)) - (1 << fraction_bits)
    unit = p.bitcast(fraction | one, dtype=dtype) - 1
    is_constant = isinstance(minval, int | float) and isinstance(maxval, int | float)
    if is_constant and (minval, maxval) == (0, 1):
        return unit
    low, high = to_tensor(minval, dtype), to_tensor(maxval, dtype)
    low = _within_order(low, minval, maxval, "minval must not be above maxval.")
    sample_shape(unit.shape, low.shape, high.shape)
    return unit * (high - low) + low


def normal(key: TensorLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32) -> Tensor:
    """Numbers from the standard normal distribution.

    >>> rv.random.normal(rv.random.key(0), (2,))
    Tensor([1.622642 , 2.0252657], dtype=float32, device='native')
    """
    dtype = floating("normal", dtype)
    unit = open_unit(key, shape, dtype)
    return p.cast(portable.normal_quantile(unit - 0.5, minimum(unit, 1 - unit)), dtype)


def truncated_normal(
    key: TensorLike,
    lower: TensorLike,
    upper: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Tensor:
    """Numbers from the standard normal distribution, limited to between `lower` and `upper`.

    >>> rv.random.truncated_normal(rv.random.key(0), -2, 2, (2,))
    Tensor([1.4559596, 1.7147496], dtype=float32, device='native')
    """
    dtype = floating("truncated_normal", dtype)
    low, high = to_tensor(lower, dtypes.float64), to_tensor(upper, dtypes.float64)
    low = _within_order(low, lower, upper, "lower must not be above upper.")
    unit = open_unit(key, sample_shape(shape, low.shape, high.shape), dtype)
    unit = p.cast(unit, dtypes.float64)
    # Probabilities near 1 lose their digits, so draw a range on the right from its mirror image.
    is_mirrored = low > -high
    ends = [_cdf(end, sign) for end in (lower, upper) for sign in (1, -1)]
    start, stop = where(is_mirrored, ends[1], ends[0]), where(is_mirrored, ends[3], ends[2])
    below = start + unit * (stop - start)
    tail = maximum(minimum(below, 1 - below), finfo(dtypes.float64).smallest_normal)
    values = portable.normal_quantile(below - 0.5, tail)
    return p.cast(clip(where(is_mirrored, -values, values), low, high), dtype)


def _cdf(bound: TensorLike, sign: int) -> Tensor:
    if isinstance(bound, int | float):
        return to_tensor(_constant_cdf(sign * bound), dtypes.float64)
    return portable.normal_cdf(sign * to_tensor(bound, dtypes.float64))


@functools.lru_cache(maxsize=64)
def _constant_cdf(bound: float) -> float:
    """Computed at once, to keep a hundred operations on a constant out of the graph."""
    with tracing.suspended(), devices.use_backend("numpy"):
        return float(portable.normal_cdf(to_tensor(bound, dtypes.float64)))


def exponential(
    key: TensorLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32
) -> Tensor:
    """Positive numbers with density `exp(-x)`.

    >>> rv.random.exponential(rv.random.key(0), (2,))
    Tensor([2.9501293, 3.8434274], dtype=float32, device='native')
    """
    dtype = floating("exponential", dtype)
    return p.cast(-portable.log(1 - open_unit(key, shape, dtype)), dtype)


def gumbel(key: TensorLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32) -> Tensor:
    """Numbers from the standard Gumbel distribution.

    >>> rv.random.gumbel(rv.random.key(0), (2,))
    Tensor([2.9233737, 3.8326206], dtype=float32, device='native')
    """
    dtype = floating("gumbel", dtype)
    return p.cast(-portable.log(-portable.log(open_unit(key, shape, dtype))), dtype)


def multivariate_normal(
    key: TensorLike,
    mean: TensorLike,
    cov: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Vectors `(*shape, n)` with `mean` of `(..., n)` and covariance `cov` of `(..., n, n)`.

    Only the lower triangle of `cov` is read. It may be singular, but if it is not positive
    semi-definite the result holds NaN. By default the dtype is that of the parameters.

    >>> rv.random.multivariate_normal(rv.random.key(0), [0, 5], [[1, 1], [1, 1]])
    Tensor([1.622642, 6.622642], dtype=float32, device='native')
    """
    centre, matrix = promote(mean, cov, inexact=True)
    dtype = floating("multivariate_normal", centre.dtype if dtype is None else dtype)
    if not centre.ndim or matrix.shape[-2:] != centre.shape[-1:] * 2:
        raise ShapeError(
            f"A mean of shape {centre.shape} and a covariance of shape {matrix.shape} do not fit: "
            "they must be (..., n) and (..., n, n)."
        )
    size = centre.shape[-1]
    shape = (*sample_shape(shape, centre.shape[:-1], matrix.shape[:-2]), size)
    rounding = size * finfo(widened(matrix)).eps
    wide = dtypes.promote(widened(matrix).dtype, dtype)
    noise = normal(key, shape, dtypes.promote(dtype, dtypes.float32))
    total = p.broadcast_to(p.cast(centre, wide), shape)
    if size:
        total = _correlated(total, p.cast(matrix, wide), noise, rounding)
    return p.cast(total, dtype)


def _correlated(mean: Tensor, cov: Tensor, noise: Tensor, rounding: float) -> Tensor:
    """`mean + cholesky(cov) @ noise`, a column at a time so that every sum has a fixed order."""
    rows = p.count_to(mean.shape[-1])

    def at(x: Tensor, j: Tensor) -> Tensor:
        return p.gather(p.move_axis(x, x.ndim - 1, 0), j)

    def step(carry: tuple[Tensor, Tensor], j: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        total, rest = carry
        pivot, least = at(at(rest, j), j)[..., None], rounding * at(at(cov, j), j)[..., None]
        is_spent = abs(pivot) <= least
        root = p.sqrt(where(is_spent, 1, pivot))
        column = where(is_spent | (rows < j), 0, at(rest, j) / root)
        total = total + column * at(noise, j)[..., None]
        return (total, rest - column[..., None] * column[..., None, :]), None

    total: Tensor = transforms.scan(step, (mean, cov), rows)[0][0]
    return total


def _within_order(x: Tensor, low: Any, high: Any, message: str) -> Tensor:
    """`x`, unless `low` and `high` are Python numbers, traced or not, in the wrong order."""
    return p.provided(low <= high, x, message) if scalar_type(low) and scalar_type(high) else x


def open_unit(key: TensorLike, shape: ShapeLike, dtype: DType) -> Tensor:
    """Uniform numbers strictly between 0 and 1, in `dtype` or at least float32."""
    wide = dtypes.promote(dtype, dtypes.float32)
    return uniform(key, shape, wide) + finfo(wide).eps / 2


def sample_shape(shape: ShapeLike | None, *parameters: Shape) -> Shape:
    """`shape`, to which the parameters' shapes must broadcast, or else their common shape."""
    if shape is None:
        return broadcast_shapes(*parameters)
    shape = as_shape(shape)
    if broadcast_shapes(shape, *parameters) != shape:
        raise ShapeError(f"Parameters of shapes {parameters} do not broadcast to shape {shape}.")
    return shape


def floating(name: str, dtype: DTypeLike) -> DType:
    """`dtype`, which the sampler `name` needs to be of floats."""
    dtype = dtypes.as_dtype(dtype)
    dtypes.require(f"random.{name}", dtype, "f")
    return dtype
