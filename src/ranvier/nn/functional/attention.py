"""Scaled dot-product attention."""

import math

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.arguments import finite, whole_number
from ranvier.core.conversion import TensorLike
from ranvier.core.dtypes import DType
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.primitives import attention as primitives
from ranvier.core.primitives import provided
from ranvier.core.primitives.attention import Operands
from ranvier.core.promotion import to_full_precision, to_inexact
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.dropout import require_rate
from ranvier.nn.functional.mask_axes import by_example
from ranvier.nn.functional.masks import as_attention_mask
from ranvier.ops.random.keys import packed_key

_OUTSIDE = (
    "The queries at this offset do not lie within the keys. The offset must be from 0 to the "
    "number of keys less that of queries. If a cache is full, make it longer."
)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    offset: TensorLike | None = None,
    window: int | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    key: Tensor | None = None,
) -> Tensor:
    """`softmax(queries · keys / sqrt(width)) @ values`, each `(batch, steps, heads, width)`.

    Keys and values may have fewer heads, each of which serves a run of neighbouring query heads.
    A mask is true where a query may look: `(batch, keys)`, `(batch, queries, keys)` or
    `(batch, heads, queries, keys)`. A `bias` of one of those shapes is added to the scores. A query
    that may look nowhere gives zeros. Dropping weights at `dropout_rate` takes a `key`.
    A `scale` multiplies the scores in place of `1 / sqrt(width)`. A mask for all examples alike is
    `(1, queries, keys)`: PyTorch's `(queries, keys)` is an error.

    With `causal`, each query sees the keys up to its own step. The queries are the last steps of
    the keys, or start at `offset`: an integer or one for each example, which may be traced. Keys
    after the last query's, such as the unused part of a cache, reach nothing. A `window` is
    the number of latest keys that a query sees, its own included.

    Half types are computed in float32. On `native`, memory is linear in the length, but for a
    window, which is a mask of queries by keys.

    >>> x = rv.ones((2, 5, 4, 8))
    >>> nn.functional.attention(x, x, x, causal=True).shape
    (2, 5, 4, 8)
    >>> cache = rv.ones((2, 100, 2, 8))
    >>> nn.functional.attention(x[:, :1], cache, cache, causal=True, offset=7).shape
    (2, 1, 4, 8)
    """
    queries, keys, values = map(to_inexact, (queries, keys, values))
    _check(queries, keys, values)
    batch, steps, heads, _ = queries.shape
    full, shared = (batch, heads, steps, keys.shape[1]), keys.shape[2]
    dtype = ops.result_type(queries, keys, values)
    operands = _operands(ops.astype(queries, dtype), heads_first(keys), heads_first(values), scale)
    allowed = None if mask is None else allowed_by(mask, full)
    if bias is not None:
        bias = by_example(ops.asarray(bias, dtype=operands.queries.dtype), full, "bias")
        bias = _by_head(bias, full, "bias")
        allowed = bias != -math.inf if allowed is None else allowed & (bias != -math.inf)
        operands = operands._replace(bias=_grouped(bias, shared))
    if allowed is not None:
        operands = _masked(operands, _grouped(allowed, shared))
    if causal:
        operands = _causal(operands, offset, window)
    elif offset is not None:
        raise ArgumentError("offset= says where causal queries start, so it needs causal=True.")
    elif window is not None:
        raise ArgumentError(
            "window= says how far back causal queries see, so it needs causal=True."
        )
    if dropout_rate:
        operands = _dropping(operands, full, dropout_rate, key)
    return _attended(operands, float(dropout_rate), dtype)


