"""From a loss's terms to its result."""

import math
from typing import Any, Literal, get_args

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import unknown_name
from ranvier.core.tensor import Tensor
from ranvier.nn.sample_weights import spread_weights
from ranvier.nn.targets import ratio

Reduction = Literal["mean", "sum", "none", "weight"]

EPSILON = 1e-7
"""How near to 0 a probability may come before its logarithm is taken. Keras's value."""


def reduce_outputs(
    terms: Tensor, reduction: Reduction, sample_weight: Any, class_weight: Tensor | None = None
) -> Tensor:
    """Reduce `(..., outputs)` terms, whose mean along the last axis is one example's loss."""
    if reduction not in get_args(Reduction):
        raise unknown_name("reduction", reduction, get_args(Reduction))
    outputs = max(terms.shape[-1], 1)
    weights = class_weight
    if sample_weight is not None:
        spread = spread_weights(sample_weight, terms.shape, terms.dtype)
        weights = spread if weights is None else spread * weights
    if reduction == "weight":
        if weights is None:
            return ops.full((), math.prod(terms.shape[:-1]), dtype=dtypes.float64)
        return ops.sum(ops.astype(weights, dtypes.float64)) / outputs
    if weights is not None:
        # A weight of 0 masks its term out, even an infinite one.
        terms = ops.where((weights == 0) & ~ops.isfinite(terms), 0, terms) * weights
    if reduction == "none":
        return ops.sum(terms, axis=-1) / outputs
    total = ops.sum(terms)
    if reduction == "sum":
        return total / outputs
    if weights is None:
        return total / max(math.prod(terms.shape), 1)
    return ratio(total, ops.sum(weights))


def reduce_examples(
    losses: Tensor, reduction: Reduction, sample_weight: Any, class_weight: Tensor | None = None
) -> Tensor:
    """Reduce one loss for each example."""
    column = None if class_weight is None else class_weight[..., None]
    return reduce_outputs(losses[..., None], reduction, sample_weight, column)
