"""Scaled dot-product attention."""

import math

from ranvier import ops
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.primitives import stop_gradient
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.dropout import dropout
from ranvier.nn.functional.masks import as_mask, cleared


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    dropout_rate: float = 0.0,
    key: Tensor | None = None,
) -> Tensor:
    """`softmax(queries · keys / sqrt(width)) @ values`, each `(batch, steps, heads, width)`.

    A mask is true where a query may look: `(batch, keys)`, `(batch, queries, keys)` or
    `(batch, heads, queries, keys)`. A `bias` of one of those shapes is added to the scores. With
    `causal` the queries are the last steps of the keys, and each sees the keys up to its own. A
    query that may look nowhere gives zeros. Dropping weights at `dropout_rate` takes a `key`.

    >>> x = rv.ones((2, 5, 4, 8))
    >>> nn.functional.attention(x, x, x, causal=True).shape
    (2, 5, 4, 8)
    """
    if (
        (queries.ndim, keys.ndim) != (4, 4)
        or keys.shape[:3] != values.shape[:-1]
        or (queries.shape[0], *queries.shape[2:]) != (keys.shape[0], *keys.shape[2:])
    ):
        raise ShapeError(
            f"Queries {queries.shape}, keys {keys.shape} and values {values.shape} do not go "
            "together. Each is (batch, steps, heads, width); keys and values have the same steps."
        )
    full = (queries.shape[0], queries.shape[2], queries.shape[1], keys.shape[1])
    allowed = None if mask is None else by_head(as_mask(mask), full, "mask")
    if bias is not None:
        bias = by_head(ops.asarray(bias, dtype=queries.dtype), full, "bias")
        allowed = bias != -math.inf if allowed is None else allowed & (bias != -math.inf)
    if allowed is not None:
        # A share of zero times NaN would still be NaN.
        seeing, seen = (ops.moveaxis(ops.any(allowed, axis=axis), 1, 2) for axis in (3, 2))
        queries, keys, values = cleared(queries, seeing), cleared(keys, seen), cleared(values, seen)
    can_be_blind = allowed is not None or (causal and full[2] > full[3])
    scaled = ops.permute_dims(queries * (1 / math.sqrt(queries.shape[-1])), (0, 2, 1, 3))
    scores = scaled @ ops.permute_dims(keys, (0, 2, 3, 1))
    if causal:
        earlier = ops.arange(full[3]) <= ops.arange(full[3] - full[2], full[3])[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    if bias is not None and allowed is not None:
        scores = scores + ops.where(allowed, bias, 0)
    blind = None
    if allowed is not None and can_be_blind:
        # Such a row attends everywhere, which keeps its softmax finite, and is zeroed afterwards.
        blind = ~ops.any(allowed, axis=-1, keepdims=True)
        allowed = allowed | blind
    if allowed is not None:
        scores = ops.where(allowed, scores, -math.inf)
    wide = to_full_precision(scores)
    shares = ops.exp(wide - ops.max(stop_gradient(wide), axis=-1, keepdims=True))
    total = ops.sum(shares, axis=-1, keepdims=True)
    if dropout_rate:
        if key is None:
            raise ArgumentError("Attention with a dropout_rate needs key=, a random key.")
        shares = dropout(key, shares, dropout_rate)
    # Dividing last spares the gradient a second pass over the keys.
    mixed = ops.astype(shares @ ops.permute_dims(values, (0, 2, 1, 3)) * (1 / total), scores.dtype)
    return ops.permute_dims(mixed if blind is None else ops.where(blind, 0, mixed), (0, 2, 1, 3))


def by_head(mask: Tensor, full: tuple[int, ...], what: str) -> Tensor:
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
