"""Losses on probabilities."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ranvier import ops
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, ShapeError, index_out_of_range
from ranvier.core.tensor import Tensor
from ranvier.nn.activations import log_softmax
from ranvier.nn.losses.heads import require_logits
from ranvier.nn.losses.reduction import EPSILON, Reduction, reduce_examples, reduce_outputs
from ranvier.nn.targets import (
    binary_paired,
    class_scores,
    class_shares,
    matched,
    probabilities,
    ratio,
)
from ranvier.transforms import stop_gradient

ClassWeight = Mapping[int, float] | Sequence[float] | Tensor | None

_REMEDY = "End the model in {}, with no layer after it, or for logits pass from_logits=True."


def binary_cross_entropy(
    y_true: Any,
    y_pred: Any,
    reduction: Reduction = "mean",
    *,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    class_weight: ClassWeight = None,
    sample_weight: Any = None,
) -> Tensor:
    """Cross-entropy of independent yes-or-no outputs, with labels from 0 to 1.

    Probabilities are held 1e-7 away from 0 and 1; logits are exact however large. `class_weight`
    is `(negative, positive)` or `{label: weight}`, and acts as a sample weight chosen by the label.

    >>> nn.losses.binary_cross_entropy([1], [-40.0], from_logits=True).item()
    40.0
    """
    labels, pred = binary_paired(y_true, y_pred, sample_weight)
    true = _smoothed(labels, label_smoothing, 2)
    if from_logits:
        require_logits(pred, "sigmoid", "binary_cross_entropy")
        # softplus(x) - x * y, with the large parts cancelled before they are rounded.
        positive = pred > 0
        slope = ops.where(positive, 1 - true, -true)
        terms = pred * slope + ops.log1p(ops.exp(ops.where(positive, -pred, pred)))
    else:
        pred = probabilities(pred, sample_weight, "binary_cross_entropy", _REMEDY.format("sigmoid"))
        held = ops.clip(pred, EPSILON, 1 - EPSILON)
        terms = -(true * ops.log(held) + (1 - true) * ops.log1p(-held))
    weights = None
    if class_weight is not None:
        table = _weight_table(class_weight, 2, pred.dtype)
        weights = (1 - labels) * table[0] + labels * table[1]
    return reduce_outputs(terms, reduction, sample_weight, weights)


def categorical_cross_entropy(
    y_true: Any,
    y_pred: Any,
    reduction: Reduction = "mean",
    *,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    class_weight: ClassWeight = None,
    sample_weight: Any = None,
) -> Tensor:
    """Cross-entropy of `(..., classes)` predictions, with class indices or one-hot or soft labels.

    Probabilities are scaled to sum to 1 and held 1e-7 away from 0 and 1, as in Keras; logits are
    exact. `class_weight` has one weight for each class, or is `{label: weight}` with 1 for the
    others. It acts as a sample weight chosen by the label, so the mean divides by the weights' sum.

    >>> probabilities = [[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]]
    >>> round(nn.losses.categorical_cross_entropy([0, 2], probabilities).item(), 4)
    0.2899
    """
    pred = class_scores(y_pred, sample_weight)
    classes = pred.shape[-1]
    given = ops.asarray(matched(y_true, y_pred, sample_weight))
    labels = class_shares(given, pred, sample_weight)
    true = _smoothed(labels, label_smoothing, classes)
    if from_logits:
        require_logits(pred, "softmax", "categorical_cross_entropy")
        is_one_hot = given.shape != pred.shape and not label_smoothing
        likelihood = _log_of_label(true > 0, pred) if is_one_hot else _expected_log(true, pred)
    else:
        remedy = _REMEDY.format("softmax")
        pred = probabilities(pred, sample_weight, "categorical_cross_entropy", remedy, labels)
        scaled = ratio(pred, ops.sum(pred, axis=-1, keepdims=True))
        likelihood = ops.sum(true * ops.log(ops.clip(scaled, EPSILON, 1 - EPSILON)), axis=-1)
    weights = None
    if class_weight is not None:
        weights = ops.sum(labels * _weight_table(class_weight, classes, pred.dtype), axis=-1)
    return reduce_examples(-likelihood, reduction, sample_weight, weights)


def kl_divergence(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """`sum(y_true * log(y_true / y_pred))` over the last axis, for `(..., classes)` probabilities.

    Both are held between 1e-7 and 1, as in Keras. `y_true` may be class indices.

    >>> nn.losses.kl_divergence([[0.5, 0.5]], [[0.5, 0.5]]).item()
    0.0
    """
    pred = class_scores(y_pred, sample_weight)
    labels = class_shares(matched(y_true, y_pred, sample_weight), pred, sample_weight)
    remedy = "End the model in softmax, with no layer after it."
    pred = probabilities(pred, sample_weight, "kl_divergence", remedy, labels)
    true = ops.clip(labels, EPSILON, 1.0)
    terms = true * ops.log(true / ops.clip(pred, EPSILON, 1.0))
    return reduce_examples(ops.sum(terms, axis=-1), reduction, sample_weight)


def _expected_log(shares: Tensor, logits: Tensor) -> Tensor:
    logs = log_softmax(logits)
    # A class that is masked with -inf and is not the label costs nothing, rather than NaN.
    return ops.sum(shares * ops.where((logs == -math.inf) & (shares == 0), 0, logs), axis=-1)


def _log_of_label(is_label: Tensor, logits: Tensor) -> Tensor:
    """`_expected_log` for one label a row, in half the passes over a wide vocabulary."""
    top = ops.max(stop_gradient(logits), axis=-1)
    total = ops.sum(ops.exp(logits - top[..., None]), axis=-1)
    return ops.sum(ops.where(is_label, logits, 0), axis=-1) - top - ops.log(total)


def _smoothed(labels: Tensor, smoothing: float, classes: int) -> Tensor:
    if not 0 <= finite("label_smoothing", smoothing) <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, but got {smoothing!r}.")
    return labels * (1 - smoothing) + smoothing / classes if smoothing else labels


def _weight_table(class_weight: Any, classes: int, dtype: Any) -> Tensor:
    if isinstance(class_weight, Mapping):
        for label in class_weight:
            if label not in range(classes):
                raise index_out_of_range("class_weight key", label, classes, wrap=False)
        class_weight = [class_weight.get(label, 1.0) for label in range(classes)]
    table = ops.asarray(class_weight, dtype=dtype)
    if table.shape != (classes,):
        raise ShapeError(
            f"class_weight has shape {table.shape}, but there are {classes} classes. "
            "Give one weight for each class, or a dict from label to weight."
        )
    return table
