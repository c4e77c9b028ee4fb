"""Reducing the rows that share an id. Ids come in any order, and one out of range is an error."""

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.contents import host_values
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.primitives.reductions import identity
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.ops.gathering import as_indices
from ranvier.ops.reductions import summable


def segment_sum(values: TensorLike, ids: TensorLike, /, count: int) -> Tensor:
    """For each id in `range(count)`, the sum of the rows of `values` that have it, or else 0.

    Values of shape `(*ids.shape, *row)` give `(count, *row)`. As in `sum`, booleans and narrow
    integers are added as 64-bit integers. Unlike in JAX, an id out of range is an `IndexError`: to
    drop rows, give them a spare segment.

    >>> rv.segment_sum([1, 2, 4], [2, 0, 2], 3).tolist()
    [2, 0, 5]
    """
    return _sums(*_checked(summable(values, None), ids, count))


def segment_mean(values: TensorLike, ids: TensorLike, /, count: int) -> Tensor:
    """As `segment_sum`, for the mean. That of a segment with no rows is 0.

    >>> rv.segment_mean([1, 2, 4], [2, 0, 2], 3).tolist()
    [2.0, 0.0, 2.5]
    """
    values, ids, result = _checked(values, ids, count)
    if dtypes.is_inexact(values.dtype):
        dtype, wide = values.dtype, dtypes.promote(values.dtype, dtypes.float32)
    else:
        dtype, wide = dtypes.float32, dtypes.float64
    sums = _sums(values, ids, result.with_dtype(wide))
    none = p.filled(0, ids.spec.with_shape(result.shape[:1]))
    sizes = p.scatter_add(none, p.filled(1, ids.spec), ids)
    divisors = p.cast(p.max_(sizes, none + 1), wide)
    return p.cast(sums / p.reshape_to(divisors, sizes.shape + (1,) * (result.ndim - 1)), dtype)


def segment_max(values: TensorLike, ids: TensorLike, /, count: int) -> Tensor:
    """As `segment_sum`, for the maximum. A segment with no rows has -inf, or the least integer.

    >>> rv.segment_max([1.0, 2.0, 4.0], [2, 0, 2], 3).tolist()
    [2.0, -inf, 4.0]
    """
    return _extremes(values, ids, count, "max")


def segment_min(values: TensorLike, ids: TensorLike, /, count: int) -> Tensor:
    """As `segment_sum`, for the minimum. A segment with no rows has inf, or the greatest integer.

    >>> rv.segment_min([1.0, 2.0, 4.0], [2, 0, 2], 3).tolist()
    [2.0, inf, 1.0]
    """
    return _extremes(values, ids, count, "min")


def bincount(
    x: TensorLike,
    /,
    weights: TensorLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in the vector `x`, or the sum of its `weights`.

    The result reaches to the greatest element, or has `length`, which `jit` and `vmap` need. Unlike
    in JAX, an element that is negative or beyond the result is an `IndexError`.

    >>> rv.bincount([1, 3, 1]).tolist()
    [0, 2, 0, 1]
    """
    x, least = to_tensor(x), whole_number("minlength", minlength, least=0)
    x = as_indices(p.cast(x, dtypes.int64) if x.dtype == dtypes.bool_ or not x.size else x)
    values = p.filled(1, x.spec.with_dtype(dtypes.int64)) if weights is None else to_tensor(weights)
    if x.ndim != 1 or values.shape != x.shape:
        raise ShapeError(
            f"bincount takes a vector, and as many weights, not shapes {x.shape} and "
            f"{values.shape}. For rows of weights, use rv.segment_sum."
        )
    if length is None:
        length = int(host_values(x, "the size of a bincount without length=").max(initial=0)) + 1
        length = length if x.size else 0
    size = max(whole_number("length", length, least=0), least)
    return _sums(*_checked(summable(values, None), x, size, "bincount element"))


def _sums(values: Tensor, ids: Tensor, result: Spec) -> Tensor:
    """In double precision however few the rows, so that no segment's sum depends on the others."""
    wide = result.with_dtype(dtypes.doubled(result.dtype))
    sums = p.scatter(p.filled(0, wide), p.cast(values, wide.dtype), ids, op="add")
    return p.cast(sums, result.dtype)


def _extremes(values: TensorLike, ids: TensorLike, count: int, op: str) -> Tensor:
    values, ids, result = _checked(values, ids, count)
    dtypes.require(f"segment_{op}", values.dtype, "biuf")
    return p.scatter(p.filled(identity(op, values.dtype), result), values, ids, op=op)


def _checked(
    values: TensorLike, ids: TensorLike, count: int, what: str = "segment id"
) -> tuple[Tensor, Tensor, Spec]:
    """The values, the ids as indices, and the type of one row for each segment."""
    values, ids = to_tensor(values), as_indices(ids)
    count = whole_number("count of segments", count, least=0)
    if values.shape[: ids.ndim] != ids.shape:
        raise ShapeError(
            f"Each row needs one segment id, so the shape of the values, {values.shape}, must "
            f"start with that of the ids, {ids.shape}."
        )
    checked = p.check_index(ids, size=count, wrap=False, what=what)
    return values, checked, values.spec.with_shape((count, *values.shape[ids.ndim :]))
