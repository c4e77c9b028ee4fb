"""Fitting targets and sample weights to predictions, for losses and metrics. Nothing broadcasts."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import check_index
from ranvier.core.promotion import to_full_precision
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor


def aligned(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Targets, in their own dtype, and floating predictions, of one shape `(..., outputs)`.

    A trailing axis of 1 is added to whichever lacks it. A vector is one output for each example.
    """
    true, pred = ops.asarray(y_true), to_full_precision(y_pred)
    shape = max(true.shape, pred.shape, key=len)
    if any(shape not in (own, (*own, 1)) for own in (true.shape, pred.shape)):
        raise ShapeError(
            f"Targets of shape {true.shape} do not match predictions of shape {pred.shape}. "
            "They must be equal, but for a trailing axis of 1. For class indices, use "
            "categorical_cross_entropy."
        )
    if len(shape) < 2:
        shape = (*shape, 1)
    return ops.reshape(true, shape), ops.reshape(pred, shape)


def paired(y_true: Any, y_pred: Any, sample_weight: Any = None) -> tuple[Tensor, Tensor]:
    """As `aligned`, with the targets in the predictions' dtype.

    A missing target of weight 0 becomes 0. Leaving it out of the loss is not enough: its gradient
    would still be `0 * NaN`.
    """
    true, pred = aligned(y_true, y_pred)
    true = ops.astype(true, pred.dtype)
    if sample_weight is not None:
        unused = spread_weights(sample_weight, true.shape, true.dtype) == 0
        true = ops.where(unused & ~ops.isfinite(true), 0, true)
    return true, pred


def binary_paired(y_true: Any, y_pred: Any, sample_weight: Any = None) -> tuple[Tensor, Tensor]:
    """As `paired`. A label below 0 or above 1 is an IndexError."""
    true, pred = paired(y_true, y_pred, sample_weight)
    stray = ops.where(true < 0, ops.floor(true), ops.where(true > 1, ops.ceil(true), 0))
    zero = check_index(ops.astype(stray, dtypes.int64), size=2, wrap=False, what="binary label")
    # Using the check's result keeps it in a compiled graph.
    return true + ops.astype(zero, true.dtype), pred


def class_scores(y_pred: Any) -> Tensor:
    """Predictions of shape `(..., classes)`."""
    pred = to_full_precision(y_pred)
    if not pred.shape or pred.shape[-1] < 2:
        raise ShapeError(
            f"Predictions of shape {pred.shape} need a last axis of two classes or more. "
            "For a single output, use sigmoid and binary_cross_entropy."
        )
    return pred


def class_distribution(y_true: Any, scores: Tensor) -> Tensor:
    """One-hot labels, soft labels or class indices, in the shape and dtype of `scores`."""
    true = ops.asarray(y_true)
    if true.shape == scores.shape:
        return ops.astype(true, scores.dtype)
    return one_hot(class_indices(true, scores), scores.shape[-1], scores.dtype)


def class_indices(y_true: Any, scores: Tensor) -> Tensor:
    """One-hot labels or class indices, as checked indices of shape `scores.shape[:-1]`."""
    true, rows = ops.asarray(y_true), scores.shape[:-1]
    if true.shape == scores.shape:
        return ops.argmax(ops.astype(true, scores.dtype), axis=-1)
    if true.shape not in (rows, (*rows, 1)):
        raise ShapeError(
            f"Labels of shape {true.shape} do not match predictions of shape {scores.shape}. "
            f"Give class indices of shape {rows}, or one-hot labels of shape {scores.shape}."
        )
    return checked_labels(ops.reshape(true, rows), scores.shape[-1])


def checked_labels(labels: Tensor, classes: int) -> Tensor:
    """Labels of any dtype as integers. All but the whole numbers below `classes` are refused."""
    what = "label"
    if dtypes.is_floating(labels.dtype):
        labels = ops.where(labels == ops.floor(labels), labels, -1)
        what = "label (-1 stands for any fraction or NaN)"
    checked: Tensor = check_index(
        ops.astype(labels, dtypes.int64), size=classes, wrap=False, what=what
    )
    return checked


def one_hot(indices: Tensor, classes: int, dtype: Any) -> Tensor:
    """One-hot rows for indices that are known to be in range, so with no second check."""
    return ops.astype(indices[..., None] == ops.arange(classes, dtype=indices.dtype), dtype)


def spread_weights(sample_weight: Any, shape: Shape, dtype: Any) -> Tensor:
    """Weights for the leading axes of `shape`, repeated along the others. None gives ones."""
    if sample_weight is None:
        return ops.ones(shape, dtype=dtype)
    weights = ops.asarray(sample_weight, dtype=dtype)
    leading = weights.shape
    if leading != shape[: len(leading)] and len(leading) > 1 and leading[-1] == 1:
        leading = leading[:-1]
    if leading != shape[: len(leading)]:
        raise ShapeError(
            f"sample_weight of shape {weights.shape} does not match values of shape {shape}. "
            f"Give one weight for each example, {shape[:1]}, or for more of the leading axes."
        )
    padded = leading + (1,) * (len(shape) - len(leading))
    return ops.broadcast_to(ops.reshape(weights, padded), shape)


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, where `top` is 0 wherever `bottom` is. That gives 0."""
    return top / ops.where(bottom == 0, 1, bottom)