def attention_to_finite(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    offset: Tensor | None,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """`attention` to keys and values with their `heads_first`, which are finite where hidden.

    That spares copies of them with zeros there. It is causal if there is an `offset` for each row.
    """
    _check(queries, heads_first(keys), heads_first(values))
    batch, steps, heads, _ = queries.shape
    dtype = ops.result_type(queries, keys, values)
    operands = _operands(ops.astype(queries, dtype), keys, values, scale)
    if mask is not None:
        allowed = _by_head(mask, (batch, heads, steps, keys.shape[2]), "mask")
        operands = operands._replace(allowed=_grouped(allowed, keys.shape[1]))
    if offset is not None:
        last = ops.astype(offset, dtypes.int32)[:, None] + primitives.positions(steps)
        operands = _ending(operands, ops.reshape(last, (batch, 1, steps, 1, 1)), window)
    return _attended(operands, 0.0, dtype)


def heads_first(x: Tensor) -> Tensor:
    """`(batch, steps, heads, width)` as `(batch, heads, steps, width)`, or the other way."""
    return ops.moveaxis(x, 1, 2)


def _operands(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Operands:
    scale = 1 / math.sqrt(queries.shape[-1]) if scale is None else finite("scale", scale)
    scaled = heads_first(to_full_precision(queries) * scale)
    return Operands(_grouped(scaled, keys.shape[1]), keys, values)


def _attended(operands: Operands, rate: float, dtype: DType) -> Tensor:
    mixed, total, _ = primitives.attention.of(operands, rate)
    batch, shared, steps, group, width = mixed.shape
    is_blind = total == 0
    mixed = ops.where(is_blind, 0, mixed * (1 / ops.where(is_blind, 1, total)))
    by_step = ops.permute_dims(ops.astype(mixed, dtype), (0, 2, 1, 3, 4))
    return ops.reshape(by_step, (batch, steps, shared * group, width))


def _check(queries: Tensor, keys: Tensor, values: Tensor) -> None:
    for x in (queries, keys, values):
        dtypes.require("attention", x.dtype, "f")
    if (
        (queries.ndim, keys.ndim) != (4, 4)
        or keys.shape[:3] != values.shape[:-1]
        or (queries.shape[0], queries.shape[3]) != (keys.shape[0], keys.shape[3])
        or not keys.shape[2]
        or queries.shape[2] % keys.shape[2]
    ):
        raise ShapeError(
            f"Queries {queries.shape}, keys {keys.shape} and values {values.shape} do not go "
            "together. Each is (batch, steps, heads, width); keys and values have the same steps "
            "and heads, and those heads divide the queries'."
        )


def _grouped(x: Tensor, shared: int) -> Tensor:
    """`(batch, heads, queries, n)` as `(batch, shared, queries, heads / shared, n)`."""
    batch, heads, *rest = x.shape
    groups = (1, 1) if heads == 1 else (shared, heads // shared)
    return ops.permute_dims(ops.reshape(x, (batch, *groups, *rest)), (0, 1, 3, 2, 4))


def _masked(operands: Operands, allowed: Tensor) -> Operands:
    # What takes no part is read as zeros, since a weight of zero times NaN would still be NaN.
    queries = ops.where(ops.any(allowed, axis=-1, keepdims=True), operands.queries, 0)
    seen = ops.any(allowed, axis=(2, 3))[..., None]
    return operands._replace(queries=queries, allowed=allowed, seen=seen)


def _causal(operands: Operands, offset: TensorLike | None, window: int | None) -> Operands:
    (batch, _, steps, _, _), length = operands.queries.shape, operands.keys.shape[2]
    own = ops.reshape(primitives.positions(steps), (1, 1, steps, 1, 1))
    if offset is None:
        return _ending(operands, own + (length - steps), window)
    first = ops.asarray(offset)
    if not dtypes.is_integer(first.dtype):
        raise DTypeError(f"The offset counts steps, so it is an integer, not {first.dtype}.")
    if first.shape not in ((), (batch,)):
        raise ShapeError(f"The offset must have shape () or {(batch,)}, not {first.shape}.")
    first = ops.astype(first, dtypes.int64)
    is_inside = ops.all((first >= 0) & (first <= length - steps))
    first = ops.astype(provided(is_inside, first, _OUTSIDE), dtypes.int32)
    first = ops.reshape(first, (first.size, 1, 1, 1))
    seen = primitives.positions(length)[:, None] < first + steps
    seen = seen if operands.seen is None else seen & operands.seen
    return _ending(operands._replace(seen=seen), first[..., None] + own, window)


def _ending(operands: Operands, last: Tensor, window: int | None) -> Operands:
    """Each query sees the keys up to its `last`, or only a `window` that ends there."""
    if window is not None:
        places = primitives.positions(operands.keys.shape[2])
        near = places > last - whole_number("window", window, least=1)
        allowed = near if operands.allowed is None else near & operands.allowed
        operands = operands._replace(allowed=allowed)
    return operands._replace(last=last)


def _dropping(operands: Operands, full: Shape, rate: float, key: Tensor | None) -> Operands:
    """The weights that go are those that `dropout` would drop from a tensor of shape `full`."""
    require_rate(rate)
    if key is None:
        raise ArgumentError("Attention with a dropout_rate needs key=, a random key.")
    rows = ops.reshape(ops.arange(math.prod(full[:3]), dtype=dtypes.uint64), (*full[:3], 1))
    counter = _grouped(rows * full[3], operands.keys.shape[1])
    return operands._replace(seed=ops.reshape(packed_key(key), (1,) * 5), counter=counter)


def allowed_by(mask: Tensor, full: Shape) -> Tensor:
    """A user's mask as booleans, with an axis for each of batch, heads, queries and keys."""
    if not isinstance(mask, tuple | dict):  # `as_attention_mask` has the words for those.
        mask = by_example(ops.asarray(mask), full, "mask")
    return _by_head(as_attention_mask(mask), full, "mask")


def _by_head(mask: Tensor, full: tuple[int, ...], what: str) -> Tensor:
    """A mask or bias with an axis for each of batch, heads, queries and keys."""
    shape = (*mask.shape[:1], *[1] * (4 - mask.ndim), *mask.shape[1:])
    if (
        not 2 <= mask.ndim <= 4
        or shape[3] != full[3]
        or any(size not in (1, whole) for size, whole in zip(shape, full, strict=True))
    ):
        batch, _, queries, keys = full
        hint = ""
        if mask.shape == (queries, keys):
            hint = (
                f" To hide later steps, use causal=True. To give every example this {what}, "
                f"reshape it to {(1, queries, keys)}."
            )
        raise ShapeError(
            f"The {what} must have shape {(batch, keys)}, {(batch, queries, keys)} or {full}, "
            f"where any axis but the last may be 1. It has shape {mask.shape}.{hint}"
        )
    return ops.reshape(mask, shape)
