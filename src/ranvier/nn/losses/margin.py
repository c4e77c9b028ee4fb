"""Losses on raw scores, which ask for a margin between right and wrong."""

from typing import Any

from ranvier import ops
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn.activations import relu, softplus
from ranvier.nn.losses.reduction import Reduction, reduce_examples, reduce_outputs
from ranvier.nn.targets import class_distribution, class_scores, matched, paired


def hinge(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `max(1 - y_true * y_pred, 0)`. Labels are 1 and -1; a 0 counts as -1.

    >>> nn.losses.hinge([1, 0], [0.25, -2.0], "none").tolist()
    [0.75, 0.0]
    """
    return reduce_outputs(
        relu(1 - _agreement(y_true, y_pred, sample_weight)), reduction, sample_weight
    )


def soft_margin(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `log(1 + exp(-y_true * y_pred))`. Labels are 1 and -1; a 0 counts as -1.

    >>> nn.losses.soft_margin([-1], [100.0]).item()
    100.0
    """
    return reduce_outputs(
        softplus(-_agreement(y_true, y_pred, sample_weight)), reduction, sample_weight
    )


def categorical_hinge(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """`max(1 + wrong - right, 0)` for `(..., classes)` scores and class indices or one-hot labels.

    `right` is the label's score. `wrong` is the highest of the others, or 0 if that is higher, as
    in Keras.

    >>> nn.losses.categorical_hinge([0], [[1.0, 0.5, 0.25]]).item()
    0.5
    """
    pred = class_scores(y_pred, sample_weight)
    true = class_distribution(matched(y_true, y_pred, sample_weight), pred, sample_weight)
    right = ops.sum(true * pred, axis=-1)
    wrong = ops.max((1 - true) * pred, axis=-1)
    return reduce_examples(relu(1 + wrong - right), reduction, sample_weight)


def margin_ranking(
    y_true: Any,
    y_pred: Any,
    reduction: Reduction = "mean",
    *,
    margin: float = 0.0,
    sample_weight: Any = None,
) -> Tensor:
    """The mean of `max(margin - y_true * (first - second), 0)`.

    `y_pred` is the tuple `(first, second)`, or one tensor with them on a last axis of 2. A label
    of 1 asks for `first` to be higher, and -1 or 0 for `second`.

    >>> nn.losses.margin_ranking([1, -1], ([3.0, 3.0], [1.0, 1.0]), "none").tolist()
    [0.0, 2.0]
    """
    first, second = _two_scores(y_pred)
    terms = relu(margin - _agreement(y_true, first - second, sample_weight))
    return reduce_outputs(terms, reduction, sample_weight)


def _two_scores(y_pred: Any) -> tuple[Tensor, Tensor]:
    if isinstance(y_pred, tuple):
        scores = [to_full_precision(part) for part in y_pred]
        if len(scores) == 2 and scores[0].shape == scores[1].shape:
            return scores[0], scores[1]
        found = f"a tuple with shapes {[part.shape for part in scores]}"
    else:
        both = to_full_precision(y_pred)
        if both.shape[-1:] == (2,):
            return both[..., 0], both[..., 1]
        found = f"shape {both.shape}"
    raise ShapeError(
        "margin_ranking takes a tuple of two equal-shaped scores, or one tensor with a last axis "
        f"of 2, but got {found}."
    )


def _agreement(y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    true, pred = paired(y_true, y_pred, sample_weight)
    return ops.where(true == 0, -1, true) * pred
